from unittest import mock

import pytest
import torch
from gemm_problems import BF16, FP32, tiled

from tilewright._kernels.gemm.config import Config, Tiling
from tilewright._kernels.gemm.grouping import DENSE
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.cost import Candidates
from tilewright._ops.gemm.heuristics import UNTILED, Shape, cache_hints, choose, k_splits, tilings
from tilewright._ops.gemm.torch_ops import gemm_op
from tilewright._ops.plan import LaunchOptions, Plan


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (7168, 2048), (129280, 7168)])
def test_every_row_count_shares_eight_kernels(n, k):
    kind = Config(DENSE, "bfloat16", "bfloat16", True, True, "", False, k_splits(DENSE, n, 2 * k), UNTILED)
    assert len({choose(kind, Shape(m, n, k), 132).tiling for m in range(1, 16385)}) <= 8


@pytest.mark.parametrize("m", [1, 128, 4096])
def test_aligned_operands_take_one_launch_and_no_scratch(m):
    a, b = torch.empty(m, 7168, dtype=BF16, device="meta"), torch.empty(576, 7168, dtype=BF16, device="meta").T
    out = torch.empty(m, 576, dtype=FP32, device="meta")
    plan = gemm_op.plan(Call(a, b, out=out, accumulate=True))
    assert len(plan.kernels) == 1
    assert not plan.allocations


def test_stream_k_takes_no_more_scratch_than_the_manual_says():
    a, out = torch.empty(2, 8192, 8192, dtype=BF16, device="meta")
    for tiling in filter(lambda x: x.stream_k, tilings(DENSE, False)):
        with tiled(tiling):
            plan = gemm_op.plan(Call(a, a.T, out=out))
        assert 0 < sum(x.nbytes for x in plan.stand_ins[-len(plan.allocations) :]) <= 18e6


@pytest.mark.parametrize(("tiles", "is_wanted"), [(140, True), (258, False)])
def test_stream_k_is_asked_for_only_where_the_last_wave_is_empty_enough(tiles, is_wanted):
    kind = Config(DENSE, "bfloat16", "bfloat16", True, True, "", False, 1, Tiling(2, 64, 256, stream_k=True))
    assert Candidates([kind], 132).estimate(256, 128 * tiles, 16384).streams.item() == is_wanted


@pytest.mark.parametrize(
    ("m", "n", "k", "streams"),
    [
        pytest.param(128, 131072, 512, True, id="one reader, in 8 waves"),
        pytest.param(256, 8192, 8192, True, id="two readers of 134 MB, in one wave"),
        pytest.param(256, 16384, 2048, True, id="two readers of 67 MB, in two waves"),
        pytest.param(256, 16384, 4096, False, id="two readers of 134 MB, in two waves"),
        pytest.param(256, 65536, 512, False, id="two readers of 67 MB, in 8 waves"),
    ],
)
def test_weights_stream_past_l2_only_while_their_readers_stay_in_step(m, n, k, streams):
    config = Config(DENSE, "bfloat16", "bfloat16", True, True, "", False, 1, Tiling(2, 64, 128))
    assert cache_hints(config, Shape(m, n, k), 132).evict_b_first == streams


def test_an_fp8_weight_gradient_streams_a_nearly_empty_last_wave():
    """1,200 tiles are 9.09 waves."""
    kind = Config(DENSE, "float8_e4m3fn", "float32", True, True, "in place", False, 1, UNTILED, "column")
    choice = choose(kind, Shape(3072, 6400, 4864), 132)
    assert choice.tiling.stream_k and choice.may_stream


def test_a_product_of_many_waves_takes_tiles_that_an_h100_s_l2_can_feed():
    """Ping-pong on tiles of 128 by 128 fills whole waves here too, but took 15% longer on an H100 than on an H200."""
    kind = Config(DENSE, "bfloat16", "bfloat16", True, False, "", False, 1, UNTILED)
    tiling = choose(kind, Shape(6656, 2560, 3072), 132).tiling
    assert tiling.block_m * tiling.block_n > 128 * 128


def test_the_widest_fp8_tiles_share_a():
    kind = Config(DENSE, "float8_e4m3fn", "bfloat16", True, True, "", False, 1, UNTILED, "block")
    tiling = choose(kind, Shape(8192, 8192, 8192), 132).tiling
    assert (tiling.block_n, tiling.multicast) == (256, "a")


@pytest.mark.parametrize("sms", [2, 4, 16, 100])
@pytest.mark.parametrize(("m", "n", "k"), [(16, 576, 7168), (1, 1024, 4096), (128, 256, 7168), (4096, 4096, 512)])
def test_no_launch_has_more_blocks_than_the_cap(monkeypatch, sms, m, n, k):
    monkeypatch.setattr(gemm_op, "options", LaunchOptions(sm_limit=sms))
    a, b = torch.empty(m, k, dtype=BF16, device="meta"), torch.empty(n, k, dtype=BF16, device="meta").T
    with mock.patch.object(Plan, "launch") as launch:
        gemm_op.plan(Call(a, b))
    assert 0 < launch.call_args.kwargs["blocks"] <= sms
