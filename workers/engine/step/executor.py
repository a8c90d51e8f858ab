"""What the engine needs of a model, and how a leader's followers keep in step with it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Protocol

import numpy as np

from lockstep.kernels.inputs import PendingSamples, SamplingInputs, StepInputs
from lockstep.protos.model import Adapter
from lockstep.workers.rank.peers import Peers

# Fills a slot on every rank, and says what went wrong if it did on any.
LoadAdapter = Callable[[int, Adapter], str | None]

# A batch starts with its model's number, which is neither of these words.
_STOP, _LOAD = b"stop", b"load"
_HEADER_WORDS = 5


class Executor(Protocol):
    """A model with its pages."""

    def forward(self, inputs: StepInputs) -> None:
        """Compute a batch, or begin to."""

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        """Pick from the latest batch's logit rows. Not called for a batch that has none."""


def encode_step(model: int, inputs: StepInputs) -> bytes:
    """A batch for model number `model`, as 32-bit words."""
    sizes = (len(inputs.token_ids), len(inputs.seq_lens), len(inputs.logit_rows))
    parts = (inputs.token_ids, inputs.seq_starts, inputs.seq_lens, inputs.logit_rows)
    slots = () if inputs.adapter_slots is None else (inputs.adapter_slots,)
    header = np.array((model, *sizes, len(slots)), np.int32)
    return np.concatenate((header, *parts, *slots, inputs.page_table.ravel())).tobytes()


def decode_step(message: bytes) -> tuple[int, StepInputs]:
    """Undo `encode_step`."""
    words = np.frombuffer(bytearray(message), np.int32)
    model, tokens, seqs, logit_rows, has_slots = words[:_HEADER_WORDS].tolist()
    starts = _HEADER_WORDS + tokens
    lens = starts + seqs + 1
    rows = lens + seqs
    slots = rows + logit_rows
    table = slots + seqs * has_slots
    return model, StepInputs(
        token_ids=words[_HEADER_WORDS:starts],
        seq_starts=words[starts:lens],
        seq_lens=words[lens:rows],
        page_table=words[table:].reshape(seqs, -1),
        logit_rows=words[rows:slots],
        adapter_slots=words[slots:table] if has_slots else None,
    )


class Leader:
    """Rank 0's executor: it sends each batch to the followers, and alone samples."""

    def __init__(self, executor: Executor, peers: Peers, model: int) -> None:
        self._executor = executor
        self._peers = peers
        self._model = model

    def forward(self, inputs: StepInputs) -> None:
        self._peers.share(encode_step(self._model, inputs))
        self._executor.forward(inputs)

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        return self._executor.sample(inputs)


def launch_batch(peers: Peers, inputs: StepInputs) -> None:
    """On the leader: start a batch in a pipeline's first stage. `forward` finishes each in turn."""
    peers.send(encode_step(0, inputs))


def order_adapter(peers: Peers, load: LoadAdapter, slot: int, adapter: Adapter) -> str | None:
    """On the leader: have every rank `load` an adapter."""
    peers.order(_LOAD + json.dumps([slot, *astuple(adapter)]).encode())
    return load(slot, adapter)


def dismiss_followers(peers: Peers) -> None:
    """Make every follower's `run` return."""
    peers.order(_STOP)


class Follower:
    """Any other rank. It knows nothing of sequences."""

    def __init__(
        self,
        executors: Sequence[Executor],
        load_adapter: LoadAdapter,
        peers: Peers,
        on_stop: Callable[[], None],
    ) -> None:
        self._executors = executors
        self._load_adapter = load_adapter
        self._peers = peers
        self._on_stop = on_stop

    def run(self) -> None:
        """Compute the leader's batches until it stops."""
        while (message := self._peers.next_order()) != _STOP:
            if message.startswith(_LOAD):
                slot, *adapter = json.loads(message.removeprefix(_LOAD))
                self._load_adapter(slot, Adapter(*adapter))
            else:
                model, inputs = decode_step(message)
                self._executors[model].forward(inputs)
        self._on_stop()
