// What comes between the cuBLAS products of a wide tower. The host takes a batch through these in
// chunks of whole groups, few enough that a chunk's floats can be counted in an int.

struct Wide : Span {
    const Chunk& chunk;
    Penalties penalties;

    DEVICE explicit Wide(const Chunk& chunk)
        : Span{0, int(chunk.step.group_count) * GROUP_LEN}, chunk(chunk), penalties(chunk.step.plan->penalties) {}

    DEVICE const Group& group(int group) const { return chunk.step.groups[group]; }
    DEVICE float logit_gradient(int sample) const { return chunk.logit_gradients[sample]; }
    DEVICE const float* head() const { return chunk.head; }

    DEVICE Sample sample(int sample) const {
        return {row<USERS>(group_of(sample)), row<ITEMS>(sample), chunk.top + sample * (HEAD_INPUTS - FACTORS)};
    }

    template <int TABLE>
    DEVICE int entries() const {
        return TABLE == USERS ? groups() : samples;
    }

    template <int TABLE>
    DEVICE u32 slot(int entry) const {
        return TABLE == USERS ? group(entry).user : chunk.step.items[entry];
    }

    template <int TABLE>
    DEVICE float* row(int entry) const {
        return row_at(chunk.step.tables[TABLE], slot<TABLE>(entry));
    }

    template <int TABLE>
    DEVICE u32 place(int entry) const {
        return place_of<TABLE>(chunk.step, slot<TABLE>(entry));
    }

    template <int TABLE>
    DEVICE float* input(int entry) const {
        return chunk.inputs[TABLE] + entry * HALF;
    }

    // A strip is a run of groups that one thread sums a column over.
    DEVICE int strips() const { return (groups() + chunk.strip_groups - 1) / chunk.strip_groups; }
    DEVICE int strip_start(int strip) const { return min(strip * chunk.strip_groups, groups()); }
};

// Shares the cells of a grid among all threads, neighbours to neighbours.
template <class Visit>
DEVICE void for_each_cell(int rows, int columns, Visit visit) {
    for (u32 at = u32(grid_thread()); at < u32(rows * columns); at += u32(grid_threads())) {
        visit(int(at / u32(columns)), int(at % u32(columns)));
    }
}

// Copies the dense weights out of their table's rows, since cuBLAS needs each matrix in one piece.
extern "C" __global__ void KERNEL_BOUNDS flatten_dense(Flattening args) {
    if (args.is_training) close_claims(args.step);
    for_each_cell(1, DENSE_LEN, [&](int, int at) { args.flat[at] = dense_weight(args.step, at); });
    for_each_cell(1, HEAD_INPUTS + 1, [&](int, int input) { args.head[input] = head_weight(args.step, input); });
}

// Here `flat` has the gradients that cuBLAS summed.
extern "C" __global__ void KERNEL_BOUNDS add_dense_gradients(Flattening args) {
    const int samples = int(args.step.group_count) * GROUP_LEN;
    for_each_cell(1, DENSE_LEN, [&](int, int at) { add_to_dense(args.step, at, args.flat[at], samples); });
}

template <int TABLE>
DEVICE void gather(const Wide& wide) {
    for_each_cell(wide.entries<TABLE>(), HALF / VECTOR, [&](int entry, int pack) {
        const int column = pack * VECTOR;
        const Mask mask = input_mask<TABLE>(wide, entry);
        Pack<VECTOR> weights = pack_at<VECTOR>(wide.row<TABLE>(entry) + FACTORS + column);
#pragma unroll
        for (int lane = 0; lane < VECTOR; ++lane) weights[lane] = mask.apply(weights[lane], column + lane);
        pack_at<VECTOR>(wide.input<TABLE>(entry) + column) = weights;
    });
}

extern "C" __global__ void KERNEL_BOUNDS wide_gather(Chunk chunk) {
    gather<ITEMS>(Wide(chunk));
    gather<USERS>(Wide(chunk));
}

template <int N>
DEVICE void activate(const Activation& args) {
    const Wide wide(args.chunk);
    const int width = args.width, layer = args.layer;
    for_each_cell(wide.samples, width / N, [&](int sample, int pack) {
        const int column = pack * N;
        Pack<N> sums = pack_at<N>(args.outputs + sample * width + column), shared = {};
        if (layer == 0) shared = pack_at<N>(args.user_outputs + wide.group_of(sample) * width + column);
        const Mask mask = layer + 1 < LAYERS ? sample_mask(wide, sample, layer + 1) : Mask{};
#pragma unroll
        for (int lane = 0; lane < N; ++lane) {
            const float bias = args.bias_at < 0 ? 0.0f : args.flat[args.bias_at + column + lane];
            sums[lane] = mask.apply(relu(sums[lane] + bias + shared[lane]), column + lane);
        }
        pack_at<N>(args.outputs + sample * width + column) = sums;
    });
}

