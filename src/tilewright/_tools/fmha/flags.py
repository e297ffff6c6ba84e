"""The flags of `fmha` and `fmhca`.

They have one dash and long names. `argparse` would take `-bogus` for `-b ogus`, and refuse `-scale-q -1e-3`.
"""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright._tools.fmha.case import EPSILONS, Case
from tilewright._tools.limits import MAX_BATCH, MAX_HEAD_DIM, MAX_HEADS, MAX_SEQLEN
from tilewright._tools.refusal import Refusal, quoted

PROGRAMS = "fmha", "fmhca"
_MAX_ELEMENTS = 1 << 38
_LARGEST_SCALE = 1e30
_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,30})(\.0{0,2}|\.0{4,})?\s*")  # the harness writes 2.0, but 1.000 may be 1000


def _integer(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        number = _INTEGER.fullmatch(text)
        if number is None or not least <= int(number[1]) <= most:
            raise ValueError(f"an integer from {least} to {most:,}")
        return int(number[1])

    return read


def _real(least: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text.removesuffix("f"))
        except ValueError:
            value = math.nan
        if not least <= value <= _LARGEST_SCALE:
            raise ValueError(f"a number from {least:g} to {_LARGEST_SCALE:g}")
        return value

    return read


class Flag(NamedTuple):
    names: str  # separated by spaces
    setting: str | None  # None for a hint
    value: Any  # what a switch sets, or the function that reads the next word
    meaning: str
    only: str | None = None  # the one program that has it


_LENGTH, _SIZE, _HEADS = _integer(1, MAX_SEQLEN), _integer(1, MAX_HEAD_DIM), _integer(1, MAX_HEADS)
_RANGE, _SCALE = _integer(1, 1 << 16), _real(-_LARGEST_SCALE)
_HINTS = (
    "-use-tma -ignore-b1opt -force-non-flash-attention -force-non-warp-specialization "
    "-force-non-granular-tiling -force-non-tiled"
)

SECTIONS = {
    "Sizes": [
        Flag("-b", "b", _integer(1, MAX_BATCH), "batch (128)"),
        Flag("-h", "h", _HEADS, "heads (16)"),
        Flag("-d", "d", _SIZE, "head size of Q and K (64)"),
        Flag("-dv", "dv", _SIZE, "head size of V (d)"),
        Flag("-s", "s", _LENGTH, "longest length (384)", "fmha"),
        Flag("-min-s", "min_s", _LENGTH, "lengths are uniform from here to s (s)", "fmha"),
        Flag("-s-q", "s_q", _LENGTH, "only each sequence's last N queries", "fmha"),
        Flag("-s-q", "s_q", _LENGTH, "queries (4096)", "fmhca"),
        Flag("-s-kv", "s", _LENGTH, "keys (77)", "fmhca"),
        Flag("-min-s", "min_s", _LENGTH, "a sequence has m = min(s_q, N) queries, min(s_kv, m) keys (4096)", "fmhca"),
        Flag("-fix-s", "fix_s", True, "every length is the shortest"),
        Flag("-gqa -grouped-query-attention", "h_kv", _HEADS, "heads of K and V (h)", "fmha"),
        Flag("-mqa -multi-query-attention", "h_kv", 1, "one head of K and V", "fmha"),
    ],
    "Types": [
        Flag("-fp16 -fp16-fp32", "dtype", "fp16", "float16, summed in float32 (the default)"),
        Flag("-bf16", "dtype", "bf16", "bfloat16", "fmha"),
        Flag("-int8", "dtype", "int8", "int8, with weights rounded to int8"),
        Flag("-e4m3", "dtype", "e4m3", "float8"),
        Flag("-fp16-output", "out_dtype", "fp16", "float16 output from -e4m3"),
        Flag("-bf16-output", "out_dtype", "bf16", "bfloat16 output from -e4m3"),
    ],
    "Scores": [
        Flag("-causal-mask", "causal", True, "query i sees the keys j <= i", "fmha"),
        Flag("-sliding-window-size", "window", _integer(1, 2**31 - 1), "if N < s, it sees i - N < j <= i", "fmha"),
        Flag("-chunked-attention-size", "chunk", _integer(0, MAX_SEQLEN), "causal within chunks of N", "fmha"),
        Flag("-custom-mask", "custom_mask", True, "the causal mask, given to the kernel as a tensor", "fmha"),
        Flag("-alibi", "alibi", True, "causal, with ALiBi's slopes", "fmha"),
        Flag("-softcapping-scale-bmm1", "softcap", _real(0), "a score x becomes N tanh(x / N) (0: off)"),
        Flag("-use-attention-sinks", "sinks", True, "one more logit for each head, in the denominator", "fmha"),
        Flag("-save-softmax", "save_softmax", True, "also save and check each row's max + log(sum)"),
        Flag("-scale-bmm1", "scale_bmm1", _SCALE, "scale of the scores (1 / sqrt(d))"),
        Flag("-scale-softmax", "scale_softmax", _real(0), "8-bit types: scale of the weights (int8: max(512, s); 1)"),
        Flag("-scale-bmm2", "scale_bmm2", _SCALE, "8-bit types: scale of the output (0.25)"),
    ],
    "Data, which is (uniform integer in [0, range) - range // 2) * scale": [
        Flag("-range-q", "range_q", _RANGE, "(5)"),
        Flag("-range-k", "range_k", _RANGE, "(3)"),
        Flag("-range-v", "range_v", _RANGE, "(5)"),
        Flag("-scale-q", "scale_q", _SCALE, "(1)"),
        Flag("-scale-k", "scale_k", _SCALE, "(1)"),
        Flag("-scale-v", "scale_v", _SCALE, "(0.125 for 16-bit types, else 1)"),
    ],
    "Layouts": [
        Flag("-pad-s", "pad_s", True, "[b, s, ...] in place of [total, ...]"),
        Flag("-v1", "v1", True, "[s, b, ...]"),
        Flag("-il", "buffers", "interleaved", "[3, h, d / 32, total, 32], for -int8 with d = 64", "fmha"),
        Flag("-contiguous-q-kv", "buffers", "q-kv", "Q apart from KV"),
        Flag("-separate-q-k-v", "buffers", "separate", "three buffers"),
        Flag("-paged-kv", "buffers", "paged", "K and V in shuffled pages of 64 tokens"),
    ],
    "Running": [
        Flag("-runs", "runs", _integer(1, 1_000_000), "timed runs (1)"),
        Flag("-warm-up-runs", "warm_up_runs", _integer(0, 1_000_000), "untimed runs (0)"),
        Flag("-v", "verbosity", _integer(0, 9), "0 leaves out sizes, scales and errors (1)"),
        Flag("-epsilon", "epsilon", _real(0), "tolerance (fp16 0.015, bf16 0.025, e4m3 0.15, int8 0)"),
        Flag("-skip-checks", "skip_checks", True, "do not check the result"),
        Flag(_HINTS, None, None, "hints: accepted and ignored"),
    ],
}
_NOT_BUILT = "-num-grouped-heads", "-sage-block-q", "-sage-block-k", "-sage-block-v"
_FLAGS = {
    program: {
        name: flag
        for flags in SECTIONS.values()
        for flag in flags
        if flag.only in (None, program)
        for name in flag.names.split()
    }
    for program in PROGRAMS
}


def parse(program: str, words: Sequence[str]) -> Case:
    """Of two flags for one setting, the later wins."""
    given: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        flag = _FLAGS[program].get(word)
        if flag is None:
            raise Refusal(_unknown(program, word))
        value = flag.value
        if callable(value):
            if (text := next(rest, None)) is None:
                raise Refusal(f"{word} needs a value")
            try:
                value = value(text)
            except ValueError as error:
                raise Refusal(f"{word} takes {error}, not {quoted(text)}") from None
        if flag.setting is not None:
            given[flag.setting] = value
    case = _with_defaults(program == "fmhca", given.get)
    _check(case)
    return case


def _unknown(program: str, word: str) -> str:
    if word in _NOT_BUILT:
        return f"{word} is not offered"
    if owner := next((other for other in PROGRAMS if word in _FLAGS[other]), None):
        return f"{word} is a flag of {owner}, not of {program}"
    return f"unknown flag {quoted(word)}; --help lists the flags"


def _with_defaults(cross: bool, given: Callable[..., Any]) -> Case:
    h, d, s, dtype = given("h", 16), given("d", 64), given("s", 77 if cross else 384), given("dtype", "fp16")
    s_q = given("s_q", 4096) if cross else min(given("s_q", s), s)
    is_8_bit = dtype in ("int8", "e4m3")
    window, chunk = given("window", s), given("chunk", 0)
    alibi, custom_mask = given("alibi", False), given("custom_mask", False)
    return Case(
        cross=cross,
        b=given("b", 128),
        h=h,
        h_kv=given("h_kv", h),
        d=d,
        dv=given("dv", d),
        s=s,
        s_q=s_q,
        min_s=given("min_s", 4096 if cross else s),
        fix_s=given("fix_s", False),
        dtype=dtype,
        out_dtype=given("out_dtype", dtype),
        # A mask that is a tensor has an axis for the batch, which packed tokens lack.
        tokens="v1" if given("v1") else "padded" if given("pad_s") or custom_mask else "packed",
        buffers=given("buffers", "q-kv" if cross or s_q < s else "qkv"),
        causal=given("causal", False) or window < s or chunk > 0 or alibi or custom_mask,
        window=window if window < s else 0,
        chunk=chunk,
        custom_mask=custom_mask,
        alibi=alibi,
        softcap=given("softcap", 0.0),
        sinks=given("sinks", False),
        save_softmax=given("save_softmax", False),
        scale_bmm1=given("scale_bmm1", d**-0.5),
        scale_softmax=given("scale_softmax", float(max(512, s)) if dtype == "int8" else 1.0) if is_8_bit else 1.0,
        scale_bmm2=given("scale_bmm2", 0.25) if is_8_bit else 1.0,
        ranges=(given("range_q", 5), given("range_k", 3), given("range_v", 5)),
        scales=(given("scale_q", 1.0), given("scale_k", 1.0), given("scale_v", 1.0 if is_8_bit else 0.125)),
        epsilon=given("epsilon", EPSILONS[dtype]),
        skip_checks=given("skip_checks", False),
        runs=given("runs", 1),
        warm_up_runs=given("warm_up_runs", 0),
        verbosity=given("verbosity", 1),
    )


def _check(case: Case) -> None:
    if case.h % case.h_kv:
        raise Refusal(f"-gqa {case.h_kv} must divide -h {case.h}")
    if case.out_dtype != case.dtype and case.dtype != "e4m3":
        raise Refusal(f"-{case.out_dtype}-output is offered with -e4m3, not with -{case.dtype}")
    plain = "int8", 64, 64, case.h, case.s, "packed"
    if case.buffers == "interleaved" and (case.dtype, case.d, case.dv, case.h_kv, case.s_q, case.tokens) != plain:
        raise Refusal("-il needs -int8 and a head size of 64, and excludes -gqa, -s-q, -pad-s and -v1")
    if case.dtype == "int8":
        lacking = {
            "-paged-kv": case.buffers == "paged",
            "-custom-mask": case.custom_mask,
            "-use-attention-sinks": case.sinks,
            "-save-softmax": case.save_softmax,
        }
        if name := next((name for name, is_given in lacking.items() if is_given), None):
            raise Refusal(f"{name} is not offered with -int8")
    if (elements := case.b * case.h * max(case.s, case.s_q) * max(case.d, case.dv)) > _MAX_ELEMENTS:
        raise Refusal(f"b x h x s x d is {elements:,}, and the limit is {_MAX_ELEMENTS:,}")


def help_row(names: str, meaning: str) -> str:
    lines = textwrap.wrap(names, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    if len(lines[-1]) > 28:
        lines.append("")
    return "\n".join([*lines[:-1], f"{lines[-1]:30}{meaning}"])


def describe_flags(program: str) -> str:
    lines = []
    for title, flags in SECTIONS.items():
        lines.append(f"\n{title}:")
        for flag in flags:
            if flag.only in (None, program):
                lines.append(help_row(", ".join(flag.names.split()) + " N" * callable(flag.value), flag.meaning))
    return "\n".join(lines)
