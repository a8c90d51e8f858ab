"""The step descriptor: persistent tensors on the card, refilled from pinned memory each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.padding import StepShape, smallest_holding
from lockstep.kernels.cuda.layout.tiles import (
    MAX_DECODE_TOKENS,
    TILE_FIELDS,
    Grid,
    Ints,
    Planner,
)
from lockstep.kernels.inputs import PendingSamples, PictureField, StepInputs, StepLimits, text_rows
from lockstep.kernels.interface import DeviceExchange, Exchange, Rows

# From this many pairs of a query and a key, attention is a large part of a step, and the step is
# long enough to hide its launches.
_LONG_PROMPT_PAIRS = 2**22
_NONE = np.empty(0, np.int32)  # A region that is given no values holds only its filler.


@dataclass(frozen=True)
class CudaCache:
    """One layer's pages, in the layout that FlashAttention also reads."""

    keys: Tensor  # [pages, page_size, kv_heads, head_dim]
    values: Tensor  # In latent pages this is a view of the end of each key.

    @property
    def slot_width(self) -> int:
        """The values from one position to the next, which in a narrowed cache leave a gap."""
        return self.keys.stride(0) // self.keys.shape[1]


class _SamplesOnCard(PendingSamples, Protocol):
    token_ids: Tensor  # int32 [rows]


@dataclass(frozen=True)
class Batch:
    """What the host knows of a step. In a padded step the first four follow from `shape` alone.

    Those are all that a graph may depend on. A padding row has token 0, position 0, no slot and no
    tile, so it computes rubbish that touches no page and no other row.
    """

    tokens: int = 0
    logit_rows: int = 0
    grid: Grid = Grid()
    adapted: bool = False
    shape: StepShape | None = None  # None if the step is not padded
    longest_query: int = 0
    long_prompts: bool = False
    written_rows: int = 0
    inputs: StepInputs | None = None


