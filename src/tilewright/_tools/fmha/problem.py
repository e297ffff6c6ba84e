"""A case's tensors, in the layout that its flags ask for, and the call that runs our kernel on them."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright._ir.integers import cdiv
from tilewright._ops.attention_int8 import Int8Attention
from tilewright._tools.fmha.case import INTERLEAVED_COLUMNS, PAGE, Case

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "int8": torch.int8}
_UNWRITTEN_INT8 = 85


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest, ties to even. The 8-bit types saturate."""
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).to(dtype)
    return (values.clamp(-448, 448) if dtype == torch.float8_e4m3fn else values).to(dtype)


class Sequence(NamedTuple):
    """Tensors are [tokens, heads, size], or [tokens, heads, groups, 32] if interleaved."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    padding: Tensor  # the rows of the output behind the queries
    lse: Tensor | None  # [heads, tokens]


class Problem:
    """`q`, `k`, `v` and `out` are views with the axes [total, heads, ...] or [b, s, heads, ...], in any layout."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.q_lengths, self.k_lengths = case.lengths()
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        self.q, self.k, self.v, self.out = self._interleaved() if case.buffers == "interleaved" else self._operands()
        self.sink = torch.empty(case.h, device=device) if case.sinks else None
        self.lse: Tensor | None = None
        if self._generator is not None:
            self._fill()
        self._keys, self._values = self.k, self.v
        self._options = self._sequence_options() | self._score_options()

    def _buffer(self, of_queries: bool, *row: int, dtype: str | None = None) -> Tensor:
        case = self.case
        longest, lengths = (case.s_q, self.q_lengths) if of_queries else (case.s, self.k_lengths)
        tokens = {"packed": (sum(lengths),), "padded": (case.b, longest), "v1": (longest, case.b)}[case.tokens]
        buffer = torch.empty(*tokens, *row, dtype=DTYPES[dtype or case.dtype], device=self.device)
        return buffer.transpose(0, 1) if case.tokens == "v1" else buffer

    def _operands(self) -> tuple[Tensor, ...]:
        case = self.case
        h, h_kv, d, dv = case.h, case.h_kv, case.d, case.dv
        out = self._buffer(True, h, dv, dtype=case.out_dtype)
        if case.buffers == "qkv" and h_kv == h:
            return *self._buffer(True, h, 2 * d + dv).split([d, d, dv], -1), out
        if case.buffers == "qkv":
            q, k, v = self._buffer(True, (h + h_kv) * d + h_kv * dv).split([h * d, h_kv * d, h_kv * dv], -1)
            return q.unflatten(-1, (h, d)), k.unflatten(-1, (h_kv, d)), v.unflatten(-1, (h_kv, dv)), out
        if case.buffers == "q-kv":
            return self._buffer(True, h, d), *self._buffer(False, h_kv, d + dv).split([d, dv], -1), out
        return self._buffer(True, h, d), self._buffer(False, h_kv, d), self._buffer(False, h_kv, dv), out

    def _interleaved(self) -> tuple[Tensor, ...]:
        shape = self.case.h, self.case.d // INTERLEAVED_COLUMNS, sum(self.k_lengths), INTERLEAVED_COLUMNS
        qkv, out = (torch.empty(count, *shape, dtype=torch.int8, device=self.device) for count in (3, 1))
        return tuple(tensor.permute(2, 0, 1, 3) for tensor in (*qkv, *out))

    def _fill(self) -> None:
        """Padding gets data too, so that a kernel which reads it is caught."""
        for tensor, span, scale in zip((self.q, self.k, self.v), self.case.ranges, self.case.scales, strict=True):
            draws = torch.empty(tensor.shape, device=self.device)
            draws.random_(-(span // 2), span - span // 2, generator=self._generator)
            tensor.copy_(rounded(draws.mul_(scale), tensor.dtype))
        if self.sink is not None:
            self.sink.uniform_(0, 8, generator=self._generator)  # large enough to matter beside a thousand keys

    def spoil_output(self) -> None:
        """So that an element which the next run leaves unwritten is caught."""
        self.out.fill_(_UNWRITTEN_INT8 if self.out.dtype == torch.int8 else torch.nan)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _sequence_options(self) -> dict[str, Any]:
        options = {}
        for side, lengths in ("q", self.q_lengths), ("k", self.k_lengths):
            if self.case.tokens == "packed" and (side, self.case.buffers) != ("k", "paged"):
                options[f"{side}_starts"] = self._integers([0, *accumulate(lengths)])
            else:
                options[f"{side}_lengths"] = self._integers(lengths)
        if self.case.buffers == "paged":
            options["page_table"] = self._move_to_pages()
        return options

    def _move_to_pages(self) -> Tensor:
        case, pages = self.case, cdiv(self.case.s, PAGE)
        self._keys, self._values = (x.new_zeros(case.b * pages, PAGE, *x.shape[-2:]) for x in (self.k, self.v))
        table = torch.randperm(case.b * pages, generator=self._generator, device=self.device).view(case.b, pages)
        if self._generator is not None:
            for row, sequence in zip(table, self.sequences(), strict=True):
                tokens = torch.arange(len(sequence.k), device=self.device)
                for pool, tensor in (self._keys, sequence.k), (self._values, sequence.v):
                    pool.view(torch.uint8)[row[tokens // PAGE], tokens % PAGE] = tensor.view(torch.uint8)
        return table.int()

    def _score_options(self) -> dict[str, Any]:
        case = self.case
        options: dict[str, Any] = {"scale": case.scale_bmm1, "causal": case.causal and not case.custom_mask}
        if case.custom_mask:
            keys, queries = (torch.arange(length, device=self.device) for length in (case.s, case.s_q))
            ahead = self._integers(self.k_lengths) - self._integers(self.q_lengths)
            options["mask"] = keys <= queries[:, None] + ahead[:, None, None, None]
        if case.window:
            options["window"] = case.window - 1, 0
        if case.chunk:
            options["chunk"] = case.chunk
        if case.softcap:
            options["softcap"] = case.softcap
        if case.alibi:
            options["alibi_slopes"] = torch.tensor(case.slopes(), device=self.device)
        return options

    def _int8_call(self) -> Int8Attention:
        case = self.case
        return Int8Attention(
            self.q, self.k, self.v, self.out, interleaved=case.buffers == "interleaved",
            weight_scale=case.scale_softmax, out_scale=case.scale_bmm2, **self._options,
        )  # fmt: skip

    def _attend(self) -> None:
        case = self.case
        result = tw.attention(
            self.q, self._keys, self._values, out=self.out, v_scale=case.out_scale, sink=self.sink,
            return_lse=case.save_softmax, **self._options,
        )  # fmt: skip
        self.lse = result[1] if case.save_softmax else None

    def launcher(self) -> Callable[[], None]:
        """A function that runs our kernel, and fills `out` and `lse`."""
        return self._int8_call() if self.case.dtype == "int8" else self._attend

    def sequences(self) -> Iterator[Sequence]:
        q_start = k_start = 0
        for index, (queries, keys) in enumerate(zip(self.q_lengths, self.k_lengths, strict=True)):
            if self.case.tokens == "packed":
                q_span, k_span = slice(q_start, q_start + queries), slice(k_start, k_start + keys)
                q, k, v, out = self.q[q_span], self.k[k_span], self.v[k_span], self.out[q_span]
                lse = None if self.lse is None else self.lse[:, q_span]
            else:
                q, k, v, out = self.q[index], self.k[index], self.v[index], self.out[index]
                lse = None if self.lse is None else self.lse[index, :, :queries]
            yield Sequence(q[:queries], k[:keys], v[:keys], out[:queries], out[queries:], lse)
            q_start, k_start = q_start + queries, k_start + keys

    def operations(self) -> int:
        """Two for each multiply-add of a query with a key that it sees, and with that key's value."""
        case, pairs = self.case, 0
        for queries, keys in zip(self.q_lengths, self.k_lengths, strict=True):
            if case.causal:
                seen = torch.arange(keys - queries, keys) % (case.chunk or keys) + 1
                pairs += int(seen.clamp_max(case.window or keys).sum())
            else:
                pairs += queries * keys
        return 2 * pairs * case.h * (case.d + case.dv)

    def bytes(self) -> int:
        """Of the tokens in Q, K, V and the output, each counted once."""
        case, queries, keys = self.case, sum(self.q_lengths), sum(self.k_lengths)
        read = queries * case.h * case.d + keys * case.h_kv * (case.d + case.dv)
        return read * self.q.itemsize + queries * case.h * case.dv * self.out.itemsize
