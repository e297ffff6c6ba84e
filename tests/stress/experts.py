"""Trials of layers of experts, and of the gated product."""

import moe_problems as problems
import torch
from gemm_problems import BF16, FP16
from moe_problems import GRADIENT_FACTOR, TOLERANCE, assert_right_in_fp8, error, in_fp8, layer, with_gradients

import tilewright as tw
from stress.memory import guarded
from stress.trials import Trial, described

_DENSE_NAMES = {"gate_up": "gate_up", "gate_up_scale": "gate_up_scale", "gate_up_bias": "bias"}


def experts(dice, tokens, is_dense=False, is_fp8=False, trains=False, small=20, features=(64, 600)):
    """About so many `tokens`, which choose the tilings."""
    dtype, biased = BF16 if is_fp8 else dice.choice([BF16, BF16, FP16]), not is_fp8 and dice.chance(0.4)
    options, tokens = (
        {"activation": dice.choice(list(problems.ACTIVATIONS))},
        min(tokens, small) if dice.is_small else tokens,
    )
    count, topk = (1, 1) if is_dense else (dice.between(3, 8, small=3), dice.between(2, 4, small=2))
    ours, defined = (tw.gated_linear, problems.gated) if is_dense else (tw.moe, problems.moe)

    def draw():
        d = dice.near(dice.between(128, 1100, small=128), 16)
        f = 128 * dice.between(1, 3, small=1) if is_fp8 else dice.near(dice.between(*features, small=features[0]), 8)
        tensors = layer(dice.device, dice.near(tokens), count, topk, d, f, dtype, biased)
        skewed = torch.rand(tensors["ids"].shape, device=dice.device) ** dice.choice([1, 3])
        tensors["ids"] = (skewed * (count + 0.5)).long()  # some name no expert
        tensors["ids"][0, 0] = 0
        tensors = in_fp8(tensors) if is_fp8 else tensors
        if is_dense:
            tensors = {"x": tensors["x"]} | {
                new: tensors[old][0] for old, new in _DENSE_NAMES.items() if old in tensors
            }
        shape, label = (len(tensors["x"]), f if is_dense else d), described(**tensors, **options)
        if trains:
            return _training(label, ours, defined, tensors, dice.randn(*shape, dtype=dtype), options)

        def check(out):
            if is_fp8 and not is_dense:
                assert_right_in_fp8(out, ours, **tensors, **options)
            else:
                assert (worst := error(out, defined(**tensors, **options))) < TOLERANCE[dtype], worst

        return Trial(label, lambda: (ours(**tensors, **options, out=guarded(shape, dtype, dice.device)),), check)

    return draw


def _training(label, ours, defined, tensors, upstream, options):
    def check(*found):
        expected = with_gradients(defined, tensors, upstream, wide=True, **options)
        for value, (name, right) in zip(found, expected.items(), strict=True):
            # One weight's gradient, or a row of a matrix that one token has met, may nearly cancel.
            wide = [x.flatten(0 if name == "weights" else -2 if x.dim() == 3 else -1) for x in (value, right)]
            assert (worst := error(*wide)) < GRADIENT_FACTOR * TOLERANCE[upstream.dtype], f"{name}: {worst}"

    return Trial(label, lambda: tuple(with_gradients(ours, tensors, upstream, **options).values()), check)
