"""Runs a product: from a remembered plan if its kind of call has been seen, through copies if TMA needs them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.gemm.config import Config, Form
from tilewright._kernels.gemm.kernel import gemm
from tilewright._ops import route
from tilewright._ops.gemm.checks import check_hints, check_product
from tilewright._ops.gemm.heuristics import Shape, cache_hints, choose, clusters_needed
from tilewright._ops.gemm.reference import plain_product
from tilewright._runtime.kernel import Plan, plan, resident_clusters
from tilewright._runtime.recent import Recent
from tilewright._runtime.simulation import active_simulation
from tilewright._runtime.tensors import dtype_name, has_aligned_rows, has_whole_rows, overlap, padded_shape, reach


@dataclass
class Settings:
    """`sm_limit` caps the multiprocessors in use (0: none); with `pdl` a launch may overlap the kernel before it."""

    sm_limit: int = 0
    pdl: bool = False


settings = Settings()


class _Known(NamedTuple):
    """A kind of call that the kernel takes as it is. `reach` is the bytes that a, b, the result and `add` span."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    reach: tuple[int, int, int, int]
    reads_add: bool
    launch: Plan


_known: Recent[tuple[Any, ...], _Known] = Recent(4096)


def product(
    form: Form,
    a: Tensor,
    b: Tensor,
    groups: Tensor | None,
    add: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    expected_rows: int | None = None,
    alignment: int = 1,
) -> Tensor:
    # Host time counts for small products, so this path is flat and checks only what the key does not hold.
    try:
        in_place = add is not None and out is not None and (add is out or _is_same_view(add, out))
        key: tuple[Any, ...] = (
            form, a.shape, a.stride(), a.dtype, a.device, b.shape, b.stride(), b.dtype, b.device,
            out_dtype, expected_rows, alignment, settings.sm_limit, settings.pdl, a.is_cuda or _simulated_sms(),
            out is not None and (out.shape, out.stride(), out.dtype, out.device),
            groups is not None and (groups.shape, groups.stride(), groups.dtype, groups.device),
            in_place or (add is not None and (add.shape, add.stride(), add.dtype, add.device)),
        )  # fmt: skip
        known = _known.get(key)
    except (AttributeError, TypeError, RuntimeError):  # the checks will say what is wrong
        key, known, in_place = (), None, False
    if known is not None:
        result = a.new_empty(known.shape, dtype=known.dtype) if out is None else out
        if _launched(known, a, b, groups, add, result, in_place):
            if out is not None:
                torch._C._increment_version((out,))
            return result
    shape, dtype = check_product(form, a, b, groups, add, out, out_dtype)
    check_hints(expected_rows, alignment)
    result = a.new_empty(shape, dtype=dtype) if out is None else out
    _carefully(key, form, a, b, groups, add, result, expected_rows, alignment)
    return result


def _simulated_sms() -> tuple[int] | None:
    return (simulation.sms,) if (simulation := active_simulation()) else None


def _is_same_view(x: Tensor, y: Tensor) -> bool:
    one, other = ((z.data_ptr(), z.shape, z.stride(), z.dtype, z.device) for z in (x, y))
    return one == other


def _launched(known: _Known, a: Tensor, b: Tensor, groups: Any, add: Any, out: Tensor, in_place: bool) -> bool:
    """Launches, unless a tensor is misaligned or the output overlaps an input."""
    addresses = [a.data_ptr(), b.data_ptr(), out.data_ptr()]
    a_at, b_at, out_at = addresses
    a_reach, b_reach, out_reach, add_reach = known.reach
    if (a_at | b_at | out_at) & 15 or -a_reach < a_at - out_at < out_reach or -b_reach < b_at - out_at < out_reach:
        return False
    if known.reads_add:
        add_at = add.data_ptr()
        if add_at & 15 or (not in_place and -add_reach < add_at - out_at < out_reach):
            return False
        addresses.append(add_at)
    if groups is not None:
        addresses.append(groups.data_ptr())
    known.launch(*addresses)
    route.served["kernel"] += 1
    return True


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors if tensor is not None]


def _operand(tensor: Tensor, orders: tuple[bool, ...]) -> tuple[Tensor, bool]:
    """`tensor[..., rows, k]` as it lies in memory, and whether k is contiguous there. Copies if no order fits."""
    views = [(tensor if k_major else tensor.mT, k_major) for k_major in orders]
    for view, k_major in views:
        if has_aligned_rows(view):
            return view, k_major
    view, k_major = min(views, key=lambda pair: pair[0].stride(-1))
    return view.new_empty(padded_shape(view.shape, view.dtype))[..., : view.shape[-1]].copy_(view), k_major


