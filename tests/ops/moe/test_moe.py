"""`tw.moe` and `tw.gated_linear` against float64, with their gradients."""

import random

import moe_problems as problems
import pytest
import torch
from moe_problems import GRADIENT_FACTOR, TOLERANCE, assert_right_in_fp8, error, in_fp8, layer, with_gradients
from sampling import seeds

import tilewright as tw
from tilewright._ops import op
from tilewright._ops.moe import heuristics
from tilewright._ops.route import served


def check_in_fp8(found, tensors, **options):
    assert error(found, problems.moe(**tensors, **options), quantile=0.5) < 1e-2
    assert_right_in_fp8(found, tw.moe, **tensors, **options)


def transposed(tensor):
    return tensor.mT.contiguous().mT


def padded(tensor, spare):
    """With NaN between the rows."""
    whole = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + spare), torch.nan, dtype=torch.float32)
    return whole.to(tensor.dtype)[..., : tensor.shape[-1]].copy_(tensor)


def random_layer(seed, device, is_fp8=False, most_tokens=None):
    """Sizes, routing, types and memory orders are all drawn."""
    draw, is_large = random.Random(seed), device.type == "cuda" and most_tokens is None
    tokens = round(draw.choice([3, 40, 3000] if is_large else [3, most_tokens or 150]) * draw.uniform(0.3, 1))
    experts, topk = draw.choice([1, 3, 8, 61, 300] if is_large else [1, 3, 6]), draw.randint(1, 9 if is_large else 3)
    d = (16 if is_fp8 else 8) * draw.randint(2, 70 if is_large else 18)
    f = 128 * draw.randint(1, 2) if is_fp8 else 8 * draw.randint(2, 70 if is_large else 18)
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16])
    torch.manual_seed(seed)
    tensors = layer(device, tokens, experts, topk, d, f, dtype, biased=draw.random() < 0.4)
    ids = (torch.rand(tokens, topk, device=device) ** draw.choice([1, 3]) * (experts + 1)).long() - draw.randint(0, 1)
    ids[0, 0] = 0
    tensors["ids"] = ids.to(draw.choice([torch.int32, torch.int64]))
    tensors["weights"] = tensors["weights"].to(draw.choice([torch.float32, dtype]))
    tensors = in_fp8(tensors) if is_fp8 else tensors
    for name in "x", "gate_up", "down":
        tensors[name] = draw.choice([torch.clone, torch.clone, transposed, lambda x: padded(x, 16)])(tensors[name])
    options = {"activation": draw.choice(list(problems.ACTIVATIONS)), "interleaved": not is_fp8 and draw.random() < 0.3}
    return tensors, options


@pytest.mark.parametrize("seed", seeds(2, 8))
def test_random_layers(device, seed):
    tensors, options = random_layer(seed, device)
    options["limit"] = [None, 0.5][seed % 2]
    before = served.copy()
    found = tw.moe(**tensors, **options)
    assert served - before == {"kernel": 1}
    assert error(found, problems.moe(**tensors, **options)) < TOLERANCE[found.dtype]


@pytest.mark.parametrize("seed", seeds(1, 5))
def test_random_layers_in_fp8(device, seed):
    tensors, options = random_layer(100 + seed, device, is_fp8=True)
    check_in_fp8(tw.moe(**tensors, **options), tensors, **options)


@pytest.mark.parametrize("stage", ["first", "second"])
def test_the_fp8_check_notices_one_token_that_is_off_by_three_percent(stage):
    tensors = in_fp8(layer("cpu", 50, 3, 1, 160, 128))

    def faulty(*arguments, **options):
        out = tw.moe(*arguments, **options)
        out[7] *= 1.03
        return out

    with pytest.raises(AssertionError, match=f"the {stage} product"):
        assert_right_in_fp8(faulty(**tensors), faulty if stage == "first" else tw.moe, **tensors)


def assert_gradients(function, oracle, tensors, **options):
    upstream = torch.randn_like(oracle(**tensors, **options)).to(tensors["x"].dtype)
    found = with_gradients(function, tensors, upstream, **options)
    expected = with_gradients(oracle, tensors, upstream, wide=True, **options)
    for name, value in found.items():
        assert value.dtype == tensors.get(name, upstream).dtype
        # An element of `weights`, or a row of a matrix that one token has met, may be a difference that nearly cancels.
        wide = [x.flatten(0 if name == "weights" else -2 if x.dim() == 3 else -1) for x in (value, expected[name])]
        assert error(*wide) < GRADIENT_FACTOR * TOLERANCE[upstream.dtype], name
    return found


@pytest.mark.parametrize("seed", seeds(1, 5))
def test_random_gradients(device, seed):
    tensors, options = random_layer(200 + seed, device, most_tokens=None if seed else 40)
    assert_gradients(tw.moe, problems.moe, tensors, **options)


