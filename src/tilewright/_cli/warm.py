"""`tilewright warm`."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import torch
import typer

from tilewright._cli.cache import cannot, describe_cache
from tilewright._cli.terminal import counted, fail, progress, say
from tilewright._ops.warmup import OPERATORS, compile_kernels, kernels_for, require_cached
from tilewright._runtime import cache, nvrtc
from tilewright._tools import model_config

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "e4m3": torch.float8_e4m3fn}
_SWITCHES = {"false": False, "true": True}
_LAYOUTS = {name: name for name in ("nt", "nn", "tn", "tt")}
_B_SCALES = {name: name for name in ("block", "column", "channel")}
_MAX_CALLS = 1_000_000

Request = tuple[str, dict[str, list[Any]]]  # an operator or a model, and the values of those parameters that were given


def _function(operator: str) -> Callable[..., None]:
    """Any other word is a model's folder, or its `config.json`."""
    return OPERATORS.get(operator) or partial(model_config.serve, Path(operator))


def _defaults(operator: str) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(_function(operator)).parameters.items()}


def _choices(default: object) -> dict[str, Any] | None:
    """The words that a parameter takes, unless it is a size."""
    words = _B_SCALES if default in _B_SCALES else _LAYOUTS
    tables: dict[type, dict[str, Any]] = {bool: _SWITCHES, str: words, torch.dtype: _DTYPES}
    return {"auto": None, **_DTYPES} if default is None else tables.get(type(default))


def _values(name: str, text: str, default: object) -> Sequence[Any]:
    if choices := _choices(default):
        if text.lower() not in choices:
            raise ValueError(f"{name} takes {', '.join(choices)}, not {text!r}")
        return [choices[text.lower()]]
    if text == "0" and default == 0:
        return [0]
    bounds = text.split(":")
    if len(bounds) <= 3 and all(bound.isdecimal() and len(bound) <= 10 and 0 < int(bound) < 2**31 for bound in bounds):
        first, last, step = (*map(int, bounds if len(bounds) > 1 else bounds * 2), 1)[:3]
        if 0 < len(sizes := range(first, last + 1, step)) <= _MAX_CALLS:
            return sizes
    raise ValueError(
        f"{name} takes positive sizes, or rising ranges FIRST:LAST[:STEP] of up to a million, not {text!r}"
    )


def parse(words: Sequence[str]) -> list[Request]:
    requests: list[Request] = []
    for word in words or OPERATORS:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier() and requests):
            if word not in OPERATORS and not os.path.exists(word):
                choices = f"choose from {', '.join(OPERATORS)}, or give a model's folder or config.json"
                raise ValueError(f"expected an operator, not {word!r}, and there is no such file; {choices}")
            requests.append((word, {}))
            continue
        operator, given = requests[-1]
        defaults = _defaults(operator)
        if name not in defaults:
            raise ValueError(f"{operator} has no parameter {name!r}; it takes {', '.join(defaults)}")
        given.setdefault(name, []).extend(x for part in text.split(",") for x in _values(name, part, defaults[name]))
        if math.prod(map(len, given.values())) > _MAX_CALLS:
            raise ValueError(
                f"{operator} has over {_MAX_CALLS:,} combinations; give a range a step, as in m=1:16384:16"
            )
    return requests


def _call(operator: str, sizes: dict[str, Any]) -> None:
    try:
        _function(operator)(**sizes)
    except RuntimeError as error:
        spelled = " ".join(f"{name}={value}" for name, value in sizes.items())
        raise ValueError(f"{operator} {spelled}: {error}") from None


def calls(requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
    for operator, given in requests:
        for values in product(*given.values()):
            yield partial(_call, operator, dict(zip(given, values, strict=True)))


def _require_writable_cache() -> None:
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        fail(cannot("write to", error), status=1)


def _usage(operator: str) -> str:
    def spelled(default: object) -> object:
        return next((word for word, value in (_choices(default) or {}).items() if value == default), default)

    return " ".join([operator, *(f"{name}={spelled(default)}" for name, default in _defaults(operator).items())])


def warm(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="OPERATOR|MODEL NAME=VALUES", help="Default: every operator.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one for each core.")] = None,
) -> None:
    try:
        kernels = kernels_for(progress(list(calls(parse(words or []))), "Choosing kernels"))
    except ValueError as error:
        fail(str(error))
    _require_writable_cache()
    before = set(cache.entries())
    try:
        nvrtc.version()  # its error says what to install
        list(progress(compile_kernels(kernels, jobs), "Compiling", len(kernels)))
        require_cached(kernels)
    except RuntimeError as error:
        fail(str(error), status=1)
    say(f"These calls use {counted(len(kernels), 'kernel')}, {len(set(cache.entries()) - before)} new to the cache.")
    say(describe_cache())


warm.__doc__ = "\n\n".join(
    [
        "Compile the kernels for chosen operators and sizes into the cache. It needs no GPU.",
        "Values are lists and ranges, and every combination is taken: "
        "tilewright warm matmul m=1:16384 n=4096,7168 attention d=64,128 causal=true,false",
        "The operators and their defaults, where h_kv=0 means h, s_kv=0 means s_q, and d_v=0 means d:",
        *map(_usage, OPERATORS),
        f"A model's folder or config.json stands for `serving` with its layers' sizes: {_usage('MODEL')}.",
    ]
)
