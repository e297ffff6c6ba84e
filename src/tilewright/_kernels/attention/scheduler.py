"""The thread that decides what its block does next, so that no other thread divides, searches or reads a table.

Blocks draw *tickets*. Each of the first `whole_tiles` tickets is one tile of queries. The remaining tiles would leave
the last wave half empty, so their keys are laid end to end and cut into equal *shares*, one to a ticket.
"""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.problem import Problem, is_given
from tilewright._kernels.attention.work import Work, WorkQueue
from tilewright._kernels.common.pipeline import PipelineState


class Division(NamedTuple):
    """How the host has divided the tiles."""

    tiles: Any
    whole_tiles: Any
    shares: Any
    lanes_at_once: Any  # heads whose tiles take turns, few enough for their keys to stay in L2
    counters: Any  # zeros, which the kernel leaves as zeros; the first hands out tickets
    look_ahead: Any  # how many tiles a block draws before it needs them; with 0, tickets go round in a fixed order
    stretch: Any = None  # the most blocks of e4m3 keys that one accumulator sums, before it is set aside in float32


def _positive(value: Any) -> Any:
    return T.assume_within(value, 1)


def _natural(value: Any) -> Any:
    return T.assume_within(value, 0)


class Scheduler:
    def __init__(self, config: Config, problem: Problem, division: Division, queue: WorkQueue) -> None:
        self.config, self.problem, self.division, self.queue = config, problem, division, queue
        self.packed = _positive(problem.group) if config.packs_heads else 1
        self.cursor = PipelineState(queue.pipeline)

    @T.macro
    def run(self) -> None:
        division, cluster = self.division, self.config.cluster
        ticket = T.alloc_var(T.int32, T.get_block_binding() // cluster)
        while ticket < division.whole_tiles + division.shares:
            T.anew()
            self._serve(_natural(ticket))
            workers = T.get_grid_extent() // cluster
            if division.look_ahead > 0:
                finished = PipelineState(self.queue.pipeline)
                finished.stage, finished.phase = self.cursor.stage, self.cursor.phase
                finished.skip(WorkQueue.STAGES - 1 - division.look_ahead)
                finished.producer_acquire()  # a ticket drawn early would be one that an idle block lacks
                drawn = T.atomic_add(division.counters[0], 1, return_prev=True)
                if drawn == division.whole_tiles + division.shares - 1:
                    T.atomic_exchange(division.counters[0], 0)
                ticket = workers + drawn
            else:  # back and forth, which evens out tiles that get shorter
                ticket += 2 * (workers - _natural(ticket) % _positive(workers)) - 1
        self.queue.post(self.cursor, **dict.fromkeys(Work._fields, 0))

    @T.macro
    def _serve(self, ticket: Any) -> None:
        if not self.config.splits:
            self.queue.draft(shared_tile=0, first_piece=0, pieces=1, piece=0)
            self._post(ticket)
        else:
            # On a line where a tile is `shares` long, a share is as long as there are tiles to share.
            whole, shares = self.division.whole_tiles, _positive(T.max(self.division.shares, 1))
            is_share, share = ticket >= whole, _natural(T.max(ticket - whole, 0))
            length = _positive(self.division.tiles - whole if is_share else shares)
            for shared_tile in range(share * length // shares, _natural((share + 1) * length - 1) // shares + 1):
                T.anew()
                start = _natural(shared_tile * shares)
                first_share, last_share = start // length, _natural(start + shares - 1) // length
                self.queue.draft(shared_tile=shared_tile, first_piece=first_share + shared_tile)
                self.queue.draft(pieces=last_share - first_share + 1, piece=share + shared_tile)
                begin, end = T.max(share * length - start, 0), T.min((share + 1) * length - start, shares)
                self._post(_natural(whole + shared_tile if is_share else ticket), (begin, end, shares))

    @T.macro
    def _post(self, tile: Any, part: tuple[Any, Any, Any] | None = None) -> None:
        """`part` says which of the tile's blocks of keys to take, as fractions (begin, end, whole)."""
        config, problem, keys, draft = self.config, self.problem, self.config.keys, self.queue.draft
        sequence, lane, block = self._locate(tile)
        kv_head = lane if config.packs_heads else lane // _positive(problem.group)
        draft(sequence=sequence, head=lane * self.packed, kv_head=kv_head)
        q_batch, q_start, q_span, q_length = problem.queries(sequence)
        first_row = _natural(block * config.rows)
        draft(q_batch=q_batch, q_start=q_start, q_length=q_length, q_span=q_span, first_row=first_row)
        if first_row < q_span * self.packed:
            k_batch, k_start, k_length = problem.keys(sequence)
            draft(k_batch=k_batch, k_start=k_start)
            tokens = first_row // self.packed, (first_row + config.rows - 1) // self.packed
            low, high = problem.seen_blocks(tokens, q_length, k_length, keys)
            if part is not None:
                each, rest = _natural(high - low) // part[2], _natural(high - low) % part[2]
                low, high = [low + each * at + _natural(rest * at) // part[2] for at in part[:2]]
            # A tile that sees no key meets one block of an empty sequence, which spares all roles a special case.
            draft(k_length=k_length if high > low else 0)
            self._post_stretches(low, T.max(high - 1, low))

    @T.macro
    def _post_stretches(self, lowest: Any, highest: Any) -> None:
        keys, block = self.config.keys, T.alloc_var(T.int32, highest)
        has_stretches = self.config.is_narrow and self.config.splits
        while True:
            first = T.max(block - self.division.stretch + 1, lowest) if has_stretches else lowest
            resumes, pauses = T.int32(block < highest), T.int32(first > lowest)
            self.queue.post(self.cursor, first_key=first * keys, last_key=block * keys, resumes=resumes, pauses=pauses)
            if first == lowest:
                break
            block = first - 1

    @T.macro
    def _locate(self, tile: Any) -> tuple[Any, Any, Any]:
        """A tile's sequence, its lane (a head, or the heads that are packed together), and its block of rows."""
        problem = self.problem
        lanes = _positive(problem.heads // self.packed)
        sequence, index = T.alloc_var(T.int32), T.alloc_var(T.int32, tile)
        all_lanes = T.alloc_var(T.int32, problem.batch * lanes)
        blocks = T.alloc_var(T.int32, T.ceildiv(_natural(problem.q_room * self.packed), self.config.rows))
        if is_given(problem.tables.q_starts):
            beyond = T.alloc_var(T.int32, problem.batch)
            while beyond - sequence > 1:
                middle = (sequence + beyond) >> 1
                if self._first_block(middle) * lanes <= tile:
                    sequence = middle
                else:
                    beyond = middle
            first_block = self._first_block(sequence)
            index, all_lanes = T.max(tile - first_block * lanes, 0), lanes
            blocks = T.max(self._first_block(sequence + 1) - first_block, 1)
        lane, block = self._in_order(_natural(index), _positive(all_lanes), _positive(blocks))
        # The tiles before the first sequence or behind the last belong to nobody.
        is_stray = lane < 0 or (problem.tables.q_starts is not None and tile < self._first_block(sequence) * lanes)
        lane = _natural(T.max(lane, 0))
        return sequence + lane // lanes, lane % lanes, blocks if is_stray else block

    def _first_block(self, sequence: Any) -> Any:
        """Packed sequences number their blocks of rows without a scan: each gets a spare block, which may be empty."""
        start = _natural(T.clamp(self.problem.tables.q_starts[sequence], 0, self.problem.q_room))
        return _natural(start * self.packed) // self.config.rows + sequence

    @T.macro
    def _in_order(self, index: Any, lanes: Any, blocks: Any) -> tuple[Any, Any]:
        """Lanes go in groups, and a group starts with its last rows, which see the most keys under a causal mask.

        Counted from the end, so that the last group is a full one, and the work ends with many short tiles.
        """
        at_once, left = _positive(T.min(self.division.lanes_at_once, lanes)), lanes * blocks - 1 - index
        first_lane = _natural(T.max(left, 0)) // _positive(at_once * blocks) * at_once
        width, place = _positive(T.min(at_once, lanes - first_lane)), _natural(T.max(left, 0) - first_lane * blocks)
        return lanes - 1 - first_lane - place % width if left >= 0 else -1, place // width
