// How the operations share a matrix among threads, and how they add to the loss. No sum uses an
// atomic, so each has a fixed order, and runs repeat bit for bit.

extern __shared__ __align__(16) float shared_memory[];

DEVICE float* row_at(const Matrix& matrix, u64 row) { return matrix.values + row * matrix.columns; }

DEVICE bool is_finite(float value) { return fabsf(value) <= 3.4028234e38f; }

DEVICE float larger(float first, float second) { return first < second ? second : first; }

// Calls `visit(row, column)` once for each cell.
template <class Visit>
DEVICE void for_each_cell(u32 rows, u32 columns, Visit visit) {
    for (u64 at = grid_thread(); at < u64(rows) * columns; at += grid_threads()) {
        visit(u32(at / columns), u32(at % columns));
    }
}

// The threads that share a row: a warp, or for a long row a block. All of them must call `reduce`.
struct Team {
    u32 size, lane;

    DEVICE bool owns(u32 column) const { return (column & (size - 1)) == lane; }

    template <class Visit>
    DEVICE void for_each(u32 columns, Visit visit) const {
#pragma unroll 4
        for (u32 column = lane; column < columns; column += size) visit(column);
    }

    template <class Combine>
    DEVICE float reduce(float value, Combine combine) const {
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
        }
        if (size == WARP) return value;
        __syncthreads();
        if (lane % WARP == 0) shared_memory[lane / WARP] = value;
        __syncthreads();
        value = shared_memory[0];
#pragma unroll
        for (int warp = 1; warp < THREADS / WARP; ++warp) value = combine(value, shared_memory[warp]);
        return value;
    }

    DEVICE float sum(float value) const {
        return reduce(value, [](float first, float second) { return first + second; });
    }

    DEVICE float dot(const float* first, const float* second, u32 columns) const {
        float own = 0.0f;
        for_each(columns, [&](u32 column) { own = fmaf(first[column], second[column], own); });
        return sum(own);
    }
};

// Calls `visit(row, team)` in each thread of the row's team.
template <class Visit>
DEVICE void for_each_row(const Matrix& matrix, Visit visit) {
    const bool is_long = matrix.columns > LONG_ROW;
    const u32 size = is_long ? THREADS : WARP;
    for (u64 at = grid_thread(); at < u64(matrix.rows) * size; at += grid_threads()) {
        visit(u32(is_long ? at / THREADS : at / WARP), Team{size, u32(at) & (size - 1)});
    }
}

// Each warp of the grid has a sum of its own, and the host adds them up.
DEVICE void add_to_loss(const Progress& progress, const Team& team, float loss) {
    if (team.lane != 0) return;
    progress.losses[grid_thread() / WARP] += double(loss);
    if (!is_finite(loss)) atomicCAS(&progress.divergence->of_loss, 0ull, progress.step);
}
