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

// Row-wise Adagrad on a whole row, by one thread. `sum(column)` is the summed gradient. It changes
// nothing, and returns false, if the state would not be finite.
template <class Sum>
DEVICE bool optimize_row(const Rule& rule, float* row, u32 width, Sum sum) {
    const auto gradient = [&](u32 column) { return fmaf(row[column], rule.weight_decay, sum(column) * rule.gradient_scale); };
    float squares = 0.0f;
    for (u32 column = 0; column < width; ++column) {
        const float value = gradient(column);
        squares = fmaf(value, value, squares);
    }
    const float state = row[width] + squares / float(width);
    if (!(state <= 3.4028234e38f)) return false;
    row[width] = state;
    const float rate = -rule.lr / (sqrtf(state) + rule.eps);
    for (u32 column = 0; column < width; ++column) row[column] = fmaf(gradient(column), rate, row[column]);
    return true;
}
