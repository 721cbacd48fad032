// The host's counter-based randomness, bit for bit: core's `Stream`, and the kernels' `Dropout`.

constexpr u64 GOLDEN_GAMMA = 0x9E3779B97F4A7C15ull;

DEVICE u64 mix(u64 bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

DEVICE u64 stream_bits(u64 stream, u64 position) { return mix(stream + (position + 1) * GOLDEN_GAMMA); }

DEVICE u64 stream_fork(u64 stream, u64 label) {
    return mix(stream_bits(stream, label) ^ (stream << 32 | stream >> 32));
}

DEVICE u32 stream_below(u64 stream, u64 position, u32 bound) {
    return u32(__umul64hi(stream_bits(stream, position), u64(bound)));
}

// The dropout of one vector that enters a layer.
struct Mask {
    u32 seed, dropped_below;
    float scale;

    DEVICE float apply(float value, int column) const {
        if (dropped_below == 0) return value;
        u32 bits = seed + u32(column) * 0x9E3779B9u;
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
        return (bits ^ (bits >> 16)) < dropped_below ? 0.0f : value * scale;
    }
};

// For an input that all the samples of a group share.
constexpr u64 GROUP_SITE = ~0ull;

DEVICE u64 sample_site(int member, int layer) { return u64(member) << 32 | u64(layer); }

DEVICE Mask mask_at(const Dropout& dropout, u64 serial, u64 site) {
    if (dropout.dropped_below == 0) return {0, 0, 1.0f};
    const u32 seed = u32(stream_bits(stream_fork(dropout.stream, serial), site));
    return {seed, dropout.dropped_below, dropout.scale};
}
