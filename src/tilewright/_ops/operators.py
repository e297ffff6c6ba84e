"""An operation as PyTorch's operators, whose parameters are matched to its record's fields by name."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_dynamo_compiling

from tilewright._ops import dispatch
from tilewright._ops.errors import ArgumentError
from tilewright._ops.forward_only import mark_derived, refuse_backward


class Gradient(NamedTuple):
    """As for `torch.library.register_autograd`."""

    backward: Callable[..., Any]
    setup_context: Callable[..., None]


class _Operator(NamedTuple):
    apply: Callable[..., Any]
    transformable: Callable[..., Any]  # the same, under `torch.func`
    parameters: tuple[str, ...]
    returns: int
    omits_out: bool  # from its results
    ends_in_list: bool  # of all further results


_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype | None: "ScalarType?",
    int: "SymInt",
    float | None: "float?",
}


def schema_parameters(record: Any, first: str, last: str, written: tuple[str, ...] = ()) -> str:
    """A record's fields from `first` to `last`, as the parameters of a schema."""
    parameters = []
    for name in record._fields[record._fields.index(first) : record._fields.index(last) + 1]:
        kind = record.__annotations__[name]
        parameters.append(
            f"Tensor({name}!) {name}" if name in written else f"{_SCHEMA_TYPES.get(kind) or kind.__name__} {name}"
        )
    return ", ".join(parameters)


def parameter_names(schema: str) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in torch._C.parse_schema(schema).arguments)


class Operators:
    """`run`, `check` and `shapes` each take a record."""

    def __init__(
        self,
        record: Any,
        tensor_fields: tuple[str, ...],
        list_field: str | None,
        *,
        run: Callable[[Any], Sequence[Any]],
        check: Callable[[Any], None],
        shapes: Callable[[Any], Sequence[Any]],
        refuses_out_with_gradients: bool,
    ) -> None:
        self._record, self._tensor_fields, self._list_field = record, tensor_fields, list_field
        self._run, self._check, self._shapes = run, check, shapes
        self._defined: list[_Operator] = []
        self._has_gradient, self._refuses_out = False, refuses_out_with_gradients

    def define(self, schema: str, gradient: Gradient | None) -> Any:
        parsed, parameters = torch._C.parse_schema(schema), parameter_names(schema)
        if unknown := [name for name in parameters if name not in self._record._fields]:
            raise TypeError(f"`{parsed.name}` has parameters that {self._record.__name__} lacks: {', '.join(unknown)}")
        omits_out = any(x.name == "out" and isinstance(x.type, torch.TensorType) for x in parsed.arguments)
        ends_in_list = bool(parsed.returns) and isinstance(parsed.returns[-1].type, torch.ListType)

        def serving(compute: Callable[[Any], Sequence[Any]]) -> Callable[..., Any]:
            def kernel(*arguments: Any) -> Any:
                call = self._record(**dict(zip(parameters, arguments, strict=False)))
                results = compute(call)[1:] if omits_out else compute(call)
                out = getattr(call, "out", None)
                returned = [call[0].new_empty(0, dtype=torch.float32) if x is None or x is out else x for x in results]
                if ends_in_list:
                    return *returned[: len(parsed.returns) - 1], returned[len(parsed.returns) - 1 :]
                return returned[0] if len(returned) == 1 else tuple(returned) or None

            return kernel

        operator = transformable = dispatch.define(schema, serving(self._run), serving(self._traced_shapes))
        if gradient is not None:
            transformable, self._has_gradient = dispatch.define_gradient(operator, *gradient), True
        elif not parsed.is_mutable:
            transformable = refuse_backward(operator, f"`{parsed.name}`")
        self._defined.append(
            _Operator(operator, transformable, parameters, len(parsed.returns), omits_out, ends_in_list)
        )
        return operator

    def _traced_shapes(self, call: Any) -> Sequence[Any]:
        dispatch.check_traced(call[0], self._check, call)
        return self._shapes(call)

    def call(self, call: Any, written: tuple[str, ...]) -> Sequence[Any]:
        """`written` names the tensors that the call changes in place."""
        given = [name for name in self._tensor_fields if getattr(call, name) is not None]
        listed = getattr(call, self._list_field) if self._list_field else None
        sources = dispatch.wanting_gradients([*[getattr(call, name) for name in given], *(listed or ())])
        operator = self._operator_for(given if listed is None or not self._list_field else [*given, self._list_field])
        arguments = [
            list(listed) if name == self._list_field and listed is not None else getattr(call, name)
            for name in operator.parameters
        ]
        if not written:
            is_transformed = not is_dynamo_compiling() and _are_functorch_transforms_active()
            apply = operator.transformable if is_transformed else operator.apply
            return _listed(apply(*arguments), operator)
        if sources and self._has_gradient and self._refuses_out and "out" in written:
            raise ArgumentError(
                "out", "cannot be used where gradients are wanted: leave it out, or use torch.no_grad()"
            )
        with torch.no_grad():
            results = _listed(operator.apply(*arguments), operator)
        if "out" in written:
            results = call.out, *(results if operator.omits_out else results[1:])
        mark_derived(results, sources)
        return results

    def _operator_for(self, given: list[str]) -> _Operator:
        for operator in self._defined:
            if all(name in operator.parameters for name in given):
                return operator
        raise NotImplementedError(f"Tilewright has no PyTorch operator for a call with {', '.join(given)}")


def _listed(returned: Any, operator: _Operator) -> tuple[Any, ...]:
    if operator.ends_in_list:
        return *returned[:-1], *returned[-1]
    return (returned,) if operator.returns == 1 else tuple(returned) if operator.returns else ()
