"""Every tiling and schedule that the library can choose, in the simulator, under three orders of its warps.

Options that leave the schedule alone, such as dtypes and memory orders, are drawn for each case, not crossed with it.
"""

import random
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import product
from unittest import mock

import latent_problems
import moe_problems
import pytest
import torch
from attention_gradients import check_gradients
from attention_oracle import E4M3, check_attention, ints, randn
from attention_problems import LAYOUTS, random_problem
from fp8_problems import assert_product, blocks, dequantized, scales, values
from gemm_problems import BF16, FP16, FP32, Guarded, expected, integers, tiled
from indexer_problems import best_positions, scoring
from moe_problems import GRADIENT_FACTOR, TOLERANCE, error, with_gradients
from sparse_problems import assert_same_bits, problem
from stress.attention import int8_trial
from stress.kinds import KINDS
from stress.rounds import Round, Runner
from stress.trials import Dice
from test_machine_code import attentions

import tilewright as tw
from tilewright._kernels.attention.config import Config as AttentionConfig
from tilewright._kernels.attention.promotion import INTERVAL
from tilewright._kernels.attention.score_mod import Alibi, Functions, Softcap
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.grouping import DENSE, GROUPINGS
from tilewright._ops import op, route, warmup
from tilewright._ops.attention import division
from tilewright._ops.attention import heuristics as attention_heuristics
from tilewright._ops.attention.backward import heuristics as backward_heuristics
from tilewright._ops.attention.heuristics import HEAD_DIMS
from tilewright._ops.gemm import heuristics
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.torch_ops import gemm_op
from tilewright._ops.indexer.heuristics import SHORTEST_PART, choose_scores, choose_topk
from tilewright._ops.mla import heuristics as mla_heuristics
from tilewright._ops.mla import launch as mla_launch

pytestmark = pytest.mark.slow

ORDERS = range(3)
SPLIT_K = 2056
SHARDS = 32  # for lists that take too long to make while the tests are collected
CPU = torch.device("cpu")
FORMS = {"dense": ["dense"], "ends": ["ends", "aligned_ends", "counts"], "depth_ends": ["depth_ends", "depth_sizes"]}


def under_every_order(run, sms):
    results = []
    for order in ORDERS:
        torch.manual_seed(1)
        with tw.simulate(sms=sms, seed=order) as simulation:
            results.append(run())
        assert simulation.launches
    for other in results[1:]:
        assert_same_bits(results[0], other)


@contextmanager
def forcing(module, **choices):
    """Each of these functions returns that choice."""
    functions = {name: mock.Mock(return_value=choice) for name, choice in choices.items()}
    with mock.patch.multiple(module, **functions), mock.patch.object(op, "_plans", {}):
        yield


def distinct(cases, key):
    """The first case for each key."""
    found = {}
    for case in cases:
        found.setdefault(key(*case), case)
    return list(found.values())


def checked(made, results):
    made.check(*results)
    return results


def check_shard(cases, shard, check):
    for case in cases[shard::SHARDS]:
        try:
            check(case)
        except Exception as failure:
            failure.add_note(f"The case: {case}")
            raise


def gemm_sizes(config):
    """m, n and the multiprocessors. Under stream-K, two workers share three tiles."""
    tiling = config.tiling
    if tiling.stream_k:
        return tiling.block_m * tiling.cluster_m - 8, 2 * tiling.block_n * tiling.cluster_n + 24, 2 * config.cluster
    return 5 if tiling.tiny_m else tiling.block_m + 8, tiling.block_n + 24, config.cluster


def gemm_steps(config):
    return 8 if config.tiling.stream_k else config.stages // 2 + 1


def gemm_configs():
    """Each tiling, with a tail and without, for one of the kinds of product that may use it."""
    rng = random.Random(0)
    for family, splits in (
        ("dense", 1),
        ("dense", heuristics.k_splits(DENSE, 64, 2 * SPLIT_K)),
        ("ends", 1),
        ("depth_ends", 1),
    ):
        orders = {"dense": product((True, False), repeat=2), "ends": [(True, True), (True, False)]}
        kinds = list(product(FORMS[family], ("bfloat16", "float32"), orders.get(family, [(False, False)])))
        by_schedule = defaultdict(list)
        for (form, out, order), k in product(kinds, (SPLIT_K, 64)):
            kind = Config(GROUPINGS[form], "bfloat16", out, *order, "", False, splits, heuristics.UNTILED)
            for config in heuristics.candidates(kind, k, 1, 132).configs:
                by_schedule[config.tiling, config.body_n].append(config)
        yield from map(rng.choice, by_schedule.values())


