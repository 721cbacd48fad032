// Bugs in calls to cuBLAS, and its results.

#include <cmath>

#include "harness.h"

namespace stand_in {
namespace {

Handle new_blas(Handle stream = main_stream) {
    Handle blas;
    check(cublasCreate_v2(&blas));
    if (stream) check(cublasSetStream_v2(blas, stream));
    return blas;
}

// By default, 2 by 3 times 3 by 2.
struct Gemm {
    Handle blas = new_blas();
    int op_a = OP_N, op_b = OP_N, m = 2, n = 2, k = 3, lda = 2, ldb = 3, ldc = 2;
    float alpha = 1, beta = 0;
    Address a = upload(counting(6)), b = upload(counting(6)), c = uninitialised(4);

    void call() const { check(cublasSgemm_v2(blas, op_a, op_b, m, n, k, &alpha, a, lda, b, ldb, &beta, c, ldc)); }
    void verify() const { expect(download(c, 4) == Floats{10, 13, 28, 40}); }
};

void multiply_after(bool is_buggy, void (*spoil)(Gemm&)) {
    Gemm gemm;
    if (is_buggy) spoil(gemm);
    gemm.call();
    gemm.verify();
}

CASE(gemm_unknown_transpose) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.op_b = 'T'; }); }
CASE(gemm_wrong_transpose) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.op_a = OP_T; }); }
CASE(gemm_short_leading_dimension) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.ldb = 2; }); }
CASE(gemm_long_leading_dimension) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.lda = 3; }); }
CASE(gemm_uninitialised_input) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.b = uninitialised(6); }); }
CASE(gemm_uninitialised_output) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.beta = 1; }); }
CASE(gemm_in_place) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.c = gemm.a + 2 * sizeof(float); }); }
CASE(gemm_without_stream) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.blas = new_blas(0); }); }
CASE(gemm_on_wrong_stream) { multiply_after(is_buggy, [](Gemm& gemm) { gemm.blas = new_blas(new_stream()); }); }

CASE(gemm_captured_without_workspace) {
    Gemm gemm;
    check(cublasSetWorkspace_v2(gemm.blas, uninitialised(256), 1024));
    if (is_buggy) check(cublasSetStream_v2(gemm.blas, main_stream));
    begin_capture();
    gemm.call();
    const Handle graph = end_capture();
    gemm.alpha = 5;
    check(cuGraphLaunch(graph, main_stream));
    gemm.verify();
}

void compare_with_plain_loop(int op_a, int op_b) {
    constexpr int M = 5, N = 3, K = 4, LDA = 6, LDB = 7, LDC = 8;
    const Floats a = counting(LDA * M, -9), b = counting(LDB * K, 20, -3);
    Floats c = counting(LDC * N);
    const Gemm gemm = {new_blas(), op_a, op_b, M, N, K, LDA, LDB, LDC, 2, -1, upload(a), upload(b), upload(c)};
    gemm.call();
    for (int at = 0; at < M * N; ++at) {
        const int row = at % M, column = at / M;
        float sum = 0;
        for (int inner = 0; inner < K; ++inner) {
            sum += a[op_a == OP_N ? inner * LDA + row : row * LDA + inner] *
                   b[op_b == OP_N ? column * LDB + inner : inner * LDB + column];
        }
        c[column * LDC + row] = 2 * sum - c[column * LDC + row];
    }
    expect(download(gemm.c, c.size()) == c);
}

CASE(gemm_transposes) {
    for (const int op_a : {OP_N, OP_T}) {
        for (const int op_b : {OP_N, OP_T}) compare_with_plain_loop(op_a, op_b);
    }
}

CASE(gemm_tf32) {
    const float fine = 1 + std::ldexp(3.0f, -12), coarse = 1 + std::ldexp(1.0f, -10);
    const Gemm gemm = {new_blas(), OP_N, OP_N, 1, 1, 1, 1, 1, 1, 1, 0, upload({fine}), upload({1})};
    gemm.call();
    expect(download(gemm.c, 1)[0] == fine);
    check(cublasSetMathMode(gemm.blas, TF32_MATH));
    gemm.call();
    expect(download(gemm.c, 1)[0] == coarse);
}

}  // namespace
}  // namespace stand_in
