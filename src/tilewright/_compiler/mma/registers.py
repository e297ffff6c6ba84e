"""Checks register budgets, so that an impossible one is reported at the author's line and not by ptxas."""

from tilewright._compiler.mma.wgmma import gemm_shape, instruction_width, warpgroup_split
from tilewright._ir import builder
from tilewright._ir.buffers import Scope
from tilewright._ir.instructions.sync import SetRegisters
from tilewright._ir.integers import cdiv, round_up
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Call, ThreadSet, Wgmma, walk

REGISTER_FILE = 65536
_MOST = 255
RESERVED = 26  # ptxas keeps this many registers of a thread away from wgmma's operands


def _warpgroups(threads: ThreadSet) -> range:
    return range(threads.first // 128, threads.first // 128 + cdiv(threads.count, 128) * threads.copies)


def registers_at_entry(threads: int, blocks_per_sm: int) -> int:
    return min(REGISTER_FILE // (round_up(threads, 128) * blocks_per_sm) // 8 * 8, _MOST)


def _drop_needless_budgets(program: Program, at_entry: int) -> None:
    """In a block of up to 256 threads, each starts with all the registers that a thread can have."""
    calls = [stmt.instruction for stmt in walk(program.body) if isinstance(stmt, Call)]
    changes = [call for call in calls if isinstance(call, SetRegisters)]
    if at_entry < _MOST or not any(change.increase and change.count < _MOST for change in changes):
        return

    def keep_others(call: Call) -> None:
        if not isinstance(call.instruction, SetRegisters):
            builder.emit(call)

    program.body = builder.expanded(program.body, Call, keep_others)


def check_register_budgets(program: Program) -> None:
    groups = cdiv(program.threads, 128)
    at_entry = registers_at_entry(program.threads, program.blocks_per_sm)
    _drop_needless_budgets(program, at_entry)
    budgets = [at_entry] * groups
    last_change = None
    for stmt in walk(program.body):
        if isinstance(stmt, Call) and isinstance(stmt.instruction, SetRegisters):
            count, increase, last_change = stmt.instruction.count, stmt.instruction.increase, stmt
            if not stmt.threads.runs_as_whole(128):
                raise KernelError("a register budget belongs to whole warpgroups", stmt.site)
            for group in _warpgroups(stmt.threads):
                if count < budgets[group] if increase else count > budgets[group]:
                    change = "rise" if increase else "fall"
                    raise KernelError(f"a budget of {budgets[group]} registers cannot {change} to {count}", stmt.site)
                budgets[group] = count
        elif isinstance(stmt, Wgmma):
            _check_wgmma(stmt, at_entry, min(budgets[group] for group in _warpgroups(stmt.threads)))
    if last_change and sum(budgets) > groups * at_entry:
        message = f"the warpgroups' budgets {budgets} add up to more than the {groups * at_entry} that the block has"
        raise KernelError(message, last_change.site)


def _check_wgmma(gemm: Wgmma, at_entry: int, budget: int) -> None:
    (m, n, k), (down, across) = gemm_shape(gemm), warpgroup_split(gemm)
    operands = m * n // (128 * down * across)
    if gemm.a.buffer.scope is Scope.FRAGMENT:
        operands += m * k * gemm.a.dtype.bytes // (512 * down)
    for needed, limit, remedy in (
        (instruction_width(gemm) // 2 + RESERVED, at_entry, "at the kernel's start; use fewer threads"),
        (operands + RESERVED, budget, "here; use a smaller tile or a larger budget"),
    ):
        if needed > limit and limit < _MOST:  # past the most that a thread can have, ptxas spills
            raise KernelError(f"this GEMM needs {needed} registers, but a thread has {limit} {remedy}", gemm.site)