@pytest.mark.parametrize("seed", seeds(1, 5))
def test_tokens_that_are_sorted_first_give_the_bits_of_gathered_ones(device, seed, monkeypatch):
    tensors, options = random_layer(300 + seed, device, most_tokens=None if seed else 40)
    results = []
    for dispatches in False, True:
        monkeypatch.setattr(heuristics, "dispatches", lambda *sizes, answer=dispatches: answer)
        monkeypatch.setattr(op, "_plans", {})
        torch.manual_seed(seed)
        results.append(assert_gradients(tw.moe, problems.moe, tensors, **options))
    for name, gathered in results[0].items():
        assert torch.equal(results[1][name], gathered), name


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "f"), [(900, 2560), (2500, 1400)])
def test_large_experts(tokens, f):
    assert_gradients(tw.moe, problems.moe, layer("cuda", tokens, 6, 2, 520, f, biased=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "f", "is_fp8"),
    [
        *((x, 72, False) for x in (30, 60, 90, 170, 290, 370, 400)),
        (390, 4104, False),
        (90, 128, True),
        (790, 256, True),
    ],
)
def test_every_tiling_under_other_schedules(tokens, f, is_fp8):
    """An expert's tokens choose the tilings, so these counts reach each."""
    tensors, results = layer("cpu", tokens, 1, 1, 16 if f > 128 else 272, f), []
    tensors = in_fp8(tensors) if is_fp8 else tensors
    for order in range(2):
        with tw.simulate(sms=2, seed=order):
            results.append(tw.moe(**tensors))
    assert torch.equal(*results)
    if is_fp8:
        with tw.simulate(sms=2):
            check_in_fp8(results[0], tensors)
    else:
        assert error(results[0], problems.moe(**tensors)) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("seed", range(12))
def test_the_plain_form(seed):
    tensors, options = random_layer(300 + seed, torch.device("cpu"), is_fp8=seed >= 9)
    if seed >= 9:
        check_in_fp8(tw.moe(**tensors, **options), tensors, **options)
    else:
        assert_gradients(tw.moe, problems.moe, tensors, **options)


def test_a_limit_beyond_float32_cuts_nothing():
    x, gate_up = torch.randn(2, 16, 16, dtype=torch.bfloat16)
    assert torch.equal(tw.gated_linear(x, gate_up, limit=1e39), tw.gated_linear(x, gate_up))


@pytest.mark.parametrize("activation", ["gpt_oss", pytest.param("silu", marks=pytest.mark.slow)])
def test_nothing_flows_back_through_a_limit(device, activation):
    """Whole numbers keep the preactivation exact, so rounding moves none across the limit."""
    tensors = {"x": torch.randint(-1, 2, (9, 16)), "gate_up": torch.randint(-1, 2, (32, 16))}
    tensors = {name: x.to(device, torch.bfloat16) for name, x in tensors.items()}
    assert_gradients(tw.gated_linear, problems.gated, tensors, activation=activation, limit=1.5)


@pytest.mark.parametrize("seed", seeds(1, 3))
def test_random_dense_layers(device, seed):
    tensors, options = random_layer(400 + seed, device, is_fp8=seed % 3 == 2)
    names = {"gate_up": "gate_up", "gate_up_scale": "gate_up_scale", "gate_up_bias": "bias"}
    tensors = {"x": tensors["x"]} | {new: tensors[old][0] for old, new in names.items() if old in tensors}
    if seed % 3 == 2:
        assert error(tw.gated_linear(**tensors, **options), problems.gated(**tensors, **options)) < 6e-3
    else:
        assert_gradients(tw.gated_linear, problems.gated, tensors, **options)


