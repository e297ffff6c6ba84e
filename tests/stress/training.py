"""Trials of attention's gradients, dense and sparse. A call is a forward and a backward pass."""

from functools import cache, partial

import torch
from attention_oracle import oracle
from flex_problems import by_definition, dense, masks
from sparse_problems import by_definition as sparse_by_definition
from sparse_problems import problem
from torch.nn.attention.flex_attention import create_block_mask

import tilewright as tw
from stress.attention import Sequences
from stress.trials import Trial, described

# Times the error of plain PyTorch in the same type. Both are the largest of many roundings, and among thousands of
# trials some pair differs by more than the factor of 2 that the fixed tests allow.
MARGIN = 4


def _both_passes(function, tensors, dout):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))


def _trial(dice, label, ours, defined, operands, learned=(), *, columns, is_steady):
    """`ours` and `defined` take the 16-bit `operands`, and then the float32 tensors that are `learned`."""
    dtype, tensors = operands[0].dtype, (*operands, *learned)
    dout = dice.randn(*operands[0].shape[:-1], columns, dtype=dtype)

    @cache
    def reference():
        exact, plain = _both_passes(defined, [x.double() for x in tensors], dout), _both_passes(defined, tensors, dout)
        bounds = [
            MARGIN * torch.maximum((theirs - right).nan_to_num(0).abs(), (right.to(dtype) - right).abs()).max() + 1e-5
            for right, theirs in zip(exact[: 1 + len(operands)], plain, strict=False)
        ]
        return exact, bounds + [
            4 * torch.finfo(dtype).eps * (x.norm() + exact[1].norm()) for x in exact[1 + len(operands) :]
        ]

    def check(*found):
        exact, bounds = reference()
        errors = [
            (x - right).abs().max() if index <= len(operands) else (x - right).norm()
            for index, (x, right) in enumerate(zip(found, exact, strict=True))
        ]
        shares = (torch.stack(errors) / torch.stack(bounds)).tolist()
        assert all(share <= 1 for share in shares), (
            f"the output's and the gradients' errors over their bounds: {shares}"
        )

    return Trial(label, partial(_both_passes, ours, tensors, dout), check, None if is_steady else 1)


def backward(dice, layout, **kind):
    sequences = Sequences(dice, layout, keys=(80, 1000), **kind)

    def draw():
        (q, k, v), options = sequences.draw()
        options |= sequences.masks()
        sinks, is_steady = [2 * dice.randn(q.shape[-2])] * (layout == "packed"), dice.chance(0.5)

        def ours(q, k, v, sink=None):
            return tw.attention(q, k, v, sink=sink, deterministic=is_steady, **options)

        def defined(q, k, v, sink=None):
            return oracle(q, k, v, q.dtype, sink=sink, **options)[0]

        label = described(q=q, k=k, v=v, deterministic=is_steady, **options)
        return _trial(dice, label, ours, defined, (q, k, v), sinks, columns=v.shape[-1], is_steady=is_steady)

    return draw


def biased(dice):
    sequences = Sequences(dice, "dense", sizes=(64, 64), queries=(80, 500), keys=(80, 500))

    def draw():
        (q, k, v), _ = sequences.draw()
        bias = dice.randn(q.shape[2], q.shape[1], k.shape[1])

        def ours(q, k, v, bias):
            return tw.attention(q, k, v, bias=bias)

        def defined(q, k, v, bias):
            return by_definition(q, k, v, q.dtype, lambda scores, *_: scores + bias)[0]

        return _trial(dice, described(q=q, k=k), ours, defined, (q, k, v), [bias], columns=64, is_steady=False)

    return draw


def masked(dice, has_blocks):
    """A function alone is searched for empty blocks only from 512 by 512 scores on."""
    size, name = dice.choice([64, 128]), dice.choice(["document", "window", "prefix"])
    sequences = Sequences(dice, "dense", sizes=(size, size), queries=(200, 900), keys=(200, 900))
    if not has_blocks:
        sequences.queries = sequences.keys = 700

    def draw():
        (q, k, v), _ = sequences.draw()
        sizes, is_steady = (len(q), q.shape[2], q.shape[1], k.shape[1], dice.device), dice.chance(0.5)
        function = masks(*sizes)[name]
        mask = {"block_mask": create_block_mask(function, *sizes)} if has_blocks else {"mask_mod": function}
        keep = cache(lambda: dense(function, q, k))

        def defined(q, k, v):
            return by_definition(q, k, v, q.dtype, keep=keep())[0]

        label = described(q=q, k=k, mask=name, deterministic=is_steady)
        ours = partial(tw.attention, deterministic=is_steady, **mask)
        return _trial(dice, label, ours, defined, (q, k, v), columns=size, is_steady=is_steady)

    return draw


def dropping(dice):
    size = dice.choice([64, 128])
    sequences = Sequences(dice, "dense", sizes=(size, size), keys=(80, 4 * size))

    def draw():
        (q, k, v), _ = sequences.draw()
        rate, seed, keys = dice.choice([0.1, 0.5]), dice.getrandbits(31), k.shape[1]

        def ours(q, k, v):
            torch.manual_seed(seed)
            return tw.attention(q, k, v, dropout=rate, deterministic=True)

        @cache
        def kept():
            """Read off outputs whose scores are equal, and whose values are the rows of an identity."""
            parts = torch.eye(keys, keys + -keys % size, dtype=v.dtype, device=v.device).split(size, 1)
            outs = [ours(torch.zeros_like(q), k, torch.empty_like(v).copy_(part[:, None])) for part in parts]
            mask = torch.cat(outs, -1)[..., :keys].transpose(1, 2) != 0
            assert abs(mask.float().mean() - (1 - rate)) < 3.5 / mask.numel() ** 0.5  # 7 deviations or more
            return mask

        def defined(q, k, v):
            q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
            return (((q @ k.mT * size**-0.5).softmax(-1) * kept() / (1 - rate)) @ v).transpose(1, 2)

        return _trial(dice, described(q=q, k=k, dropout=rate), ours, defined, (q, k, v), columns=size, is_steady=True)

    return draw


def sparse_backward(dice, least_rows=0):
    size, heads = dice.choice([512, 576]), dice.choice([16, 64, 72, 128])
    queries, topk = dice.between(20, 160, small=2), dice.between(64, 300, small=70)

    def draw():
        sizes = {"queries": dice.near(queries), "heads": heads, "size": size, "topk": dice.near(topk)}
        options = {"rows": least_rows + dice.between(30, 3000), "dead": dice.choice([0, 0.3])}
        options["lengths"] = dice.chance(0.5)
        with dice.device:
            made = problem(dice.device, **sizes, **options)

        def ours(q, kv, sink):
            return made.but(q=q, kv=kv, sink=sink).run()[0]

        def defined(*tensors):
            return sparse_by_definition(made, *tensors)[0]

        label, operands = described(**sizes, **options), (4 * made.q, 4 * made.kv)
        return _trial(dice, label, ours, defined, operands, [dice.randn(heads) + 3], columns=512, is_steady=False)

    return draw
