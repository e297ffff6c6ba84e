"""Importing this tells PyTorch's DTensor how our functions may be sharded.

A rule lists the ways to split a call over one axis of a device mesh. DTensor takes the one that moves the least data.
"""

from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from tilewright._ops.attention.backward.call import Backward
from tilewright._ops.attention.backward.torch_ops import backward_operator
from tilewright._ops.attention.call import UNBOUNDED, Call
from tilewright._ops.attention.torch_ops import attention_operator
from tilewright._ops.forward_only import missing_gradient
from tilewright._ops.gemm.torch_ops import product_operator
from tilewright._ops.mla.backward import backward_operator as sparse_backward_operator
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


def _named(operator: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip([parameter.name for parameter in operator._schema.arguments], arguments, strict=False))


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


def _splits_by_heads(call: Any) -> bool:
    """Uneven shares would part a key head from its query heads."""
    return call.k.shape[-2] in (1, call.q.shape[-2]) or call.k.shape[-2] % call.q.mesh.size() == 0


def _splits_by_queries(call: Any) -> bool:
    by_position = (call.left, call.right, call.chunk) != (UNBOUNDED, UNBOUNDED, 0)
    return not (by_position or call.alibi_slopes or call.q_starts or call.q_lengths)


@_rule(attention_operator)
def _attention(*fields: Any) -> Iterator[_Split]:
    call: Any = Call(**_named(attention_operator, fields))
    if call.qv is not None or call.dropout:  # a shard would draw the numbers of the first sequences and heads
        return
    factors = "alibi_slopes", "q_scale", "k_scale", "v_scale"

    def results(out_axis: int, lse_axis: int) -> list[Placement]:
        return [Shard(out_axis), Shard(lse_axis) if call.return_lse else Replicate()]

    if call.q_starts is None and call.k_starts is None:
        rows = ["cache_rows"] if call.cache_rows else ["page_table"] if call.page_table else ["k", "v"]
        batch: dict[str, Placement] = dict.fromkeys(["q", "q_lengths", "k_lengths", "k_padding", *rows], Shard(0))
        batch |= {name: _along(getattr(call, name), -2) for name in factors}
        yield results(0, 0), batch | {"mask": _along(call.mask, -4)}

    axis = call.q.ndim - 2
    if _splits_by_heads(call):
        heads = {"q": Shard(axis), "k": _along(call.k, -2), "v": _along(call.v, -2), "sink": Shard(0)}
        heads |= {name: _along(getattr(call, name), -1) for name in factors}
        yield results(axis, axis - 1), heads | {"mask": _along(call.mask, -3)}

    if _splits_by_queries(call):
        yield results(1, 2), {"q": Shard(1), "mask": _along(call.mask, -2)}


@_rule(backward_operator)
def _attention_backward(*fields: Any) -> Iterator[_Split]:
    call: Any = Backward(**_named(backward_operator, fields))
    if call.dropout:
        return
    axis, whole = call.q.ndim - 2, Replicate()

    def split(of_q: Placement, of_k: Placement, of_lse: Placement, of_sink: Placement, **others: Placement) -> _Split:
        inputs = {"q": of_q, "dout": of_q, "o": of_q, "lse": of_lse, "dlse": of_lse, **others}
        inputs |= dict.fromkeys("kv", whole if of_k.is_partial() else of_k)
        return [of_q, of_k, of_k, of_sink if call.sink else whole, of_lse if call.return_delta else whole], inputs

    if call.q_starts is None and call.k_starts is None:
        tables: dict[str, Placement] = dict.fromkeys(["q_lengths", "k_lengths", "k_padding"], Shard(0))
        tables |= {"mask": _along(call.mask, -4), "alibi_slopes": _along(call.alibi_slopes, -2)}
        yield split(Shard(0), Shard(0), Shard(0), Partial(), **tables)
    if _splits_by_heads(call):
        tables = {"sink": Shard(0), "mask": _along(call.mask, -3), "alibi_slopes": _along(call.alibi_slopes, -1)}
        yield split(
            Shard(axis), Shard(axis) if call.k.shape[-2] > 1 else Partial(), Shard(axis - 1), Shard(0), **tables
        )
    if _splits_by_queries(call):
        yield split(Shard(1), Partial(), Shard(2), Partial(), mask=_along(call.mask, -2))


@_rule(sparse_backward_operator)
def _sparse_attention_backward(*fields: Any) -> Iterator[_Split]:
    has_sink, by_row = _named(sparse_backward_operator, fields)["sink"] is not None, ["q", "o", "lse", "dout", "dlse"]
    yield (
        [Shard(0), Partial(), Partial() if has_sink else Replicate()],
        dict.fromkeys([*by_row, "indices", "lengths"], Shard(0)),
    )
    heads: dict[str, Placement] = dict.fromkeys(by_row, Shard(1))
    yield [Shard(1), Partial(), Shard(0) if has_sink else Replicate()], heads | {"sink": Shard(0)}


@_rule(sparse_operator)
def _sparse_attention(*_: Any) -> Iterator[_Split]:
    yield [Shard(0)] * 3, {"q": Shard(0), "indices": Shard(0), "lengths": Shard(0)}
    yield [Shard(1)] * 3, {"q": Shard(1), "sink": Shard(0)}


_rule(missing_gradient)(lambda *_: [])  # so that backward gets as far as its error
