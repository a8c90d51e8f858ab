"""Records between groups. The group that wants them asks the leader that has them."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lockstep.workers.pages.form import Bytes, Form, Name
from lockstep.workers.pages.wire import Wire

SILENCE_S = 5.0  # either end gives up on the other after so long
_HAS, _FETCH = b"?", b"!"
_NAME = struct.Struct("<32si")
_MOST_REQUEST_BYTES = 2**26


class Access(NamedTuple):
    """Where a leader listens for other groups, and the cluster's secret."""

    host: str
    secret: str


class Lender(Protocol):
    """What a group lets others ask."""

    def offers(self, name: Name) -> bool: ...

    def lend(self, names: Sequence[Name]) -> list[Bytes | None]: ...


class Neighbour:
    """Another group, as a source of those of `names` that it has. The constructor may raise."""

    label = "groups"

    def __init__(self, form: Form, secret: str, address: str, names: Sequence[Name]) -> None:
        self._form = form
        self._wire = Wire.dial(address, secret, SILENCE_S)
        try:
            self._ask(_HAS, names)
            answers = self._wire.receive(len(names)).tolist()
        except OSError:
            self.close()
            raise
        self._offered = {name for name, has in zip(names, answers, strict=False) if has}

    def has(self, name: Name) -> bool:
        return name in self._offered

    def fetch(self, names: Sequence[Name]) -> list[Bytes | None]:
        records: list[Bytes | None] = [None] * len(names)
        try:
            self._ask(_FETCH, names)
            for index, name in enumerate(names):
                record = self._wire.receive(self._form.record_bytes(name.kind))
                records[index] = record if len(record) else None
        except OSError:
            self._offered.clear()
        return records

    def drop(self, name: Name) -> None:
        self._offered.discard(name)

    def close(self) -> None:
        self._wire.close()

    def _ask(self, verb: bytes, names: Sequence[Name]) -> None:
        self._wire.send(verb + b"".join(_NAME.pack(*name) for name in names))


def serve_neighbour(lender: Lender, wire: Wire) -> None:
    """Answer a `Neighbour` until it hangs up."""
    while True:
        request = wire.receive(_MOST_REQUEST_BYTES).tobytes()
        names = [Name(*fields) for fields in _NAME.iter_unpack(request[1:])]
        if request[:1] == _HAS:
            wire.send(bytes(map(lender.offers, names)))
        else:
            for record in lender.lend(names):
                wire.send(b"" if record is None else record)
