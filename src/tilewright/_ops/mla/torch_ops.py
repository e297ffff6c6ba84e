"""Sparse attention as an operation, and as PyTorch's operators."""

from tilewright._ops.mla.backward import GRADIENT
from tilewright._ops.mla.call import Call, shapes
from tilewright._ops.mla.checks import check
from tilewright._ops.mla.launch import plan_sparse_attention
from tilewright._ops.mla.reference import reference
from tilewright._ops.op import Op

sparse_op = Op(
    Call,
    check=check,
    shapes=shapes,
    reference=reference,
    plan=plan_sparse_attention,
    autocast=("q", "kv"),
    refuses_out_with_gradients=False,
)

_PARAMETERS = "Tensor q, Tensor kv, Tensor indices, float scale, Tensor? lengths, Tensor? sink, bool base_2"
sparse_operator = sparse_op.define(f"sparse_attention({_PARAMETERS}) -> (Tensor, Tensor, Tensor)", GRADIENT)
sparse_op.define(f"sparse_attention_into(Tensor(o!) out, {_PARAMETERS}) -> (Tensor, Tensor)")
