import pytest
import torch
from gemm_problems import BF16, FP16, FP32

import tilewright as tw


def zeros(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def ints(count, **options):
    return zeros(count, dtype=torch.int32, **options)


RIGHT = {
    tw.matmul: {"a": zeros(4, 8), "b": zeros(8, 16)},
    tw.grouped_matmul: {"a": zeros(4, 8), "b": zeros(3, 8, 16), "ends": ints(3)},
    tw.masked_matmul: {"a": zeros(3, 4, 8), "b": zeros(3, 8, 16), "counts": ints(3)},
}
WRONG = [
    (tw.matmul, "a", [[1.0]]),
    (tw.matmul, "a", zeros(4, 8, dtype=FP32)),
    (tw.matmul, "a", zeros(8)),
    (tw.matmul, "a", zeros(4, 8).to_sparse()),
    (tw.matmul, "a", torch.nested.nested_tensor([zeros(4, 8), zeros(3, 8)])),
    (tw.matmul, "a", zeros(1, 8).expand(2**31, 8)),
    (tw.matmul, "b", zeros(8, 16, dtype=FP16)),
    (tw.matmul, "b", zeros(9, 16)),
    (tw.matmul, "b", zeros(8, 16, device="meta")),
    (tw.matmul, "add", zeros(4)),
    (tw.matmul, "add", zeros(1, 4, 16)),
    (tw.matmul, "add", zeros(16, dtype=FP16)),
    (tw.matmul, "add", 1.0),
    (tw.matmul, "out", zeros(16, 4)),
    (tw.matmul, "out", zeros(4, 16, dtype=FP16)),
    (tw.matmul, "out", zeros(1, 16).expand(4, 16)),
    (tw.matmul, "out_dtype", torch.float64),
    (tw.grouped_matmul, "b", zeros(8)),
    (tw.grouped_matmul, "ends", [1, 2, 4]),
    (tw.grouped_matmul, "ends", ints(2)),
    (tw.grouped_matmul, "ends", ints(3).long()),
    (tw.grouped_matmul, "ends", ints(3, device="meta")),
    (tw.masked_matmul, "a", zeros(4, 8)),
    (tw.masked_matmul, "counts", ints(4)),
    (tw.masked_matmul, "counts", ints(3)[None]),
    (tw.masked_matmul, "expected_rows", -1),
    (tw.masked_matmul, "expected_rows", 2.5),
]


@pytest.mark.parametrize(("function", "name", "value"), WRONG, ids=[f"{f.__name__}-{name}" for f, name, _ in WRONG])
def test_a_wrong_argument_is_named_before_any_launch(function, name, value):
    function(**RIGHT[function])
    with tw.simulate() as simulation, pytest.raises(RuntimeError, match=rf"^`?{name}\b"):
        function(**{**RIGHT[function], name: value})
    assert not simulation.launches
