"""Attention's backward pass alone, dense and sparse. Its FLOPs are 2.5 times the forward pass's, on visible pairs."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.attention.api import attention
from tilewright._ops.mla.api import sparse_attention
from tilewright._tools.bench.attention import FAST_BACKENDS, on_backend
from tilewright._tools.bench.flex import document_lengths, pytorch_flex
from tilewright._tools.bench.gradients import Definition, backward_of
from tilewright._tools.bench.patterns import Pattern
from tilewright._tools.bench.rig import OURS, Calls, Rig, prepared
from tilewright._tools.bench.sparse import attend_to_rows, sparse_sizes
from tilewright._tools.bench.workload import Contest, Family, Samples, Sizes, between, require_finite, spread

_FA3_ADVICE = "Its backward pass comes with a build from FlashAttention's `hopper` folder."


@dataclass
class _Problem:
    """One backward pass, and how each library is called on it. Packed tensors have no axis of batches."""

    inputs: list[Tensor]  # q, k, v and perhaps the sink
    dout: Tensor
    starts: Tensor | None
    longest: int
    causal: bool
    window: int
    softcap: float
    dropout: float
    deterministic: bool

    @property
    def scale(self) -> float:
        return float(self.inputs[0].shape[-1] ** -0.5)

    @property
    def sides(self) -> tuple[int, int] | None:
        return (self.window - 1, 0) if self.window else None

    def capped(self, scores: Tensor, *indices: Any) -> Tensor:
        return self.softcap * torch.tanh(scores / self.softcap)

    def ours(self, q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None) -> Tensor:
        options: dict[str, Any] = {"causal": self.causal, "window": self.sides, "softcap": self.softcap or None}
        options |= {"q_starts": self.starts, "k_starts": self.starts, "dropout": self.dropout, "sink": sink}
        return attention(q, k, v, deterministic=self.deterministic, **options)

    def _flash_tables(self) -> dict[str, Any]:
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        tables = self.starts, self.starts, self.longest, self.longest
        return {} if self.starts is None else dict(zip(names, tables, strict=True))

    def flash_attention_3(self) -> Callable[[], Any]:
        """FlashAttention-2 runs the forward pass. A sink that is merged into its results gives the right gradients."""
        q, k, v, *sinks = (x.detach() for x in self.inputs)
        left, right = self.sides or (-1, -1)
        window, padded = {"window_size_left": left, "window_size_right": right}, pad(v, (0, q.shape[-1] - v.shape[-1]))
        tables = self.starts, self.starts, self.longest, self.longest
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, padded, *tables, 0.0, self.causal, False, scale=self.scale, **(window if self.window else {})
        )
        out = out[..., : v.shape[-1]].contiguous()
        for sink in sinks:
            out, lse = (out * (lse - sink[:, None]).sigmoid().mT[..., None]).to(q.dtype), lse.logaddexp(sink[:, None])
        options = {"softmax_scale": self.scale, "is_causal": self.causal, "deterministic": self.deterministic}
        backward = partial(torch.ops.flash_attn_3.bwd, self.dout, q, k, v, out, lse)
        backward = partial(backward, **options, **window, **self._flash_tables())

        def call() -> list[Tensor]:
            gradients = [torch.empty_like(x) for x in (q, k, v)]
            delta = backward(*gradients)[3][..., : lse.shape[-1]]
            return gradients + [-((sink[:, None] - lse).exp() * delta).sum((0, 2)) for sink in sinks]

        return call

    def flash_attention_4(
        self, library: ModuleType, q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None
    ) -> Tensor:
        function = library.flash_attn_func if self.starts is None else library.flash_attn_varlen_func
        options = {"causal": self.causal, "window_size": self.sides or (None, None), "softcap": self.softcap}
        return function(
            q, k, v, learnable_sink=sink, deterministic=self.deterministic, **options, **self._flash_tables()
        )[0]

    def cudnn_frontend(self, library: ModuleType) -> Callable[[], Any]:
        options: dict[str, Any] = {"is_causal": self.causal, "window_left": self.window or -1}
        if self.starts is not None:
            options |= {"cu_seqlens_q": self.starts, "cu_seqlens_kv": self.starts}
            options |= {"max_seqlen_q": self.longest, "max_seqlen_kv": self.longest}

        def turned(tensors: Any) -> list[Tensor]:
            return [x.detach().transpose(1, 2) if self.starts is None else x.detach() for x in tensors]

        dout, *operands = turned([self.dout, *self.inputs])
        out, lse = torch.ops.cudnn.sdpa_fwd(*operands, self.scale, **options)
        if self.starts is not None:
            lse = library.thd_lse_to_padded(lse[:, :, 0], self.starts, self.longest)
        options["is_deterministic"] = self.deterministic
        return lambda: turned(torch.ops.cudnn.sdpa_bwd(dout, *operands, out, lse, self.scale, **options))

    def flex(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = Pattern(lambda b, h, i, j: j <= i, q.shape[1], q.device).block_mask() if self.causal else None
        cap = self.softcap
        return pytorch_flex(q, k, v, (lambda x, b, h, i, j: cap * torch.tanh(x / cap)) if cap else None, mask)


def _calls(rig: Rig, problem: _Problem) -> Calls:
    (q, _, v, *sinks), is_packed = problem.inputs, problem.starts is not None
    timed = partial(backward_of, inputs=problem.inputs, dout=problem.dout)
    features = {
        "packed sequences": is_packed,
        "a window": problem.window,
        "a soft cap": problem.softcap,
        "a sink": sinks,
        "dropout": problem.dropout,
        "deterministic sums": problem.deterministic,
        "narrower values": v.shape[-1] != q.shape[-1],
    }

    def serves(peer: str, *lacking: str) -> bool:
        if missed := [feature for feature in lacking if features[feature]]:
            rig.omit(f"As it is called, it does not take {missed[0]}.", peer)
        return not missed

    calls: Calls = {OURS: timed(problem.ours)}
    beyond_pytorch = "packed sequences", "a window", "a soft cap", "a sink", "deterministic sums"
    for name, backend in FAST_BACKENDS.items():
        if serves(name, *beyond_pytorch, *["narrower values"] * (name == "fa2")):
            calls[name] = timed(partial(on_backend, backend, is_causal=problem.causal, dropout_p=problem.dropout))
    if serves("fa3", "dropout", "a soft cap") and rig.optional("flash_attn_3._C", "fa3", _FA3_ADVICE):
        calls["fa3"] = prepared(problem.flash_attention_3)
    if serves("fa4", "dropout") and (fa4 := rig.flash_attention_4()):
        calls["fa4"] = timed(partial(problem.flash_attention_4, fa4))
    name = "cudnn_frontend"
    if serves(name, "dropout", "a soft cap", "a sink") and (cudnn := rig.cudnn("sdpa.fwd.torch_op", name)):
        calls[name] = prepared(partial(problem.cudnn_frontend, cudnn))
    if (problem.softcap or problem.deterministic) and serves("torch_flex", "packed sequences"):  # it has no atomics
        calls["torch_flex"] = timed(problem.flex)
    return calls


def backward(
    rig: Rig,
    b: int,
    s: int,
    h: int,
    h_kv: int,
    d: int,
    causal: bool,
    d_v: int = 0,
    shortest: int = 0,
    longest: int = 0,
    window: int = 0,
    softcap: float = 0.0,
    sink: bool = False,
    dropout: float = 0.0,
    deterministic: bool = False,
) -> Contest:
    """With `longest`, the tokens are packed documents. A window counts the query's own key."""
    lengths, d_v = document_lengths(s, shortest, longest) if longest else [s], d_v or d
    q, k, v, dout = (rig.randn(b, s, *shape) for shape in ((h, d), (h_kv, d), (h_kv, d_v), (h, d_v)))
    sinks = [rig.randn(h, dtype=torch.float32)] * sink
    *operands, upstream = (x[0] if longest else x for x in (q, k, v, dout))
    starts, inputs = rig.ints(accumulate(lengths, initial=0)), [x.detach().requires_grad_() for x in operands + sinks]
    options = causal, window, softcap, dropout, deterministic
    problem = _Problem(inputs, upstream, starts if longest else None, max(lengths), *options)
    owners = torch.repeat_interleave(starts.diff())

    def keeps(sequence: int, head: int, i: Tensor, j: Tensor) -> Tensor:
        return (owners[i] == owners[j]) & ((j <= i) | (not causal)) & (j > i - (window or s))

    definition = Definition(q, k, v, dout, keeps, problem.capped if softcap else None, *sinks)

    def sample(call: Callable[[], Any]) -> Samples:
        """Each library drops other weights, so with dropout only the sums are judged."""
        dq, dk, dv = (x[None] if longest else x for x in call()[:3])
        yield from definition.sample_sums(dq, dk, dv, drops=dropout > 0)
        if not dropout:
            yield from definition.sample_rows(None, dq)

    def pairs(length: int) -> int:
        seen = min(length, window or length)
        return seen * length - seen * (seen - 1) // 2 if causal else length * length

    return Contest(5 * b * sum(map(pairs, lengths)) * h * (d + d_v), _calls(rig, problem), sample, q.dtype)


