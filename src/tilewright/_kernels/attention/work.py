"""Work: what a block does next, as one thread describes it to all the others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config
from tilewright._kernels.common.pipeline import Pipeline, PipelineState


class Work(NamedTuple):
    """A tile of queries, and the blocks of keys that it meets. Every field is an int32 that is not negative."""

    sequence: Any
    head: Any  # the first query head
    kv_head: Any
    q_batch: Any  # the sequence's index on the first axis of q and the output
    q_start: Any  # and its first token on the second
    q_length: Any  # its tokens that count
    q_span: Any  # its tokens in the output
    first_row: Any  # of the tile, within the sequence
    k_batch: Any  # the sequence's row of k, or of the page table
    k_start: Any
    k_length: Any
    first_key: Any  # of the lowest block
    last_key: Any  # the first key of the highest block
    shared_tile: Any  # which of the tiles whose keys are shared out
    first_piece: Any  # where that tile's partial results start
    pieces: Any  # how many it has; 1 if the tile is whole, and 0 if this is the end of all work
    piece: Any  # where this one goes
    resumes: Any  # whether the last work was an earlier stretch of the same keys
    pauses: Any  # whether the next is a later one


class _Posted:
    """The fields of a `Work` in shared memory. Each is read where it is used, and holds no register until then."""

    def __init__(self, words: Any) -> None:
        self._words = words

    def __getattr__(self, field: str) -> Any:
        if field not in Work._fields:
            raise AttributeError(field)
        return T.assume_within(self._words[Work._fields.index(field)], 0)


class WorkQueue:
    """From the scheduler to the `readers` warps that load or compute."""

    STAGES = 4

    def __init__(self, readers: int) -> None:
        self.pipeline = Pipeline(self.STAGES, consumers=readers)
        self.posts = T.alloc_shared((self.STAGES + 1, len(Work._fields)), T.int32, swizzle=0)

    def draft(self, **fields: Any) -> None:
        """Sets some fields of the next post. The scheduler has too few registers to hold them all."""
        for field, value in fields.items():
            self.posts[self.STAGES, Work._fields.index(field)] = value

    @T.macro
    def post(self, cursor: PipelineState, **fields: Any) -> None:
        slot = cursor.producer_acquire()
        for index, field in enumerate(Work._fields):
            self.posts[slot.stage, index] = fields[field] if field in fields else self.posts[self.STAGES, index]
        T.mbarrier_arrive(slot.full)

    def at(self, stage: Any) -> Any:
        return _Posted(self.posts[stage])

    @T.macro
    def release(self, stage: Any) -> None:
        T.sync_warp()
        if T.shuffle_elect(32):
            T.mbarrier_arrive(self.pipeline.empty[stage])
        T.sync_warp()

    @T.macro
    def follow(self) -> Iterator[Any]:
        """Yields each work to whole warps."""
        cursor = PipelineState(self.pipeline)
        while True:
            stage = cursor.consumer_wait()
            if T.uniform(self.at(stage).pieces) == 0:
                break
            yield self.at(stage)
            self.release(stage)


class Rows:
    """The query rows of one consumer, from its row `offset` on."""

    def __init__(self, config: Config, work: Any, group: Any, offset: Any) -> None:
        self.config, self.work, self.group, self.offset = config, work, group, offset
        self._packed = T.assume_within(group, 1) if config.packs_heads else 1

    def moved(self, rows: Any) -> "Rows":
        return Rows(self.config, self.work, self.group, self.offset + rows)

    def _row(self, i: Any) -> Any:
        return T.assume_within(self.work.first_row + self.offset + i, 0)

    def token(self, i: Any) -> Any:
        """Within the sequence."""
        return self._row(i) // self._packed

    def head(self, i: Any) -> Any:
        return self.work.head + self._row(i) % self._packed

    def position(self, i: Any) -> Any:
        """Among the keys: the queries are the sequence's last tokens. Rows beyond them repeat the last one."""
        return T.min(self.token(i) - self.work.q_length, -1) + self.work.k_length

    def last_position(self) -> Any:
        return self.position(ROWS - 1)

    def count(self) -> Any:
        """How many rows from here on are in the output. It may be negative."""
        return self.work.q_span * self._packed - self._row(0)
