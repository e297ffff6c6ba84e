"""The one path from a library call to its kernels: through PyTorch's dispatcher if need be, and then to a plan."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor, empty_like
from torch._C import _increment_version

from tilewright._ops import dispatch, route
from tilewright._ops.dispatch import is_intercepted
from tilewright._ops.errors import ArgumentError
from tilewright._ops.operators import Gradient, Operators
from tilewright._ops.plan import Allocation, LaunchOptions, Picker, Plan, Step, picker
from tilewright._ops.signature import signature_reader
from tilewright._runtime.kernel import collect
from tilewright._runtime.recent import Recent
from tilewright._runtime.served import served
from tilewright._runtime.tensors import overlap, reach

Call = TypeVar("Call", bound=tuple[Any, ...])
Results = Any  # a tuple of tensors, with None for those that a call does not ask for


# A plan with its kernels loaded. Python unpacks plain tuples faster than named ones.
_Clash = tuple[int, int, int, int]  # the slots of an input and of `out`, and the distances between which they overlap
_Ready = tuple[list[_Clash], list[Allocation], list[Step] | None, Picker, Picker | None]

_plans: Recent[Hashable, _Ready] = Recent(4096)


class Op(Generic[Call]):
    """An operation. `call` takes its record of arguments, and returns a tuple of its results.

    Args:
        record: A `NamedTuple` of tensors and hashable scalars, the first of which is a tensor. If it has a field
            `out`, that is the first result where the caller supplies one. It may overlap the inputs.
        check: Raises `ArgumentError` for a bad call. It reads no address, so that fake tensors pass too.
        shapes: Gives a checked call's results, unwritten, from `new_empty` of its tensors.
        reference: `reference(call, *results)` fills them in plain PyTorch.
        plan: `plan(plan, call, *results)` adds the launches that fill them to a `Plan`. All tensors are stand-ins.
        autocast: The fields that autocast narrows.
        mutates: Names the fields that a call writes, besides `out`.
    """

    def __init__(
        self,
        record: type[Call],
        *,
        check: Callable[[Call], None],
        shapes: Callable[[Call], Results],
        reference: Callable[..., None],
        plan: Callable[..., None],
        autocast: tuple[str, ...] = (),
        mutates: Callable[[Call], tuple[str, ...]] = lambda call: (),
    ) -> None:
        self.options = LaunchOptions()
        self._record, self._check, self._shapes, self._reference, self._plan = record, check, shapes, reference, plan
        self._autocast, self._mutates = autocast, mutates
        hints = get_type_hints(record)
        self._fields = tuple(hints)
        self._tensor_fields = tuple(name for name, kind in hints.items() if kind in (Tensor, Tensor | None))
        self._read = signature_reader(self._fields, self._tensor_fields)
        self._operators = Operators(record, self._tensor_fields, run=self.run, check=check, shapes=shapes)

    @property
    def options(self) -> LaunchOptions:
        return self._options

    @options.setter
    def options(self, options: LaunchOptions) -> None:
        self._options, self._owner = options, _owner(self, options)

    def define(self, schema: str, gradient: Gradient | None = None) -> Any:
        """Registers and returns the operator `tilewright::NAME`, whose parameters are named as the record's fields.

        A call takes the first operator that has a parameter for each of its tensors. An operator that must have
        `out` does not return it. For any other result that is None or `out`, it returns an empty tensor.
        """
        return self._operators.define(schema, gradient)

    def call(self, call: Call, is_direct: bool = False) -> Results:
        # Host time counts for small calls, so a known one runs flat, and checks only what its key does not hold.
        if not is_direct and is_intercepted():
            return self._through_pytorch(call)
        try:
            signature = self._read(call, is_direct, self._owner)
            ready = signature and _plans.get(signature[0])
        except (AttributeError, TypeError, RuntimeError):  # no plain tensor, or no scalar
            self._check(call)
            raise
        if signature is None:
            return self._through_pytorch(call)
        key, tensors, addresses = signature
        if ready is None:
            self._check(call)
            if call[0].is_meta:
                return self._on_meta(call)
            if lazy := [name for name in self._tensor_fields if _is_lazy(getattr(call, name))]:
                return self._materialized(call, lazy)
            if self._clashes(call):
                return self._apart(call)
            ready = _plans[key] = self._prepare(call)

        clashes, allocations, steps, results, written = ready
        for slot, out_slot, below, above in clashes:
            if below < addresses[slot] - addresses[out_slot] < above:
                return self._apart(call)
        for like, make in allocations:
            x = empty_like(tensors[like]) if like else make()
            tensors.append(x)
            addresses.append(x.data_ptr())
        if steps is None:
            self._in_pytorch(call, results(tensors))
        else:
            for run, pick, is_kernel in steps:
                run(*pick(addresses if is_kernel else tensors))
            served["kernel"] += 1
        if written:
            _increment_version(written(tensors))
        return results(tensors)

    def run(self, call: Call) -> Results:
        """Past the dispatcher, so with no autocast and no autograd."""
        return self.call(call, is_direct=True)

    def plan(self, call: Call) -> Plan:
        """What a call would do. Nothing is launched, and meta tensors stand on an H100."""
        self._check(call)
        plan, stand_ins, results = self._begin_plan(call)
        self._plan(plan, stand_ins, *results)
        return plan

    def _begin_plan(self, call: Call) -> tuple[Plan, Call, Results]:
        plan = Plan(call[0].device, self.options, [getattr(call, name) for name in self._tensor_fields])
        stand_ins = self._replaced(call, dict(zip(self._tensor_fields, plan.stand_ins[1:], strict=True)))
        results = self._shapes(stand_ins)
        for result in results:
            plan.allocate(result)
        return plan, stand_ins, results

    def _prepare(self, call: Call) -> _Ready:
        plan, stand_ins, results = self._begin_plan(call)
        steps = None
        if route.has_kernels(plan.device):
            self._plan(plan, stand_ins, *results)
            steps = plan.steps()
        clashes = []
        if out_reach := reach(getattr(call, "out", None)):
            for name in self._tensor_fields:
                if name != "out" and (input_reach := reach(getattr(call, name))):
                    clashes.append((self._slot(name), self._slot("out"), -input_reach, out_reach))
        written = [self._slot(name) for name in self._written(call)]
        result_slots = [plan.allocate(result) for result in results]
        return clashes, plan.allocations, steps, picker(result_slots), picker(written) if written else None

    def _slot(self, name: str) -> int:
        return 1 + self._tensor_fields.index(name)

    def _written(self, call: Call) -> tuple[str, ...]:
        return self._mutates(call) if getattr(call, "out", None) is None else ("out", *self._mutates(call))

    def _replaced(self, call: Call, changes: dict[str, Any]) -> Call:
        """`_replace`, in a form that `torch.compile` traces."""
        return self._record(*[changes.get(name, value) for name, value in zip(self._fields, call, strict=True)])

    def _in_pytorch(self, call: Call, results: Results) -> None:
        route.note_fallback(call[0].device)
        with torch.no_grad(), dispatch.without_autocast():
            self._reference(call, *results)

    def _on_meta(self, call: Call) -> Results:
        if route.has_kernels(call[0].device):
            collect(self.plan(call).kernels)
        return self._shapes(call)

    def _clashes(self, call: Call) -> bool:
        out = getattr(call, "out", None)
        inputs = [getattr(call, name) for name in self._tensor_fields if name != "out"]
        return out is not None and any(x is not None and overlap(x, out) for x in inputs)

    @torch.no_grad()
    def _apart(self, call: Call) -> Results:
        """Runs on a copy of `out`, which keeps whatever the operation reads of it or leaves unwritten."""
        out = getattr(call, "out")  # noqa: B009  (the record's type is open)
        result, *others = self.run(self._replaced(call, {"out": out.clone()}))
        return out.copy_(result), *others

    def _materialized(self, call: Call, lazy: list[str]) -> Results:
        for name in lazy:
            if name in self._mutates(call):
                raise ArgumentError(name, "is written, so it must not be a negated view; use its `resolve_neg()`")
        if "out" in lazy:
            return self._apart(call)
        return self.run(self._replaced(call, {name: getattr(call, name).detach().clone() for name in lazy}))

    def _through_pytorch(self, call: Call) -> Results:
        written = self._written(call)
        narrowed = [name for name in self._autocast if name not in written]
        operands = dispatch.autocast([getattr(call, x) for x in narrowed], peers=[getattr(call, x) for x in written])
        call = self._replaced(call, dict(zip(narrowed, operands, strict=True)))
        if dispatch.needs_operator([getattr(call, name) for name in self._tensor_fields]):
            return self._operators.call(call, written)
        return self.run(call)


@cache
def _owner(op: Op[Any], options: LaunchOptions) -> object:
    """Stands for both in a plan's key, and is quicker to hash."""
    return object()


def _is_lazy(tensor: Tensor | None) -> bool:
    """Whether PyTorch has put off a negation, or the allocation of zeros, so that memory does not hold the values."""
    return tensor is not None and (tensor.is_neg() or tensor._is_zerotensor())
