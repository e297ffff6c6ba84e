"""Attention under users' masks and score functions: the forward pass, and both. Building a block mask is not timed."""

import random
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tilewright._tools.bench.attention import on_backend
from tilewright._tools.bench.gradients import Definition
from tilewright._tools.bench.patterns import BLOCK, Pattern
from tilewright._tools.bench.rig import OURS, Calls, Rig, compiled, prepared
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, require_finite
from tilewright.compat import flex_attention as drop_in

Forward = Callable[[], Tensor]
ScoreMod = Callable[..., Tensor] | None

_FRAME = 6, 10  # the tiles of a video, down and across
_TILE = 384  # tokens


def document_lengths(total: int, shortest: int, longest: int) -> list[int]:
    """They fill `total` tokens, and are the same on every run. Each doubling is as likely as the next."""
    rng, lengths = random.Random(total + longest), [0]
    while left := total - sum(lengths):
        lengths.append(min(left, int(shortest * (longest / shortest) ** rng.random())))
    return lengths[1:]


def _flex(
    function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, score_mod: ScoreMod, mask: BlockMask | None
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return function(q, k, v, score_mod=score_mod, block_mask=mask, enable_gqa=q.size(1) != k.size(1)).transpose(1, 2)


@cache
def _compiled_flex() -> Callable[..., Any]:
    return compiled(flex_attention)


def pytorch_flex(q: Tensor, k: Tensor, v: Tensor, score_mod: ScoreMod, mask: BlockMask | None) -> Tensor:
    return _flex(_compiled_flex(), q, k, v, score_mod, mask)


class _Functions(NamedTuple):
    table: Tensor | None  # what they read
    pattern: Pattern | None = None
    score_mod: ScoreMod = None


@cache
def _mask(kind: str, s: int, tile: int, device: torch.device) -> _Functions:
    if kind == "document":  # causal within each
        lengths = torch.tensor(document_lengths(s, s // 256, s // 4), device=device)
        firsts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths).int()
        return _Functions(firsts, Pattern(lambda b, h, i, j: (j <= i) & (j >= firsts[i]), s, device))
    if kind == "prefix":  # all see the first 30% of the tokens
        end = torch.tensor([s * 3 // 10], dtype=torch.int32, device=device)
        return _Functions(end, Pattern(lambda b, h, i, j: (j <= i) | (j < end[0]), s, device))
    rows, columns = _FRAME
    frame = tile * columns * rows

    def is_near(i: Tensor, j: Tensor, stride: int, count: int) -> Tensor:
        return ((i // stride % count).clamp(1, count - 2) - j // stride % count).abs() <= 1

    def in_cube(b: Any, h: Any, i: Tensor, j: Tensor) -> Tensor:
        """Each tile sees 3 by 3 by 3 of them."""
        return is_near(i, j, frame, s // frame) & is_near(i, j, tile * columns, rows) & is_near(i, j, tile, columns)

    return _Functions(None, Pattern(in_cube, s, device))


def _bias(rig: Rig, h: int, s: int) -> _Functions:
    """For each head and distance, as in T5. It is not trained."""
    table = rig.randn(h, 2 * s - 1, dtype=torch.float32)
    return _Functions(table, score_mod=lambda x, b, head, i, j: x + table[head, j - i + s - 1])


def _preparations(rig: Rig, kind: str, inputs: list[Tensor], functions: _Functions) -> dict[str, Callable[[], Forward]]:
    """For each library, what prepares its forward pass."""
    (q, k, v), (table, pattern, score_mod) = inputs, functions
    mask = pattern.block_mask() if pattern else None
    found: dict[str, Callable[[], Forward]] = {
        OURS: lambda: partial(_flex, drop_in.flex_attention, q, k, v, score_mod, mask),
        "torch_flex": lambda: partial(pytorch_flex, q, k, v, score_mod, mask),
    }

    def flash_attention_4() -> Forward:
        options = cute.OPTIONS[kind] | {"aux_tensors": None if table is None else [table]}
        for name, by_keys in ("block_sparse_tensors", False), ("block_sparse_tensors_bwd", True):
            options[name] = pattern and sparsity.BlockSparseTensorsTorch(
                *pattern.lists(by_keys), block_size=(BLOCK, BLOCK)
            )
        return lambda: fa4.flash_attn_func(q, k, v, **options)[0]

    def cudnn_on_intervals(pattern: Pattern) -> Forward:
        plan = cudnn.create_mask_plan(pattern.intervals().repeat(1, 1, len(q)), q, k, v)
        return partial(cudnn.flex_attn_func, q, k, v, mask_plan=plan)

    def cudnn_on_dense_bias(table: Tensor) -> Forward:
        tokens = torch.arange(q.shape[1], device=q.device)
        bias = table.to(q.dtype)[None, :, tokens - tokens[:, None] + len(tokens) - 1].contiguous()
        return partial(on_backend, SDPBackend.CUDNN_ATTENTION, q, k, v, attn_mask=bias)

    if (fa4 := rig.flash_attention_4()) and (cute := rig.flash_attention_4(f"{__package__}.cute_functions")):
        sparsity, found["fa4"] = rig.flash_attention_4("flash_attn.cute.block_sparsity"), flash_attention_4
    if pattern is None and table is not None:
        found["cudnn"] = partial(cudnn_on_dense_bias, table)
    elif pattern and (cudnn := rig.cudnn("flex_attention", "cudnn_flex")):
        found["cudnn_flex"] = partial(cudnn_on_intervals, pattern)
    return found


def _cudnn_on_blocks(
    library: ModuleType, pattern: Pattern, inputs: list[Tensor], dout: Tensor | None
) -> Callable[[], Any]:
    """For a mask whose rows all have as many blocks, and none partial."""
    (*_, counts, indices), operands = pattern.lists(), [x.detach() for x in inputs]
    b, _, h, _ = inputs[0].shape
    indices = indices[..., : int(counts.max())].expand(b, h, -1, -1).contiguous()
    options = {"sparse_block_size": BLOCK, "layout": "bshd"}

    def call() -> list[Tensor]:
        out, lse = library.block_sparse_attention_forward(*operands, indices, **options).values()
        if dout is None:
            return [out]
        return [out, *library.block_sparse_attention_backward(dout, *operands, out, lse, indices, **options).values()]

    return call


def flex(rig: Rig, kind: str, b: int, h: int, h_kv: int, s: int, d: int, *, trains: bool, tile: int = _TILE) -> Contest:
    inputs = q, k, v = [rig.randn(b, s, heads, d).requires_grad_(trains) for heads in (h, h_kv, h_kv)]
    functions, dout = _bias(rig, h, s) if kind == "bias" else _mask(kind, s, tile, rig.device), rig.randn(b, s, h, d)
    pattern = functions.pattern

    def passes(forward: Forward) -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, inputs, dout)] if trains else [out]

    calls: Calls = {
        name: partial(passes, prepared(prepare))
        for name, prepare in _preparations(rig, kind, inputs, functions).items()
    }
    if kind == "tiles" and pattern and (library := rig.cudnn("block_sparse_attention", "cudnn_blocks")):
        calls["cudnn_blocks"] = prepared(partial(_cudnn_on_blocks, library, pattern, inputs, dout if trains else None))
    definition = Definition(q, k, v, dout, pattern.keeps if pattern else None, functions.score_mod)

    def sample(call: Callable[[], Any]) -> Samples:
        out, *gradients = call()
        require_finite([out])
        yield from definition.sample_rows(out, gradients[0] if trains else None)
        if trains:
            yield from definition.sample_sums(*gradients[:3])

    return Contest((14 if trains else 4) * b * h * d * (pattern.pairs if pattern else s * s), calls, sample, q.dtype)


def _sizes(kind: str, b: int, h: int, h_kv: int, s: int, d: int) -> Sizes:
    return {"kind": kind, "b": b, "h": h, "h_kv": h_kv, "s": s, "d": d}


_FIXED = [
    _sizes("document", 1, 32, 8, 32768, 128),  # Llama 3 8B
    _sizes("prefix", 4, 16, 16, 4096, 128),
    _sizes("tiles", 1, 3, 3, 115200, 128),  # an eighth of HunyuanVideo, at 720p
    _sizes("bias", 4, 32, 32, 2048, 64),  # T5 XL
]


def _draw(rng: random.Random) -> Sizes:
    sizes = rng.choice(_FIXED)
    if sizes["kind"] == "tiles":
        return sizes | {"s": rng.randint(3, 6) * _FRAME[0] * _FRAME[1] * _TILE}
    return sizes | {"s": between(rng, sizes["s"] // 4, sizes["s"] * 3 // 2, BLOCK)}


FAMILIES = {
    "flex": Family(partial(flex, trains=False), _FIXED, _draw),
    "flex_train": Family(partial(flex, trains=True), _FIXED, _draw),
}
