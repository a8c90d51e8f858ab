"""The step descriptor: persistent tensors on the card, refilled from pinned memory each step."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.tiles import (
    MAX_DECODE_TOKENS,
    TILE_FIELDS,
    WIDE_TILE_TOKENS,
    Grid,
    Ints,
    Planner,
)
from lockstep.kernels.inputs import StepInputs, StepLimits
from lockstep.kernels.interface import Rows


@dataclass(frozen=True)
class CudaCache:
    """One layer's pages, in the layout that FlashAttention also reads."""

    keys: Tensor  # [pages, page_size, kv_heads, head_dim]
    values: Tensor

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


@dataclass(frozen=True)
class Batch:
    """What the host knows of a step. In a padded step the first three follow from its size alone.

    Those are all that a graph may depend on. A padding row has token 0, position 0, no slot and no
    tile, so it computes rubbish that touches no page and no other row.
    """

    tokens: int = 0
    logit_rows: int = 0
    grid: Grid = Grid()
    padded: bool = False
    longest_query: int = 0
    written_rows: int = 0
    inputs: StepInputs | None = None


class CudaStep:
    """A `Step` whose tensors keep their addresses, so that graphs can read them."""

    def __init__(self, gpu: Gpu, limits: StepLimits, fixed_order: bool) -> None:
        self.limits = limits
        self.planner = Planner(limits, gpu.processors, fixed_order)
        self.padded_sizes: Sequence[int] = ()  # rising; decode steps are padded to the next one
        self.batch = Batch()
        self.gpu = gpu
        tokens, seqs = limits.max_tokens, limits.max_seqs
        most = self.planner.capacity(min(tokens, seqs * MAX_DECODE_TOKENS))
        self._regions: dict[str, slice] = {}
        end = 0
        for name, size in {
            "token_ids": tokens,
            "positions": tokens,
            "slots": tokens * limits.page_tables,
            "order": tokens,
            "logit_rows": limits.max_logit_rows,
            "token_adapters": tokens,
            "logit_adapters": limits.max_logit_rows,
            "seq_starts": seqs + 1,
            "seq_lens": seqs,
            "key_starts": seqs + 1,
            "part_starts": most.decode_rows + 1,
            "narrow_tiles": most.narrow_tiles * TILE_FIELDS,
            "wide_tiles": (most.wide_tiles + seqs + tokens // WIDE_TILE_TOKENS) * TILE_FIELDS,
        }.items():
            self._regions[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # 16-byte alignment, on which Triton specialises
        self._block = torch.zeros(end, dtype=torch.int32, device=gpu.device)
        views = {name: self._block[region] for name, region in self._regions.items()}
        self.token_ids, self.positions = views["token_ids"], views["positions"]
        self.slots = views["slots"].view(tokens, limits.page_tables)
        self.logit_rows = views["logit_rows"]
        self.seq_starts, self.seq_lens = views["seq_starts"], views["seq_lens"]
        # Each row's LoRA slot, or -1, by `Rows.kind`.
        self.adapters = {"tokens": views["token_adapters"], "logits": views["logit_adapters"]}
        self.key_starts = views["key_starts"]  # the running sum of `seq_lens`
        self.order, self.part_starts = views["order"], views["part_starts"]
        self.narrow_tiles, self.wide_tiles = views["narrow_tiles"], views["wide_tiles"]
        width = -(-limits.max_pages_per_seq // 4) * 4  # so that every table is aligned alike
        self.page_tables = self._block.new_zeros(limits.page_tables, seqs, width)

    def load(self, inputs: StepInputs) -> None:
        """Queue the copy of a batch. It never waits, even for steps that are still running."""
        self._load(inputs, rehearsal=False)

    def rehearse(self, counts: Sequence[int]) -> None:
        """Load a batch of new sequences with these lengths, to warm up or to measure.

        It writes no page, reads only page 0, and puts every token at position 0.
        """
        lengths, tokens = np.array(counts, np.int32), sum(counts)
        pages = -(-max(counts) // self.limits.page_size)
        tables = np.zeros((self.limits.page_tables, len(counts), pages), np.int32)
        inputs = StepInputs(
            token_ids=np.zeros(tokens, np.int32),
            seq_starts=np.cumsum([0, *counts], dtype=np.int32),
            seq_lens=lengths,
            page_table=tables[0],
            logit_rows=np.arange(min(tokens, self.limits.max_logit_rows), dtype=np.int32),
            more_tables=tables[1:],
        )
        self._load(inputs, rehearsal=True)

    def _load(self, inputs: StepInputs, rehearsal: bool) -> None:
        self.gpu.activate()
        counts = np.diff(inputs.seq_starts)
        seqs, tokens, size = len(counts), len(inputs.token_ids), self.limits.page_size
        if tokens == 0:
            self.batch = Batch()
            return
        seq_of_row = np.repeat(np.arange(seqs), counts)
        positions = np.arange(tokens) + (inputs.seq_lens - inputs.seq_starts[1:])[seq_of_row]
        tables = inputs.page_table[None]
        if self.limits.page_tables > 1:
            assert inputs.more_tables is not None
            tables = np.concatenate([tables, inputs.more_tables])
        # Only the columns in use are sent: at full width a long context's table is megabytes.
        tables = tables[:, :, : -(-int(inputs.seq_lens.max()) // size)]
        slots = (tables[:, seq_of_row, positions // size] * size + positions % size).T
        if rehearsal:
            positions, slots = np.zeros_like(positions), slots[:0]
        plan = self.planner.plan(inputs, seq_of_row, positions)

        rows, logit_rows, longest = tokens, len(inputs.logit_rows), int(counts.max())
        decode_rows, parts = len(plan.part_starts) - 1, int(plan.part_starts[-1])
        grid = Grid(decode_rows, len(plan.narrow), len(plan.wide), parts)
        index = bisect_left(self.padded_sizes, tokens)
        if padded := longest <= MAX_DECODE_TOKENS and index < len(self.padded_sizes):
            rows = seqs = self.padded_sizes[index]
            logit_rows, grid = min(rows, self.limits.max_logit_rows), self.planner.capacity(rows)
        key_starts = np.concatenate([[0], np.cumsum(inputs.seq_lens)])
        token_adapters = logit_adapters = inputs.token_ids[:0]
        if inputs.adapter_slots is not None:
            token_adapters = inputs.adapter_slots[seq_of_row]
            logit_adapters = token_adapters[inputs.logit_rows]
        self._fill(
            token_adapters=(token_adapters, rows, -1),
            logit_adapters=(logit_adapters, logit_rows, -1),
            token_ids=(inputs.token_ids, rows, 0),
            positions=(positions, rows, 0),
            slots=(slots.reshape(-1), rows * len(tables), -1),
            order=(plan.order, rows, 0),
            logit_rows=(inputs.logit_rows, logit_rows, 0),
            seq_starts=(inputs.seq_starts, seqs + 1, tokens),
            seq_lens=(inputs.seq_lens, seqs, 0),
            key_starts=(key_starts, seqs + 1, int(key_starts[-1])),
            part_starts=(plan.part_starts, grid.decode_rows + 1, parts),
            narrow_tiles=(plan.narrow.reshape(-1), grid.narrow_tiles * TILE_FIELDS, 0),
            wide_tiles=(plan.wide.reshape(-1), grid.wide_tiles * TILE_FIELDS, 0),
        )
        _, height, width = tables.shape
        self.page_tables[:, :height, :width].copy_(self.gpu.upload(tables)[0].view(tables.shape))
        self.batch = Batch(rows, logit_rows, grid, padded, longest, len(slots), inputs)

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


def row_count(rows: Rows) -> int:
    """How many rows a kernel is launched over, padding included."""
    assert isinstance(rows.step, CudaStep)
    batch = rows.step.batch
    return rows.repeat * (batch.tokens if rows.kind == "tokens" else batch.logit_rows)
