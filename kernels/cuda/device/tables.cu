// Kernels that are the same for every model: moving rows in and out of a table or a cache, applying
// the ranks' gradients, and ranking.

// Calls `visit(slot, column, value)` for each float of the listed rows.
template <class Visit>
DEVICE void for_each_value(const RowList& list, Visit visit) {
    for (u64 at = grid_thread(); at < u64(list.count) * list.columns; at += grid_threads()) {
        visit(list.slots[at / list.columns], list.first_column + u32(at % list.columns), list.values[at]);
    }
}

extern "C" __global__ void KERNEL_BOUNDS read_rows(RowList list) {
    for_each_value(list, [&](u32 slot, u32 column, float& value) { value = row_at(list.table, slot)[column]; });
}

// Hands out what cached rows have gained since they were last synced, and marks that as synced.
extern "C" __global__ void KERNEL_BOUNDS take_changes(RowList list) {
    for_each_value(list, [&](u32 slot, u32 column, float& change) {
        const float weight = row_at(list.table, slot)[column];
        float& synced = row_at(list.synced, slot)[column];
        change = weight - synced;
        synced = weight;
    });
}

// Takes in fetched rows with their optimizer state.
extern "C" __global__ void KERNEL_BOUNDS admit_rows(RowList list) {
    for_each_value(list, [&](u32 slot, u32 column, float fetched) {
        row_at(list.table, slot)[column] = fetched;
        if (column < list.synced.stride) row_at(list.synced, slot)[column] = fetched;
    });
}

// Takes in fetched weights, and keeps the unsent changes on top of them.
extern "C" __global__ void KERNEL_BOUNDS renew_rows(RowList list) {
    for_each_value(list, [&](u32 slot, u32 column, float fetched) {
        float &weight = row_at(list.table, slot)[column], &synced = row_at(list.synced, slot)[column];
        weight = fetched + (weight - synced);
        synced = fetched;
    });
}

// The first of a slot's terms sums them all, and updates the row.
extern "C" __global__ void KERNEL_BOUNDS apply_gradients(Applying args) {
    const u64 width = args.gradients.stride;
    for (u64 at = grid_thread(); at < args.count * width; at += grid_threads()) {
        const u64 start = at / width, column = at % width;
        const u32 slot = args.terms[start].slot;
        if (start > 0 && args.terms[start - 1].slot == slot) continue;
        const auto sum = [&](u64 of_column) {
            float total = 0.0f;
            for (u64 term = start; term < args.count && args.terms[term].slot == slot; ++term) {
                total += row_at(args.gradients, args.terms[term].row)[of_column];
            }
            return total;
        };
        float* cell = row_at(args.table, slot) + column;
        if (args.rule.method != ROWWISE_ADAGRAD) {
            optimized(args.rule, sum(column), cell, width).store(args.rule, cell, width);
        } else if (column == 0) {
            optimize_row(args.rule, cell, u32(width), sum);
        }
    }
}

// A warp ranks the first of a list's logits. Ties and NaN count against it.
extern "C" __global__ void KERNEL_BOUNDS rank_first(Ranking args) {
    for (u64 at = grid_thread(); at < u64(args.count) * WARP; at += grid_threads()) {
        const Candidates list = args.lists[at / WARP];
        const float* logits = args.logits + list.first;
        const float own = logits[0];
        u32 ahead = 0;
        for (u32 other = 1 + at % WARP; other < list.count; other += WARP) ahead += !(logits[other] < own);
        ahead = sum_over_lanes<WARP>(ahead);
        if (at % WARP == 0) args.ranks[at / WARP] = own == own ? ahead : ~0u;
    }
}
