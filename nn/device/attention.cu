// The operations of transformers. In attention a warp has one head of one position, and its lanes
// share the columns. It takes the keys in turn, so no score is ever stored.

extern "C" __global__ void KERNEL_BOUNDS rms_norm(Rescaling args) {
    for_each_row(args.input, [&](u32 row, Team team) {
        const float* input = row_at(args.input, row);
        const u32 columns = args.input.columns;
        const float factor = 1.0f / sqrtf(team.dot(input, input, columns) / float(columns) + NORM_EPSILON);
        team.for_each(columns, [&](u32 column) { row_at(args.normalized, row)[column] = factor * input[column]; });
        if (team.lane == 0) args.factors[row] = factor;
    });
}

extern "C" __global__ void KERNEL_BOUNDS rms_norm_backward(Rescaling args) {
    for_each_row(args.input, [&](u32 row, Team team) {
        const float *normalized = row_at(args.normalized, row), *gradient = row_at(args.gradient, row);
        const u32 columns = args.input.columns;
        const float along = team.dot(normalized, gradient, columns) / float(columns);
        team.for_each(columns, [&](u32 column) {
            row_at(args.input, row)[column] += args.factors[row] * (gradient[column] - along * normalized[column]);
        });
    });
}

constexpr u32 QUERY = 0, KEY = 1, VALUE = 2;

// One head, as a team sees it.
struct Head {
    const Attending& args;
    Team team;
    u32 head;

    DEVICE u32 width() const { return args.heads.columns; }

    DEVICE float factor() const { return 1.0f / sqrtf(float(width())); }

    DEVICE u32 row_of(u32 position) const { return position * args.bias.rows + head; }

    DEVICE float* part(const Matrix& matrix, u32 position, u32 which) const {
        return row_at(matrix, position) + (which * args.bias.rows + head) * width();
    }

    DEVICE const float* input(u32 position, u32 which) const { return part(args.projections, position, which); }

    DEVICE float score(u32 query, u32 key) const {
        const float product = team.dot(input(query, QUERY), input(key, KEY), width());
        return fmaf(product, factor(), row_at(args.bias, head)[query - key]);
    }

    DEVICE float of_share(u32 query, u32 key) const {
        return team.dot(row_at(args.heads, row_of(query)), input(key, VALUE), width());
    }

    DEVICE float share(u32 query, u32 key, QuerySums sums) const { return expf(score(query, key) - sums.log_sum); }

    DEVICE float of_score(u32 query, u32 key, QuerySums sums) const {
        return share(query, key, sums) * (of_share(query, key) - sums.mean);
    }

    // `to = keep * to + scale * from`. The first term of a sum does not read what `to` held.
    DEVICE void blend(float* to, bool is_first, float keep, float scale, const float* from) const {
        team.for_each(width(), [&](u32 column) {
            to[column] = fmaf(scale, from[column], is_first ? 0.0f : keep * to[column]);
        });
    }
};

// Calls `visit(head, position, its sequence's first position, and the one after its last)`.
template <class Visit>
DEVICE void for_each_head(const Attending& args, Visit visit) {
    for_each_row(args.heads, [&](u32 row, Team team) {
        const u32 position = row / args.bias.rows, sequence = args.sequences[position];
        visit(Head{args, team, row % args.bias.rows}, position, args.starts[sequence], args.starts[sequence + 1]);
    });
}

// A softmax whose scores come one at a time.
struct RunningSoftmax {
    float top = MASKED, sum = 0.0f;
    // What a weighted mean of the earlier terms is multiplied by, and the latest term's share.
    float keep = 0.0f, share = 0.0f;

    DEVICE void add(float score) {
        const float new_top = larger(top, score), earlier = sum * expf(top - new_top), own = expf(score - new_top);
        top = new_top;
        sum = earlier + own;
        keep = earlier / sum;
        share = own / sum;
    }
};

extern "C" __global__ void KERNEL_BOUNDS attend(Attending args) {
    for_each_head(args, [&](const Head& head, u32 query, u32 first, u32) {
        RunningSoftmax softmax;
        for (u32 key = first; key <= query; ++key) {
            softmax.add(head.score(query, key));
            head.blend(row_at(args.heads, head.row_of(query)), key == first, softmax.keep, softmax.share, head.input(key, VALUE));
        }
    });
}

// It also leaves each query's sums for the two kernels below.
extern "C" __global__ void KERNEL_BOUNDS attend_to_queries(Attending args) {
    for_each_head(args, [&](const Head& head, u32 query, u32 first, u32) {
        RunningSoftmax softmax;
        QuerySums sums{0.0f, 0.0f};
        for (u32 key = first; key <= query; ++key) {
            softmax.add(head.score(query, key));
            sums.mean = fmaf(softmax.share, head.of_share(query, key), softmax.keep * sums.mean);
        }
        sums.log_sum = softmax.top + logf(softmax.sum);
        if (head.team.lane == 0) args.sums[head.row_of(query)] = sums;
        for (u32 key = first; key <= query; ++key) {
            const float scale = head.factor() * head.of_score(query, key, sums);
            head.blend(head.part(args.of_projections, query, QUERY), key == first, 1.0f, scale, head.input(key, KEY));
        }
    });
}

extern "C" __global__ void KERNEL_BOUNDS attend_to_keys(Attending args) {
    for_each_head(args, [&](const Head& head, u32 key, u32, u32 end) {
        for (u32 query = key; query < end; ++query) {
            const QuerySums sums = args.sums[head.row_of(query)];
            const float share = head.share(query, key, sums);
            const float scale = head.factor() * share * (head.of_share(query, key) - sums.mean);
            head.blend(head.part(args.of_projections, key, KEY), query == key, 1.0f, scale, head.input(query, QUERY));
            head.blend(head.part(args.of_projections, key, VALUE), query == key, 1.0f, share, row_at(args.heads, head.row_of(query)));
        }
    });
}

// A position's team takes the distance that it is from its sequence's start.
extern "C" __global__ void KERNEL_BOUNDS attend_to_bias(Attending args) {
    for_each_head(args, [&](const Head& head, u32 position, u32 first, u32 end) {
        const u32 distance = position - first;
        float sum = 0.0f;
        for (u32 query = position; query < end; ++query) {
            sum += head.of_score(query, query - distance, args.sums[head.row_of(query)]);
        }
        if (head.team.lane == 0) row_at(args.of_bias, head.row_of(args.sequences[position]))[distance] = sum;
    });
}