@pytest.mark.parametrize(
    "config", list(gemm_configs()), ids=lambda c: "-".join(map(str, (c.grouping, c.k_splits, c.body_n, *c.tiling)))
)
def test_gemm(config):
    """Ragged edges, more tiles than blocks, and a ring that wraps."""
    form, tiling, turned = config.grouping.name, config.tiling, not config.a_k_major
    m, n, sms = gemm_sizes(config)
    k = SPLIT_K if config.k_splits > 1 else tiling.block_k * gemm_steps(config) + 8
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

    under_every_order(run, sms)


def fp8_configs():
    """Each tiling of dense and of grouped products once, with either kind of b's scales that it may have."""
    rng = random.Random(0)
    for form, splits in (
        ("dense", 1),
        ("dense", heuristics.k_splits(DENSE, 64, 2 * SPLIT_K)),
        ("ends", 1),
        ("counts", 1),
    ):
        for tiling in heuristics.fp8_tilings(GROUPINGS[form], splits > 1):
            kind = Config(GROUPINGS[form], "float8_e4m3fn", "float32", True, True, "", False, splits, tiling)
            configs = [kind._replace(b_scales=b_scales) for b_scales in ("block", "column")]
            if legal := [config for config in configs if heuristics.is_legal(config, 1)]:
                yield rng.choice(legal)


@pytest.mark.parametrize(
    "config", list(fp8_configs()), ids=lambda c: "-".join(map(str, (c.grouping, c.b_scales, c.k_splits, *c.tiling)))
)
def test_fp8_gemm(config):
    form, tiling = config.grouping.name, config.tiling
    m, n, sms = gemm_sizes(config)
    k = 2 * SPLIT_K if config.k_splits > 1 else min(tiling.block_k * gemm_steps(config), 1920) + 16
    of_a, of_b, columns = (
        [2] * (form == "counts"),
        [2] * (form != "dense"),
        n if config.b_scales == "column" else blocks(n),
    )
    a, b = values(*of_a, m, k), values(*of_b, k, n, transposed=True)
    a_scale, b_scale = scales(*of_a, m, blocks(k)), scales(*of_b, blocks(k), columns)
    left, right, groups = dequantized(a, a_scale), dequantized(b, b_scale), None if form == "dense" else ints([21, m])
    parts = {
        "dense": [(..., ...)],
        "ends": [(slice(21), 0), (slice(21, m), 1)],
        "counts": [((0, slice(21)), 0), (1, 1)],
    }

    def run():
        out = torch.zeros(*of_a, m, n)
        with tiled(tiling):
            gemm_op.call(Call(a, b, form, groups, out=out, a_scale=a_scale, b_scale=b_scale))
        for rows, group in parts[form]:
            assert_product(out[rows], left[rows], right[group])
        return [out]

    under_every_order(run, sms)


@cache
def attention_configs():
    """Those that the test of the machine code compiles."""
    arguments = [kernel._recipe[-1] for kernel in warmup.kernels_for([attentions])]
    return [x for x in arguments if isinstance(x, AttentionConfig) and x.dtype != "float16"]


