// The losses against shared negatives. They turn each query's products with the negatives into the
// gradients in those products. Each negative has one owner in the team, so no two threads write a cell.

// The product of what is no negative. It is finite, so that differences of two are not NaN.
constexpr float MASKED = -1e30f;

struct Judgement {
    float loss, of_target;
};

// `judge(row, team, query, target's logit)` deals with the negatives, and this with the target.
template <class Judge>
DEVICE void for_each_query(const Contrasting& args, Judge judge) {
    for_each_row(args.products, [&](u32 row, Team team) {
        const Query query = args.details[row];
        const float *own = row_at(args.queries, row), *target = row_at(args.targets, row);
        const Judgement judged = judge(row, team, query, args.scale * team.dot(own, target, args.queries.columns));
        add_to_loss(args.progress, team, query.weight * judged.loss);
        const float gradient = query.weight * args.scale * judged.of_target;
        team.for_each(args.queries.columns, [&](u32 column) {
            row_at(args.of_queries, row)[column] = gradient * target[column];
            row_at(args.of_targets, row)[column] = gradient * own[column];
        });
    });
}

template <class Visit>
DEVICE void for_each_listed(const Contrasting& args, const Team& team, const Query& query, Visit visit) {
    for (u32 at = query.list_start; at < query.list_end; ++at) {
        const u32 negative = args.listed[at];
        if (team.owns(negative)) visit(negative);
    }
}

// The gradients may take the products' place.
extern "C" __global__ void KERNEL_BOUNDS softmax_loss(Contrasting args) {
    for_each_query(args, [&](u32 row, Team team, const Query& query, float logit) {
        float *products = row_at(args.products, row), *gradients = row_at(args.of_products, row);
        const auto logit_of = [&](u32 negative) { return fmaf(args.scale, products[negative], args.offsets[negative]); };
        const u32 count = args.products.columns;
        for_each_listed(args, team, query, [&](u32 negative) { products[negative] = MASKED; });
        const float target = logit + query.offset;
        float top = target, rivals = 0.0f;
        team.for_each(count, [&](u32 negative) { top = larger(top, logit_of(negative)); });
        top = team.reduce(top, [](float first, float second) { return larger(first, second); });
        team.for_each(count, [&](u32 negative) { rivals += expf(logit_of(negative) - top); });
        rivals = team.sum(rivals);
        const float sum = rivals + expf(target - top), factor = query.weight * args.scale / sum;
        team.for_each(count, [&](u32 negative) { gradients[negative] = factor * expf(logit_of(negative) - top); });
        return Judgement{log1pf(sum - 1.0f) + (top - target), -rivals / sum};
    });
}

DEVICE float softplus(float x) { return larger(x, 0.0f) + log1pf(expf(-fabsf(x))); }

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// `bpr` and `bce`. A list may repeat a negative, so the gradients are apart from the products.
extern "C" __global__ void KERNEL_BOUNDS pair_loss(Contrasting args) {
    for_each_query(args, [&](u32 row, Team team, const Query& query, float target) {
        float *products = row_at(args.products, row), *gradients = row_at(args.of_products, row);
        team.for_each(args.products.columns, [&](u32 negative) { gradients[negative] = 0.0f; });
        float loss = 0.0f, of_negatives = 0.0f;
        for_each_listed(args, team, query, [&](u32 negative) {
            const float logit = fmaf(args.scale, products[negative], args.is_bpr ? -target : 0.0f);
            const float gradient = sigmoid(logit);
            loss += softplus(logit);
            of_negatives += gradient;
            gradients[negative] += query.weight * args.scale * gradient;
        });
        loss = team.sum(loss);
        if (args.is_bpr) return Judgement{loss, -team.sum(of_negatives)};
        return Judgement{loss + softplus(-target), -sigmoid(-target)};
    });
}