// Bias, ReLU and dropout in place; in the first layer, the user's half too.
extern "C" __global__ void KERNEL_BOUNDS wide_activate(Activation args) {
    args.width % 4 == 0 ? activate<4>(args) : activate<1>(args);
}

// Replaces a pack of a sample's activations with their gradients, and returns those.
template <int N>
DEVICE Pack<N> deactivate_pack(const Activation& args, const Wide& wide, int sample, int column) {
    const bool is_top = args.layer + 1 == LAYERS;
    const float factor = is_top ? wide.logit_gradient(sample) : wide.penalties.dropout.scale;
    const int at = sample * args.width + column;
    Pack<N> output_gradients = pack_at<N>(args.outputs + at), input_gradients = {};
    if (!is_top) input_gradients = pack_at<N>(args.input_gradients + at);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        const float input_gradient = is_top ? wide.head()[FACTORS + column + lane] : input_gradients[lane];
        output_gradients[lane] = output_gradients[lane] > 0.0f ? input_gradient * factor : 0.0f;
    }
    return pack_at<N>(args.outputs + at) = output_gradients;
}

template <int N>
DEVICE void deactivate(const Activation& args) {
    const Wide wide(args.chunk);
    for_each_cell(wide.strips(), args.width / N, [&](int strip, int pack) {
        const int column = pack * N, first = wide.strip_start(strip), end = wide.strip_start(strip + 1);
        Pack<N> of_strip = {};
        for (int group = first; group < end; ++group) {
            Pack<N> of_group = {};
#pragma unroll 1
            for (int member = 0; member < GROUP_LEN; ++member) {
                const Pack<N> output_gradients = deactivate_pack<N>(args, wide, group * GROUP_LEN + member, column);
#pragma unroll
                for (int lane = 0; lane < N; ++lane) of_group[lane] += output_gradients[lane];
            }
            if (args.layer == 0) pack_at<N>(args.user_outputs + group * args.width + column) = of_group;
#pragma unroll
            for (int lane = 0; lane < N; ++lane) of_strip[lane] += of_group[lane];
        }
        if (args.bias_at < 0) return;
#pragma unroll
        for (int lane = 0; lane < N; ++lane) {
            add_to_dense(args.chunk.step, args.bias_at + column + lane, of_strip[lane], (end - first) * GROUP_LEN);
        }
    });
}

// The way back through `wide_activate`, with the sums for the bias and for the user's half.
extern "C" __global__ void KERNEL_BOUNDS wide_deactivate(Activation args) {
    args.width % 4 == 0 ? deactivate<4>(args) : deactivate<1>(args);
}

// Calls `finish(sample, logit)` for each sample, which a warp works out together.
template <class Finish>
DEVICE void apply_head(const Wide& wide, Finish finish) {
    for_each_cell(wide.samples, WARP, [&](int sample, int lane) {
        const float logit = wide.sample(sample).logit<WARP>(wide.head());
        if (lane == 0) finish(sample, logit);
    });
}

extern "C" __global__ void KERNEL_BOUNDS wide_logits(Chunk chunk) {
    apply_head(Wide(chunk), [&](int sample, float logit) { chunk.logit_gradients[sample] = logit; });
}

extern "C" __global__ void KERNEL_BOUNDS wide_loss(Chunk chunk) {
    const Wide wide(chunk);
    float loss = 0.0f;
    apply_head(wide, [&](int sample, float logit) { chunk.logit_gradients[sample] = loss_gradient(wide, sample, logit, loss); });
    add_to_loss(chunk.step, loss);
}

extern "C" __global__ void KERNEL_BOUNDS wide_head_gradients(Chunk chunk) {
    const Wide wide(chunk);
    for_each_cell(wide.strips(), HEAD_INPUTS + 1, [&](int strip, int input) {
        if (head_at(input) < 0) return;
        const int first = wide.strip_start(strip) * GROUP_LEN, end = wide.strip_start(strip + 1) * GROUP_LEN;
        float sum = 0.0f;
#pragma unroll 4
        for (int at = first; at < end; ++at) sum = fmaf(wide.logit_gradient(at), wide.sample(at).head_input(input), sum);
        add_to_dense(chunk.step, head_at(input), sum, end - first);
    });
}

extern "C" __global__ void KERNEL_BOUNDS wide_scatter(Chunk chunk) {
    const Wide wide(chunk);
    float penalty = 0.0f;
    for_each_cell(wide.samples, ROW_WIDTH,
                  [&](int sample, int column) { penalty += scatter<ITEMS>(chunk.step, wide, sample, column); });
    for_each_cell(wide.groups(), ROW_WIDTH,
                  [&](int group, int column) { penalty += scatter<USERS>(chunk.step, wide, group, column); });
    add_to_loss(chunk.step, penalty);
}
