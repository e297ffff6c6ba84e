"""The attention operations. Each takes tensors and scalars alone, checks them, and runs a kernel or plain PyTorch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.attention.merge import merge_kernel
from tilewright._ops import route
from tilewright._ops.attention import checks, reference
from tilewright._ops.attention.appending import AppendLaunch
from tilewright._ops.attention.call import Append, Call, empty_results
from tilewright._ops.attention.launch import Launch, signature
from tilewright._runtime.kernel import plan
from tilewright._runtime.recent import Recent
from tilewright._runtime.tensors import dtype_name

# How to run each kind of call that has passed its checks. Nothing in here holds a caller's tensor.
_runs: Recent[Hashable, Callable[..., Any]] = Recent(512)


def attend(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if the call asks for it. Its shape function is `empty_results`."""
    key = signature(call, out)
    run = _runs.get(key)
    if run is None:
        checks.check_call(call)
        if out is not None:
            checks.check_out(call, out)
        run = Launch(call, out) if route.has_kernels(call.q.device) else _attend_in_pytorch
        _remember(key, run)
    if out is not None:
        checks.check_apart(out, call)
        torch.autograd.graph.increment_version(out)
    return run(call, out)


def _attend_in_pytorch(call: Call, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    route.note_fallback(call.q.device)
    results = empty_results(call, out)
    with torch.no_grad():
        reference.attend(call, *results)
    return results


def _remember(key: Hashable | None, run: Callable[..., Any]) -> None:
    if key is not None:
        _runs[key] = run


def append(call: Call, new: Append) -> tuple[Tensor, Tensor]:
    """Writes `new` into the call's cache. Returns the queries, turned if there are tables, and the new key lengths."""
    key = signature(call, None, *new[:6])
    key = key and (key, *new[6:])
    run = _runs.get(key)
    if run is None:
        checks.check_call(call)
        checks.check_append(call, new)
        run = AppendLaunch() if route.has_kernels(call.q.device) else torch.no_grad()(reference.append)
        _remember(key, run)
    return run(call, new)


def append_and_attend(call: Call, new: Append | None, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    if new is not None:
        if out is not None:  # a refusal must come before the cache changes
            checks.check_call(call)
            checks.check_out(call, out)
            checks.check_apart(out, call)
        q, k_lengths = append(call, new)
        call = call._replace(q=q, k_lengths=k_lengths)
    return attend(call, out)


def plain_attention(call: Call) -> tuple[Tensor, Tensor | None]:
    """`attend` in plain PyTorch on any device. It also takes float32 and float64."""
    checks.check_call(call, (*checks.INPUT_DTYPES, torch.float32, torch.float64))
    results = empty_results(call)
    with torch.no_grad():
        reference.attend(call, *results)
    return results


def merge(parts: Tensor, part_lse: Tensor, out: Tensor) -> Tensor:
    """Joins attentions over disjoint keys into `out`, and returns the joint log-sum-exp [batch, length, heads]."""
    checks.check_merge(parts, part_lse, out)
    lse = part_lse.new_empty(part_lse.shape[1:])
    if route.has_kernels(out.device):
        route.served["kernel"] += 1
        tensors = parts, part_lse, out, lse
        plan(merge_kernel(dtype_name(out.dtype)), *tensors)(*[x.data_ptr() for x in tensors])
        torch.autograd.graph.increment_version(out)
    else:
        route.note_fallback(out.device)
        reference.merge(parts, part_lse, out, lse)
    return lse
