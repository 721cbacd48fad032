// Pooling by running sums, as in `src/cpu/pool.rs`. A thread takes one column of one history.

// One number for the mean, and then one for each decay.
struct PerGate {
    float of[1 + MAX_DECAYS];
};

DEVICE PerGate gates_at(const Histories& histories, u32 column) {
    PerGate gates;
#pragma unroll
    for (u32 gate = 0; gate <= MAX_DECAYS; ++gate) {
        gates.of[gate] = gate < histories.gates.rows ? row_at(histories.gates, gate)[column] : 0.0f;
    }
    return gates;
}

// Calls `visit(query, sums)` for each target of the run, with what the gates are multiplied by.
template <class Visit>
DEVICE void for_each_target(const Histories& histories, const Run& run, u32 column, Visit visit) {
    const auto value_of = [&](u32 entry) { return row_at(histories.rows, histories.entries[entry])[column]; };
    float total = 0.0f;
#pragma unroll 8
    for (u32 entry = run.first_target; entry < run.end; ++entry) {
        total = fmaf(histories.weights[entry], value_of(entry), total);
    }
    PerGate sums = {};
    for (u32 entry = run.start; entry < run.targets_end; ++entry) {
        const float value = value_of(entry);
        if (entry >= run.first_target) {
            const u32 query = run.first_query + entry - run.first_target;
            sums.of[0] = histories.mean_factors[query] * fmaf(-histories.weights[entry], value, total);
            visit(query, sums);
        }
#pragma unroll
        for (int at = 0; at < MAX_DECAYS; ++at) {
            const float decay = histories.decays[at];
            sums.of[1 + at] = fmaf(1.0f - decay, value, decay * sums.of[1 + at]);
        }
    }
}

extern "C" __global__ void KERNEL_BOUNDS pool(Pooling args) {
    for_each_cell(args.histories.run_count, args.pooled.columns, [&](u32 nth, u32 column) {
        const Run run = args.histories.runs[nth];
        const PerGate gates = gates_at(args.histories, column);
        for_each_target(args.histories, run, column, [&](u32 query, const PerGate& sums) {
            float pooled = 0.0f;
#pragma unroll
            for (int gate = 0; gate <= MAX_DECAYS; ++gate) pooled = fmaf(gates.of[gate], sums.of[gate], pooled);
            row_at(args.pooled, query)[column] = pooled;
        });
    });
}

// Writes a gradient for each entry of each run, and each run's part of the gates' gradients.
extern "C" __global__ void KERNEL_BOUNDS pool_backward(PoolingBack args) {
    const Histories& histories = args.histories;
    for_each_cell(histories.run_count, args.gradient.columns, [&](u32 nth, u32 column) {
        const Run run = histories.runs[nth];
        PerGate of_gates = {};
        float of_total = 0.0f;
        for_each_target(histories, run, column, [&](u32 query, const PerGate& sums) {
            const float gradient = row_at(args.gradient, query)[column];
            of_total = fmaf(histories.mean_factors[query], gradient, of_total);
#pragma unroll
            for (int gate = 0; gate <= MAX_DECAYS; ++gate) of_gates.of[gate] += gradient * sums.of[gate];
        });
#pragma unroll
        for (u32 gate = 0; gate <= MAX_DECAYS; ++gate) {
            const u64 row = u64(nth) * histories.gates.rows + gate;
            if (gate < histories.gates.rows) row_at(args.of_gates, row)[column] = of_gates.of[gate];
        }

        // The same kind of sums, of the later targets' gradients, run backward in time.
        const PerGate gates = gates_at(histories, column);
        float later[MAX_DECAYS] = {};
        for (u32 entry = run.end; entry-- > run.start;) {
            const bool is_in_mean = entry >= run.first_target, is_target = is_in_mean && entry < run.targets_end;
            const u32 query = run.first_query + entry - run.first_target;
            const float gradient = is_target ? row_at(args.gradient, query)[column] : 0.0f;
            const float of_others = is_target ? fmaf(-histories.mean_factors[query], gradient, of_total) : of_total;
            float of_entry = is_in_mean ? gates.of[0] * histories.weights[entry] * of_others : 0.0f;
#pragma unroll
            for (int at = 0; at < MAX_DECAYS; ++at) {
                const float decay = histories.decays[at];
                of_entry = fmaf((1.0f - decay) * gates.of[1 + at], later[at], of_entry);
                later[at] = fmaf(decay, later[at], gradient);
            }
            row_at(args.of_entries, run.first_gradient + entry - run.start)[column] = of_entry;
        }
    });
}
