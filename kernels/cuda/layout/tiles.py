"""Cut a step's attention into tiles: some query rows against a range of one sequence's pages.

A narrow tile is one decode row. A wide tile is a run of prompt rows, or decode rows that share a
prefix and so read it once. Decode contexts are split until there are tiles enough to fill the card.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.inputs import PictureField, StepInputs, StepLimits

Ints = NDArray[np.integer[Any]]

# A tile is: row count, first place in `order`, sequence, start, end, piece (-1 if it is whole).
TILE_FIELDS = 6
WIDE_TILE_TOKENS = 128
MAX_DECODE_TOKENS = 8  # a sequence with more new tokens is a prompt, even if they are drafts
SPAN = 512  # in fixed order, contexts are split at its multiples and nowhere else

_BLOCK = 64  # every piece starts at a multiple of the kernel's usual block of keys
_MIN_PIECE = 128
_MIN_SHARED_TOKENS = 256
_MIN_SHARERS = 4
_LIKELY_PROMPTS = 2  # in one step; each may end in a tile that is not full
_SHARED_TILES = 32  # pieces to aim for among all shared prefixes
_SHARED_PARTS = 1024  # and a bound on the partial results that they leave


@dataclass(frozen=True)
class Grid:
    """What the attention launches are sized by.

    A kernel reads the true number of tiles from the step, and its programs take turns at them, so
    only `parts` must be large enough, and only a count of zero leaves a kernel out.
    """

    decode_rows: int = 0
    narrow_tiles: int = 0
    wide_tiles: int = 0
    parts: int = 0
    prompt_tiles: int = 0  # those of the wide tiles that are likely to hold prompt rows


@dataclass(frozen=True)
class TilePlan:
    """One step's tiles. The decode row at place `i` of `order` owns a run of partial results."""

    order: Ints  # [tokens]: the decode rows, sharers together, and then the prompt rows
    part_starts: Ints  # [decode rows + 1]
    narrow: Ints  # [tiles, TILE_FIELDS]
    wide: Ints
    prompt_tiles: int = 0  # they lead the wide ones

    @property
    def grid(self) -> Grid:
        """The grid that is just large enough."""
        rows, parts = len(self.part_starts) - 1, int(self.part_starts[-1])
        return Grid(rows, len(self.narrow), len(self.wide), parts, self.prompt_tiles)


