"""Packs scales that are powers of two: each leaves its exponent, and four of those make a word."""

import tilewright.language as T

PER_WORD = 4
_THREADS = 256


def pack_ue8m0() -> T.Program:
    count, rows, columns, words = T.dynamic("count, rows, columns, words")
    in_strides = T.dynamic("scale_matrix, scale_pitch, scale_step", "int64")
    out_strides = T.dynamic("out_matrix, out_pitch, out_step", "int64")

    @T.prim_func
    def program(
        scales: T.StridedTensor((count, rows, columns), in_strides, "float32", aligned=False),
        out: T.StridedTensor((count, rows, words), out_strides, "int32", aligned=False),
    ) -> None:
        tiles = T.ceildiv(rows, _THREADS)
        with T.Kernel(count * tiles * words, threads=_THREADS) as index:
            matrix, top, word = index // (tiles * words), index // words % tiles * _THREADS, index % words
            for i in T.Parallel(_THREADS):
                bits = [T.reinterpret(scales[matrix, top + i, PER_WORD * word + j], T.int32) for j in range(PER_WORD)]
                out[matrix, top + i, word] = sum((x >> 23 & 0xFF) << 8 * j for j, x in enumerate(bits))

    program.name = "pack_fp32_into_ue8m0"  # DeepGEMM's users time it by this name
    return program
