"""Gated activations, `f(gate) * up`, and their derivatives, on float32 scalars."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T

_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)  # of GELU's tanh form
GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0


def _sigmoid(x: T.Expr, scale: float = 1.0) -> T.Expr:
    return T.fast_rcp(1.0 + T.exp2(T.rounded_mul(x, -scale * math.log2(math.e))))


def _swish(x: T.Expr, alpha: float) -> tuple[T.Expr, T.Expr]:
    share = _sigmoid(x, alpha)
    return share, alpha * share * (1.0 - share)


def _normal(x: T.Expr) -> tuple[T.Expr, T.Expr]:
    return T.fma(T.erf(x * math.sqrt(0.5)), 0.5, 0.5), T.exp2(x * x * (-0.5 * math.log2(math.e))) / math.sqrt(math.tau)


def _normal_by_tanh(x: T.Expr) -> tuple[T.Expr, T.Expr]:
    share = _sigmoid(x * T.fma(x * x, _CUBIC, 1.0), 2 * _TANH_SCALE)
    return share, share * (1.0 - share) * (2 * _TANH_SCALE) * T.fma(x * x, 3 * _CUBIC, 1.0)


# Each f is x times a share between 0 and 1. These give the share and its derivative.
SHARES: dict[str, Callable[[T.Expr], tuple[T.Expr, T.Expr]]] = {
    "silu": lambda x: _swish(x, 1.0),
    "gelu": _normal,
    "gelu_tanh": _normal_by_tanh,
    "gpt_oss": lambda x: _swish(x, GPT_OSS_ALPHA),
}


class Activation(NamedTuple):
    name: str
    limit: float | None = None  # the most that the gate may be, and that `up` may be in magnitude

    def value(self, gate: T.Expr, up: T.Expr) -> T.Expr:
        gate, up = self._factors(gate, up)
        return gate * SHARES[self.name](gate)[0] * up

    def derivatives(self, gate: T.Expr, up: T.Expr) -> tuple[T.Expr, T.Expr]:
        """By `gate`, and by `up`."""
        x, factor = self._factors(gate, up)
        share, slope = SHARES[self.name](x)
        by_gate, by_up = T.fma(x, slope, share) * factor, x * share
        if self.limit is None:
            return by_gate, by_up
        return T.if_then_else(gate > self.limit, 0.0, by_gate), T.if_then_else(T.abs(up) > self.limit, 0.0, by_up)

    def _factors(self, gate: T.Expr, up: T.Expr) -> tuple[T.Expr, T.Expr]:
        if (limit := self.limit) is not None:  # `T.min` would turn NaN into the limit
            gate = T.if_then_else(gate > limit, limit, gate)
            up = T.if_then_else(T.abs(up) > limit, T.clamp(up, -limit, limit), up)
        return gate, up + 1.0 if self.name == "gpt_oss" else up
