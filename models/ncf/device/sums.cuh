// Gradients are summed as 64-bit fixed-point numbers. Integer addition is associative, so atomics
// give the same bits in any order, and repeated rows need no sort.
//
// A step first claims a place among the sums for each distinct row. Its update empties the places.

DEVICE void report_divergence(const Step& step) {
    atomicCAS(&step.progress->diverged_at, 0ull, step.plan->number);
}

// `value` is a sum over at most `samples` samples. The limit keeps the total from overflowing.
DEVICE void add_to_sum(const Step& step, u64* sum, float value, int samples) {
    if (!(fabsf(value) <= float(MAX_GRADIENT) * float(samples))) {
        report_divergence(step);
    } else if (value != 0.0f) {
        atomicAdd(sum, u64(__float2ll_rn(value * step.fixed_scale)));
    }
}

DEVICE void add_to_dense(const Step& step, int at, float value, int samples) {
    add_to_sum(step, step.sums[DENSE].values + at, value, samples);
}

// The whole warp must call it. Losses are never negative, so an overflow shows in the top bit.
DEVICE void add_to_loss(const Step& step, float loss) {
    const float scaled = sum_over_lanes<WARP>(loss) * step.fixed_scale;
    if (threadIdx.x % WARP != 0 || scaled == 0.0f) return;
    if (scaled < float(1ull << 62)) {
        const u64 term = u64(__float2ll_rn(scaled));
        if ((atomicAdd(&step.progress->step_loss, term) + term) >> 63 == 0) return;
    }
    report_divergence(step);
}

template <int TABLE>
DEVICE void claim_place(const Step& step, u32 slot) {
    const Sums& sums = step.sums[TABLE];
    if (atomicCAS(sums.places + slot, 0u, ~0u) != 0) return;
    const u32 place = atomicAdd(&step.progress->claimed[TABLE], 1u);
    sums.slots[place] = slot;
    atomicExch(sums.places + slot, place + 1);
}

template <int TABLE>
DEVICE u32 place_of(const Step& step, u32 slot) {
    return step.sums[TABLE].places[slot] - 1;
}

// Called by one kernel between the claims and the update, neither of which can reset what it reads.
DEVICE void close_claims(const Step& step) {
    if (grid_thread() != 0) return;
    Progress& progress = *step.progress;
    for (int table = USERS; table <= ITEMS; ++table) {
        progress.touched[table] = progress.claimed[table];
        progress.claimed[table] = 0;
    }
    progress.steps += 1;
}
