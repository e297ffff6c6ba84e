"""Holds each entry of the instruction table to the same right answer in the simulator and on the GPU, bit for bit."""

import pytest
import torch
from instruction_cases import CASES

import tilewright as tw
from tilewright._ir.instructions.base import Instruction
from tilewright._ir.statements import Call, walk


@pytest.mark.parametrize("name", CASES)
def test_instructions(device, name):
    program, inputs, right = CASES[name]()
    outputs = [torch.full_like(tensor, 77, device=device) for tensor in right]
    tw.compile(program)(*(tensor.to(device) for tensor in inputs), *outputs)
    torch.testing.assert_close([output.cpu() for output in outputs], right, rtol=0, atol=0)


def entries(kind):
    return {entry for child in kind.__subclasses__() for entry in {child} | entries(child)}


def test_every_instruction_has_a_case():
    bodies = [tw.compile(build()[0])._lowered.body for build in CASES.values()]
    used = {type(stmt.instruction) for body in bodies for stmt in walk(body) if isinstance(stmt, Call)}
    assert {entry.__name__ for entry in entries(Instruction) - used if not entry.__name__.startswith("_")} == set()