def problem_for(config):
    """Two tiles of queries with a ragged edge, and keys that wrap the stages."""
    group, dtype, kv_dtype = 2 if config.pack_gqa else 1, getattr(torch, config.dtype), getattr(torch, config.kv_dtype)
    queries, keys = 3 if config.decodes else config.block_m // group + 5, config.block_n * config.kv_stages + 9
    keys += INTERVAL if config.promotion else 0
    page = {"tma_pages": config.page_rows, "cp_async": 5}.get(config.loader)
    pages, spare = -(-keys // (page or keys)), config.loader == "elements"
    q = randn(1, queries, group, config.cluster * config.head_dim, dtype=dtype)
    k, v = (
        randn(pages, page or keys, 1, x + spare, dtype=kv_dtype)[..., :x] for x in (q.shape[-1], config.out_columns)
    )
    score_mods, mask_mods, *_ = config.functions
    options = {
        "out_dtype": getattr(torch, config.out_dtype) if config.is_fp8 else None,
        "page_table": torch.randperm(pages).int()[None] if page else None,
        "k_lengths": None if config.tables == "none" else ints([keys]),
        "k_scale": torch.full((1, 1), 0.7) if config.descale else None,
        "softcap": 3.0 if Softcap in score_mods else None,
        "alibi_slopes": torch.rand(group) / 64 if Alibi in score_mods else None,
        "mask": torch.rand(queries, pages * (page or keys)) < 0.7 if mask_mods else None,
    }
    return (q, k, v), options


def check_attention_config(config):
    operands, options = problem_for(config)
    schedule = "decode" if config.decodes else "batch" if config.pack_gqa else "tiles"
    choices = {"choose_schedule": schedule, f"{schedule}_config": config}
    with forcing(attention_heuristics, **choices), forcing(division, _shares=3 if config.split_kv else 0):
        under_every_order(lambda: [check_attention(*operands, **options)], sms=3 * config.cluster)


@cache
def attention_schedules():
    """One for each set of the fields that change how warps meet."""

    def schedule(config):
        return replace(config, head_dim=0, head_dim_v=0, block_n=0, out_dtype="", descale=False, functions=Functions())

    return [config for (config,) in distinct(zip(attention_configs()), schedule)]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_attention_schedules(shard):
    check_shard(attention_schedules(), shard, check_attention_config)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_other_attention_configurations(shard):
    check_shard([x for x in attention_configs() if x not in attention_schedules()], shard, check_attention_config)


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
    with forcing(mla_launch, choose=schedule):
        under_every_order(inputs.check, sms=2)


@cache
def backward_cases():
    """The sizes of the heads, and each schedule that their sequences and functions may choose."""
    sizes = [*((size, size) for size in backward_heuristics.HEAD_DIMS), (192, 128), (128, 256), (512, 64)]
    cases = []
    for (size, value_size), length, softcap in product(sizes, (64, 512, 1000, 4096), (None, 30.0)):
        q, v = (torch.empty(1, length, 1, x, dtype=BF16, device="meta", requires_grad=True) for x in (size, value_size))
        kernels = warmup.kernels_for([partial(differentiate, q, v, softcap)])
        configs = [x._recipe[1] for x in kernels if repr(x).startswith("backward_kernel")]
        cases += [(size, value_size, config.block_m, config.turn) for config in configs if config.dk_columns]
    return list(product(dict.fromkeys(cases), ("plain", "split heads", "tables")))


def differentiate(q, v, softcap):
    warmup._differentiate(tw.attention(q, q, v, softcap=softcap), q)


def check_backward_case(case):
    """All but the plain form sum in order, so that they must give the same bits."""
    (size, value_size, block_m, turn), form = case
    q = randn(1, 2 * block_m + 9, 1 if form == "plain" else 2, size)
    k, v = (randn(1, 140, 1, x) for x in (size, value_size))
    options = {"k_lengths": ints([135]), "sink": torch.randn(2), "causal": True} if form == "tables" else {}
    divide = backward_heuristics.divide

    def divided(shape, config, sms, *modes):
        """For one multiprocessor, a group's heads stay together."""
        schedule = divide(shape, config, sms if form == "split heads" else 1, modes[0], form == "split heads")
        return schedule._replace(workers=min(sms, schedule.tiles))

    def run():
        gradients = check_gradients(q, k, v, deterministic=form != "plain", **options)
        return [] if form == "plain" else gradients

    forced = forcing(backward_heuristics, _block_m=block_m, _turn=turn)
    with forced, mock.patch.object(backward_heuristics, "divide", divided):
        under_every_order(run, sms=2)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_attention_backward(shard):
    check_shard(backward_cases(), shard, check_backward_case)


@pytest.mark.parametrize("length", [128, 192, 256])
@pytest.mark.parametrize("size", [32, 64, 128, 256, 512])
def test_int8_attention(size, length):
    trial = int8_trial(Dice(0, CPU, is_small=True), (1, length, 2, size))
    under_every_order(lambda: checked(trial, trial.call()), sms=1)


def gated_tilings(tokens, f, form, is_dense, sms):
    """Of each product of a layer that has one expert. A dense layer trains on the tilings that it infers on."""
    layer = warmup.gated_linear if is_dense else partial(warmup.moe, experts=1, topk=1, train=form == "train")
    token = route.meta_sms.set(sms)
    kernels = warmup.kernels_for([partial(layer, tokens, d=272, f=f, dtype=E4M3 if form == "fp8" else BF16)])
    route.meta_sms.reset(token)
    configs = [x._recipe[1] for x in kernels if isinstance(x._recipe[-1], Config)]
    return {config for config in configs if config.swap_ab or config.activation or config.gathers}


@cache
def layer_cases():
    """The fewest tokens that reach each tiling. Only long rows reach the one for Mixtral's second product."""
    counts, cases, seen = [count for count in warmup._LAYER_TOKENS if 8 < count < 1100], [], set()
    for case in product(counts, (128, 256, 4224), ("forward", "fp8", "train"), (False, True), (2, 16)):
        if not (tilings := gated_tilings(*case)) <= seen:
            cases.append(case)
            seen |= tilings
    return cases


def check_layer_case(case):
    tokens, f, form, is_dense, sms = case
    tensors = moe_problems.layer(CPU, tokens, 1, 1, 16 if f > 256 else 272, f)
    tensors = moe_problems.in_fp8(tensors) if form == "fp8" else tensors
    ours, defined = (tw.gated_linear, moe_problems.gated) if is_dense else (tw.moe, moe_problems.moe)
    if is_dense:
        tensors = {"x": tensors["x"]} | {name: x[0] for name, x in tensors.items() if name.startswith("gate_up")}

    def infer():
        out = ours(**tensors)
        if form == "fp8" and not is_dense:
            moe_problems.assert_right_in_fp8(out, ours, **tensors)
        else:
            assert error(out, defined(**tensors)) < TOLERANCE[BF16]
        return [out]

    def train():
        upstream = torch.randn_like(tensors["x"])
        found, right = with_gradients(ours, tensors, upstream), with_gradients(defined, tensors, upstream, wide=True)
        for name, value in found.items():
            rows = [x.flatten(0 if name == "weights" else -1) for x in (value, right[name])]
            assert error(*rows) < GRADIENT_FACTOR * TOLERANCE[BF16], name
        return list(found.values())

    under_every_order(train if form == "train" else infer, sms)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_gated_layers(shard):
    check_shard(layer_cases(), shard, check_layer_case)


@pytest.mark.parametrize("sms", [1, 4])
@pytest.mark.parametrize("page", [16, 64])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, FP16), (BF16, E4M3), (E4M3, E4M3)], ids=str)
@pytest.mark.parametrize("size", [512, 576])
def test_latent_attention(size, dtypes, page, sms):
    """One block takes all sequences, or the long one is split."""
    made = latent_problems.dense(CPU, [330, 3], 2, 8, size=size, page=page, dtype=dtypes[0], cache_dtype=dtypes[1])
    under_every_order(lambda: checked(made, tw.latent_attention(made.q, made.cache, **made.options)), sms)


