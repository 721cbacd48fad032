// The end of a step: one optimizer update for each touched row of the three tables.

template <int N>
struct alignas(N > 1 ? 16 : 8) SumPack {
    i64 lanes[N];
};

// Updates pack number `at` of a table's sums.
template <int TABLE, int WIDTH, int N>
DEVICE void update_pack(const Step& step, const Rule rule, u64 at, bool has_diverged) {
    const Sums& sums = step.sums[TABLE];
    const u32 slot = sums.slots[at / (WIDTH / N)], column = u32(at % (WIDTH / N)) * N;
    SumPack<N>& stored = reinterpret_cast<SumPack<N>*>(sums.values)[at];
    const SumPack<N> sum = stored;
    stored = {};
    if (TABLE != DENSE && column == 0) sums.places[slot] = 0;
    if (has_diverged) return;

    float* row = row_at(step.tables[TABLE], slot) + column;
    Pack<N> weights = pack_at<N>(row), first = {}, second = {};
    if (rule.method != SGD) first = pack_at<N>(row + WIDTH);
    if (rule.method == ADAM) second = pack_at<N>(row + 2 * WIDTH);
    const float unit = 1.0f / step.fixed_scale;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        optimize(rule, __ll2float_rn(sum.lanes[lane]) * unit, weights[lane], first[lane], second[lane]);
    }
    pack_at<N>(row) = weights;
    if (rule.method != SGD) pack_at<N>(row + WIDTH) = first;
    if (rule.method == ADAM) pack_at<N>(row + 2 * WIDTH) = second;
}

// The tables lie end to end in the grid, so that a small batch's are updated side by side.
DEVICE void update_tables(const Step& step, const Rules& rules) {
    Progress& progress = *step.progress;
    const bool has_diverged = progress.diverged_at != 0;
    const u64 users_end = u64(progress.touched[USERS]) * (ROW_WIDTH / VECTOR);
    const u64 items_end = users_end + u64(progress.touched[ITEMS]) * (ROW_WIDTH / VECTOR);
    for (u64 at = grid_thread(); at < items_end + DENSE_ROWS * (DENSE_ROW_WIDTH / 4); at += grid_threads()) {
        if (at < users_end) {
            update_pack<USERS, ROW_WIDTH, VECTOR>(step, rules.of[USERS], at, has_diverged);
        } else if (at < items_end) {
            update_pack<ITEMS, ROW_WIDTH, VECTOR>(step, rules.of[ITEMS], at - users_end, has_diverged);
        } else {
            update_pack<DENSE, DENSE_ROW_WIDTH, 4>(step, rules.of[DENSE], at - items_end, has_diverged);
        }
    }
    if (grid_thread() == 0) {
        progress.loss += double(progress.step_loss) / double(step.fixed_scale);
        progress.step_loss = 0;
    }
}

extern "C" __global__ void KERNEL_BOUNDS update_rows(Update args) { update_tables(args.step, args.rules); }

extern "C" __global__ void KERNEL_BOUNDS update_as_planned(Step step) { update_tables(step, step.plan->rules); }
