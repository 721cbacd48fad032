// Matrices in shared memory, and a block's products of them. The host lays them out.

extern __shared__ __align__(16) float shared_memory[];

using Quad = Pack<4>;

// Read afresh in each phase. Otherwise every phase's addresses are worked out before the loop over
// tiles, and kept in more registers than there are.
DEVICE int thread_in_block() {
#ifdef __CUDA_ARCH__
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    __builtin_assume(thread < THREADS);
    return thread;
#else
    return threadIdx.x;
#endif
}

// Rows are padded with zeros to whole quads. An odd number of quads from one row to the next keeps
// neighbouring rows in different banks.
template <int AT, int HEIGHT, int WIDTH, int PITCH>
struct Shared {
    static constexpr int ROWS = HEIGHT, COLUMNS = WIDTH, QUADS = (WIDTH + 3) / 4;

    static DEVICE float* row(int row) { return shared_memory + AT + row * PITCH; }
    static DEVICE Quad& quad(int at_row, int column) { return pack_at<4>(row(at_row) + column); }
};

// A thread takes as many rows of a result, a quad wide, as leave no thread idle.
template <int QUADS>
constexpr int ROWS_PER_THREAD = QUADS >= 4 * THREADS ? 4 : QUADS >= 2 * THREADS ? 2 : 1;

DEVICE void add_scaled(Quad& sum, float factor, const Quad& term) {
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) sum[lane] = fmaf(factor, term[lane], sum[lane]);
}

// Calls `finish(row, column, quad)` for each quad of Left × Right.
template <class Left, class Right, class Finish>
DEVICE void multiply(Finish finish) {
    constexpr int HEIGHT = ROWS_PER_THREAD<Left::ROWS * Right::QUADS>, BANDS = Left::ROWS / HEIGHT;
    static_assert(Left::ROWS % 4 == 0 && Right::ROWS == 4 * Left::QUADS, "the host pads both");
#pragma unroll 1
    for (int work = thread_in_block(); work < BANDS * Right::QUADS; work += THREADS) {
        const int band = work / Right::QUADS, column = work % Right::QUADS * 4;
        Quad sums[HEIGHT] = {};
#pragma unroll 2
        for (int inner = 0; inner < Right::ROWS; inner += 4) {
            Quad right[4];
#pragma unroll
            for (int lane = 0; lane < 4; ++lane) right[lane] = Right::quad(inner + lane, column);
#pragma unroll
            for (int row = 0; row < HEIGHT; ++row) {
                const Quad left = Left::quad(band + row * BANDS, inner);
#pragma unroll
                for (int lane = 0; lane < 4; ++lane) add_scaled(sums[row], left[lane], right[lane]);
            }
        }
#pragma unroll
        for (int row = 0; row < HEIGHT; ++row) finish(band + row * BANDS, column, sums[row]);
    }
}

// Adds OutputGradientsᵀ × Inputs to Gradients, and the column sums of OutputGradients to BiasGradients.
// Each float has one owner, who adds the samples in order.
template <class OutputGradients, class Inputs, class Gradients, class BiasGradients>
DEVICE void add_outer_products() {
    // A row more per thread saves more loads here than the idle half of the threads would have made.
    constexpr int HEIGHT = ROWS_PER_THREAD<2 * Gradients::ROWS * Inputs::QUADS>;
#pragma unroll 1
    for (int work = thread_in_block(); work < Gradients::ROWS / HEIGHT * Inputs::QUADS; work += THREADS) {
        const int first = work / Inputs::QUADS * HEIGHT, column = work % Inputs::QUADS * 4;
        Quad sums[HEIGHT] = {};
        float biases[HEIGHT] = {};
#pragma unroll 4
        for (int sample = 0; sample < OutputGradients::ROWS; ++sample) {
            const Pack<HEIGHT> output_gradients = pack_at<HEIGHT>(OutputGradients::row(sample) + first);
            const Quad inputs = Inputs::quad(sample, column);
#pragma unroll
            for (int row = 0; row < HEIGHT; ++row) {
                add_scaled(sums[row], output_gradients[row], inputs);
                biases[row] += output_gradients[row];
            }
        }
#pragma unroll
        for (int row = 0; row < HEIGHT; ++row) {
            add_scaled(sums[row], 1.0f, Gradients::quad(first + row, column));
            Gradients::quad(first + row, column) = sums[row];
            if (BiasGradients::COLUMNS > 0 && column == 0) BiasGradients::row(0)[first + row] += biases[row];
        }
    }
}

// Shares the cells of a ROWS × COLUMNS grid among the block's threads, neighbours to neighbours.
template <int ROWS, int COLUMNS, class Visit>
DEVICE void for_each_cell(Visit visit) {
    if constexpr (COLUMNS > 0) {
        const u32 thread = thread_in_block();
#pragma unroll 4
        for (u32 first = 0; first < ROWS * COLUMNS; first += THREADS) {
            const u32 at = first + thread;
            if (at < ROWS * COLUMNS) visit(at / COLUMNS, at % COLUMNS);
        }
    }
}
