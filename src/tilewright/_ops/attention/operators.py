"""The attention operations as PyTorch operators, and the entry points that choose between the two."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops import dispatch
from tilewright._ops.attention import checks, operations
from tilewright._ops.attention.call import Append, Call, empty_results
from tilewright._ops.forward_only import mark_derived, refuse_backward

Results = tuple[Tensor, Tensor | None]

_FIRST_OPTIONAL, _FIELDS = Call._fields.index("mask"), len(Call._fields)


def attend(call: Call, out: Tensor | None = None) -> Results:
    if dispatch.is_ordinary(call[:3] + call[_FIRST_OPTIONAL:] + (out,)):
        return operations.attend(call, out)
    q, k, v = dispatch.autocast(call[:3], (out,))
    call = Call(q, k, v, *call[3:])
    if not dispatch.needs_operator((*call, out)):
        return operations.attend(call, out)
    checks.check_operands(call, checks.INPUT_DTYPES)  # here, so that a compiled drop-in can catch the refusal
    sources = dispatch.wanting_gradients((*call, out))
    if out is None:
        out, lse = attention_operator(*call)
    else:
        with torch.no_grad():
            lse = attention_into(out, *call)
        mark_derived((out, lse), sources)
    return out, lse if call.return_lse else None


def append_and_attend(call: Call, new: Append | None, out: Tensor | None = None) -> Results:
    if new is None:
        return attend(call, out)
    if dispatch.is_ordinary((*call[:3], *call[_FIRST_OPTIONAL:], *new[:6], out)):
        return operations.append_and_attend(call, new, out)
    q, new_k, new_v = dispatch.autocast((call.q, new.new_k, new.new_v), (call.k,))
    call, new = Call(q, *call[1:]), Append(new_k, new_v, *new[2:])
    if not dispatch.needs_operator((*call, *new, out)):
        return operations.append_and_attend(call, new, out)
    checks.check_operands(call, checks.INPUT_DTYPES)
    sources = dispatch.wanting_gradients((*call, *new, out))
    with torch.no_grad():
        result, lse = attention_appending(out, *call, *new)
    results = result if out is None else out, lse if call.return_lse else None
    mark_derived(results, sources)
    return results


def merge(parts: Tensor, part_lse: Tensor, out: Tensor) -> Tensor:
    if not dispatch.needs_operator((parts, part_lse, out)):
        return operations.merge(parts, part_lse, out)
    sources = dispatch.wanting_gradients((parts, part_lse, out))
    with torch.no_grad():
        lse = merge_into(out, parts, part_lse)
    mark_derived((out, lse), sources)
    return lse


def plain_attention(call: Call) -> Results:
    """`attend` in plain PyTorch on any device. It also takes float32 and float64."""
    if not dispatch.needs_operator(call):
        return operations.plain_attention(call)
    dispatch.wanting_gradients(call)
    out, lse = plain_operator(*call)
    return out, lse if call.return_lse else None


def _returned(results: Results, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """An operator returns neither None nor an argument, so empty tensors stand for those."""
    result, lse = results
    if lse is None:
        lse = result.new_empty(0, dtype=torch.float32)
    return result if out is None else result.new_empty(0), lse


def _shapes(call: Call, out: Tensor | None = None, new: Append | None = None) -> tuple[Tensor, Tensor]:
    dispatch.check_traced(call.q, checks.check_call, call)
    if out is not None:
        dispatch.check_traced(call.q, checks.check_out, call, out)
    if new is not None:
        dispatch.check_traced(call.q, checks.check_append, call, new)
    return _returned(empty_results(call, out), out)


def _run_appending(out: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    return _returned(operations.append_and_attend(Call(*fields[:_FIELDS]), Append(*fields[_FIELDS:]), out), out)


def _merge_shapes(out: Tensor, parts: Tensor, part_lse: Tensor) -> Tensor:
    dispatch.check_traced(parts, checks.check_merge, parts, part_lse, out)
    return part_lse.new_empty(part_lse.shape[1:])


def _parameters(record: Any, written: tuple[str, ...] = ()) -> str:
    """A record's fields, as the parameters of a schema."""
    types = {
        Tensor: "Tensor", Tensor | None: "Tensor?", torch.dtype | None: "ScalarType?",
        int: "SymInt", float | None: "float?",
    }  # fmt: skip
    return ", ".join(
        f"Tensor({name}!) {name}" if name in written else f"{types.get(kind) or kind.__name__} {name}"
        for name, kind in record.__annotations__.items()
    )


attention_operator = dispatch.define(
    f"attention({_parameters(Call)}) -> (Tensor, Tensor)",
    lambda *fields: _returned(operations.attend(Call(*fields))),
    lambda *fields: _shapes(Call(*fields)),
)
attention_into = dispatch.define(
    f"attention_into(Tensor(o!) out, {_parameters(Call)}) -> Tensor",
    lambda out, *fields: _returned(operations.attend(Call(*fields), out))[1],
    lambda out, *fields: _shapes(Call(*fields), out)[1],
)
attention_appending = dispatch.define(
    f"attention_appending(Tensor(o!)? out, {_parameters(Call, ('k', 'v'))}, {_parameters(Append)}) -> (Tensor, Tensor)",
    _run_appending,
    lambda out, *fields: _shapes(Call(*fields[:_FIELDS]), out, Append(*fields[_FIELDS:])),
)
merge_into = dispatch.define(
    "merge_into(Tensor(o!) out, Tensor parts, Tensor part_lse) -> Tensor",
    lambda out, parts, part_lse: operations.merge(parts, part_lse, out),
    _merge_shapes,
)
plain_operator = dispatch.define(
    f"plain_attention({_parameters(Call)}) -> (Tensor, Tensor)",
    lambda *fields: _returned(operations.plain_attention(Call(*fields))),
    lambda *fields: _returned(empty_results(Call(*fields))),
)
refuse_backward(attention_operator)
refuse_backward(plain_operator)
