"""Python's lists, dicts and objects change once, at build time, however often their block runs.

That is harmless until the kernel's own code reads such a change where it would not hold: in the next iteration of a
run-time loop, or after a run-time block. This finds those reads, by comparing each container before and after a block.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tilewright._ir.buffers import Buffer, Region
from tilewright._ir.expr import Expr
from tilewright._ir.source import KernelError
from tilewright.language._reads import referent

WHOLE = object()  # as a key: the length, or all the entries
_COLLECTIONS = list, dict, set, deque
_OPAQUE = Expr, Buffer, Region, str, type, ModuleType, FunctionType, MethodType
_WITHOUT_READING = {"add", "append", "appendleft", "extend", "insert", "reverse", "setdefault", "sort", "update"}


def _entries(container: Any) -> dict[Any, Any] | None:
    if isinstance(container, _COLLECTIONS):
        return dict(container if isinstance(container, dict) else enumerate(container))
    if isinstance(container, _OPAQUE) or not hasattr(container, "__dict__"):
        return {} if isinstance(container, Iterator) else None
    return dict(vars(container))


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, int | float | str):
        return old is new or old == new
    if type(old) is type(new) and isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return referent(old) is referent(new)


@dataclass
class _Watch:
    """What a block has done so far with a container from outside it."""

    container: Any
    before: dict[Any, Any]
    read: set[Any] = field(default_factory=set)
    assigned: set[Any] = field(default_factory=set)
    missed: set[Any] = field(default_factory=set)  # keys that it has looked for in vain
    defaults: dict[Any, Any] = field(default_factory=dict)  # the numbers that it has taken in their place

    def changed(self) -> set[Any]:
        now = _entries(self.container) or {}
        # A missing entry, or a None that becomes a tile or an object, is a cache that fills: right in every iteration.
        held = {key: x for key, x in self.before.items() if x is not None or isinstance(now.get(key), Expr | Number)}
        keys = {key for key, value in held.items() if key not in now or not _is_same(value, now[key])}
        allocates = not self.before and all(isinstance(value, Buffer) for value in now.values())
        if isinstance(self.container, _COLLECTIONS) and len(now) != len(self.before) and not allocates:
            keys.add(WHOLE)
        return keys | {key for key, default in self.defaults.items() if not _is_same(default, now.get(key, default))}

    def added(self) -> set[Any]:
        return self.assigned - self.before.keys() - {WHOLE}

    def is_changed_unseen(self, changed: set[Any], repeats: bool) -> bool:
        """Whether plain Python has advanced it. That may be mere bookkeeping, so it is no error."""
        if isinstance(self.container, Iterator) and not isinstance(self.container, repeat):
            return repeats and WHOLE in self.read
        return any(isinstance(self.before.get(key), Number) for key in changed - self.assigned - self.read)


@dataclass
class _Block:
    repeats: bool
    watches: dict[int, _Watch] = field(default_factory=dict)


def _carried(container: Any, how: str, name: str | None) -> KernelError:
    what = f"`{name}`" if name else f"a Python {type(container).__name__}"
    advice = "keep the state in a T.alloc_var, and tiles that take turns in one tile with a further axis"
    return KernelError(f"{what} changes {how}, which happens only once, at build time; {advice}")


class Containers:
    def __init__(self) -> None:
        self.blocks: list[_Block] = []  # the open run-time blocks
        self.homes: dict[int, tuple[Any, list[_Block]]] = {}  # the blocks that were open when each was first seen
        self.searched: set[int] = set()
        self.names: dict[int, str] = {}
        self.outdated: dict[int, set[Any]] = {}  # the keys that a block has changed
        self.uncertain: dict[tuple[int, Any], bool] = {}  # the keys that a branch has added: whether as to a cache

    def enter(self, repeats: bool) -> None:
        self.blocks.append(_Block(repeats))

    def leave(self) -> list[str]:
        """Returns the warnings that the block deserves."""
        block, doubts = self.blocks.pop(), []
        for identity, watch in block.watches.items():
            changed = watch.changed()
            if block.repeats and changed & watch.read:
                raise _carried(watch.container, "in a run-time loop that reads it", self.names.get(identity))
            self.outdated.setdefault(identity, set()).update(changed)
            if not block.repeats:
                self.uncertain |= {(identity, key): key in watch.missed for key in watch.added()}
            if watch.is_changed_unseen(changed, block.repeats):
                doubts.append(_carried(watch.container, "inside a run-time block", self.names.get(identity)).message)
        return doubts

    def meet(self, value: Any, name: str | None = None, depth: int | None = None) -> bool:
        """Notes where a value and its entries are first seen. Returns whether it is a container.

        With a `depth`, it is known to be older than all but so many of the open blocks.
        """
        identity = id(value)
        if identity not in self.searched:
            if (entries := _entries(value)) is None:
                for item in value if isinstance(value, tuple) else ():
                    self.meet(item, depth=depth)
                return False
            _, home = self.homes.setdefault(identity, (value, self.blocks[:depth]))
            for item in entries.values():
                self.homes.setdefault(id(item), (item, home))
            self.searched.add(identity)
        if name:
            self.names.setdefault(identity, name)
        return True

    def is_of_this_block(self, container: Any) -> bool:
        _, home = self.homes.get(id(container), (None, []))
        return bool(home and self.blocks) and home[-1] is self.blocks[-1]

    def _watches(self, container: Any) -> list[_Watch]:
        """Those of the open blocks that it comes from outside of."""
        if not self.meet(container):
            return []
        identity, home = id(container), self.homes[id(container)][1]
        inner = [block for block in self.blocks if not any(block is outer for outer in home)]
        for block in inner:
            if identity not in block.watches:
                block.watches[identity] = _Watch(container, _entries(container) or {})
        return [block.watches[identity] for block in inner]

    def _note_read(self, container: Any, keys: set[Any]) -> None:
        for watch in self._watches(container):
            watch.read |= keys - watch.assigned if WHOLE not in watch.assigned else set()
        if not keys.isdisjoint(self.outdated.get(id(container), ())):
            raise _carried(container, "inside a run-time block and is read after it", self.names.get(id(container)))

    def read_whole(self, value: Any) -> None:
        is_news = any(WHOLE not in watch.read for watch in self._watches(value)) or self.outdated.get(id(value))
        if is_news and isinstance(value, Iterator):
            self._note_read(value, {WHOLE})
        elif is_news and isinstance(value, _COLLECTIONS):
            self._note_read(value, {WHOLE, *(value if isinstance(value, dict) else range(len(value)))})

    def hand_on(self, value: Any) -> None:
        """It may change from here on. What a plain Python function reads of it is that function's own business."""
        self._watches(value)

    def read_item(self, container: Any, key: Any) -> None:
        if isinstance(container, dict):
            self._note_read(container, {key})
        elif isinstance(key, int) and key >= 0:
            grew = WHOLE in self.outdated.get(id(container), ()) and key == len(container) - 1
            self._note_read(container, {key, WHOLE} if grew else {key})
        elif isinstance(key, int) and any(len(container) + key >= len(x.before) for x in self._watches(container)):
            pass  # what this block has just appended
        else:
            self.read_whole(container)

    def look_for(self, container: Any, key: Any, is_there: bool, default: Any = None) -> None:
        """The kernel asks for a key or an attribute that may be missing. No cache has a number as its default."""
        has_default = isinstance(default, Expr | Number)
        if is_there and (id(container), key) in self.uncertain:
            if has_default or not self.uncertain[id(container), key]:
                name = self.names.get(id(container))
                raise _carried(container, "inside a run-time block and is read after it", name)
        elif not is_there:
            for watch in self._watches(container):
                watch.missed.add(key)
                if has_default:
                    watch.defaults[key] = default

    def read_attribute(self, owner: Any, name: str) -> None:
        if not isinstance(owner, _COLLECTIONS):
            self._note_read(owner, {name})
        elif name == "clear":
            self.assign(owner, WHOLE)
        elif name in _WITHOUT_READING:
            self._watches(owner)
        elif name != "pop" or not any(len(owner) > len(watch.before) for watch in self._watches(owner)):
            self.read_whole(owner)

    def assign(self, container: Any, key: Any) -> None:
        """Call this before the change."""
        if isinstance(container, list) and isinstance(key, int) and key < 0:
            key += len(container)
        for watch in self._watches(container):
            watch.assigned.add(key)
        self.uncertain.pop((id(container), key), None)
        outdated = self.outdated.get(id(container), set())
        outdated -= set(outdated) if key is WHOLE else {key}
