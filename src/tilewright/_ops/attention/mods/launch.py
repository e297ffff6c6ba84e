"""A call's functions as a kernel takes them, and the launches that list the blocks which its mask leaves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.attention.block_lists import (
    FULL,
    PARTIAL,
    Tiling,
    classify_kernel,
    list_kernel,
    scatter_kernel,
)
from tilewright._kernels.attention.seqlen import Tables
from tilewright._kernels.attention.traced import LARGEST_SCALAR, Captured, Node, Traced
from tilewright._ops.attention.call import Call, batch_size, key_capacity
from tilewright._ops.attention.mods.description import Blocks, Nodes, parse
from tilewright._ops.plan import Plan
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import dtype_name

_FEWEST_LISTED_QUERIES = 65  # with fewer, the schedules that pack a group's heads are worth more than skipping blocks
_FEWEST_CLASSIFIED_SCORES = 1 << 18  # of a head, to pay for two more launches
_NEEDS_CONSTANT = "floor_divide", "remainder", "fmod", "pow", "bitwise_left_shift", "bitwise_right_shift", "load"


class Bound(NamedTuple):
    traced: Traced
    arguments: dict[str, Any]


def bind(name: str, nodes: Nodes, tensors: Sequence[Tensor], gradients: Mapping[int, Tensor] | None = None) -> Bound:
    """Most numbers become run-time arguments, so that a function of a length does not compile for each length."""
    slots = list(dict.fromkeys(node.value for node in nodes if node.op == "load"))
    fixed = {arg for node in nodes if node.op in _NEEDS_CONSTANT for arg in node.args[node.op != "load" :]}
    arguments: dict[str, Any] = {}
    general = list(_with_reciprocals(nodes))
    for index, node in enumerate(general):
        if node.op == "load":
            general[index] = node._replace(value=slots.index(node.value))
        elif node.op == "constant" and index not in fixed and _can_be_argument(node):
            general[index] = Node("scalar", node.dtype)
            arguments[f"{name}_scalar{index}"] = float(node.value) if isinstance(node.value, str) else node.value
    kinds = []
    for place, slot in enumerate(slots):
        tensor, gradient = tensors[slot], (gradients or {}).get(slot)
        kinds.append(
            Captured(dtype_name(tensor.dtype), max(tensor.dim(), 1), tensor.stride()[-1:] == (1,), gradient is not None)
        )
        arguments[f"{name}_tensor{place}"] = torch.atleast_1d(tensor)
        if gradient is not None:
            arguments[f"{name}_gradient{place}"] = torch.atleast_1d(gradient)
    return Bound(Traced(name, tuple(general), tuple(kinds)), arguments)


def _can_be_argument(constant: Node) -> bool:
    if isinstance(constant.value, str):
        return constant.dtype != "float64"
    return constant.dtype != "bool" and abs(constant.value) <= LARGEST_SCALAR


def _with_reciprocals(nodes: Nodes) -> Nodes:
    """A score that is divided by a number is multiplied instead. Each constant has one use."""
    changed, whole = list(nodes), Traced("", nodes, ())
    for index, node in enumerate(nodes):
        if node.op == "div" and node.dtype == "float32" and "score" in whole.sources(node.args[0]):
            divisor = nodes[node.args[1]]
            is_own = sum(other.args.count(node.args[1]) for other in nodes) == 1
            if divisor.op == "constant" and is_own and 1e-30 < abs(float(divisor.value)) < 1e30:
                changed[node.args[1]] = divisor._replace(value=str(1 / float(divisor.value)))
                changed[index] = node._replace(op="mul")
    return tuple(changed)


def _with_states(mask: Nodes, blocks: Blocks, slot: int) -> Nodes:
    """The mask function, overruled by the state of the block that a score lies in."""
    nodes = list(mask)

    def add(op: str, dtype: str, *args: int, value: Any = None) -> int:
        nodes.append(Node(op, dtype, args, value))
        return len(nodes) - 1

    def block(axis: str, size: int) -> int:
        return add("floor_divide", "int64", add(axis, "int64"), add("constant", "int64", value=size))

    place = add("batch", "int64"), add("head", "int64"), block("query", blocks.block_m), block("key", blocks.block_n)
    state = add("load", "uint8", *place, value=slot)
    is_full, is_partial = (add("eq", "bool", state, add("constant", "uint8", value=x)) for x in (FULL, PARTIAL))
    add("bitwise_or", "bool", is_full, add("bitwise_and", "bool", is_partial, len(mask) - 1))
    return tuple(nodes)


class Bindings:
    """A call's functions in one plan. Either its mask `is_listed`, or that runs on every score."""

    def __init__(self, plan: Plan, call: Call, gradients: Mapping[int, Tensor] | None = None) -> None:
        self.plan, self.call, self.tensors = plan, call, call.captured or ()
        score, self.mask, self.blocks, _ = parse(call.mods)
        self.queries, self.keys = call.q.shape[-3], key_capacity(call)
        self.arguments: dict[str, Any] = {}
        if not self.keys:  # nothing is scored, and what the functions would read may be empty
            score, self.mask, self.blocks = (), (), None
        if self.blocks is not None:
            self.states = self._scattered(self.blocks)
        self.is_listed = bool(self.mask) and self._pays_to_list()
        self.score_mods = (self._taken(bind("score_mod", score, self.tensors, gradients)),) if score else ()
        self.mask_mods = (self._taken(self._mask(self.blocks)),) if self.mask and not self.is_listed else ()

    @property
    def differs_by_head(self) -> bool:
        """Whether the lists do."""
        if self.blocks is None:
            return self.is_listed and any(node.op == "head" for node in self.mask)
        return self.is_listed and self.states.shape[1] > 1

    def listed_mask(
        self, block_m: int, block_n: int, tables: Tables, sequences: dict[str, Any], is_ordered: bool | None = None
    ) -> Traced | None:
        """Plans the lists of the tiles of queries, or with `is_ordered` of the tiles of keys. Returns their mask."""
        if not self.is_listed:
            return None
        blocks, by_keys = self.blocks, is_ordered is not None
        states = self._classified(block_m, block_n) if blocks is None else self.states
        state_m, state_n = (block_m, block_n) if blocks is None else blocks[:2]
        rows = cdiv(min(self.queries, states.shape[2] * state_m), block_m) + 1
        columns = cdiv(self.keys, block_n) + 1
        tiles, entries = (columns, rows) if by_keys else (rows, columns)  # the last tile is empty, for all beyond
        shape = states.shape[0] if tables == "none" else batch_size(self.call), states.shape[1], tiles, entries + 1
        lists = self.plan.scratch(shape, torch.int32)
        priors = {"priors": self.plan.scratch(shape, torch.int32) if is_ordered else None} if by_keys else {}
        tiling = Tiling._make((states, state_m, state_n, block_m, block_n))._asdict()
        order = {"is_ordered": is_ordered} if by_keys else {}
        self.plan.launch(
            kernel_for(list_kernel, tables, by_keys), lists=lists, **tiling, **sequences, **priors, **order
        )
        self.arguments |= {"block_lists": lists, **priors}
        return self._taken(self._mask(blocks if state_m % block_m or state_n % block_n else None))

    def _pays_to_list(self) -> bool:
        call = self.call
        if call.k.dtype != call.q.dtype or call.batch_invariant:  # these need the schedule for serving
            return False
        if self.blocks is not None:
            return self.queries >= _FEWEST_LISTED_QUERIES * (1 if call.q_starts is None else batch_size(call))
        is_large = self.queries >= _FEWEST_LISTED_QUERIES and self.queries * self.keys >= _FEWEST_CLASSIFIED_SCORES
        return is_large and call.q_starts is None and call.k_starts is None

    def _taken(self, bound: Bound) -> Traced:
        self.arguments |= bound.arguments
        return bound.traced

    def _mask(self, overruling: Blocks | None) -> Bound:
        if overruling is None:
            return bind("mask_mod", self.mask, self.tensors)
        return bind("mask_mod", _with_states(self.mask, overruling, len(self.tensors)), (*self.tensors, self.states))

    def _scattered(self, blocks: Blocks) -> Tensor:
        """One more row is hidden, for the queries beyond the block mask."""
        batch, heads, rows = self.tensors[0].shape
        states = self.plan.scratch((batch, heads, rows + 1, max(cdiv(self.keys, blocks.block_n), 1)), torch.uint8)
        names = "partial_counts", "partial_indices", "full_counts", "full_indices"
        lists = dict(zip(names, (*self.tensors[: blocks.tensors], None, None), strict=False))
        self.plan.launch(kernel_for(scatter_kernel), **lists, states=states)
        return states

    def _classified(self, block_m: int, block_n: int) -> Tensor:
        batch = batch_size(self.call) if any(node.op == "batch" for node in self.mask) else 1
        heads = self.call.q.shape[-2] if self.differs_by_head else 1
        states = self.plan.scratch((batch, heads, cdiv(self.queries, block_m), cdiv(self.keys, block_n)), torch.uint8)
        traced, arguments = self._mask(None)
        kernel = kernel_for(classify_kernel, traced, block_m, block_n)
        self.plan.launch(kernel, **arguments, states=states, queries=self.queries, keys=self.keys)
        return states
