// The tower on one tile, in shared memory. `Layer<-1>` is the user's half of the first layer, which
// is computed once for a group, and `Layer<0>` the item's half. On the way back, each activation is
// replaced by its gradient.

template <int L>
DEVICE void load_layers(const Step& step) {
    if constexpr (LAYERS > 0 && L < LAYERS) {
        using This = Layer<L>;
        for_each_cell<This::Output::COLUMNS, This::Input::COLUMNS>([&](int output, int input) {
            const float weight = dense_weight(step, This::WEIGHTS_AT + output * This::WEIGHTS_PITCH + input);
            This::Weights::row(output)[input] = This::Transposed::row(input)[output] = weight;
        });
        for_each_cell<1, This::Bias::COLUMNS>(
            [&](int, int output) { This::Bias::row(0)[output] = dense_weight(step, This::BIAS_AT + output); });
        load_layers<L + 1>(step);
    }
}

template <int L>
DEVICE void hand_in_layers(const Step& step, int samples) {
    if constexpr (LAYERS > 0 && L < LAYERS) {
        using This = Layer<L>;
        for_each_cell<This::Output::COLUMNS, This::Input::COLUMNS>([&](int output, int input) {
            const int at = This::WEIGHTS_AT + output * This::WEIGHTS_PITCH + input;
            add_to_dense(step, at, This::Gradients::row(output)[input], samples);
        });
        for_each_cell<1, This::Bias::COLUMNS>([&](int, int output) {
            add_to_dense(step, This::BIAS_AT + output, This::BiasGradients::row(0)[output], samples);
        });
        hand_in_layers<L + 1>(step, samples);
    }
}

// Ends with a barrier, if there are layers.
template <int L, class Space>
DEVICE void forward_layers(const Space& space) {
    if constexpr (LAYERS > 0 && L < LAYERS) {
        using This = Layer<L>;
        multiply<typename This::Input, typename This::Transposed>([&](int row, int column, Quad sums) {
            if constexpr (This::Bias::COLUMNS > 0) add_scaled(sums, 1.0f, This::Bias::quad(0, column));
            if constexpr (L == 0) add_scaled(sums, 1.0f, Layer<L - 1>::Output::quad(space.group_of(row), column));
            if constexpr (L >= 0) {
                const Mask mask = L + 1 < LAYERS ? sample_mask(space, row, L + 1) : Mask{};
#pragma unroll
                for (int lane = 0; lane < 4; ++lane) sums[lane] = mask.apply(relu(sums[lane]), column + lane);
            }
            This::Output::quad(row, column) = sums;
        });
        __syncthreads();
        forward_layers<L + 1>(space);
    }
}

template <class This>
DEVICE void add_layer_gradients() {
    add_outer_products<typename This::Output, typename This::Input, typename This::Gradients,
                       typename This::BiasGradients>();
}

template <class Half>
DEVICE void backward_to_rows() {
    multiply<typename Half::Output, typename Half::Weights>(
        [&](int row, int column, Quad sums) { Half::Input::quad(row, column) = sums; });
}

template <class Users, class Items, class Space>
DEVICE void backward_first_layer(const Space& space) {
    for_each_cell<TILE_GROUPS, Users::Output::QUADS>([&](int group, int quad) {
        Quad sum = {};
        for (int at = max(space.start_of(group), 0); at < min(space.start_of(group + 1), TILE); ++at) {
            add_scaled(sum, 1.0f, Items::Output::quad(at, 4 * quad));
        }
        Users::Output::quad(group, 4 * quad) = sum;
    });
    add_layer_gradients<Items>();
    __syncthreads();
    add_layer_gradients<Users>();
    backward_to_rows<Items>();
    __syncthreads();
    backward_to_rows<Users>();
}

// Starts from the gradients of layer L's output. Ends with a barrier, if there are layers.
template <int L, class Space>
DEVICE void backward_layers(const Space& space) {
    if constexpr (L == 0) {
        backward_first_layer<Layer<L - 1>, Layer<L>>(space);
        __syncthreads();
    } else if constexpr (L > 0) {
        using This = Layer<L>;
        add_layer_gradients<This>();
        __syncthreads();
        multiply<typename This::Output, typename This::Weights>([&](int row, int column, Quad sums) {
            // An input that is above zero was neither clipped nor dropped.
            const Quad inputs = This::Input::quad(row, column);
#pragma unroll
            for (int lane = 0; lane < 4; ++lane) {
                sums[lane] = inputs[lane] > 0.0f ? sums[lane] * space.penalties.dropout.scale : 0.0f;
            }
            This::Input::quad(row, column) = sums;
        });
        __syncthreads();
        backward_layers<L - 1>(space);
    }
}
