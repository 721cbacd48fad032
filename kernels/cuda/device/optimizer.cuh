// One optimizer step on one weight, as in the kernels' `optimizer.rs`.

DEVICE void optimize(const Rule& rule, float sum, float& weight, float& first, float& second) {
    const float gradient = fmaf(weight, rule.weight_decay, sum * rule.gradient_scale);
    float direction = gradient;
    if (rule.method == MOMENTUM) {
        direction = first = fmaf(first, rule.shares[0], gradient);
    } else if (rule.method == ADAGRAD) {
        first = fmaf(gradient, gradient, first);
        direction = gradient / (sqrtf(first) + rule.eps);
    } else if (rule.method == ADAM) {
        first = fmaf(gradient - first, rule.shares[0], first);
        second = fmaf(fmaf(gradient, gradient, -second), rule.shares[1], second);
        direction = first / (sqrtf(second) + rule.eps);
    }
    weight = fmaf(direction, -rule.lr, weight);
}

// A weight with its optimizer state, which is stored one and two widths after it.
struct Parameter {
    float weight, first, second;

    DEVICE void store(const Rule& rule, float* cell, u64 width) const {
        cell[0] = weight;
        if (rule.method != SGD) cell[width] = first;
        if (rule.method == ADAM) cell[2 * width] = second;
    }
};

DEVICE Parameter optimized(const Rule& rule, float sum, const float* cell, u64 width) {
    Parameter next = {cell[0], rule.method != SGD ? cell[width] : 0.0f, rule.method == ADAM ? cell[2 * width] : 0.0f};
    optimize(rule, sum, next.weight, next.first, next.second);
    return next;
}
