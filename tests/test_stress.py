"""The stress test, and the tests of its own parts. `python -m stress` runs it with more options."""

import re
from unittest import mock

import pytest
import torch
from programs import ROOT
from stress import kinds
from stress.campaign import Campaign, rounds_for
from stress.kinds import KINDS, Kind
from stress.rounds import KernelPool, Round, Runner
from stress.trials import Dice, Trial

import tilewright as tw
from tilewright._ops import attention_int8
from tilewright._ops.plan import Plan
from tilewright._runtime.processes import cores

CPU = torch.device("cpu")


@pytest.mark.gpu
def test_random_calls_on_two_streams_are_right_and_repeat():
    campaign = Campaign(rounds_for(10_000), "cuda")
    assert campaign.run(jobs=min(cores(), 12)) == []
    assert campaign.passed.total() >= 10_000


def test_the_small_rounds_launch_every_kernel():
    """These are what `make sanitize` runs. Here they are only planned, as for an H100."""
    pool = KernelPool()

    def prepare(kernel, *arguments, **options):
        pool.kernels.add(kernel)
        return lambda: None, []

    with pool.watching(), tw.simulate(sms=132), mock.patch.object(Plan, "steps", lambda plan: []):
        for name, kind in KINDS.items():
            with mock.patch.object(attention_int8, "prepare", prepare):
                kind.start(Dice(f"{name} seed 0", CPU, is_small=True))().call()
    written = {
        (".".join(path.relative_to(ROOT / "src").with_suffix("").parts), name)
        for path in (ROOT / "src/tilewright/_kernels").rglob("*.py")
        for name in re.findall(r"(?m)^def ([a-z]\w*)\([^()]*\) -> T\.Program:", path.read_text())
    }
    assert {(kernel._recipe[0].__module__, kernel._recipe[0].__name__) for kernel in pool.kernels} == written


def unsteady(scales):
    return scales + torch.rand_like(scales)


def overrunning(scales):
    scales.as_strided((1,), (1,), scales.storage_offset() - 1).zero_()
    return scales


@pytest.mark.parametrize(("spoil", "message"), [(unsteady, "different bits"), (overrunning, "a guard band")])
def test_a_fault_is_reported_with_its_call(monkeypatch, spoil, message):
    trial = Trial("the call", lambda: (spoil(tw.quantize(torch.ones(1, 8))[1]),), lambda scales: None)
    monkeypatch.setitem(kinds.KINDS, "faulty", Kind(lambda dice: lambda: trial))
    events = []
    Runner(Round("faulty", 0, 1), CPU, lambda *event: events.append(event)).run()
    event, text = events[-1]
    assert event == "failed" and text.startswith("faulty seed 0, call 1: the call") and message in text


@pytest.mark.slow
def test_a_silent_worker_is_ended_and_its_task_named():
    """With no patience, even the start of a process is a hang."""
    (fault,) = Campaign(rounds_for(1, kinds=["merging"]), "cpu", patience=0).run(jobs=1)
    assert "kind='merging'" in fault and "It hangs" in fault
