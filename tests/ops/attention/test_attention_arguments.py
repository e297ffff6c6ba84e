"""A bad argument is named before anything runs."""

import pytest
import torch
from attention_oracle import E4M3, ints, randn

import tilewright as tw
from tilewright._ops.errors import ArgumentError

Q, K = randn(2, 5, 4, 16), randn(2, 9, 2, 16)
NEW = {"new_k": randn(2, 1, 2, 16), "new_v": randn(2, 1, 2, 16), "k_lengths": ints([3, 4])}
TABLES = {"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.zeros(9, 4)}
PACKED = {"q": Q[0], "k": K[0], "v": K[0], "q_starts": ints([0, 5]), "k_starts": ints([0, 9])}

BAD = [
    ("q", {"q": [1.0]}),
    ("q", {"q": Q.float()}),
    ("q", {"q": Q[0]}),
    ("q", {"q": Q.to_sparse()}),
    ("q", {"q": randn(2, 5, 4, 520), "k": randn(2, 9, 2, 520)}),
    ("q", {"q": Q[..., :0], "k": K[..., :0]}),
    ("k", {"k": K.half()}),
    ("k", {"k": K.to("meta")}),
    ("k", {"k": K[:1]}),
    ("k", {"k": K[..., :8]}),
    ("k", {"k": randn(2, 9, 3, 16), "v": randn(2, 9, 3, 16)}),
    ("v", {"v": K[:, :8]}),
    ("v", {"v": randn(2, 9, 2, 513)}),
    ("scale", {"scale": float("nan")}),
    ("scale", {"scale": 1e39}),
    ("scale", {"scale": "1"}),
    ("causal", {"causal": Q}),
    ("window", {"window": 4}),
    ("window", {"window": (-1, 0)}),
    ("window", {"window": (1.5, 0)}),
    ("chunk", {"chunk": 0}),
    ("softcap", {"softcap": -1.0}),
    ("mask", {"mask": torch.zeros(5, 9)}),
    ("mask", {"mask": torch.ones(5, 8, dtype=torch.bool)}),
    ("mask", PACKED | {"mask": torch.ones(5, 9, dtype=torch.bool)}),
    ("alibi_slopes", {"alibi_slopes": torch.ones(2)}),
    ("sink", {"sink": torch.ones(2, 4)}),
    ("k_scale", {"k_scale": torch.ones(2, 4)}),
    ("v_scale", {"v_scale": float("inf")}),
    ("q_starts", PACKED | {"q_starts": torch.tensor([0, 5])}),
    ("q_starts", PACKED | {"q_starts": ints([])}),
    ("k_starts", PACKED | {"k_starts": ints([0, 4, 9])}),
    ("q_lengths", {"q_lengths": [5, 5]}),
    ("k_lengths", {"k_lengths": ints([9])}),
    ("k_padding", {"k_padding": ints([[0, 0]])}),
    ("cache_rows", PACKED | {"cache_rows": ints([0])}),
    ("cache_rows", {"k": K[:0], "v": K[:0], "cache_rows": ints([0, 0])}),
    ("page_table", {"page_table": ints([[0]])}),
    ("new_v", {"new_k": NEW["new_k"]}),
    ("k_lengths", NEW | {"k_lengths": None}),
    ("new_k", NEW | {"new_k": randn(2, 1, 4, 16)}),
    ("new_k", NEW | {"new_k": randn(2, 10, 2, 16), "new_v": randn(2, 10, 2, 16)}),
    ("k", NEW | {"k": K[:1].expand(2, -1, -1, -1)}),
    ("rotary_cos", TABLES),
    ("rotary_sin", NEW | TABLES | {"rotary_sin": None}),
    ("rotary_cos", NEW | {name: torch.ones(9, 9) for name in TABLES}),
    ("rotary_positions", NEW | {"rotary_positions": ints([0, 0])}),
    ("out", {"out": torch.empty_like(K)}),
    ("out", {"out": Q.half()}),
    ("max_q_length", {"max_q_length": -1}),
    ("v", {"k": K.to(E4M3)}),
    ("out", NEW | {"out": Q[:1].clone().expand(2, -1, -1, -1)}),
    ("out_dtype", {"out_dtype": torch.float16}),
    ("out_dtype", {"q": Q.to(E4M3), "k": K.to(E4M3), "v": K.to(E4M3), "out_dtype": torch.float32}),
]


@pytest.mark.parametrize(("name", "changes"), BAD, ids=[name for name, _ in BAD])
def test_is_refused_by_name(name, changes):
    cache = K.clone()
    with tw.simulate() as simulation, pytest.raises(ArgumentError, match=f"^{name} "):
        tw.attention(**{"q": Q, "k": cache, "v": cache} | changes)
    assert not simulation.launches
    assert torch.equal(cache, K)