def _ceil_div(a: Any, b: int) -> Any:
    return -(-a // b)


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each owner `i`: every item's owner, and its number there."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _tiles(*fields: Ints | int) -> Ints:
    tiles = np.empty((np.size(fields[1]), TILE_FIELDS), np.int32)
    for index, field in enumerate(fields):
        tiles[:, index] = field
    return tiles


def _piece_size(tokens: int, pieces: int) -> int:
    return int(max(_ceil_div(tokens, pieces * _BLOCK) * _BLOCK, _MIN_PIECE))


@dataclass(frozen=True)
class _Decodes:
    """Decode rows in groups. A group reads its first `shared` tokens from the same pages."""

    rows: Ints
    seqs: Ints
    lengths: Ints
    group_starts: Ints
    shared: Ints  # [groups]


class Planner:
    """Plans for steps within `limits`, on a card that `processors` tiles keep busy."""

    def __init__(self, limits: StepLimits, processors: int, fixed_order: bool) -> None:
        self.fixed_order = fixed_order
        self._page_size = limits.page_size
        self._context = limits.max_pages_per_seq * limits.page_size
        self._seqs = limits.max_seqs
        self._tables = limits.page_tables
        self.processors = processors

    def capacity(self, rows: int) -> Grid:
        """A grid that holds the plan of any `rows` decode rows, for a graph to be captured with."""
        narrow = 4 * rows + 2 * self.processors if self.fixed_order else rows + self.processors
        narrow = min(narrow, rows * _ceil_div(self._context, _MIN_PIECE))
        if rows < _MIN_SHARERS or self._context <= _MIN_SHARED_TOKENS:
            return Grid(rows, narrow, 0, narrow if narrow > rows else 0)
        shared_parts = rows + min(_SHARED_PARTS, _SHARED_TILES * rows)
        return Grid(rows, narrow, rows // _MIN_SHARERS + _SHARED_TILES, narrow + shared_parts)

    def mixed_capacity(self, tokens: int, likely_decodes: int) -> Grid:
        """A grid that holds the plan of any step of `tokens` rows, prompts included."""
        room = self.capacity(min(tokens, self._seqs * MAX_DECODE_TOKENS))
        prompts = min(self._seqs, tokens // (MAX_DECODE_TOKENS + 1))
        whole = tokens // WIDE_TILE_TOKENS
        wide, likely = room.wide_tiles + whole + prompts, whole + min(prompts, _LIKELY_PROMPTS)
        rows = min(likely_decodes, room.decode_rows)
        return Grid(rows, room.narrow_tiles, wide, room.parts, likely)

    def plan(self, inputs: StepInputs, seq_of_row: Ints, positions: Ints) -> TilePlan:
        """Tiles that cover each row's context exactly once."""
        counts = np.diff(inputs.seq_starts)
        is_prompt = counts > MAX_DECODE_TOKENS
        rows = np.flatnonzero(~is_prompt[seq_of_row])
        lasts = positions if inputs.pictures is None else inputs.pictures[:, PictureField.HORIZON]
        # Rows that share a prefix are ordered by their windows, which a horizon would hide.
        may_share = lasts is positions or np.array_equal(lasts[rows], positions[rows])
        decode = self._plan_decode(inputs, rows, seq_of_row[rows], lasts[rows] + 1, may_share)
        if len(rows) == len(positions):
            return decode
        seqs = np.flatnonzero(is_prompt)
        counts = counts[seqs]
        owner, number = _spread(_ceil_div(counts, WIDE_TILE_TOKENS))
        done = number * WIDE_TILE_TOKENS
        first = len(rows) + (np.cumsum(counts) - counts)[owner] + done
        size = np.minimum(counts[owner] - done, WIDE_TILE_TOKENS)
        # Later rows see more keys. Starting them first shortens the tail of the launch.
        prompts = _tiles(size, first, seqs[owner], 0, inputs.seq_lens[seqs[owner]], -1)[::-1]
        order = np.concatenate([decode.order, np.flatnonzero(is_prompt[seq_of_row])])
        wide = np.concatenate([prompts, decode.wide])
        return TilePlan(order, decode.part_starts, decode.narrow, wide, len(prompts))

    def _plan_decode(
        self, inputs: StepInputs, rows: Ints, seqs: Ints, lengths: Ints, may_share: bool
    ) -> TilePlan:
        room = self.capacity(len(rows))
        alone = _Decodes(rows, seqs, lengths, np.arange(len(rows)), np.zeros_like(rows))
        grouped = self._group(inputs, alone) if room.wide_tiles and may_share else None
        # Only spans of a fixed size can outgrow the grid. Every choice then gives the same bits.
        for decodes in (alone,) if grouped is None else (grouped, alone):
            plan = self._split(decodes)
            if (
                len(plan.narrow) <= room.narrow_tiles
                and len(plan.wide) <= room.wide_tiles
                and plan.part_starts[-1] <= room.parts
            ):
                return plan
        whole = _tiles(1, alone.group_starts, seqs, 0, lengths, -1)
        return TilePlan(rows, np.zeros(len(rows) + 1, np.int32), whole, whole[:0])

    def _group(self, inputs: StepInputs, alone: _Decodes) -> _Decodes | None:
        """Bring together the rows whose leading pages are the same, if there are any.

        Rows that share a page in one table have the same tokens up to it, so every layer may read
        that prefix through one of them. That one is the shortest, whose window reaches furthest
        back: the others may have given back pages that it still has.
        """
        column = (_MIN_SHARED_TOKENS - 1) // self._page_size
        if column >= inputs.page_table.shape[1]:
            return None
        tables = map(inputs.table, range(self._tables))
        table = max(tables, key=lambda table: np.count_nonzero(table[:, column]))
        # An entry of 0 proves no sharing, since it may stand for a page that was given back.
        key = np.where(alone.lengths > _MIN_SHARED_TOKENS, table[alone.seqs, column], 0)
        order = np.lexsort((alone.lengths, key))
        key, seqs, lengths = key[order], alone.seqs[order], alone.lengths[order]
        starts = np.flatnonzero(np.diff(key, prepend=-1))
        sizes = np.diff(starts, append=len(key))
        if not ((sizes >= _MIN_SHARERS) & (key[starts] > 0)).any():
            return None
        pages = table[seqs, : _ceil_div(lengths.max(), self._page_size)]
        same = pages == pages[np.repeat(starts, sizes)]
        common = np.where(same.all(1), same.shape[1], same.argmin(1)) * self._page_size
        shared = np.minimum.reduceat(np.minimum(common, lengths - 1), starts)
        shared -= shared % (SPAN if self.fixed_order else _BLOCK)
        shared[(sizes < _MIN_SHARERS) | (key[starts] == 0) | (shared < _MIN_SHARED_TOKENS)] = 0
        group, number = _spread(_ceil_div(sizes, WIDE_TILE_TOKENS))
        starts = starts[group] + number * WIDE_TILE_TOKENS
        return _Decodes(alone.rows[order], seqs, lengths, starts, shared[group])

    def _split(self, decodes: _Decodes) -> TilePlan:
        """Cut each group's shared prefix, and the rest of each row's context, into pieces."""
        sizes = np.diff(decodes.group_starts, append=len(decodes.rows))
        shared = np.repeat(decodes.shared, sizes)  # [rows]
        own = decodes.lengths - shared
        wide_size = narrow_size = SPAN
        if not self.fixed_order:
            narrow_size = _piece_size(int(own.sum()), self.processors)
            wide_size = max(
                _piece_size(int(decodes.shared.sum()), _SHARED_TILES),
                _piece_size(int(shared.sum()), _SHARED_PARTS),
            )
        group, piece = _spread(_ceil_div(decodes.shared, wide_size))
        first, start = decodes.group_starts[group], piece * wide_size
        end = np.minimum(start + wide_size, decodes.shared[group])
        wide = _tiles(sizes[group], first, decodes.seqs[first], start, end, piece)

        shared_pieces, own_pieces = _ceil_div(shared, wide_size), _ceil_div(own, narrow_size)
        parts = shared_pieces + own_pieces
        parts[parts == 1] = 0
        place, piece = _spread(own_pieces)
        start = shared[place] + piece * narrow_size
        piece = np.where(parts[place] > 0, shared_pieces[place] + piece, -1)
        narrow = _tiles(1, place, decodes.seqs[place], start, start + narrow_size, piece)
        return TilePlan(decodes.rows, np.concatenate([[0], np.cumsum(parts)]), narrow, wide)
