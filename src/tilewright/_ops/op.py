"""The one path from a library call to its kernels: through PyTorch's dispatcher if need be, and then to a plan."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor

from tilewright._ops import dispatch, route
from tilewright._ops.dispatch import is_intercepted
from tilewright._ops.errors import ArgumentError
from tilewright._ops.hit_path import Clash, Runner, entry, runner
from tilewright._ops.operators import Gradient, Operators
from tilewright._ops.plan import LaunchOptions, Plan, Step
from tilewright._runtime.kernel import collect
from tilewright._runtime.recent import Recent
from tilewright._runtime.tensors import reach

Call = TypeVar("Call", bound=tuple[Any, ...])
Results = Any  # a tuple of tensors, with None for those that a call does not ask for

_plans: Recent[Hashable, tuple[Runner, ...]] = Recent(4096)  # by shapes, alignments and scalars; the newest first
_MOST_ALIKE = 16


class Op(Generic[Call]):
    """An operation. `call` takes its record of arguments, and returns a tuple of its results.

    Args:
        record: A `NamedTuple` of tensors and hashable scalars, the first of which is a tensor. If it has a field
            `out`, that is the first result where the caller supplies one. It may overlap the inputs. One field may
            be a tuple of tensors, or None.
        check: Raises `ArgumentError` for a bad call. It reads no address, so that fake tensors pass too.
        shapes: Gives a checked call's results, unwritten, from `new_empty` of its tensors.
        reference: `reference(call, *results)` fills them in plain PyTorch.
        plan: `plan(plan, call, *results)` adds the launches that fill them to a `Plan`. All tensors are stand-ins.
            Without one, the operation is its reference on every device.
        early_check: A part of `check` that Dynamo runs as it traces, so that compiled code can catch the refusal.
        autocast: The fields that autocast narrows.
        mutates: Names the fields that a call writes, besides `out`.
        for_gradients: Fields that a call must have where gradients are wanted, such as one that asks for a result.
        refuses_out_with_gradients: If the operation has a gradient. Otherwise only the backward pass raises.
    """

    def __init__(
        self,
        record: type[Call],
        *,
        check: Callable[[Call], None],
        shapes: Callable[[Call], Results],
        reference: Callable[..., None],
        plan: Callable[..., None] | None,
        early_check: Callable[[Call], None] = lambda call: None,
        autocast: tuple[str, ...] = (),
        mutates: Callable[[Call], tuple[str, ...]] = lambda call: (),
        for_gradients: dict[str, Any] | None = None,
        refuses_out_with_gradients: bool = True,
    ) -> None:
        self.options = LaunchOptions()
        self._record, self._check, self._shapes, self._reference, self._plan = record, check, shapes, reference, plan
        self._early_check, self._autocast, self._mutates = early_check, autocast, mutates
        self._for_gradients = for_gradients
        hints = get_type_hints(record)
        self._fields = tuple(hints)
        self._tensor_fields = tuple(name for name, kind in hints.items() if kind in (Tensor, Tensor | None))
        self._list_field = next((name for name, kind in hints.items() if kind == tuple[Tensor, ...] | None), None)
        self._enter = self._entry(0)
        self._operators = Operators(
            record,
            self._tensor_fields,
            self._list_field,
            run=self.run,
            check=check,
            shapes=shapes,
            refuses_out_with_gradients=refuses_out_with_gradients,
        )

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
        """With `is_direct`, as `run`."""
        if is_direct or not is_intercepted():
            results = self._enter(self, call, _plans, is_direct)
            if results is not None:
                return results
        return self._through_pytorch(call)

    def run(self, call: Call) -> Results:
        """Past the dispatcher, so with no autocast and no autograd."""
        return self.call(call, is_direct=True)

    def plan(self, call: Call) -> Plan:
        """What a call would do. Nothing is launched, and meta tensors stand on an H100."""
        self._check(call)
        plan, stand_ins, results = self._begin_plan(call)
        if self._plan is not None:
            self._plan(plan, stand_ins, *results)
        return plan

    def _entry(self, listed: int) -> Callable[..., Any]:
        """For calls with so many tensors in their tuple."""
        list_field = self._fields.index(self._list_field) if self._list_field else None
        return entry(tuple([name in self._tensor_fields for name in self._fields]), list_field, listed)

    def _tensors(self, call: Call) -> list[Tensor | None]:
        """In the order of a plan's slots: those of the tuple come last."""
        listed = getattr(call, self._list_field) if self._list_field else None
        return [*[getattr(call, name) for name in self._tensor_fields], *(listed or ())]

    def _with_tensors(self, call: Call, tensors: Sequence[Tensor | None]) -> Call:
        changes: dict[str, Any] = dict(zip(self._tensor_fields, tensors, strict=False))
        if self._list_field and len(tensors) > len(changes):
            changes[self._list_field] = tuple(tensors[len(changes) :])
        return self._replaced(call, changes)

    def _begin_plan(self, call: Call) -> tuple[Plan, Call, Results]:
        plan = Plan(call[0].device, self.options, self._tensors(call))
        stand_ins = self._with_tensors(call, plan.stand_ins[1:])
        results = self._shapes(stand_ins)
        for result in results:
            plan.allocate(result)
        return plan, stand_ins, results

    def _runner(self, call: Call, key: Hashable) -> Runner:
        """For a kind of call that is not known. What needs no plan of its own is served now, and is not remembered."""
        self._check(call)
        if call[0].is_meta:
            return lambda *_: self._on_meta(call)
        tensors, clashes = self._tensors(call), []
        if any(map(_is_lazy, tensors)):
            return lambda *_: self._materialized(call)
        if (out := getattr(call, "out", None)) is not None and (out_reach := reach(out)):
            out_slot = self._slot("out")
            for slot, tensor in enumerate(tensors, 1):
                if tensor is not None and slot != out_slot and (input_reach := reach(tensor)):
                    clashes.append(Clash(slot, out_slot, -input_reach, out_reach))
                    if -input_reach < tensor.data_ptr() - out.data_ptr() < out_reach:
                        return lambda *_: self._apart(call)

        plan, stand_ins, results = self._begin_plan(call)
        steps: list[Step] | Callable[..., None] = self._in_pytorch
        if self._plan is not None and route.has_kernels(plan.device):
            self._plan(plan, stand_ins, *results)
            steps = plan.steps()
        slots = [plan.allocate(result) for result in results]
        written = [self._slot(name) for name in self._written(call)]
        run = runner(plan, steps, tensors=tensors, clashes=clashes, apart=self._apart, results=slots, written=written)
        _plans[key] = run, *_plans.get(key, ())[: _MOST_ALIKE - 1]
        return run

    def _slot(self, name: str) -> int:
        return 1 + self._tensor_fields.index(name)

    def _written(self, call: Call) -> tuple[str, ...]:
        return self._mutates(call) if getattr(call, "out", None) is None else ("out", *self._mutates(call))

    def _replaced(self, call: Call, changes: dict[str, Any]) -> Call:
        """`_replace`, in a form that `torch.compile` traces."""
        return self._record(*[changes.get(name, value) for name, value in zip(self._fields, call, strict=True)])

    def _in_pytorch(self, call: Call, *results: Tensor | None) -> None:
        if self._plan is not None:
            route.note_fallback(call[0].device)
        with torch.no_grad(), dispatch.without_autocast():
            self._reference(call, *results)

    def _on_meta(self, call: Call) -> Results:
        if route.has_kernels(call[0].device):
            collect(self.plan(call).kernels)
        return self._shapes(call)

    @torch.no_grad()
    def _apart(self, call: Call) -> Results:
        """Runs on a copy of `out`, which keeps whatever the operation reads of it or leaves unwritten."""
        out = getattr(call, "out")  # noqa: B009  (the record's type is open)
        result, *others = self.run(self._replaced(call, {"out": out.clone()}))
        return out.copy_(result), *others

    def _materialized(self, call: Call) -> Results:
        lazy = [name for name in self._tensor_fields if _is_lazy(getattr(call, name))]
        for name in lazy:
            if name in self._mutates(call):
                raise ArgumentError(name, "is written, so it must not be a negated view; use its `resolve_neg()`")
        if "out" in lazy:
            return self._apart(call)
        return self.run(
            self._with_tensors(
                call, [x.detach().clone() if x is not None and _is_lazy(x) else x for x in self._tensors(call)]
            )
        )

    def _through_pytorch(self, call: Call) -> Results:
        written = self._written(call)
        narrowed = [name for name in self._autocast if name not in written]
        operands = dispatch.autocast([getattr(call, x) for x in narrowed], peers=[getattr(call, x) for x in written])
        call = self._replaced(call, dict(zip(narrowed, operands, strict=True)))
        tensors = self._tensors(call)
        if dispatch.needs_operator(tensors):
            self._early_check(call)
            if self._for_gradients and not written and dispatch.wanting_gradients(tensors):
                call = self._replaced(call, self._for_gradients)
            return self._operators.call(call, written)
        return self.run(call)


@cache
def _owner(op: Op[Any], options: LaunchOptions) -> object:
    """Stands for both in a plan's key, and is quicker to hash."""
    return object()


def _is_lazy(tensor: Tensor | None) -> bool:
    """Whether PyTorch has put off a negation, or the allocation of zeros, so that memory does not hold the values."""
    return tensor is not None and (tensor.is_neg() or tensor._is_zerotensor())