@pytest.mark.parametrize("is_fp8", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tokens_bits_do_not_depend_on_the_batch(device, is_fp8):
    tokens = 2000 if device.type == "cuda" else 260 if is_fp8 else 200
    tensors = layer(device, tokens, 2, 2, 80, 128 if is_fp8 else 72)
    tensors = in_fp8(tensors) if is_fp8 else tensors
    whole = tw.moe(**tensors)
    assert error(whole, problems.moe(**tensors), quantile=0.5) < TOLERANCE[whole.dtype]
    for count in (1, 20, 150) if device.type == "cuda" else (3,):
        some = torch.randperm(tokens, device=device)[:count]
        part = tw.moe(**tensors | {name: tensors[name][some] for name in ("x", "ids", "weights")})
        assert torch.equal(part, whole[some])


def test_ids_out_of_range_and_idle_experts(device):
    tensors = layer(device, 12, 4, 3, 16, 8)
    tensors["ids"] = torch.tensor([2, -1, 4, 2**32 + 1, -(2**40), 2], device=device).repeat(6).view(12, 3)
    tensors["ids"][5] = 7
    expected = problems.moe(**tensors)
    tensors["weights"][tensors["ids"] != 2] = torch.nan
    tensors["x"][5] = tensors["gate_up"][[0, 1, 3]] = tensors["down"][[0, 1, 3]] = torch.nan
    found = with_gradients(tw.moe, tensors, torch.randn_like(tensors["x"]))
    assert error(found["out"], expected) < TOLERANCE[torch.bfloat16]
    assert not any(x.any() for x in (found["out"][5], found["x"][5], found["weights"][tensors["ids"] != 2]))
    for name in "gate_up", "down":
        assert not found[name][[0, 1, 3]].any()
        assert found[name][2].isfinite().all() and found[name][2].any()


@pytest.mark.parametrize(("tokens", "topk"), [(0, 2), (3, 0)])
def test_no_pairs(device, tokens, topk):
    tensors = layer(device, tokens, 2, topk, 16, 8, biased=True)
    found = with_gradients(tw.moe, tensors, torch.ones_like(tensors["x"]))
    assert all(x.shape == tensors.get(name, tensors["x"]).shape and not x.any() for name, x in found.items())


@pytest.mark.parametrize("spare", [8, 3])
def test_out_is_filled_and_nothing_else(device, spare):
    tensors = layer(device, 12, 4, 3, 16, 8)
    expected, whole = tw.moe(**tensors), torch.full((14, 16 + spare), 9, dtype=torch.bfloat16, device=device)
    tw.moe(**tensors, out=whole[1:-1, :16])
    assert torch.equal(whole[1:-1, :16], expected)
    assert (whole[[0, -1]] == 9).all() and (whole[:, 16:] == 9).all()
    assert torch.equal(tw.moe(**tensors, out=tensors["x"]), expected)


def test_only_the_preactivation_is_kept_for_backward():
    tensors, kept = layer("cpu", 50, 4, 3, 64, 16), []
    tensors["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        tw.moe(**tensors)
    assert [x.shape for x in kept if not any(x is given for given in tensors.values())] == [(150, 2, 16)]


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts", "topk"), [(20000, 128, 8), (9000, 1500, 2)])
def test_many_pairs_give_the_same_gradients_each_time(tokens, experts, topk):
    tensors = layer("cuda", tokens, experts, topk, 264, 136)
    first = assert_gradients(tw.moe, problems.moe, tensors)
    runs = [with_gradients(tw.moe, tensors, first["out"]) for _ in range(4)]
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in run)


@pytest.mark.gpu
def test_a_graph_is_replayed_on_other_choices():
    tensors, graph = layer("cuda", 300, 16, 4, 256, 128), torch.cuda.CUDAGraph()
    tw.moe(**tensors)
    with torch.cuda.graph(graph):
        found = tw.moe(**tensors)
    for low, high in (0, 16), (5, 6), (-9, 30):
        tensors["ids"].random_(low, high)
        graph.replay()
        assert error(found, problems.moe(**tensors)) < TOLERANCE[found.dtype]


def test_gradients_under_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(tw.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_gradients(compiled, problems.moe, layer("cpu", 21, 3, 2, 32, 24, biased=True), activation="gelu")


def test_float32_parameters_train_under_autocast():
    tensors = {
        name: x if name == "ids" else x.float() for name, x in layer("cpu", 21, 3, 2, 32, 24, biased=True).items()
    }
    upstream = torch.randn_like(tensors["x"]).bfloat16()
    found = with_gradients(torch.autocast("cpu")(tw.moe), tensors, upstream)
    for name, expected in with_gradients(problems.moe, tensors, upstream, wide=True).items():
        assert found[name].dtype == (torch.bfloat16 if name == "out" else torch.float32)
        assert error(found[name].flatten(), expected.flatten()) < TOLERANCE[torch.bfloat16], name


def small_call(function):
    tensors = layer("cpu", 5, 2, 2, 16, 8, biased=True)
    dense = {"x": tensors["x"], "gate_up": tensors["gate_up"][0], "bias": tensors["gate_up_bias"][0]}
    return tensors if function is tw.moe else dense


@pytest.mark.parametrize(
    ("function", "name"), [(tw.moe, "x"), (tw.moe, "gate_up_bias"), (tw.gated_linear, "x"), (tw.gated_linear, "bias")]
)
def test_a_second_derivative_raises(function, name):
    tensors = small_call(function)
    leaf = tensors[name].requires_grad_()
    (expected,) = torch.autograd.grad(function(**tensors).sum(), leaf)
    (gradient,) = torch.autograd.grad(function(**tensors).sum(), leaf, create_graph=True)
    assert torch.equal(gradient, expected)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (leaf.sum() + gradient.square().sum()).backward()


@pytest.mark.parametrize("function", [tw.moe, tw.gated_linear])
def test_a_result_that_gets_no_gradient(function):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    tensors = small_call(function)
    x = tensors["x"].requires_grad_()
    (Stop.apply(function(**tensors)).sum() + x.sum()).backward()
    assert (x.grad == 1).all()
