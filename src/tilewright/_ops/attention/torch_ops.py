"""Attention as operations, and as PyTorch's operators."""

from functools import partial

import torch

from tilewright._ops.attention import checks, reference
from tilewright._ops.attention.backward.torch_ops import attention_gradient
from tilewright._ops.attention.call import Call, Merge, empty_results
from tilewright._ops.attention.launch import plan_attention, plan_merge
from tilewright._ops.op import Op
from tilewright._ops.operators import parameter_names, schema_parameters

attention_op = Op(
    Call,
    check=checks.check_call,
    shapes=empty_results,
    reference=reference.attend,
    plan=plan_attention,
    early_check=lambda call: checks.check_operands(call, checks.INPUT_DTYPES),
    autocast=("q", "k", "v", "new_k", "new_v", "qv"),
    mutates=lambda call: () if call.new_k is None else ("k", "v"),
    for_gradients={"return_lse": True},
    refuses_out_with_gradients=False,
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


_CALL = schema_parameters(Call, "q", "page_table")
_WRITING_CALL = schema_parameters(Call, "q", "page_table", written=("k", "v"))
_APPEND = f"Tensor new_k, Tensor new_v, {schema_parameters(Call, 'new_starts', 'queries_advance')}"
_MODES = (
    "SymInt max_q_length=0, bool batch_invariant=False, bool precise_sums=False, Tensor? qv=None, "
    "float dropout=0.0, Tensor? rng_state=None, bool? deterministic=None, bool heads_first=False"
)

_MODS = "str mods='', Tensor[]? captured=None"

_SCHEMA = f"attention({_CALL}, {_MODES}) -> (Tensor, Tensor)"
_WITH_MODS = f"attention_with_mods(str mods, Tensor[] captured, {_CALL}, {_MODES}) -> (Tensor, Tensor)"
attention_operator = attention_op.define(_SCHEMA, attention_gradient(parameter_names(_SCHEMA)))
attention_op.define(_WITH_MODS, attention_gradient(parameter_names(_WITH_MODS)))
attention_op.define(f"attention_into(Tensor(o!) out, {_CALL}, {_MODES}, {_MODS}) -> Tensor")
attention_op.define(
    f"attention_appending(Tensor(o!)? out, {_WRITING_CALL}, {_APPEND}, {_MODES}, {_MODS}) -> (Tensor, Tensor)"
)
plain_attention_op.define(f"plain_attention({_CALL}) -> (Tensor, Tensor)")
merge_op.define("merge_into(Tensor(o!) out, Tensor parts, Tensor part_lse) -> Tensor")