def sparse_backward(rig: Rig, s_q: int, s_kv: int, topk: int, h: int, d: int) -> Contest:
    q, kv, dout, scale = rig.randn(s_q, h, d), rig.randn(s_kv, d), rig.randn(s_q, h, HEAD_DIM_V), d**-0.5
    sink, indices = rig.randn(h, dtype=torch.float32), torch.rand(s_q, s_kv, device=rig.device).topk(topk).indices.int()

    def ours(q: Tensor, kv: Tensor, sink: Tensor) -> Tensor:
        return sparse_attention(q, kv[:, None], indices[:, None], scale=scale, sink=sink)[0]

    def cudnn_frontend(library: ModuleType) -> Callable[[], Any]:
        """It has no forward kernel for Hopper."""
        parts = [
            attend_to_rows(x, kv[rows], scale, sink) for x, rows in zip(q.split(64), indices.split(64), strict=True)
        ]
        out, lse = map(torch.cat, zip(*parts, strict=True))
        arguments = q, kv, out.to(q.dtype), dout, lse, sink, indices
        return lambda: list(library.sparse_attention_backward_wrapper(*arguments, softmax_scale=scale).values())

    calls = {OURS: backward_of(ours, [x.detach().requires_grad_() for x in (q, kv, sink)], dout)}
    if library := rig.cudnn("deepseek_sparse_attention.sparse_attention_backward.api", "cudnn_frontend"):
        calls["cudnn_frontend"] = prepared(partial(cudnn_frontend, library))

    def sample(call: Callable[[], Any]) -> Samples:
        require_finite(gradients := call()[:2])
        some = q[rows := spread(s_q, 16)].float().requires_grad_()
        out, _ = attend_to_rows(some, kv[indices[rows]], scale, sink)
        return [(gradients[0][rows], torch.autograd.grad(out, some, dout[rows].float())[0])]

    return Contest(2 * s_q * topk * h * (3 * d + 2 * HEAD_DIM_V), calls, sample, q.dtype)


