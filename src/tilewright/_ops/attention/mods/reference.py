"""A call's functions and block mask, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._kernels.attention.block_lists import FULL, HIDDEN, PARTIAL
from tilewright._ops.attention.mods.description import Mods, Nodes


def evaluate(nodes: Nodes, tensors: Sequence[Tensor], arguments: dict[str, Tensor]) -> Tensor:
    """`arguments` all have four axes, and so has the result."""
    values: list[Tensor] = []
    sources: list[Tensor] = []
    for op, dtype, args, value in nodes:
        operands, kind = [values[arg] for arg in args], getattr(torch, dtype)
        if op == "load":
            result = tensors[value][tuple(map(_clamped, operands, tensors[value].shape))]
        elif op == "constant":
            result = arguments["key"].new_full((), float(value) if kind.is_floating_point else value, dtype=kind)
        elif op in ("floor_divide", "remainder", "fmod") and not kind.is_floating_point:
            result = getattr(torch, op)(operands[0], operands[1].masked_fill(operands[1] == 0, 1))
        else:
            result = arguments[op] if op in arguments else operands[0] if op == "to" else getattr(torch, op)(*operands)
        if op in ("score", "load") and result.requires_grad:
            result = result.expand(torch.broadcast_shapes(*(x.shape for x in arguments.values())))
            sources.append(result)
        values.append(result.to(kind))
    if values[-1].requires_grad:
        _skip_unweighted(values[-1], sources)
    return values[-1]


def _skip_unweighted(result: Tensor, sources: list[Tensor]) -> None:
    """As in the kernels, a score without a gradient hands on none: where it is hidden, its slope may be no number."""
    unweighted: list[Tensor] = []
    result.register_hook(lambda gradient: unweighted.append(gradient == 0))
    for source in sources:
        source.register_hook(lambda gradient: gradient.masked_fill(unweighted[-1], 0))


def _clamped(index: Tensor, size: int) -> Tensor:
    """As in the kernels."""
    return torch.where((index < -size) | (index >= size), size - 1, index)


def hidden(mods: Mods, tensors: Sequence[Tensor], arguments: dict[str, Tensor]) -> Tensor:
    kept = evaluate(mods.mask, tensors, arguments)
    if mods.blocks is None:
        return ~kept
    row, column = arguments["query"] // mods.blocks.block_m, arguments["key"] // mods.blocks.block_n
    columns, state = int(column.max()) + 1 if column.numel() else 0, row.new_full((), HIDDEN)
    for listed_as, first in zip((PARTIAL, FULL), range(0, mods.blocks.tensors, 2), strict=False):
        counts, indices = tensors[first], tensors[first + 1]
        line = [
            at.clamp(max=size - 1)[..., 0]
            for at, size in zip((arguments["batch"], arguments["head"], row), counts.shape, strict=True)
        ]
        listed = indices[tuple(line)].long()
        is_live = torch.arange(indices.shape[3], device=row.device) < counts[tuple(line)][..., None]
        is_live &= (listed >= 0) & (listed < columns) & (row < counts.shape[2])
        table = listed.new_zeros(*listed.shape[:3], columns + 1).scatter_(3, listed.masked_fill(~is_live, columns), 1)
        state = torch.where(table[..., column.flatten()] == 1, listed_as, state)
    return (state == HIDDEN) | ((state == PARTIAL) & ~kept)
