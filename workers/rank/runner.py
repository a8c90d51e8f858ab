"""A model on a back end, as an `Executor`."""

from array import array
from collections.abc import Callable
from functools import cached_property
from typing import cast

import numpy as np
import torch

from lockstep.kernels.inputs import Float32s, PendingSamples, RowStatus, SamplingInputs, StepInputs
from lockstep.kernels.interface import DeviceExchange, Kernels, QueuedStep, Step
from lockstep.kernels.spans import RowReader, SpanKernels
from lockstep.protos.errors import ModelError, StartupError
from lockstep.protos.model import Adapter
from lockstep.workers.architectures.towers.layout import Encoding
from lockstep.workers.engine.step.picks import GREEDY_ROW, pack_rows
from lockstep.workers.engine.step.plan import pack_spans
from lockstep.workers.models.decoder import Decoder, FilledCache
from lockstep.workers.rank.checksums import WeightChecksums
from lockstep.workers.rank.handover import HostHandover
from lockstep.workers.rank.listed_logprobs import LogprobLists
from lockstep.workers.rank.peers import Peers


class ModelRunner:
    """Holds one rank's KV pages and state slots, and replays its recorded forward pass."""

    def __init__(
        self,
        kernels: Kernels,
        decoder: Decoder,
        step: Step,
        num_pages: int,
        kv_dtype: torch.dtype,
        peers: Peers | None = None,
        state_slots: int = 0,
    ) -> None:
        self._peers = peers = peers or Peers()
        self._receives, self._sends = peers.stage.index > 0, not peers.stage.is_last
        self._handover = peers.stage.handover or HostHandover(peers)
        self._kernels = kernels
        self._decoder = decoder
        self._step = step
        self._queue = step if isinstance(step, QueuedStep) else None
        self.samples: PendingSamples | None = None  # the latest, on the rank that samples
        self.forwards = 0  # batches that have been computed, or queued on the device
        self._checksums = WeightChecksums(())
        self._caches = caches = decoder.new_caches(num_pages, kv_dtype, state_slots)
        self._replay = kernels.record(step, lambda: decoder.forward(caches))

    def encode(self, work: Encoding) -> None:
        """In a pipeline, only the first stage has the tower."""
        if self._decoder.tower:
            self._decoder.tower.encode(work)

    def forward(self, inputs: StepInputs) -> None:
        """A batch of no tokens still hands a row on, so the last stage waits for the tower."""
        if tokens := len(inputs.token_ids):
            self._step.load(inputs)
        if inputs.fed_rows is not None:
            assert self._queue, "other back ends' samples are on the host"
            self._queue.feed(self.samples, cast(DeviceExchange | None, self._peers.exchange))
        if self._receives:
            self._handover.receive(self._passed_rows(tokens or 1))
        if tokens:
            self._replay()
        self.forwards += 1
        if self._sends:
            self._handover.send(self._passed_rows(tokens or 1))

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        lists = LogprobLists(self._decoder.logits, inputs)
        self.samples = self._kernels.sample(self._decoder.logits, lists.sampler_inputs)
        return lists.added_to(self.samples)

    def read_pooled(self, rows: int) -> Callable[[], Float32s]:
        return self._row_reader(rows)

    @cached_property
    def _row_reader(self) -> RowReader:
        return cast(SpanKernels, self._kernels).row_reader(self._decoder.logits)

    def fence(self) -> Callable[[], None]:
        return self._queue.fence() if self._queue else lambda: None

    def filled_caches(self) -> list[FilledCache]:
        return self._decoder.filled_caches(self._caches)

    def load_adapter(self, slot: int, adapter: Adapter) -> str | None:
        """Fill a slot on every rank at once, and say what went wrong if it did on any."""
        fault = None
        try:
            self._decoder.load_adapter(slot, adapter)
        except (ModelError, OSError) as error:
            fault = str(error)
        return next(filter(None, self._peers.poll(fault)), None)

    def take_checksums(self) -> None:
        """Note what the weights are. Call it after `warm_up`, until which they may move."""
        self._checksums = WeightChecksums(self._decoder.resident_tensors())

    def check_weights(self, part: int) -> tuple[str | None, bool]:
        """A `PartChecker`, which every rank calls at once."""
        peers, fault = self._peers, None
        if self._checksums.has_changed(part):
            # Ranks count from the last stage, as they do in the group's status.
            within, size = (peers.exchange.rank, peers.exchange.size) if peers.exchange else (0, 1)
            rank = (peers.stage.count - 1 - peers.stage.index) * size + within
            fault = f"the weights of rank {rank} have changed in memory since it loaded them"
        faults, counts = zip(*peers.poll((fault, len(self._checksums))), strict=True)
        return next(filter(None, faults), None), part + 1 < max(counts)

    def warm_up(self, name: str) -> None:
        """Run one token, on every rank at once, before any page is handed out."""
        # Either end of a vocabulary has untrained tokens. Mistral's first is all zeros, which pass
        # through any weights unharmed.
        token = self._decoder.logits.shape[1] // 2
        tables = np.zeros((self._step.limits.page_tables, 1, 1), np.int32)
        self._step.load(pack_spans([(array("i", [token]), 1, 1)], tables))
        passed = self._passed_rows(1)
        if self._receives:
            self._handover.receive(passed)
        received = [rows.clone() for rows in passed]
        self._replay()
        if not self._is_finite():
            for rows, kept in zip(passed, received, strict=True):
                rows.copy_(kept)
            raise StartupError(
                f"{name} gives values that are not finite (NaN or infinity), first in "
                f"{self._first_fault()}: its weights are damaged, or it overflows 16 bits and "
                "needs --dtype or --kv-cache-dtype set to bfloat16 or float32"
            )
        if self._sends:
            self._handover.send(passed)
        elif not self._decoder.pools and torch.equal(*self._decoder.logits[0].aminmax()):
            raise StartupError(
                f"{name} gives every token the same logit, so it would write only blanks: its "
                "embedding, final norm or head is all zeros, as an unfinished download leaves them"
            )

    def _is_finite(self) -> bool:
        if self._sends:
            return all(rows.isfinite().all() for rows in self._passed_rows(1))
        if self._decoder.pools:
            return bool(np.isfinite(self.read_pooled(1)()).all())
        samples = self._kernels.sample(self._decoder.logits, pack_rows([GREEDY_ROW]))
        return bool(samples.result().status[0] == RowStatus.OK)

    def _first_fault(self) -> str:
        """Run the loaded token again, a kernel at a time."""
        faults = []

        def watch(part: str, output: torch.Tensor) -> None:
            if not output[:1].isfinite().all():
                faults.append(part)

        self._decoder.forward(self._caches, watch)
        return faults[0] if faults else "the residual stream"

    def _passed_rows(self, tokens: int) -> list[torch.Tensor]:
        """Where rows arrive from the stage before, and where they are left for the next."""
        return [buffer[:tokens] for buffer in self._decoder.handover]