def _sizes(b: int, s: int, h: int, h_kv: int, d: int, causal: bool, **options: Any) -> Sizes:
    return {"b": b, "s": s, "h": h, "h_kv": h_kv, "d": d, "causal": causal, **options}


def _family(*fixed: Sizes) -> Family:
    def draw(rng: random.Random) -> Sizes:
        """One of the models, with another share of its heads and other lengths."""
        sizes, tokens = dict(rng.choice(fixed)), between(rng, 8192, 32768, 128)
        s = tokens if "longest" in sizes else between(rng, 512, 16384, 8)
        share = rng.choice([1, 2]) if sizes["h_kv"] > 1 else 1
        return sizes | {"b": max(tokens // s, 1), "s": s, "h": sizes["h"] // share, "h_kv": sizes["h_kv"] // share}

    return Family(backward, list(fixed), draw)


def _draw_sparse(rng: random.Random) -> Sizes:
    lengths = between(rng, 1024, 4096), between(rng, 8192, 65536), between(rng, 512, 2048, 128)
    return sparse_sizes(*lengths, rng.choice([64, 128]), rng.choice([512, 576]))


_FLUX, _LLAMA_8B = _sizes(2, 4608, 24, 24, 128, False), _sizes(1, 8192, 32, 8, 128, True)
_LLAMA_DOCUMENTS = _LLAMA_8B | {"s": 32768, "shortest": 128, "longest": 8192}

FAMILIES = {
    "backward": _family(
        _FLUX,
        _sizes(1, 32760, 12, 12, 128, False),  # Wan 2.1 1.3B
        _sizes(32, 1024, 16, 16, 64, False),  # ViT-L
    ),
    "backward_causal": _family(
        _sizes(32, 1024, 16, 16, 64, True),  # GPT-2 medium
        _LLAMA_8B,
        _sizes(1, 32768, 8, 1, 128, True),  # an eighth of Llama 3 70B
        _sizes(1, 4096, 64, 64, 192, True, d_v=128),  # Kimi K2
        _sizes(1, 8192, 16, 2, 256, True),  # Qwen3-Next
    ),
    "backward_options": _family(
        _LLAMA_8B | {"s": 16384, "window": 4096},  # Mistral 7B
        _sizes(1, 8192, 64, 8, 64, True, window=128, sink=True),  # gpt-oss
        _sizes(1, 8192, 32, 16, 128, True, softcap=50.0),  # Gemma 2 27B
        _sizes(64, 512, 16, 16, 64, False, dropout=0.1),  # BERT large
    ),
    "backward_varlen": _family(
        _LLAMA_DOCUMENTS,
        _sizes(1, 32768, 16, 16, 64, False, shortest=32, longest=1024),  # ModernBERT large
    ),
    "backward_deterministic": _family(*(x | {"deterministic": True} for x in (_LLAMA_8B, _FLUX, _LLAMA_DOCUMENTS))),
    "sparse_backward": Family(
        sparse_backward,
        [sparse_sizes(2048, 32768, 2048, 128, 576), sparse_sizes(4096, 8192, 512, 64, 512)],
        _draw_sparse,
    ),
}