class CudaStep:
    """A `Step` whose tensors keep their addresses, so that graphs can read them."""

    def __init__(self, gpu: Gpu, limits: StepLimits, fixed_order: bool) -> None:
        self.limits = limits
        self.planner = Planner(limits, gpu.processors, fixed_order)
        self.shapes: Sequence[StepShape] = ()  # sorted; a step is padded to the first that holds it
        self.has_adapters = False  # whether the model that reads this step has LoRA slots
        self.has_state_slots = False  # whether that model has run with slots of recurrent state
        self.exchange: Exchange | None = None  # that model's link to other ranks, once it has run
        self.batch = Batch()
        self.gpu = gpu
        tokens, seqs = limits.max_tokens, limits.max_seqs
        most = self.planner.mixed_capacity(tokens, tokens)
        self._regions: dict[str, slice] = {}
        end = 0
        for name, size in {
            "token_ids": tokens + 1,  # the last entry takes the samples that no row wants
            "fed_rows": limits.max_logit_rows,
            "positions": tokens,
            "token_types": tokens,
            "slots": tokens * limits.page_tables,
            "order": tokens,
            "logit_rows": limits.max_logit_rows,
            "token_adapters": tokens,
            "logit_adapters": limits.max_logit_rows,
            "seq_starts": seqs + 1,
            "seq_lens": seqs,
            "key_starts": seqs + 1,
            "seq_count": 1,
            "row_seqs": tokens,
            "state_sources": seqs,
            "state_targets": tokens,
            "pictures": tokens * len(PictureField) * limits.pictures,
            "part_starts": most.decode_rows + 1,
            "split_places": most.decode_rows,
            "counts": 3,
            "narrow_tiles": most.narrow_tiles * TILE_FIELDS,
            "wide_tiles": most.wide_tiles * TILE_FIELDS,
        }.items():
            self._regions[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # 16-byte alignment, on which Triton specialises
        self._block = torch.zeros(end, dtype=torch.int32, device=gpu.device)
        views = {name: self._block[region] for name, region in self._regions.items()}
        self._fed_ids, self._fed_rows = views["token_ids"], views["fed_rows"]
        self.token_ids, self.positions = self._fed_ids[:tokens], views["positions"]
        self.slots = views["slots"].view(tokens, limits.page_tables)
        self.logit_rows, self.token_types = views["logit_rows"], views["token_types"]
        self.row_numbers = torch.arange(tokens, dtype=torch.int32, device=gpu.device)
        self.seq_starts, self.seq_lens = views["seq_starts"], views["seq_lens"]
        # Each row's LoRA slot, or -1, by `Rows.kind`.
        self.adapters = {"tokens": views["token_adapters"], "logits": views["logit_adapters"]}
        self.key_starts = views["key_starts"]  # the running sum of `seq_lens`
        self.seq_count, self.row_seqs = views["seq_count"], views["row_seqs"]  # -1 for padding
        self.state_sources, self.state_targets = views["state_sources"], views["state_targets"]
        # Each row's `PictureField`s. Without it, every row is text.
        self.pictures = views["pictures"].view(tokens, -1) if limits.pictures else None
        self.order, self.part_starts = views["order"], views["part_starts"]
        self.narrow_tiles, self.wide_tiles = views["narrow_tiles"], views["wide_tiles"]
        self.split_places = views["split_places"]  # the places in `order` that have parts to merge
        self.counts = views["counts"]  # of narrow tiles, wide tiles and split places
        width = -(-limits.max_pages_per_seq // 4) * 4  # so that every table is aligned alike
        self.page_tables = self._block.new_zeros(limits.page_tables, seqs, width)

    def load(self, inputs: StepInputs) -> None:
        """Queue the copy of a batch. It never waits, even for steps that are still running."""
        if not (tokens := len(inputs.token_ids)):
            self.batch = Batch()
            return
        counts, size = np.diff(inputs.seq_starts), self.limits.page_size
        seq_of_row, positions = _locate_rows(inputs)
        tables = self._tables(inputs)
        slots = (tables[:, seq_of_row, positions // size] * size + positions % size).T
        is_prompt = counts > MAX_DECODE_TOKENS
        adapters = inputs.adapter_slots
        adapted = self.has_adapters and adapters is not None and bool((adapters >= 0).any())
        needed = StepShape(adapted, bool(is_prompt.any()), tokens, len(inputs.logit_rows))
        shape = smallest_holding(self.shapes, needed)
        pairs = int(counts[is_prompt].astype(np.int64) @ inputs.seq_lens[is_prompt])
        self._send(inputs, tables, seq_of_row, positions, slots, shape, pairs >= _LONG_PROMPT_PAIRS)

    def feed(self, samples: PendingSamples | None, exchange: DeviceExchange | None) -> None:
        """One launch adds the samples to their placeholders, which are 0. See `QueuedStep`."""
        inputs = self.batch.inputs
        assert inputs is not None and inputs.fed_rows is not None
        if samples is not None:
            sampled = cast(_SamplesOnCard, samples).token_ids
            self._fed_ids.index_add_(0, self._fed_rows[: len(inputs.fed_rows)], sampled)
        if exchange is not None:
            exchange.copy_from_first(self.token_ids[: len(inputs.token_ids)])

    def fence(self) -> Callable[[], None]:
        return self.gpu.fence()

    def rehearse(
        self,
        counts: Sequence[int],
        shape: StepShape | None = None,
        *,
        written_rows: int = 0,
        long_prompts: bool = False,
    ) -> None:
        """Load a batch of new sequences with these lengths, to warm up, check or measure.

        It reads only page 0, to which its first `written_rows` rows are written. If there are
        any, it also writes state slot 0. It is padded to `shape` if there is one. Otherwise it
        takes the longer way, with an adapter for every row.
        """
        limits, tokens = self.limits, sum(counts)
        pages = -(-max(counts) // limits.page_size)
        tables = np.zeros((limits.page_tables, len(counts), pages), np.int32)
        logit_rows = min(tokens, shape.logit_rows if shape else limits.max_logit_rows)
        state_targets = np.full(tokens, -1, np.int32)
        if written_rows and self.has_state_slots:
            state_targets[counts[0] - 1] = 0
        inputs = StepInputs(
            token_ids=np.arange(tokens, dtype=np.int32),
            seq_starts=np.cumsum([0, *counts], dtype=np.int32),
            seq_lens=np.array(counts, np.int32),
            page_table=tables[0],
            logit_rows=np.arange(tokens - logit_rows, tokens, dtype=np.int32),
            adapter_slots=None if shape and not shape.adapted else np.zeros(len(counts), np.int32),
            more_tables=tables[1:],
            state_targets=state_targets,
        )
        seq_of_row, positions = _locate_rows(inputs)
        # A model's tables of positions may end anywhere in the last page, and a draft's far sooner.
        last = min((limits.max_pages_per_seq - 1) * limits.page_size, MAX_DECODE_TOKENS)
        written = np.arange(min(written_rows, tokens, limits.page_size))
        slots = np.repeat(written[:, None], limits.page_tables, 1)
        self._send(inputs, tables, seq_of_row, positions.clip(0, last), slots, shape, long_prompts)

    def _tables(self, inputs: StepInputs) -> Ints:
        """Every table, with only the columns in use: at full width one can be megabytes."""
        width = -(-int(inputs.seq_lens.max()) // self.limits.page_size)
        first = inputs.page_table[None, :, :width]
        if self.limits.page_tables == 1:
            return first
        assert inputs.more_tables is not None
        return np.concatenate([first, inputs.more_tables[:, :, :width]])

    def _send(
        self,
        inputs: StepInputs,
        tables: Ints,
        seq_of_row: Ints,
        positions: Ints,
        slots: Ints,  # [written rows, tables]
        shape: StepShape | None,
        long_prompts: bool,
    ) -> None:
        self.gpu.activate()
        plan = self.planner.plan(inputs, seq_of_row, positions)
        seqs, tokens = len(inputs.seq_lens), len(inputs.token_ids)
        rows, logit_rows, grid = tokens, len(inputs.logit_rows), plan.grid
        token_adapters = logit_adapters = _NONE
        if inputs.adapter_slots is not None:
            token_adapters = inputs.adapter_slots[seq_of_row]
            logit_adapters = token_adapters[inputs.logit_rows]
        adapted = shape.adapted if shape else bool((token_adapters >= 0).any())
        if shape:
            rows, logit_rows = shape.tokens, shape.logit_rows
            if shape.prompts:
                grid = self.planner.mixed_capacity(rows, likely_decodes=logit_rows)
            else:
                seqs, grid = rows, self.planner.capacity(rows)
        key_starts = np.concatenate([[0], np.cumsum(inputs.seq_lens)])
        split = np.flatnonzero(np.diff(plan.part_starts))
        optional = (inputs.fed_rows, inputs.state_sources, inputs.state_targets, inputs.token_types)
        fed, sources, targets, types = (_NONE if given is None else given for given in optional)
        pictures = {}
        if self.limits.pictures:
            fields = text_rows(np.pad(positions, (0, rows - tokens)))
            if inputs.pictures is not None:
                fields[:tokens] = inputs.pictures
            pictures["pictures"] = _unpadded(fields)
        elif inputs.pictures is not None:
            raise ValueError(f"the step has pictures, which {self.limits} does not allow")
        self._fill(
            **pictures,
            fed_rows=_unpadded(np.where(fed < 0, self.limits.max_tokens, fed)),
            token_adapters=(token_adapters, rows, -1),
            logit_adapters=(logit_adapters, logit_rows, -1),
            token_ids=(inputs.token_ids, rows, 0),
            positions=(positions, rows, 0),
            token_types=(types, rows, 0),
            slots=(slots.reshape(-1), rows * len(tables), -1),
            logit_rows=(inputs.logit_rows, logit_rows, 0),
            seq_starts=(inputs.seq_starts, seqs + 1, tokens),
            seq_lens=(inputs.seq_lens, seqs, 0),
            key_starts=(key_starts, seqs + 1, int(key_starts[-1])),
            seq_count=_unpadded(np.array([len(inputs.seq_lens)])),
            row_seqs=(seq_of_row, rows, -1),
            state_sources=(sources, seqs, -1),
            state_targets=(targets, tokens, -1),
            order=_unpadded(plan.order),
            part_starts=_unpadded(plan.part_starts),
            split_places=_unpadded(split),
            counts=_unpadded(np.array([len(plan.narrow), len(plan.wide), len(split)])),
            narrow_tiles=_unpadded(plan.narrow),
            wide_tiles=_unpadded(plan.wide),
        )
        _, height, width = tables.shape
        self.page_tables[:, :height, :width].copy_(self.gpu.upload(tables)[0].view(tables.shape))
        longest = int(np.diff(inputs.seq_starts).max())
        self.batch = Batch(
            rows, logit_rows, grid, adapted, shape, longest, long_prompts, len(slots), inputs
        )

    def _fill(self, **columns: tuple[Ints, int, int]) -> None:
        """Send each region its (values, padded length, filler). No kernel reads past that."""
        staging = self.gpu.pinned(len(self._block), torch.int32)
        host = staging.numpy()
        for name, (values, length, filler) in columns.items():
            region = host[self._regions[name]]
            if length > len(region):
                raise ValueError(f"the step has {length} {name}, more than {self.limits} allows")
            region[: len(values)] = values
            region[len(values) : length] = filler
        self._block.copy_(staging, non_blocking=True)


def _locate_rows(inputs: StepInputs) -> tuple[Ints, Ints]:
    """Each row's sequence, and its position there."""
    seq_of_row = np.repeat(np.arange(len(inputs.seq_lens)), np.diff(inputs.seq_starts))
    offsets = inputs.seq_lens - inputs.seq_starts[1:]
    return seq_of_row, np.arange(len(seq_of_row)) + offsets[seq_of_row]


def _unpadded(values: Ints) -> tuple[Ints, int, int]:
    return values.reshape(-1), values.size, 0


def row_count(rows: Rows) -> int:
    """How many rows a kernel is launched over, padding included."""
    assert isinstance(rows.step, CudaStep)
    batch = rows.step.batch
    return rows.repeat * (batch.tokens if rows.kind == "tokens" else batch.logit_rows)
