"""Importing this tells PyTorch's DTensor how our functions may be sharded.

A rule lists the ways to split a call over one axis of a device mesh. DTensor takes the one that moves the least data.
"""

from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from tilewright._ops.attention.call import UNBOUNDED, Call
from tilewright._ops.attention.torch_ops import attention_operator
from tilewright._ops.forward_only import missing_gradient
from tilewright._ops.gemm.torch_ops import product_operator
from tilewright._ops.mla.torch_ops import sparse_operator

__all__: list[str] = []

# The placements of the results, and of the arguments that are split, by name. All other tensors are replicated.
_Split = tuple[list[Placement], dict[str, Placement]]


def _rule(operator: Any) -> Any:
    names, results = [parameter.name for parameter in operator._schema.arguments], len(operator._schema.returns)

    def register(splits: Any) -> None:
        def choices(*arguments: Any) -> list[Any]:
            given = zip(names, arguments, strict=False)  # PyTorch leaves out the last ones if they are the defaults
            tensors = [name if hasattr(x, "placements") else None for name, x in given]
            return [
                (outputs, [name and inputs.get(name, Replicate()) for name in tensors])
                for outputs, inputs in [([Replicate()] * results, {}), *splits(*arguments)]
            ]

        register_sharding(operator)(choices)

    return register


def _along(tensor: Any, axis: int) -> Placement:
    """For a tensor that broadcasts: split along an axis, counted from the last, if it has more than one entry there."""
    if tensor is None or tensor.ndim < -axis or tensor.shape[axis] == 1:
        return Replicate()
    return Shard(tensor.ndim + axis)


@_rule(product_operator)
def _product(a: Any, b: Any, groups: Any, add: Any, alignment: int, form: str, *_: Any) -> Iterator[_Split]:
    rank = 2 if form in ("dense", "ends") else 3
    yield [Shard(rank - 1)], {"b": Shard(b.ndim - 1), "add": _along(add, -1)}
    if form in ("dense", "depth_ends"):  # in the others, the groups count rows
        yield [Shard(rank - 2)], {"a": Shard(0), "add": _along(add, -2)}
    if form == "batched":
        yield [Shard(0)], {"a": _along(a, -3), "b": Shard(0), "add": _along(add, -3)}
        yield [Shard(1)], {"a": Shard(1), "add": _along(add, -2)}
    if form != "depth_ends":
        yield [Partial()], {"a": Shard(a.ndim - 1), "b": Shard(b.ndim - 2), "add": Partial()}
    if form == "counts":
        yield [Shard(0)], {"a": Shard(0), "b": Shard(0), "groups": Shard(0)}


@_rule(attention_operator)
def _attention(*fields: Any) -> Iterator[_Split]:
    call: Any = Call(*fields[: Call._fields.index("page_table") + 1])
    if hasattr(fields[-1], "placements") and len(fields) == len(attention_operator._schema.arguments):
        return  # a call with `qv` is only replicated
    factors = "alibi_slopes", "q_scale", "k_scale", "v_scale"

    def results(out_axis: int, lse_axis: int) -> list[Placement]:
        return [Shard(out_axis), Shard(lse_axis) if call.return_lse else Replicate()]

    if call.q_starts is None and call.k_starts is None:
        rows = ["cache_rows"] if call.cache_rows else ["page_table"] if call.page_table else ["k", "v"]
        batch: dict[str, Placement] = dict.fromkeys(["q", "q_lengths", "k_lengths", "k_padding", *rows], Shard(0))
        batch |= {name: _along(getattr(call, name), -2) for name in factors}
        yield results(0, 0), batch | {"mask": _along(call.mask, -4)}

    # Uneven shares would part a key head from its query heads.
    axis, kv_heads = call.q.ndim - 2, call.k.shape[-2]
    if kv_heads in (1, call.q.shape[-2]) or kv_heads % call.q.mesh.size() == 0:
        heads = {"q": Shard(axis), "k": _along(call.k, -2), "v": _along(call.v, -2), "sink": Shard(0)}
        heads |= {name: _along(getattr(call, name), -1) for name in factors}
        yield results(axis, axis - 1), heads | {"mask": _along(call.mask, -3)}

    by_position = (call.left, call.right, call.chunk) != (UNBOUNDED, UNBOUNDED, 0)
    if not (by_position or call.alibi_slopes or call.q_starts or call.q_lengths):
        yield results(1, 2), {"q": Shard(1), "mask": _along(call.mask, -2)}


@_rule(sparse_operator)
def _sparse_attention(*_: Any) -> Iterator[_Split]:
    yield [Shard(0)] * 3, {"q": Shard(0), "indices": Shard(0), "lengths": Shard(0)}
    yield [Shard(1)] * 3, {"q": Shard(1), "sink": Shard(0)}


_rule(missing_gradient)(lambda *_: [])  # so that backward gets as far as its error
