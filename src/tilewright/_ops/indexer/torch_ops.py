"""The indexer's two operations, and PyTorch's operators for them."""

from tilewright._ops.indexer.call import ScoresCall, TopKCall, scores_shapes, topk_shapes
from tilewright._ops.indexer.checks import check_scores, check_topk
from tilewright._ops.indexer.launch import plan_scores, plan_topk
from tilewright._ops.indexer.reference import scores_reference, topk_reference
from tilewright._ops.op import Op

scores_op = Op(ScoresCall, check=check_scores, shapes=scores_shapes, reference=scores_reference, plan=plan_scores)
topk_op = Op(TopKCall, check=check_topk, shapes=topk_shapes, reference=topk_reference, plan=plan_topk)

_SCORES = (
    "Tensor q, Tensor k, Tensor weights, Tensor ends, Tensor? k_scale, Tensor? starts, Tensor? page_table, "
    "SymInt? width, ScalarType? out_dtype, bool clean, bool relative"
)
scores_op.define(f"index_scores({_SCORES}) -> Tensor")
scores_op.define(f"index_scores_into(Tensor(o!) out, {_SCORES}) -> ()")

_TOPK = "Tensor scores, SymInt topk, Tensor? starts, Tensor? ends, Tensor? page_table, SymInt? page_size"
topk_op.define(f"top_indices({_TOPK}) -> Tensor")
topk_op.define(f"top_indices_into(Tensor(o!) out, {_TOPK}) -> ()")