@torch.no_grad()
def _carefully(
    key: tuple[Any, ...],
    form: Form,
    a: Tensor,
    b: Tensor,
    groups: Tensor | None,
    add: Tensor | None,
    out: Tensor,
    expected_rows: int | None,
    alignment: int,
) -> None:
    """Any checked call. What the kernel cannot take as it is goes through a copy."""
    given = _addresses(a, b, groups, add)
    if out.numel() == 0:
        return
    in_place = add is not None and _is_same_view(add, out) and (add is out or not out.is_meta)
    a, b = (x.clone() if overlap(x, out) else x for x in (a, b))
    add = add.clone() if add is not None and not in_place and overlap(add, out) else add
    if not route.has_kernels(a.device):
        route.note_fallback(a.device)
        if not a.is_meta:
            plain_product(form, a, b, groups, add, out, alignment)
        return
    if a.shape[-1] == 0 or b.numel() == 0:  # nothing to multiply
        _without_terms(form, groups, add, out)
        return
    # TMA clips only along an axis that is not the contiguous one.
    either, by_depth = (True, False), form.startswith("depth")
    a, a_k_major = _operand(a, either if form == "dense" else (not by_depth,))
    b, b_k_major = _operand(b.mT, (False,) if by_depth else either)
    groups = None if groups is None else groups.contiguous()
    n = out.shape[-1]
    target = out if has_whole_rows(out) else out.new_empty(padded_shape(out.shape, out.dtype))
    if target is not out and form in ("counts", "labels", "aligned_ends"):  # these leave some rows as they are
        target[..., :n] = out
    reduces = in_place and target is out and out.dtype == torch.float32
    if add is not None and not reduces and add.data_ptr() % 16:
        add = add.clone()
    addend = None if add is None or reduces else add.expand(out.shape)
    launch = _plan(form, a, a_k_major, b, b_k_major, groups, addend, reduces, target, expected_rows, alignment)
    launch(*_addresses(a, b, target, addend, groups))
    route.served["kernel"] += 1
    torch._C._increment_version((out,))
    if target is not out:
        out.copy_(target[..., :n])
    elif not a.is_meta and given == _addresses(a, b, groups, add):
        reaches = reach(a), reach(b), reach(out), reach(add)
        _known[key] = _Known(out.shape, out.dtype, reaches, addend is not None, launch)


def _without_terms(form: Form, groups: Any, add: Tensor | None, out: Tensor) -> None:
    if form == "counts":
        out.masked_fill_((torch.arange(out.shape[1], device=out.device) < groups[:, None])[..., None], 0)
    elif add is None:
        out.zero_()
    else:
        out.copy_(add)


def _plan(
    form: Form,
    a: Tensor,
    a_k_major: bool,
    b: Tensor,
    b_k_major: bool,
    groups: Tensor | None,
    add: Tensor | None,
    reduces: bool,
    out: Tensor,
    expected_rows: int | None,
    alignment: int,
) -> Plan:
    a, b, out = (x if x.dim() == 3 else x[None] for x in (a, b, out))
    add = add if add is None or add.dim() == 3 else add[None]
    m, n, k = out.shape[1], b.shape[1 if b_k_major else 2], a.shape[2 if a_k_major else 1]
    in_pairs = add is not None and add.stride(2) == 1 and math.gcd(2, n, add.stride(0), add.stride(1)) == 2
    kind = "in place" if reduces else "" if add is None else dtype_name(add.dtype)
    sms = route.sm_count(a.device)
    sms = min(settings.sm_limit or sms, sms)
    shape = Shape(m, n, k, max(len(b), len(out)), expected_rows, alignment)
    config: Config = choose(
        form, dtype_name(a.dtype), dtype_name(out.dtype), a_k_major, b_k_major, kind, in_pairs, shape, sms
    )
    kernel, clusters = gemm(config), clusters_needed(config, shape)
    if not config.tiling.spread:
        at_once = resident_clusters(kernel, a.device) if config.cluster > 1 else None
        clusters = min(clusters, sms // config.cluster, at_once or sms)
    numbers = alignment, clusters * config.cluster, *cache_hints(config, shape, sms)
    return plan(kernel, a, b, out, add, groups, *numbers, overlap=settings.pdl)
