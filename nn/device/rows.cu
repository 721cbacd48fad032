// Operations that treat each row, or each cell, on its own.

extern "C" __global__ void KERNEL_BOUNDS gather(Gathering args) {
    for_each_cell(args.to.rows, args.to.columns, [&](u32 row, u32 column) {
        row_at(args.to, row)[column] = row_at(args.from, args.rows[row])[column];
    });
}

extern "C" __global__ void KERNEL_BOUNDS scatter_add(Scattering args) {
    for_each_cell(args.to.rows, args.to.columns, [&](u32 row, u32 column) {
        const u32 start = args.starts[row], end = args.starts[row + 1];
        if (start == end) return;
        float sum = 0.0f;
#pragma unroll 8
        for (u32 term = start; term < end; ++term) sum += row_at(args.from, args.terms[term])[column];
        row_at(args.to, row)[column] += sum;
    });
}

extern "C" __global__ void KERNEL_BOUNDS fill_column(Filling args) {
    for_each_cell(args.matrix.rows, 1, [&](u32 row, u32) { row_at(args.matrix, row)[args.column] = args.value; });
}

extern "C" __global__ void KERNEL_BOUNDS apply_dropout(Dropping args) {
    for_each_row(args.matrix, [&](u32 row, Team team) {
        const Mask mask = mask_at(args.dropout, args.serials[row], GROUP_SITE);
        float* values = row_at(args.matrix, row);
        team.for_each(args.matrix.columns, [&](u32 column) { values[column] = mask.apply(values[column], column); });
    });
}

extern "C" __global__ void KERNEL_BOUNDS normalize(Normalizing args) {
    for_each_row(args.unit, [&](u32 row, Team team) {
        float* values = row_at(args.unit, row);
        const float factor = 1.0f / sqrtf(larger(team.dot(values, values, args.unit.columns), MIN_SQUARED_NORM));
        team.for_each(args.unit.columns, [&](u32 column) { values[column] *= factor; });
        if (team.lane == 0) args.factors[row] = factor;
    });
}

extern "C" __global__ void KERNEL_BOUNDS normalize_backward(NormalizingBack args) {
    for_each_row(args.unit, [&](u32 row, Team team) {
        float *unit = row_at(args.unit, row), *gradient = row_at(args.gradient, row);
        const float along = team.dot(unit, gradient, args.unit.columns), factor = args.factors[row];
        team.for_each(args.unit.columns, [&](u32 column) {
            gradient[column] = factor * fmaf(-along, unit[column], gradient[column]);
        });
    });
}

extern "C" __global__ void KERNEL_BOUNDS penalize(Penalizing args) {
    for_each_row(args.matrix, [&](u32 row, Team team) {
        float *values = row_at(args.matrix, row), *gradient = row_at(args.gradient, row);
        add_to_loss(args.progress, team, 0.5f * args.l2 * team.dot(values, values, args.matrix.columns));
        team.for_each(args.matrix.columns, [&](u32 column) {
            gradient[column] = fmaf(args.l2, values[column], gradient[column]);
        });
    });
}

// Changes nothing once a loss was not finite, and never stores a number that is not.
extern "C" __global__ void KERNEL_BOUNDS update_table(Updating args) {
    Divergence& divergence = *args.progress.divergence;
    if (divergence.of_loss != 0) return;
    const u32 width = args.gradients.columns;
    if (args.rule.method == ROWWISE_ADAGRAD) {
        for_each_cell(args.gradients.rows, 1, [&](u32 row, u32) {
            const auto sum = [&](u32 column) { return row_at(args.gradients, row)[column]; };
            if (!optimize_row(args.rule, row_at(args.table, args.slots[row]), width, sum)) {
                atomicCAS(&divergence.of_update, 0ull, args.progress.step);
            }
        });
        return;
    }
    for_each_cell(args.gradients.rows, width, [&](u32 row, u32 column) {
        float* cell = row_at(args.table, args.slots[row]) + column;
        const Parameter next = optimized(args.rule, row_at(args.gradients, row)[column], cell, width);
        if (is_finite(next.weight) && is_finite(next.first) && is_finite(next.second)) {
            next.store(args.rule, cell, width);
        } else {
            atomicCAS(&divergence.of_update, 0ull, args.progress.step);
        }
    });
}