@pytest.mark.parametrize("sms", [1, 4])
@pytest.mark.parametrize("extra", [None, (70, 2)], ids=str)
@pytest.mark.parametrize("token_bytes", latent_problems.PACKED)
def test_sparse_attention_on_packed_caches(token_bytes, extra, sms):
    made = latent_problems.sparse(CPU, 2 if sms == 1 else 1, 200 if sms == 1 else 520, 16, token_bytes, extra=extra)
    under_every_order(lambda: checked(made, tw.sparse_attention(made.q, made.kv, made.indices, **made.options)), sms)


@pytest.mark.parametrize(
    ("queries", "heads", "size", "page"),
    distinct(
        product((1, 2, 3, 4, 5, 8, 9, 17), (32, 64, 128, 136), (64, 128), (0, 32, 64)),
        lambda queries, heads, size, page: choose_scores(queries, heads, size, "float32", page),
    ),
)
def test_index_scores(queries, heads, size, page):
    made = scoring(CPU, [list(range(890 - queries, 890))], 896, heads=heads, head_dim=size, page_size=page)
    under_every_order(lambda: [made.check(clean=True)], sms=1)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "sms"),
    distinct(
        product((1, 3), [parts * SHORTEST_PART + 900 for parts in (0, 1, 3, 7)], (2, 16)),
        lambda rows, width, sms: choose_topk(rows, width, "float32", sms),
    ),
)
def test_top_indices(rows, width, sms, dtype):
    scores = torch.randn(rows, width).to(dtype)
    right = best_positions(scores, 300)
    under_every_order(lambda: [assert_same_bits([tw.top_indices(scores, 300)], [right])], sms)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_the_stress_test(kind):
    """These reach the kernels that have one schedule, and users' functions and dropout."""
    events = []
    Runner(Round(kind, 0, 1, is_small=True), CPU, lambda *event: events.append(event)).run()
    assert [event for event in events if event[0] in ("passed", "failed")] == [("passed", kind)]
