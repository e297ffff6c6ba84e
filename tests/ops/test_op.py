"""The launch path, with an operation of the tests' own: two launches, with scratch between them."""

import weakref
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import tilewright as tw
import tilewright.language as T
from tilewright._ops.checks import check_tensor
from tilewright._ops.op import Op
from tilewright._runtime.kernel import kernel_for


def affine():
    n, biases, step = T.dynamic("n, biases, step")

    @T.prim_func
    def affine(
        x: T.StridedTensor((n,), (step,), "float32", aligned=False),
        bias: T.Tensor((biases,), "float32", aligned=False),
        y: T.Tensor((n,), "float32", aligned=False),
        factor: T.float32,
    ):
        with T.Kernel(1):
            for i in T.Parallel(128):
                y[i] = x[i] * factor + bias[i]

    return affine


KERNEL = kernel_for(affine)


class Call(NamedTuple):
    x: Tensor
    factor: float = 2.0
    bias: Tensor | None = None
    out: Tensor | None = None


def check(call):
    check_tensor("x", call.x, [torch.float32])


def shapes(call):
    return (call.x.new_empty(len(call.x) - 1) if call.out is None else call.out,)


def twice(plan, call, out):
    """Of all but the first element."""
    between = plan.scratch(out.shape, out.dtype)
    plan.launch(KERNEL, factor=call.factor, y=between, bias=None, x=call.x[1:])
    plan.apply(Tensor.neg_, between[:2])
    plan.launch(KERNEL, factor=call.factor, y=out, bias=call.bias, x=between)


def wanted(x, factor=2.0, bias=0):
    return torch.cat([-x[1:3], x[3:]]) * factor**2 + bias


def operation(plan=twice):
    return Op(Call, check=check, shapes=shapes, reference=None, plan=plan)


def numbers(count, device="cpu"):
    return torch.randint(1, 99, (count,), device=device).float()


def test_one_plan_serves_calls_that_differ_in_their_addresses(device):
    made = []
    op = operation(lambda *arguments: made.append(twice(*arguments)))
    for _ in range(3):
        x, bias = numbers(20, device), numbers(19, device)
        assert torch.equal(op.call(Call(x, 3.0, bias))[0], wanted(x, 3.0, bias))
    assert len(made) == 1


def test_whatever_else_differs_gets_its_own_plan(device):
    op, memory = operation(), numbers(50, device)
    for x in memory[:20], memory[1:21], memory[:40:2], memory[:21], torch._neg_view(memory[:20]):
        for factor in 2.0, 3.0:
            assert torch.equal(op.call(Call(x, factor))[0], wanted(x, factor))
    bias = numbers(19, device)
    assert torch.equal(op.call(Call(memory[:20], bias=bias))[0], wanted(memory[:20], bias=bias))


def test_more_kinds_of_one_shape_than_are_remembered(device):
    op, memory = operation(), numbers(200, device)
    for step in [*range(1, 20), 19, 1, 2]:
        x = memory[::step][:8]
        assert torch.equal(op.call(Call(x))[0], wanted(x))


def test_one_tensor_in_two_fields_does_not_tie_them_together(device):
    op, x, bias = operation(), numbers(20, device), numbers(20, device)
    assert torch.equal(op.call(Call(x, bias=x))[0], wanted(x, bias=x[:19]))
    assert torch.equal(op.call(Call(x, bias=bias))[0], wanted(x, bias=bias[:19]))


@pytest.mark.parametrize("has_plan", [False, True])
def test_out_may_overlap_an_input(device, has_plan):
    def zero_then_twice(plan, call, out):
        plan.apply(Tensor.zero_, out)
        twice(plan, call, out)

    op, memory = operation(zero_then_twice), numbers(60, device)
    if has_plan:
        op.call(Call(memory[:20], out=memory[40:59]))
    before, out = memory[:20].clone(), memory[16:35]
    assert op.call(Call(memory[:20], out=out))[0] is out
    assert torch.equal(out, wanted(before))


def test_a_plan_keeps_no_tensor_alive(device):
    op, x = operation(), numbers(20, device)
    references = weakref.ref(x.untyped_storage()), weakref.ref(op.call(Call(x))[0].untyped_storage())
    del x
    assert [reference() for reference in references] == [None, None]


def test_planning_launches_nothing():
    with tw.simulate() as simulation:
        assert operation().plan(Call(numbers(20))).kernels == [KERNEL, KERNEL]
    assert not simulation.launches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"biass": None}, "no parameter `biass`"),
        ({"bias": ...}, "was given no bias"),
        ({"factor": None}, "`factor` cannot be None"),
        ({"bias": torch.zeros(3)}, "only views of its call's tensors"),
    ],
)
def test_a_mistake_in_a_plan_is_named(change, message):
    def plan(plan, call, out):
        arguments = {"x": call.x[1:], "bias": None, "y": out, "factor": 1.0} | change
        plan.launch(KERNEL, **{name: value for name, value in arguments.items() if value is not ...})

    with tw.simulate(), pytest.raises(TypeError, match=message):
        operation(plan).call(Call(numbers(20)))


def test_pytorch_s_lazy_tensors_give_their_values(device):
    a, b = (torch.randint(-3, 4, (16, 16), device=device).bfloat16() for _ in range(2))
    zeros, out = torch._efficientzerotensor(16, 16, dtype=a.dtype, device=device), torch.ones_like(a)
    assert torch.equal(tw.matmul(a, b), a @ b)
    assert torch.equal(tw.matmul(torch._neg_view(a), b), -a @ b)
    assert not tw.matmul(zeros, b).any()
    negated = torch._neg_view(out)
    assert torch.equal(tw.matmul(a, b, add=out, out=negated), a @ b + 1)
    assert torch.equal(out, -(a @ b + 1))


def test_a_users_kernel_refuses_a_negated_view(device):
    kernel, x, y = tw.compile(affine()), numbers(8, device), numbers(8, device)
    kernel(x, x, y, 1.0)
    with pytest.raises(ValueError, match="`x` is a negated view"):
        kernel(torch._neg_view(x), x, y, 1.0)
