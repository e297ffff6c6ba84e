"""Random numbers with the bits of cuRAND's Philox4x32-10. Each thread has a stream of its own."""

from typing import Any, NamedTuple

from tilewright import language as T
from tilewright._ir import arith, builder
from tilewright._ir.source import KernelError
from tilewright.language._scopes import current

_PHILOX = "curandStatePhilox4_32_10_t"
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


class _Stream(NamedTuple):
    seed: T.Expr
    sequence: T.Expr
    position: Any  # a variable


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts the stream `seq` at its number `off`. By default, `seq` counts the threads along the grid's x."""
    if generator != _PHILOX:
        raise KernelError(f"the only generator is {_PHILOX!r}, not {generator!r}")
    if seq is None:
        seq = T.int64(T.get_block_binding()) * current().program.block_shape[0] + T.get_thread_binding()
    seed, seq = builder.let(T.uint64(seed), "seed"), builder.let(T.uint64(seq), "sequence")
    current().extras["stream"] = _Stream(seed, seq, T.named(T.alloc_var(T.uint64, init=off), "position"))


def _words(value: T.Expr) -> list[T.Expr]:
    return [T.uint32(value), T.uint32(value >> 32)]


def rng_rand() -> T.Expr:
    """The stream's next uint32."""
    if (stream := current().extras.get("stream")) is None:
        raise KernelError("random numbers need a T.rng_init before them")
    position = builder.let(arith.lift(stream.position), "position")
    stream.position.set(position + 1)
    counter, key = _words(position >> 2) + _words(stream.sequence), _words(stream.seed)
    for _ in range(10):
        products = (T.uint64(word) * T.uint64(factor) for word, factor in zip(counter[::2], _MULTIPLIERS, strict=True))
        (low0, high0), (low1, high1) = (_words(builder.let(product, "product")) for product in products)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [builder.let(word + T.uint32(step), "key") for word, step in zip(key, _KEY_STEPS, strict=True)]
    lower, upper = (arith.select(position & 1 == 0, *counter[first : first + 2]) for first in (0, 2))
    return builder.let(arith.select(position & 2 == 0, lower, upper), "random")


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> T.Expr:
    """A float32 above 0 and up to 1."""
    if (bit, dist) != (32, "uniform"):
        raise KernelError(f"only uniform numbers of 32 bits are offered; make {dist} ones of {bit} from T.rng_rand")
    return T.float32(rng_rand()) * 2.0**-32 + 2.0**-33
