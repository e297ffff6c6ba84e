"""The tutorials' kernels, which `examples/` explains. A test holds the two copies to the same CUDA."""

import tilewright as tw
import tilewright.language as T


@tw.jit
def softmax(X, threads=256):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float16)
    Y = T.empty((M, N), T.float16)

    with T.Kernel(M, threads=threads) as row:
        x = T.alloc_fragment((N,), T.float32)
        peak = T.alloc_fragment((1,), T.float32)
        total = T.alloc_fragment((1,), T.float32)

        T.copy(X[row, :], x)
        T.reduce_max(x, peak)
        for j in T.Parallel(N):
            x[j] = T.exp2((x[j] - peak[0]) * 1.442695041)
        T.reduce_sum(x, total)
        scale = 1 / total[0]
        for j in T.Parallel(N):
            Y[row, j] = x[j] * scale
    return Y


@tw.jit
def rms_norm(X, Weight, eps=1e-6, threads=256):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float16)
    Weight: T.Tensor((N,), T.float16)
    Y = T.empty((M, N), T.float16)

    with T.Kernel(M, threads=threads) as row:
        x = T.alloc_fragment((N,), T.float32)
        squares = T.alloc_fragment((N,), T.float32)
        total = T.alloc_fragment((1,), T.float32)

        T.copy(X[row, :], x)
        for j in T.Parallel(N):
            squares[j] = x[j] * x[j]
        T.reduce_sum(squares, total)
        scale = T.rsqrt(total[0] / N + eps)
        for j in T.Parallel(N):
            Y[row, j] = x[j] * scale * Weight[j]
    return Y


@tw.jit
def matmul(A, B, block_m=128, block_n=256, block_k=64, stages=4, threads=256):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((K, N), T.float16)
    C = T.empty((M, N), T.float16)

    with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
        a = T.alloc_shared((block_m, block_k), T.float16)
        b = T.alloc_shared((block_k, block_n), T.float16)
        sums = T.alloc_fragment((block_m, block_n), T.float32)

        T.use_swizzle(8)
        T.clear(sums)
        for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
            T.copy(A[by * block_m, k * block_k], a)
            T.copy(B[k * block_k, bx * block_n], b)
            T.gemm(a, b, sums)
        T.copy(sums, C[by * block_m, bx * block_n])
    return C


@tw.jit
def attention(Q, K, V, causal=False, block_m=128, block_n=128, stages=2, threads=256):
    batch, length, heads, size = T.const("batch, length, heads, size")
    Q: T.Tensor((batch, length, heads, size), T.bfloat16)
    K: T.Tensor((batch, length, heads, size), T.bfloat16)
    V: T.Tensor((batch, length, heads, size), T.bfloat16)
    Out = T.empty((batch, length, heads, size), T.bfloat16)
    scale = size**-0.5 * 1.442695041  # exp(x) is exp2(x * log2(e))

    with T.Kernel(T.ceildiv(length, block_m), heads, batch, threads=threads) as (bx, head, sequence):
        q = T.alloc_shared((block_m, size), T.bfloat16)
        k = T.alloc_shared((block_n, size), T.bfloat16)
        v = T.alloc_shared((block_n, size), T.bfloat16)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        weights = T.alloc_fragment((block_m, block_n), T.bfloat16)
        out = T.alloc_fragment((block_m, size), T.float32)
        peak, old_peak, total = (T.alloc_fragment((block_m,), T.float32) for _ in range(3))

        first = bx * block_m
        T.copy(Q[sequence, first : first + block_m, head, :], q)
        T.clear(out)
        T.clear(total)
        T.fill(peak, -T.infinity(T.float32))
        end = T.min(first + block_m, length) if causal else length
        for n in T.Pipelined(T.ceildiv(end, block_n), num_stages=stages):
            key = n * block_n
            T.copy(K[sequence, key : key + block_n, head, :], k)
            T.copy(V[sequence, key : key + block_n, head, :], v)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            if key + block_n > (first if causal else length):
                for i, j in T.Parallel(block_m, block_n):
                    if key + j > (first + i if causal else length - 1):
                        scores[i, j] = -T.infinity(T.float32)

            T.copy(peak, old_peak)
            T.reduce_max(scores, peak, clear=False)
            for i, j in T.Parallel(block_m, block_n):
                scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
            for i in T.Parallel(block_m):
                total[i] *= T.exp2((old_peak[i] - peak[i]) * scale)
            for i, j in T.Parallel(block_m, size):
                out[i, j] *= T.exp2((old_peak[i] - peak[i]) * scale)
            T.reduce_sum(scores, total, clear=False)
            T.copy(scores, weights)
            T.gemm(weights, v, out)

        for i, j in T.Parallel(block_m, size):
            out[i, j] *= 1 / total[i]
        T.copy(out, Out[sequence, first : first + block_m, head, :])
    return Out
