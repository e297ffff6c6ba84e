"""What each process of test_processes.py runs. Its argument is the type of device."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from public_calls import halves, integers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_leaves

import tilewright as tw
import tilewright.compat.dtensor
from tilewright._ops.route import served

DEVICE = sys.argv[1]


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found.float() - expected.float()).norm() <= 2**-6 * expected.float().norm()


def spread(mesh, tensor, axis):
    whole = DTensor.from_local(tensor, mesh, [Replicate()])
    return whole if axis is None else whole.redistribute(mesh, [Shard(axis)])


def check(mesh, function, tensors, axes, placement):
    """With a `placement`, the result must have it, and no data may move."""
    pieces = [spread(mesh, tensor, axis) for tensor, axis in zip(tensors, axes, strict=True)]
    with CommDebugMode() as traffic:
        results = tree_leaves(function(*pieces))
    assert placement is None or (results[0].placements, traffic.get_total_counts()) == ((placement,), 0), axes
    for found, expected in zip(results, tree_leaves(function(*tensors)), strict=True):
        assert_near(found.full_tensor(), expected)


def products(mesh):
    def biased(a, b, add):
        return tw.matmul(a, b, add=add)

    a, b, bias, stack, rows = halves(DEVICE, (15, 32), (32, 48), (48,), (2, 32, 48), (2, 15, 32))
    check(mesh, biased, (a, b, bias), (0, None, None), Shard(0))
    check(mesh, biased, (a, b, bias), (None, 1, 0), Shard(1))
    check(mesh, biased, (a, b, bias), (1, 0, None), Partial())
    ends = integers(DEVICE, 4, 13)
    check(mesh, tw.grouped_matmul, (a, stack, ends), (None, 2, None), Shard(1))
    check(mesh, tw.grouped_matmul, (a, stack, ends), (1, 1, None), Partial())
    check(mesh, tw.grouped_matmul, (a, stack, ends), (0, 0, 0), None)
    check(mesh, tw.grouped_matmul, (a, b, ends), (0, None, None), Shard(1))
    check(mesh, tw.grouped_matmul, (a, b, ends), (None, 1, None), Shard(2))
    check(mesh, tw.grouped_matmul, (a, b, ends), (1, 0, None), None)
    check(mesh, tw.masked_matmul, (rows, stack, integers(DEVICE, 15, 15)), (0, 0, 0), Shard(0))

    def gradient(a, b, groups, function=tw.grouped_matmul):
        b = b.detach().requires_grad_()
        return torch.autograd.grad(function(a, b, groups).sum(), b)

    check(mesh, gradient, (a, stack, ends), (None, 2, None), None)
    check(mesh, lambda *tensors: gradient(*tensors, tw.masked_matmul), (rows, stack, ends), (0, 0, 0), None)


def attentions(mesh):
    def causal(q, k, v, sink, lengths):
        return tw.attention(q, k, v, causal=True, sink=sink, k_lengths=lengths, return_lse=True)

    def masked(q, k, v, mask):
        return tw.attention(q, k, v, mask=mask)

    def paged(q, k, v, table):
        return tw.attention(q, k, v, page_table=table)

    def sparse(q, kv, indices, sink):
        return tw.sparse_attention(q, kv, indices, scale=0.05, sink=sink.float())

    lengths, table = integers(DEVICE, 12, 11, 12), integers(DEVICE, [2, 0], [1, 1], [0, 2])
    for kv_heads, kv_axis, placement in (2, 2, Shard(2)), (1, None, Shard(2)), (3, 2, None):
        q, k, v, sink = halves(DEVICE, (3, 10, 6, 32), (3, 12, kv_heads, 32), (3, 12, kv_heads, 32), (6,))
        check(mesh, causal, (q, k, v, sink, lengths), (2, kv_axis, kv_axis, 0, None), placement)
    check(mesh, causal, (q, k, v, sink, lengths), (0, 0, 0, None, 0), Shard(0))
    check(mesh, causal, (q, k, v, sink, lengths), (1, 1, 1, None, None), None)
    check(mesh, masked, (q, k, v, torch.rand(10, 12, device=DEVICE) > 0.3), (1, None, None, 0), Shard(1))
    check(mesh, paged, (q, k, v, table), (0, None, None, 0), Shard(0))

    q, kv, sink = halves(DEVICE, (4, 16, 576), (40, 1, 576), (16,))
    indices = torch.randint(40, (4, 1, 64), dtype=torch.int32, device=DEVICE)
    check(mesh, sparse, (q, kv, indices, sink), (0, None, 0, None), Shard(0))
    check(mesh, sparse, (q, kv, indices, sink), (1, None, None, 0), Shard(1))

    for axes in (0, None, 0, None), (1, None, None, 0):
        check(mesh, with_gradients(sparse), (q, kv, indices, sink), axes, Shard(axes[0]))
    for kv_heads, axes in (2, (2, 2, 2, 0, None)), (1, (2, None, None, 0, None)), (2, (0, 0, 0, None, 0)):
        q, k, v, sink = halves(DEVICE, (3, 10, 6, 32), (3, 12, kv_heads, 32), (3, 12, kv_heads, 32), (6,))
        check(mesh, with_gradients(causal), (q, k, v, sink, lengths), axes, Shard(axes[0]))
    mask = torch.rand(10, 12, device=DEVICE) > 0.3
    check(mesh, with_gradients(masked), (q, k, v, mask), (1, None, None, 0), Shard(1))
    with pytest.raises(NotImplementedError, match="no backward pass for attention with `page_table`"):
        check(mesh, with_gradients(paged), (q, k, v, table), (0, None, None, 0), None)


def with_gradients(function):
    def differentiated(*tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        out = tree_leaves(function(*tensors))[0]
        return torch.autograd.grad(out, [x for x in tensors if x.requires_grad], out.detach())

    return differentiated


class Linear(nn.Linear):
    def forward(self, x):
        return tw.matmul(x, self.weight.t(), add=self.bias)


def tensor_parallel_training(mesh):
    whole = nn.Sequential(Linear(32, 64), nn.SiLU(), Linear(64, 32)).to(DEVICE, torch.bfloat16)
    split = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    (x,) = halves(DEVICE, (24, 32))
    with tw.simulate():
        launched = served["kernel"]
        result = split(x)
        result.square().sum().backward()
    assert served["kernel"] == launched + 5
    whole(x).square().sum().backward()
    assert_near(result, whole(x))
    for piece, parameter in zip(split.parameters(), whole.parameters(), strict=True):
        assert_near(piece.grad.full_tensor(), parameter.grad)
    with torch.no_grad():
        assert_near(torch.compile(split, backend="aot_eager", fullgraph=True)(x), result)


if __name__ == "__main__":
    ranks = int(os.environ["WORLD_SIZE"])
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    torch.manual_seed(0)
    for part in products, attentions, tensor_parallel_training:
        part(init_device_mesh(DEVICE, (ranks,)))
    dist.destroy_process_group()
