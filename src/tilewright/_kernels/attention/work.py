"""Work tiles: what a block does next, as its scheduler describes it to all the other warps."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar, cast

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState

Record = TypeVar("Record", bound=NamedTuple)


class Work(NamedTuple):
    """A tile of queries, and the blocks of keys that it meets. Every field is an int32 that is not negative."""

    sequence: T.Int
    head: T.Int  # the first query head
    kv_head: T.Int
    q_batch: T.Int  # these seven are the sequence's `Queries` and `Keys`
    q_start: T.Int
    q_span: T.Int
    q_length: T.Int
    k_batch: T.Int
    k_start: T.Int
    k_length: T.Int
    first_row: T.Int  # of the tile, within the sequence
    first_seen: T.Int  # no row sees a key before this one, so its page may have been freed
    lowest_key: T.Int  # the first key of the lowest block
    highest_key: T.Int  # and of the highest
    splits: T.Int  # how many blocks share the tile's keys; 0 if this is the end of all work
    first_partial: T.Int  # where their partial results start
    partial: T.Int  # where this one's goes


class _InShared:
    def __init__(self, fields: tuple[str, ...], words: T.Tile) -> None:
        self._fields, self._words = fields, words

    def __getattr__(self, field: str) -> T.Expr:
        if field not in self._fields:
            raise AttributeError(field)
        return T.assume_within(self._words[self._fields.index(field)], 0)


def read_lazily(record: type[Record], words: T.Tile) -> Record:
    """A record of natural numbers in shared memory. A field is read where it is used, and so holds no register."""
    return cast(Record, _InShared(record._fields, words))


def write_fields(record: type[Record], words: T.Tile, **fields: T.Int) -> None:
    for field, value in fields.items():
        words[record._fields.index(field)] = value


class WorkQueue:
    """From the scheduler to the `warps` that load or compute. A `record` whose `splits` is 0 ends the work."""

    STAGES = 4

    def __init__(self, warps: int, record: type[Any] = Work) -> None:
        self.pipeline, self.record = Pipeline(self.STAGES, consumers=warps), record
        self.works = T.alloc_shared((self.STAGES, len(record._fields)), T.int32, swizzle=0)

    def at(self, stage: T.Int) -> Any:
        return read_lazily(self.record, self.works[stage])

    def wait_for_room(self, state: PipelineState) -> None:
        T.mbarrier_wait_parity(self.pipeline.empty[state.stage], state.phase ^ 1)

    def describe(self, state: PipelineState, **fields: T.Int) -> None:
        """Sets some fields of the next work. A scheduler has too few registers to hold them all."""
        write_fields(self.record, self.works[state.stage], **fields)

    def publish(self, state: PipelineState) -> None:
        """One thread hands on the work that it has described."""
        T.mbarrier_arrive(self.pipeline.full[state.stage])
        state.advance()

    def release(self, stage: T.Int) -> None:
        self.pipeline.release_by_warp(stage)

    @T.macro
    def follow(self) -> Iterator[tuple[T.Expr, Any]]:
        """Yields each work, and its stage, to whole warps."""
        state = PipelineState(self.pipeline)
        while True:
            stage = state.consumer_wait()
            if T.uniform(self.at(stage).splits) == 0:
                break
            yield stage, self.at(stage)
            self.release(stage)
