"""The gated activation's backward pass, in one pass over a row. It also recomputes the activation, which is not kept.

For experts, `gradient` lacks the router's weight. So its dot product with the activation is that weight's gradient,
and the second product's rows are never needed.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.activation import Activation
from tilewright._kernels.common.parameters import table

ROWS, RUN = 4, 8  # a warp has a row


class Config(NamedTuple):
    dtype: str
    activation: Activation
    weight_dtype: str  # "" for a dense layer


def activation_backward(config: Config) -> T.Program:
    """`gradient` becomes the weighted activation, where there are weights."""
    pairs, f, is_routed = T.dynamic("pairs"), T.dynamic("f", multiple=RUN), bool(config.weight_dtype)
    shape = ROWS, 32 * RUN

    @T.prim_func
    def program(
        gradient: T.Tensor((pairs, f), config.dtype),
        preactivation: T.Tensor((pairs, 2, f), config.dtype),
        of_preactivation: T.Tensor((pairs, 2, f), config.dtype),
        rows: table("rows", 1, "int32", is_routed),
        weights: table("weights", 1, config.weight_dtype, is_routed),
        of_weights: table("of_weights", 1, "float32", is_routed),
    ) -> None:
        with T.Kernel(T.ceildiv(pairs, ROWS), threads=32 * ROWS) as block, T.ws(0, auto_sync=False):
            dots = T.alloc_fragment(shape, "float32", layout=T.row_layout(shape, 32, RUN))
            own_rows, factors = T.alloc_fragment(ROWS, "int32"), T.alloc_fragment(ROWS, "float32")
            given, gates, ups = (T.alloc_fragment(shape, "float32", layout=dots.layout) for _ in range(3))
            T.clear(dots)
            for i in T.Parallel(ROWS):
                pair = block * ROWS + i
                own_rows[i] = (rows[pair] if pair < pairs else -1) if is_routed else pair
                factors[i] = weights[pair] if is_routed else 1.0
            for left in T.serial(0, f, shape[1], unroll=False):
                for i, j in T.Parallel(*shape):
                    given[i, j] = gradient[own_rows[i], left + j]
                    gates[i, j] = preactivation[own_rows[i], 0, left + j]
                    ups[i, j] = preactivation[own_rows[i], 1, left + j]
                for i, j in T.Parallel(*shape):
                    value = config.activation.value(gates[i, j], ups[i, j])
                    by_gate, by_up = config.activation.derivatives(gates[i, j], ups[i, j])
                    weighted = factors[i] * given[i, j]
                    dots[i, j] += given[i, j] * value
                    given[i, j], gates[i, j], ups[i, j] = factors[i] * value, weighted * by_gate, weighted * by_up
                for half, values in enumerate((gates, ups)):
                    for i, j in T.Parallel(*shape):
                        of_preactivation[own_rows[i], half, left + j] = values[i, j]
                if is_routed:
                    for i, j in T.Parallel(*shape):
                        gradient[own_rows[i], left + j] = given[i, j]
            if is_routed:
                T.reduce_sum(dots, factors, dim=1)
                T.copy(factors, of_weights[block * ROWS : (block + 1) * ROWS])

    program.name = "gated_activation_backward"
    return program
