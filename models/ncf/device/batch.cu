// The start of a step: a batch that the host sampled, or one sampled here, claims its rows.

extern "C" __global__ void KERNEL_BOUNDS claim_rows(Step step) {
    for (u64 at = grid_thread(); at < u64(step.group_count) * GROUP_LEN; at += grid_threads()) {
        claim_place<ITEMS>(step, step.items[at]);
        if (at % GROUP_LEN == 0) claim_place<USERS>(step, step.groups[at / GROUP_LEN].user);
    }
}

// The rest follows `src/sample` bit for bit.

DEVICE u64 feistel_round(u64 half, u64 key, u32 bits) {
    const u64 product = (half ^ key) * GOLDEN_GAMMA;
    return (product ^ product >> 29) * 0xBF58476D1CE4E5B9ull >> (64 - bits);
}

DEVICE u64 shuffled(const Draws& draws, u64 position) {
    do {
        u64 high = position >> draws.low_bits, low = position & ((1ull << draws.low_bits) - 1);
#pragma unroll
        for (u32 round = 0; round < sizeof(draws.keys) / sizeof(u64); round += 2) {
            high ^= feistel_round(low, draws.keys[round], draws.high_bits);
            low ^= feistel_round(high, draws.keys[round + 1], draws.low_bits);
        }
        position = high << draws.low_bits | low;
    } while (position >= draws.len);
    return position;
}

// `seen` is ascending, and leaves at least one item of the catalogue out.
DEVICE u32 draw_negative(const Draws& draws, u64 number, const u32* seen, u32 seen_count, u32 catalogue) {
    for (u32 retry = 0; retry < draws.max_retries; ++retry) {
        const u32 item = stream_below(draws.negatives, number << 5 | retry, catalogue);
        const u32 at = partition_point(seen_count, [&](u32 at) { return seen[at] < item; });
        if (at == seen_count || seen[at] != item) return item;
    }
    const u32 rank = stream_below(draws.negatives, number << 5 | (draws.max_retries + 1), catalogue - seen_count);
    return rank + partition_point(seen_count, [&](u32 at) { return seen[at] - at <= rank; });
}

// Takes the next plan, so that one graph serves every step.
extern "C" __global__ void KERNEL_BOUNDS sample_batch(Sampling args) {
    const Step& step = args.step;
    const Interactions& data = args.interactions;
    const Plan& plan = args.plans[step.progress->steps];
    if (blockIdx.x == 0 && threadIdx.x < sizeof(Plan) / sizeof(u32)) {
        reinterpret_cast<u32*>(step.plan)[threadIdx.x] = reinterpret_cast<const u32*>(&plan)[threadIdx.x];
    }
    for (u64 at = grid_thread(); at < u64(step.group_count) * GROUP_LEN; at += grid_threads()) {
        const u32 group = u32(at) / GROUP_LEN, member = u32(at) % GROUP_LEN;
        const u64 serial = shuffled(plan.draws, plan.first_position + group);
        const u32 user = data.owners[serial];
        const u64 first = data.offsets[user];
        const u32 seen_count = u32(data.offsets[user + 1] - first);
        const bool has_negatives = seen_count < data.catalogue;
        const u64 number = serial * (GROUP_LEN - 1) + member - 1;
        const u32 item = member > 0 && has_negatives
                             ? draw_negative(plan.draws, number, data.items + first, seen_count, data.catalogue)
                             : data.items[serial];
        step.items[at] = item;
        claim_place<ITEMS>(step, item);
        if (member == 0) {
            step.groups[group] = {serial, user, has_negatives ? u32(GROUP_LEN) : 1u};
            claim_place<USERS>(step, user);
        }
    }
}

extern "C" __global__ void KERNEL_BOUNDS find_owners(Interactions data) {
    for (u64 serial = grid_thread(); serial < data.offsets[data.users]; serial += grid_threads()) {
        data.owners[serial] = partition_point(data.users, [&](u32 user) { return data.offsets[user + 1] <= serial; });
    }
}
