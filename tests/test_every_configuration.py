"""Every tiling and schedule that the library can choose, in the simulator, under several orders of its warps.

Options that leave the schedule alone, such as dtypes and memory orders, are drawn for each case, not crossed with it.
"""

import random
from itertools import product
from unittest import mock

import pytest
import torch
from attention_oracle import E4M3, check_attention
from attention_problems import LAYOUTS, random_problem
from fp8_problems import assert_product, blocks, dequantized, scales, values
from gemm_problems import BF16, FP16, FP32, Guarded, expected, integers, tiled
from sparse_problems import assert_same_bits, problem

import tilewright as tw
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.grouping import DENSE, GROUPINGS
from tilewright._ops import op
from tilewright._ops.attention.heuristics import HEAD_DIMS
from tilewright._ops.gemm import heuristics
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.torch_ops import gemm_op
from tilewright._ops.mla import heuristics as mla_heuristics
from tilewright._ops.mla import launch as mla_launch

pytestmark = pytest.mark.slow

ORDERS = range(3)
SPLIT_K = 2056
FORMS = {"dense": ["dense"], "ends": ["ends", "aligned_ends", "counts"], "depth_ends": ["depth_ends", "depth_sizes"]}


def under_every_order(run, sms):
    results = []
    for order in ORDERS:
        with tw.simulate(sms=sms, seed=order) as simulation:
            results.append(run())
        assert simulation.launches
    for other in results[1:]:
        assert_same_bits(results[0], other)


def gemm_configs():
    """Each tiling once, for one of the kinds of product that may use it."""
    rng = random.Random(0)
    for family, splits in (
        ("dense", 1),
        ("dense", heuristics.k_splits(DENSE, 64, SPLIT_K)),
        ("ends", 1),
        ("depth_ends", 1),
    ):
        orders = {"dense": product((True, False), repeat=2), "ends": [(True, True), (True, False)]}
        kinds = list(product(FORMS[family], ("bfloat16", "float32"), orders.get(family, [(False, False)])))
        for tiling in heuristics.tilings(GROUPINGS[family], splits > 1):
            configs = [
                Config(GROUPINGS[form], "bfloat16", out, *order, "", False, splits, tiling)
                for form, out, order in kinds
            ]
            if legal := [config for config in configs if heuristics.is_legal(config, 1)]:
                yield rng.choice(legal)


@pytest.mark.parametrize(
    "config", list(gemm_configs()), ids=lambda c: "-".join(map(str, (c.grouping, c.k_splits, *c.tiling)))
)
def test_gemm(config):
    """Ragged edges, more tiles than blocks, and a ring that wraps."""
    form, tiling, turned = config.grouping.name, config.tiling, not config.a_k_major
    m, n = 5 if tiling.tiny_m else tiling.block_m + 8, tiling.block_n + 24
    k = SPLIT_K if config.k_splits > 1 else tiling.block_k * (config.stages // 2 + 1) + 8
    a = integers(*[2] * (form == "counts"), m, k, transposed=turned)
    b = integers(*[2] * (form in FORMS["ends"]), k, n, transposed=config.b_k_major)
    length = k if form in FORMS["depth_ends"] else m
    groups = None if form == "dense" else torch.tensor([21, length - 3], dtype=torch.int32)
    shape = (m, n) if form in ("dense", "ends", "aligned_ends") else (2, m, n)

    def run():
        out = Guarded(shape, FP32 if config.out_dtype == "float32" else BF16, "cpu")
        with tiled(tiling):
            gemm_op.call(Call(a, b, form, groups, out=out.view))
        out.check(expected(form, a, b, groups, None, out.view))
        return []

    under_every_order(run, sms=config.cluster)


def fp8_configs():
    """Each tiling of a dense product once, with either kind of b's scales that it may have."""
    rng = random.Random(0)
    for splits in 1, heuristics.k_splits(DENSE, 64, SPLIT_K):
        for tiling in heuristics.fp8_tilings(DENSE, splits > 1):
            kind = Config(DENSE, "float8_e4m3fn", "float32", True, True, "", False, splits, tiling)
            configs = [kind._replace(b_scales=b_scales) for b_scales in ("block", "column")]
            if legal := [config for config in configs if heuristics.is_legal(config, 1)]:
                yield rng.choice(legal)


@pytest.mark.parametrize(
    "config", list(fp8_configs()), ids=lambda c: "-".join(map(str, (c.b_scales, c.k_splits, *c.tiling)))
)
def test_fp8_gemm(config):
    tiling = config.tiling
    m, n = 5 if tiling.tiny_m else tiling.block_m + 8, tiling.block_n + 24
    k = SPLIT_K if config.k_splits > 1 else min(tiling.block_k * (config.stages // 2 + 1), 1920) + 16
    a, b = values(m, k), values(k, n, transposed=True)
    a_scale, b_scale = scales(m, blocks(k)), scales(blocks(k), n if config.b_scales == "column" else blocks(n))

    def run():
        with tiled(tiling):
            out = tw.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=FP32)
        assert_product(out, dequantized(a, a_scale), dequantized(b, b_scale))
        return [out]

    under_every_order(run, sms=config.cluster)


@pytest.mark.parametrize("longest", [60, 330])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("size", [*HEAD_DIMS, 384, 512])
def test_attention(size, bits, layout, longest):
    seed = random.Random(f"{size} {bits} {layout} {longest}").getrandbits(31)
    dtypes = [BF16, FP16] if bits == 16 else [E4M3]
    kind = {"sizes": [(size, size)], "dtypes": dtypes, "layouts": [layout], "longest": longest}
    operands, options = random_problem(seed, "cpu", extras=layout != "dense", **kind)
    if operands[0].numel():
        under_every_order(lambda: [check_attention(*operands, **options)], sms=4)


@pytest.mark.parametrize("sms", [1, 16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", HEAD_DIMS)
def test_decoding(size, layout, sms):
    """Blocks share one multiprocessor, or tiles are split to fill many."""
    seed = random.Random(f"{size} {layout} {sms}").getrandbits(31)
    kind = {"sizes": [(size, size)], "dtypes": [BF16, FP16], "layouts": [layout], "longest": 900}
    operands, options = random_problem(seed, "cpu", extras=layout != "dense", decodes=True, **kind)
    if operands[0].numel():
        under_every_order(lambda: [check_attention(*operands, **options)], sms=sms)


@pytest.mark.parametrize("size", [512, 576])
@pytest.mark.parametrize("schedule", mla_heuristics.CONFIGS, ids=str)
def test_sparse_attention(schedule, size):
    queries, topk = (3, 300) if schedule.kv_splits == 1 else (1, 140 * schedule.kv_splits)
    inputs = problem("cpu", queries=queries, heads=schedule.block_heads + 3, size=size, topk=topk, dead=0.1, sink=True)
    with mock.patch.object(mla_launch, "choose", lambda *sizes: schedule), mock.patch.object(op, "_plans", {}):
        under_every_order(inputs.check, sms=2)
