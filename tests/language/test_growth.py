"""The printed source grows in step with the program, and the compiler's stack does not grow with its length."""

import importlib.util

import pytest
import torch
from small_kernels import expect, kernel_of

import tilewright.language as T

X = torch.arange(1, 33, dtype=torch.int32) * 7 % 32


def mixed(value, table):
    return (value ^ (value >> 3)) * 5 & 1023


def chased(value, table):
    return table[value]


def picked(value, table):
    return T.max(abs(value - 7), value // 3)


def by_names(step, rounds):
    def body(X, Out):
        for i in T.Parallel(32):
            value = i
            for _ in T.static_range(rounds):
                value = step(value, X)
            Out[i] = value

    return body


def repeated(step, rounds, value, table):
    for _ in range(rounds):
        value = step(value, table)
    return value


def by_a_helper(step, rounds):
    def body(X, Out):
        for i in T.Parallel(32):
            Out[i] = repeated(step, rounds, i, X)

    return body


@pytest.mark.parametrize("form", [by_names, by_a_helper])
@pytest.mark.parametrize("step", [mixed, chased, picked])
def test_a_chain_that_reuses_its_values(device, form, step):
    right = torch.tensor([repeated(step, 60, i, X.tolist()) for i in range(32)], dtype=torch.int32)
    long = expect(device, X, right, threads=32)(form(step, 60))
    short = kernel_of(form(step, 20), X, right, threads=32)
    assert len(long.get_kernel_source()) < 4 * len(short.get_kernel_source()) < 1_000_000


@pytest.mark.parametrize("form", [by_names, by_a_helper])
def test_a_chain_that_is_longer_than_the_stack(device, form):
    def step(value, table):
        return (value * 3 + 1) % 1021

    right = torch.tensor([repeated(step, 1200, i, None) for i in range(32)], dtype=torch.int32)
    expect(device, X, right, threads=32)(form(step, 1200))


def test_nested_conversions_to_fp4(device):
    """Each step rounds to one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6: 6 goes to 4, 3, 2, 1.5 and 1."""

    def step(value, table):
        return T.float32(T.float4_e2m1fn(value * 0.7))

    @expect(device, X, torch.ones(32), threads=32)
    def kernel(X, Out):
        for i in T.Parallel(32):
            Out[i] = repeated(step, 5, T.float32(T.max(X[i] // 32, 6)), None)

    assert len(kernel.get_kernel_source()) < 50_000


def test_a_long_sum_and_a_high_power(device):
    @expect(device, X, torch.tensor([X.sum() * 20, pow(3, 5000, 2**32)]), threads=1)
    def _(X, Out):
        Out[0] = sum(T.float32(X[k % 32]) for k in T.static_range(640))
        Out[1] = T.uint32(X[0] - 4) ** 5000


def test_a_long_chain_of_elifs(device, tmp_path):
    cases = "".join(f"        elif X[i] == {n}:\n            Out[i] = {n * n}\n" for n in range(1, 60))
    head = "import tilewright.language as T\ndef body(X, Out):\n    for i in T.Parallel(32):\n"
    (path := tmp_path / "cases.py").write_text(f"{head}        if X[i] == 0:\n            pass\n{cases}")
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("cases", path))
    spec.loader.exec_module(module)
    expect(device, X, X * X, threads=32)(module.body)
