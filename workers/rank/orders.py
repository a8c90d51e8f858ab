"""The orders by which a leader keeps its followers in step. Decoding one runs no code."""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields, is_dataclass
from operator import attrgetter
from typing import Any, cast, get_args, get_type_hints

import numpy as np

from lockstep.kernels.inputs import Float32s, PendingSamples, Samples, SamplingInputs, StepInputs
from lockstep.protos.model import Adapter
from lockstep.workers.architectures.towers.layout import Encoding
from lockstep.workers.engine.step.plan import fill_placeholders
from lockstep.workers.rank.peers import Peers
from lockstep.workers.rank.runner import ModelRunner


@dataclass(slots=True)
class Forward:
    """Compute a batch with the served model (0) or the draft model or head (1)."""

    model: int
    inputs: StepInputs

    def carry_out(self, runners: Sequence[ModelRunner]) -> None:
        runners[self.model].forward(self.inputs)


@dataclass(slots=True)
class Encode:
    """Run some of the vision tower's passes."""

    work: Encoding

    def carry_out(self, runners: Sequence[ModelRunner]) -> None:
        runners[0].encode(self.work)


@dataclass(slots=True)
class LoadAdapter:
    """Fill a LoRA slot. Every rank replies with what went wrong, if anything did."""

    slot: int
    adapter: Adapter

    def carry_out(self, runners: Sequence[ModelRunner]) -> str | None:
        return runners[0].load_adapter(self.slot, self.adapter)


@dataclass(slots=True)
class CheckWeights:
    """Compare one part of the weights with its checksum. Every rank replies with what it found."""

    part: int

    def carry_out(self, runners: Sequence[ModelRunner]) -> tuple[str | None, bool]:
        return runners[0].check_weights(self.part)


@dataclass(slots=True)
class Stop:
    """Make `Follower.run` return."""


Order = Forward | LoadAdapter | CheckWeights | Stop | Encode
_KINDS = get_args(Order)
_arrays_of = attrgetter(*(field.name for field in fields(StepInputs)))
# A batch's header has the order's kind, the model, and each field's three sizes, padded with -1.
_HEADER, _PADDING = struct.Struct(f"2i{3 * len(fields(StepInputs))}i"), (-1, -1, -1)

# The kind, the four numbers of an `Encoding`, and the count of its slots. Its pixels come last.
_ENCODE_HEADER = struct.Struct("6i")


def encode(order: Order) -> bytes:
    """The first byte is the kind. Batches and pictures follow as they lie, and the rest as JSON."""
    if isinstance(order, Encode):
        work = order.work
        numbers = (_KINDS.index(Encode), work.height, work.width, work.first, work.stop)
        header = _ENCODE_HEADER.pack(*numbers, len(work.slots))
        return b"".join([header, work.slots.tobytes(), work.pixels])
    if not isinstance(order, Forward):
        return bytes([_KINDS.index(type(order))]) + json.dumps(astuple(order)).encode()
    sizes, parts = [0, order.model], []
    for array in _arrays_of(order.inputs):
        sizes += _PADDING if array is None else array.shape + _PADDING[array.ndim :]
        if array is not None:
            parts.append(array.astype(np.int32, "C", "no", True, False))  # refuses other types
    return b"".join([_HEADER.pack(*sizes), *parts])


def decode(message: bytes) -> Order:
    if _KINDS[message[0]] is Encode:
        _, height, width, first, stop, count = _ENCODE_HEADER.unpack_from(message)
        slots = np.frombuffer(message, np.int32, count, _ENCODE_HEADER.size)
        pixels = message[_ENCODE_HEADER.size + slots.nbytes :]
        return Encode(Encoding(height, width, first, stop, pixels, slots))
    if message[0]:
        return cast(Order, _rebuild(_KINDS[message[0]], json.loads(message[1:])))
    words = iter(_HEADER.unpack_from(message)[1:])
    model, memory, offset = next(words), bytearray(message), _HEADER.size
    arrays: list[Any] = []
    for sizes in zip(words, words, words, strict=True):
        shape = sizes[: 3 - sizes.count(-1)]
        arrays.append(np.ndarray(shape, np.int32, memory, offset) if shape else None)
        offset += arrays[-1].nbytes if shape else 0
    return Forward(model, StepInputs(*arrays))


def _rebuild(kind: Any, value: Any) -> Any:
    parts = get_type_hints(kind).values() if is_dataclass(kind) else None
    return value if parts is None else kind(*map(_rebuild, parts, value))


@dataclass(frozen=True)
class Leader:
    """Rank 0's `Executor` for one model. It gives the orders, and it alone samples."""

    runner: ModelRunner
    peers: Peers
    model: int

    def launch(self, inputs: StepInputs) -> None:
        """Start a batch in a pipeline's first stage. `forward` finishes each in turn."""
        self.peers.send(encode(Forward(self.model, inputs)))

    def encode(self, work: Encoding) -> None:
        """Run the tower, or in a pipeline have the first stage run it ahead of the next batch."""
        if self.peers.stage.count > 1:
            self.peers.send(encode(Encode(work)))
        elif self.peers.exchange is not None:
            self.peers.share(encode(Encode(work)))
        self.runner.encode(work)

    def forward(self, inputs: StepInputs) -> None:
        # The PyTorch sampler works on the host, so its tokens travel in the order itself.
        if inputs.fed_rows is not None and isinstance(self.runner.samples, Samples):
            inputs = fill_placeholders(inputs, self.runner.samples)
        if self.peers.exchange is not None:
            self.peers.share(encode(Forward(self.model, inputs)))
        self.runner.forward(inputs)

    def sample(self, inputs: SamplingInputs) -> PendingSamples:
        return self.runner.sample(inputs)

    def read_pooled(self, rows: int) -> Callable[[], Float32s]:
        return self.runner.read_pooled(rows)

    def fence(self) -> Callable[[], None]:
        return self.runner.fence()

    def load_adapter(self, slot: int, adapter: Adapter) -> str | None:
        self.peers.order(encode(order := LoadAdapter(slot, adapter)))
        return order.carry_out([self.runner])

    def check_weights(self, part: int) -> tuple[str | None, bool]:
        self.peers.order(encode(order := CheckWeights(part)))
        return order.carry_out([self.runner])


@dataclass(frozen=True)
class Follower:
    """Any other rank. It carries out orders until `Stop`, and knows nothing of sequences."""

    runners: Sequence[ModelRunner]
    peers: Peers
    on_stop: Callable[[], None]

    def run(self) -> None:
        while not isinstance(order := decode(self.peers.next_order()), Stop):
            order.carry_out(self.runners)
        self.on_stop()
