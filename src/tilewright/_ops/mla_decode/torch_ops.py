"""The operations, and their operators in PyTorch."""

from tilewright._ops.mla_decode import checks, launch, reference
from tilewright._ops.mla_decode.call import Dense, Sparse, Store, dense_shapes, sparse_shapes
from tilewright._ops.op import Op

dense_op = Op(
    Dense,
    check=checks.check_dense,
    shapes=dense_shapes,
    reference=reference.dense,
    plan=launch.plan_dense,
    autocast=("q", "cache", "q_rotary", "cache_rotary"),
)
packed_op = Op(
    Sparse,
    check=checks.check_sparse,
    shapes=sparse_shapes,
    reference=reference.sparse,
    plan=launch.plan_sparse,
    autocast=("q",),
)
store_op = Op(
    Store,
    check=checks.check_store,
    shapes=lambda call: (),
    reference=reference.store,
    plan=launch.plan_store,
    autocast=("rows",),
    mutates=lambda call: ("cache",),
)

_DENSE = (
    "Tensor q, Tensor cache, Tensor? k_lengths, Tensor? page_table, float? scale, bool causal, Tensor? q_starts, "
    "Tensor? q_rotary, Tensor? cache_rotary, Tensor? q_scale, Tensor? cache_scale, Tensor? sink, "
    "bool batch_invariant, bool return_lse, float empty_lse"
)
dense_op.define(f"latent_attention({_DENSE}) -> (Tensor, Tensor)")
dense_op.define(f"latent_attention_into(Tensor(o!) out, {_DENSE}) -> Tensor")

_SPARSE = (
    "Tensor q, Tensor kv, Tensor indices, float scale, Tensor? lengths, Tensor? sink, Tensor? extra_kv, "
    "Tensor? extra_indices, Tensor? extra_lengths, bool batch_invariant, bool batched"
)
packed_op.define(f"packed_sparse_attention({_SPARSE}) -> (Tensor, Tensor, Tensor)")
packed_op.define(f"packed_sparse_attention_into(Tensor(o!) out, {_SPARSE}) -> (Tensor, Tensor)")
store_op.define("store_latent(Tensor rows, Tensor(c!) cache, Tensor slots) -> ()")
