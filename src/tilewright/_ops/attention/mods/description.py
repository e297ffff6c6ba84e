"""A call's functions and block mask, as an operator can take them: a text, and a list of tensors."""

from ast import literal_eval
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.attention.traced import Node
from tilewright._ops.attention.mods.compiling import run
from tilewright._ops.attention.mods.tracing import Scalar, Trace
from tilewright._ops.errors import ArgumentError

Nodes = tuple[Node, ...]


class Blocks(NamedTuple):
    """A `BlockMask`. Its counts and indices are the call's first tensors: of partial blocks, then of any full ones."""

    block_m: int
    block_n: int
    tensors: int


class Mods(NamedTuple):
    score: Nodes  # empty if there is no such function
    mask: Nodes
    blocks: Blocks | None
    bias: int | None  # its place among the tensors


NO_MODS = Mods((), (), None, None)


def describe(
    q: Tensor, score_mod: Callable[..., Any] | None, mask_mod: Callable[..., Any] | None, block_mask: Any, bias: Any
) -> tuple[str, tuple[Tensor, ...]]:
    tensors: list[Tensor] = []
    blocks, bias_slot, score, mask = None, None, [], []
    if block_mask is not None:
        if not hasattr(block_mask, "kv_num_blocks"):
            raise ArgumentError("block_mask", f"must be PyTorch's BlockMask, not {type(block_mask).__name__}")
        if mask_mod is not None:
            raise ArgumentError("mask_mod", "cannot be given beside a block_mask, which has its own")
        tensors += [block_mask.kv_num_blocks, block_mask.kv_indices]
        if block_mask.full_kv_num_blocks is not None:
            tensors += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
        mask_mod, blocks = block_mask.mask_mod, (block_mask.BLOCK_SIZE[0], block_mask.BLOCK_SIZE[1], len(tensors))
    if score_mod is not None or bias is not None:
        trace = Trace("score_mod", q.device, tensors)
        value, indices = trace.add("score", torch.float32, []), _indices(trace)
        if bias is not None:
            if not isinstance(bias, Tensor) or not bias.is_floating_point() or bias.dim() > 4:
                raise ArgumentError("bias", "must be a floating-point tensor of up to four axes")
            places = [*indices[:3], trace.add("column", torch.int64, [])][4 - bias.dim() :]
            value = (
                value
                + trace.read(
                    bias, [0 if size == 1 else at for size, at in zip(bias.shape, places, strict=True)]
                ).float()
            )
            bias_slot = len(tensors) - 1
        score = _ended(trace, value if score_mod is None else run(score_mod, value, *indices), torch.float32)
    if mask_mod is not None:
        trace, learning = Trace("mask_mod", q.device, tensors), len(tensors)
        mask = _ended(trace, run(mask_mod, *_indices(trace)), torch.bool)
        tensors[learning:] = [x.detach() for x in tensors[learning:]]
    return repr((score, mask, blocks, bias_slot)), tuple(tensors)


def _indices(trace: Trace) -> list[Scalar]:
    return [trace.add(name, torch.int64, []) for name in ("batch", "head", "query", "key")]


def _ended(trace: Trace, result: Any, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    if not isinstance(result, Scalar | Tensor | bool | int | float):
        raise ArgumentError(trace.what, f"must return a tensor of one element, not {type(result).__name__}")
    trace.add("to", dtype, [trace.cast(result, dtype)])
    return trace.nodes


@lru_cache(maxsize=256)
def parse(text: str) -> Mods:
    if not text:
        return NO_MODS
    score, mask, blocks, bias = literal_eval(text)
    return Mods(_pruned(score), _pruned(mask), blocks and Blocks(*blocks), bias)


def _pruned(fields: list[tuple[Any, ...]]) -> Nodes:
    """Without the nodes that the result does not need."""
    nodes, needed = [Node(*node) for node in fields], {len(fields) - 1}
    for index in reversed(range(len(nodes))):
        needed.update(nodes[index].args if index in needed else ())
    places = {index: place for place, index in enumerate(sorted(needed))} if nodes else {}
    return tuple(nodes[index]._replace(args=tuple(places[arg] for arg in nodes[index].args)) for index in places)
