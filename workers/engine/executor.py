"""What the engine needs of a model, and how a leader's followers keep in step with it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from lockstep.kernels.inputs import PendingSamples, SamplingInputs, StepInputs

if TYPE_CHECKING:
    from lockstep.kernels.interface import Exchange

_STOP = b"stop"
_HEADER_WORDS = 4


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
    header = np.array((model, *sizes), np.int32)
    return np.concatenate((header, *parts, inputs.page_table.ravel())).tobytes()


def decode_step(message: bytes) -> tuple[int, StepInputs]:
    """Undo `encode_step`."""
    words = np.frombuffer(bytearray(message), np.int32)
    model, tokens, seqs, logit_rows = words[:_HEADER_WORDS].tolist()
    starts = _HEADER_WORDS + tokens
    lens = starts + seqs + 1
    rows = lens + seqs
    table = rows + logit_rows
    return model, StepInputs(
        token_ids=words[_HEADER_WORDS:starts],
        seq_starts=words[starts:lens],
        seq_lens=words[lens:rows],
        page_table=words[table:].reshape(seqs, -1),
        logit_rows=words[rows:table],
    )


class Leader:
    """Rank 0's executor: it sends each batch to the followers, and alone samples."""

    def __init__(self, executor: Executor, exchange: "Exchange", model: int) -> None:
        self._executor = executor
        self._exchange = exchange
        self._model = model

    def forward(self, inputs: StepInputs) -> None:
        self._exchange.broadcast(encode_step(self._model, inputs))
        self._executor.forward(inputs)

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        return self._executor.sample(inputs)


def dismiss_followers(exchange: "Exchange") -> None:
    """Make every follower's `run` return."""
    exchange.broadcast(_STOP)


class Follower:
    """Any other rank. It knows nothing of sequences."""

    def __init__(
        self, executors: Sequence[Executor], exchange: "Exchange", on_stop: Callable[[], None]
    ) -> None:
        self._executors = executors
        self._on_stop = on_stop
        self._exchange = exchange

    def run(self) -> None:
        """Compute the leader's batches until it stops."""
        while (message := self._exchange.broadcast(None)) != _STOP:
            model, inputs = decode_step(message)
            self._executors[model].forward(inputs)
        self._on_stop()
