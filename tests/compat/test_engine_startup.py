"""What the engines' plug-ins share, which needs no engine: their warm-up, and their hooks."""

import logging
import random
import tomllib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from programs import ROOT, python

import tilewright as tw
from tilewright._runtime.kernel import is_cached
from tilewright.compat._engines import gated, hooks, products, startup, workloads
from tilewright.compat._engines.startup import kernels_of, workload

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
empty = partial(torch.empty, device="meta", dtype=BF16)
floats, ints = partial(empty, dtype=torch.float32), partial(empty, dtype=torch.int32)


def size(rng, most):
    return round(most ** rng.random())


def linear(rng, n, k, bias):
    products.linear(empty(size(rng, 40000), k), empty(n, k), empty(n) if bias else None)


def fp8_linear(rng):
    m, weight = size(rng, 40000), empty(2112, 7168, dtype=E4M3)
    tw.matmul(empty(m, 7168, dtype=E4M3), weight.T, a_scale=floats(56, m).T, b_scale=floats(17, 56).T)


def prompts(rng, heads):
    lengths = [size(rng, rng.choice([40, 3000])) for _ in range(size(rng, 64))]
    keys, starts = rng.choice([sum(lengths), size(rng, 65536)]), ints(len(lengths) + 1)
    q, k, v = empty(sum(lengths), heads, 192), empty(keys, heads, 192), empty(keys, heads, 256)[..., 128:]
    options = {"causal": keys == sum(lengths), "max_q_length": max(lengths), "return_lse": rng.random() < 0.5}
    tw.attention(q, k, v, q_starts=starts, k_starts=starts, **options)


def experts(rng, count, topk):
    tokens, matrices = size(rng, 40000), (empty(count, 1536, 2048), empty(count, 2048, 768))
    tw.moe(empty(tokens, 2048), *matrices, ints(tokens, topk), floats(tokens, topk))


def sparse(rng):
    queries = size(rng, 8192)
    tw.sparse_attention(empty(queries, size(rng, 128), 576), empty(99, 1, 576), ints(queries, 1, 2048), scale=0.1)


def scores(rng):
    queries, drafts, q = size(rng, 8192), size(rng, 4), partial(empty, dtype=E4M3)
    tw.index_scores(q(queries, 64, 128), q(size(rng, 99999), 128), floats(queries, 64), ends=ints(queries))
    pages, tables = empty(9, 64, 1, 132, dtype=torch.uint8), {"ends": ints(5, drafts), "page_table": ints(5, 40)}
    tw.index_scores(q(5, drafts, 64, 128), pages, floats(5 * drafts, 64), **tables)


def best_keys(rng):
    tw.top_indices(floats(size(rng, 8192), rng.randrange(1, 163840)), 2048)


def dense(n, k, bias):
    return partial(linear, n=n, k=k, bias=bias), workload(workloads.linear, n=n, k=k, dtype=BF16, bias=bias)


def packed(heads):
    sizes = {"h": heads, "d": 192, "d_v": 128, "dtype": BF16, "batch_invariant": False}
    return partial(prompts, heads=heads), workload(workloads.packed_prompts, **sizes)


def routed(count, topk):
    sizes = {"experts": count, "topk": topk, "d": 2048, "f": 768, "dtype": BF16, "fp8": False, "bias": None}
    return partial(experts, count=count, topk=topk), workload(workloads.moe, **sizes)


LAYERS = {
    "linear": dense(6144, 4096, False),
    "narrow linear with a bias": dense(576, 7168, True),
    "FP8 linear": (fp8_linear, workload(workloads.linear, n=2112, k=7168, dtype=BF16, fp8=True)),
    "prompts of 2 heads": packed(2),
    "prompts of 128 heads": packed(128),
    "8 experts": routed(8, 2),
    "128 experts": routed(128, 8),
    "sparse": (sparse, workload(workloads.sparse_attention, d=576)),
    "scores": (scores, workload(workloads.index_scores, h=64, d=128, page=64, drafts=4, dtype=torch.float32)),
    "best keys": (best_keys, workload(workloads.top_indices, width=163840)),
}


@pytest.mark.parametrize(
    "sms", [132, pytest.param(114, marks=pytest.mark.slow), pytest.param(78, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", LAYERS)
def test_no_step_needs_a_kernel_that_the_start_has_not_prepared(kind, sms):
    (step, prepared), rng = LAYERS[kind], random.Random(sms)
    needed = kernels_of([workload(partial(step, rng))] * (150 if sms == 132 else 600), sms)
    assert len(needed) > 1
    assert set(needed) <= set(kernels_of([prepared], sms))


@pytest.mark.nvrtc
@pytest.mark.slow
def test_another_process_compiles_what_the_cache_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "kernels"))
    kernels = kernels_of([workload(workloads.top_indices, width=163840)], 132)[:3]
    assert startup._compile_side_by_side(kernels) == 3
    assert all(map(is_cached, kernels))
    assert startup._compile_side_by_side(kernels) == 0


def test_a_cache_that_cannot_be_made_costs_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "file" / "kernels"))
    startup._compile_side_by_side(kernels_of([workload(workloads.sparse_attention, d=576)], 132))
    assert "one after another" in caplog.text


@pytest.mark.parametrize("engine", [SimpleNamespace(), SimpleNamespace(choose=None)])
def test_a_missing_hook_costs_one_warning(engine, caplog):
    hooks.warn_once.cache_clear()
    for _ in range(2):
        with hooks.optional("the experts"):
            hooks.wrap(engine, "choose", print)
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and "leaves the experts to the engine" in message and "choose" in message


def test_wrapping_twice_is_wrapping_once():
    def doubled(original, x):
        return 2 * original(x)

    engine = SimpleNamespace(choose=abs)
    for _ in range(2):
        hooks.wrap(engine, "choose", doubled)
    assert engine.choose(-3) == 6


def test_the_entry_points_import_nothing_heavy():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    targets = [project["entry-points"][group]["tilewright"] for group in ("vllm.general_plugins", "sglang.srt.plugins")]
    source = f"""
import pkgutil, sys
assert all(callable(pkgutil.resolve_name(target)) for target in {targets})
assert not {{"torch", "vllm", "sglang"}} & sys.modules.keys()"""
    python("-c", source)


@pytest.mark.parametrize(
    "weight",
    [torch.ones(16, 16), torch.ones(12, 16).bfloat16(), torch.ones(16, 24).bfloat16().T, torch.ones(0, 8).bfloat16()],
)
def test_a_linear_layer_that_we_would_copy_stays_with_the_engine(weight):
    assert products.linear_layer(SimpleNamespace(weight=weight)) is None


def activate(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def test_a_graph_that_was_traced_for_one_step_fuses_the_activation_of_long_steps_alone():
    unfused = []
    product = gated.gated_product("test", lambda gate_up: unfused.append(len(gate_up)) or activate(gate_up))
    graphs, weight = [], torch.randn(32, 16).bfloat16()
    compiled = torch.compile(
        product, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for rows in gated.FUSED_ROWS, 5:
        x = torch.randn(rows, 16).bfloat16()
        torch.testing.assert_close(
            compiled(x, weight).float(), activate(x.float() @ weight.float().T), atol=0.1, rtol=0.03
        )
    assert unfused == [5] and len(graphs) == 1
