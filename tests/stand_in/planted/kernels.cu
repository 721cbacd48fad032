// Each kernel has one bug, if `is_buggy` is set. Unless it says otherwise, it runs in blocks of 64.

struct Args {
    float* out;
    const float* in;
    unsigned long long count;
    unsigned is_buggy;
};

struct alignas(16) Quad {
    float lanes[4];
};

#define KERNEL extern "C" __global__ void __launch_bounds__(2 * (32 + 32), 2)

extern __shared__ __align__(16) float shared_memory[];

// A kernel may be declared and never defined, and may have a name that libc uses.
extern "C" __global__ void absent(Args args);
extern "C" __global__ void index(Args args);

extern "C" __global__ void index(Args args) {
    const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < args.count + args.is_buggy) args.out[at] = args.in[at] + 1.0f;
}

KERNEL mirror_past_the_end(Args args) {
    shared_memory[threadIdx.x] = args.in[threadIdx.x];
    __syncthreads();
    args.out[threadIdx.x] = shared_memory[63 + args.is_buggy - threadIdx.x];
}

KERNEL mirror_without_barrier(Args args) {
    shared_memory[threadIdx.x] = 0.0f;
    __syncthreads();
    shared_memory[threadIdx.x] = args.in[threadIdx.x];
    if (!args.is_buggy) __syncthreads();
    args.out[threadIdx.x] = shared_memory[63 - threadIdx.x];
}

KERNEL mirror_in_place(Args args) {
    args.out[threadIdx.x] = args.in[threadIdx.x];
    __syncthreads();
    const float value = args.out[63 - threadIdx.x];
    if (!args.is_buggy) __syncthreads();
    args.out[threadIdx.x] = value;
}

KERNEL mirror_after_early_exit(Args args) {
    shared_memory[threadIdx.x] = args.in[threadIdx.x];
    if (args.is_buggy && threadIdx.x == 5) return;
    __syncthreads();
    args.out[threadIdx.x] = shared_memory[63 - threadIdx.x];
}

KERNEL mirror_with_two_barriers(Args args) {
    shared_memory[threadIdx.x] = args.in[threadIdx.x];
    if (args.is_buggy && threadIdx.x >= 32) {
        __syncthreads();
    } else {
        __syncthreads();
    }
    args.out[threadIdx.x] = shared_memory[63 - threadIdx.x];
}

KERNEL mirror_by_shuffle(Args args) {
    const float value = args.in[threadIdx.x ^ 32];
    if (!args.is_buggy || threadIdx.x != 40) args.out[threadIdx.x] = __shfl_xor_sync(0xffffffffu, value, 31);
}

// In two blocks, of which the second to run counts on what the first left in shared memory.
KERNEL mirror_from_leftovers(Args args) {
    unsigned* arrivals = reinterpret_cast<unsigned*>(args.out) + 64;
    if (!args.is_buggy || atomicAdd(arrivals, 1u) < 64) shared_memory[threadIdx.x] = args.in[threadIdx.x];
    __syncthreads();
    const float value = shared_memory[63 - threadIdx.x];
    if (threadIdx.x % 2 == blockIdx.x) args.out[threadIdx.x] = value;
}

// All read one word, and the last of them overwrites it, so no single reader gives the race away.
KERNEL overwrite_after_many_reads(Args args) {
    unsigned* readers = reinterpret_cast<unsigned*>(shared_memory) + 1;
    if (threadIdx.x == 0) shared_memory[0] = *readers = 0;
    __syncthreads();
    args.out[threadIdx.x] = args.in[63 - threadIdx.x] + shared_memory[0];
    const bool is_last = atomicAdd(readers, 1u) == 63;
    if (!args.is_buggy) __syncthreads();
    if (is_last) shared_memory[0] = 1.0f;
}

// In two blocks. A barrier does not order one block with another.
KERNEL mirror_in_both_blocks(Args args) {
    if (blockIdx.x == 1) __syncthreads();
    if (args.is_buggy || threadIdx.x % 2 == blockIdx.x) args.out[threadIdx.x] = args.in[63 - threadIdx.x];
}

// In two blocks. The second to run reads a word, as the first did, and then overwrites it.
KERNEL overwrite_after_other_block(Args args) {
    const float zero = args.out[65];
    if (threadIdx.x % 2 == blockIdx.x) args.out[threadIdx.x] = args.in[63 - threadIdx.x] + zero;
    __syncthreads();
    if (atomicAdd(reinterpret_cast<unsigned*>(args.out) + 64, 1u) == 127) args.out[args.is_buggy ? 65 : 66] = 1.0f;
}

KERNEL count_threads(Args args) {
    unsigned long long* count = reinterpret_cast<unsigned long long*>(args.out);
    if (args.is_buggy && threadIdx.x == 9) {
        *count += 1;
    } else {
        atomicAdd(count, 1ull);
    }
}

// In one thread.
KERNEL copy_quad(Args args) {
    *reinterpret_cast<Quad*>(args.out) = *reinterpret_cast<const Quad*>(args.in + (args.is_buggy ? 2 : 4));
}

KERNEL exponentiate(Args args) { args.out[threadIdx.x] = expf(args.in[threadIdx.x]); }
