"""Attention as operations, and as PyTorch's operators."""

from functools import partial

import torch
from torch import Tensor

from tilewright._ops.attention import checks, reference
from tilewright._ops.attention.call import Call, Merge, empty_results
from tilewright._ops.attention.launch import plan_attention, plan_merge
from tilewright._ops.op import Op

attention_op = Op(
    Call,
    check=checks.check_call,
    shapes=empty_results,
    reference=reference.attend,
    plan=plan_attention,
    early_check=lambda call: checks.check_operands(call, checks.INPUT_DTYPES),
    autocast=("q", "k", "v", "new_k", "new_v", "qv"),
    mutates=lambda call: () if call.new_k is None else ("k", "v"),
)
# In plain PyTorch on any device. It also takes float32 and float64.
plain_attention_op = Op(
    Call,
    check=partial(checks.check_call, dtypes=(*checks.INPUT_DTYPES, torch.float32, torch.float64)),
    shapes=empty_results,
    reference=reference.attend,
    plan=None,
)
merge_op = Op(
    Merge,
    check=checks.check_merge,
    shapes=lambda call: (call.out, call.part_lse.new_empty(call.part_lse.shape[1:])),
    reference=reference.merge,
    plan=plan_merge,
)


def _parameters(first: str, last: str, written: tuple[str, ...] = ()) -> str:
    """The fields of a `Call` from `first` to `last`, as the parameters of a schema."""
    types = {
        Tensor: "Tensor",
        Tensor | None: "Tensor?",
        torch.dtype | None: "ScalarType?",
        int: "SymInt",
        float | None: "float?",
    }
    parameters = []
    for name in Call._fields[Call._fields.index(first) : Call._fields.index(last) + 1]:
        kind = Call.__annotations__[name]
        parameters.append(
            f"Tensor({name}!) {name}" if name in written else f"{types.get(kind) or kind.__name__} {name}"
        )
    return ", ".join(parameters)


_CALL, _WRITING_CALL = _parameters("q", "page_table"), _parameters("q", "page_table", written=("k", "v"))
_APPEND = f"Tensor new_k, Tensor new_v, {_parameters('new_starts', 'queries_advance')}"
_MODES = "SymInt max_q_length=0, bool batch_invariant=False, bool precise_sums=False, Tensor? qv=None"

attention_operator = attention_op.define(f"attention({_CALL}, {_MODES}) -> (Tensor, Tensor)")
attention_op.define(f"attention_into(Tensor(o!) out, {_CALL}, {_MODES}) -> Tensor")
attention_op.define(f"attention_appending(Tensor(o!)? out, {_WRITING_CALL}, {_APPEND}, {_MODES}) -> (Tensor, Tensor)")
plain_attention_op.define(f"plain_attention({_CALL}) -> (Tensor, Tensor)")
merge_op.define("merge_into(Tensor(o!) out, Tensor parts, Tensor part_lse) -> Tensor")
