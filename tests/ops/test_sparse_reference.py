"""The plain PyTorch form of sparse attention, against its definition taken one slot at a time."""

import math

import pytest
import torch
from sparse_problems import assert_same_bits, problem

from tilewright._ops.mla import reference


def by_definition(inputs, query, head):
    length = inputs.indices.shape[2] if inputs.lengths is None else inputs.lengths[query]
    slots = enumerate(inputs.indices[query, 0].tolist())
    rows = [inputs.kv[index, 0].double() for slot, index in slots if slot < length and 0 <= index < len(inputs.kv)]
    if not rows:
        return torch.zeros(512, dtype=torch.float64), -math.inf, math.inf
    logits = [inputs.scale * float(inputs.q[query, head].double() @ row) for row in rows]
    total = sum(map(math.exp, logits))
    sunk = 0 if inputs.sink is None else math.exp(inputs.sink[head])
    weighted = sum(math.exp(logit) * row[:512] for logit, row in zip(logits, rows, strict=True))
    return weighted / (total + sunk), max(logits), math.log(total)


@pytest.mark.parametrize("size", [512, 576])
@pytest.mark.parametrize("options", [False, True])
def test_follows_the_definition(size, options):
    inputs = problem("cpu", queries=5, heads=4, size=size, rows=9, topk=12, dead=0.3, sink=options)
    inputs.indices[2] = -1
    if options:
        inputs.lengths = torch.tensor([-3, 1, 12, 7, 99], dtype=torch.int32)
    results = inputs.expected()
    for query in range(5):
        for head in range(4):
            for result, defined in zip(results, by_definition(inputs, query, head), strict=True):
                torch.testing.assert_close(result[query, head], torch.as_tensor(defined, dtype=torch.float64))


def test_serves_cpu_tensors_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 150_000)
    inputs = problem("cpu", queries=7, dead=0.2, lengths=True, sink=True)
    results = inputs.run()
    monkeypatch.undo()
    inputs.check(results)


def test_a_dead_slot_reads_nothing():
    inputs = problem("cpu", dead=0.5)
    inputs.indices[inputs.indices == 0] = -1
    before = inputs.run()
    inputs.kv[0] = math.nan
    assert_same_bits(inputs.run(), before)


@pytest.mark.parametrize("empty", ["queries", "heads", "rows", "topk"])
def test_empty_inputs(empty):
    out, max_logits, lse = problem("cpu", sink=True, **{empty: 0}).check()
    assert (out == 0).all()
    assert (max_logits == -math.inf).all()
    assert (lse == math.inf).all()
