"""Copies between whole payloads on the leader and the caches of all the group's ranks.

They have connections of their own, so the steps and their orders never wait for them.
"""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.pages.form import Bytes, Extent, Form
from lockstep.workers.pages.wire import Wire

# [records, tables]: each record's page in each table, or -1 to leave that table alone.
PageNumbers = NDArray[np.int64]

_MOST_REQUEST_BYTES = 2**24
_CATCH_UP_S, _CATCH_UP_RETRY_S = 60.0, 0.0005


class Piece(NamedTuple):
    """Some pages of one of a rank's shares, and a row of bytes for each."""

    share: int
    pages: NDArray[np.int64]
    rows: Bytes


class RankCaches(Protocol):
    """One rank's caches. Any thread may use them, beside the step."""

    def forwards(self) -> list[int]:
        """How many batches each of its models has computed, or has queued on its device."""

    def read(self, pieces: Sequence[Piece]) -> None: ...

    def write(self, pieces: Sequence[Piece]) -> None: ...


def _pieces(extents: Sequence[Extent], places: PageNumbers, payloads: Bytes) -> list[Piece]:
    pieces = []
    for extent in extents:
        pages, rows = places[:, extent.table], payloads[:, extent.start : extent.stop]
        if pages.min() < 0:  # only a write leaves tables out, so `rows` may become a copy
            pages, rows = pages[pages >= 0], rows[pages >= 0]
        if len(pages):
            pieces.append(Piece(extent.share, pages, rows))
    return pieces


def _packed(extents: Sequence[Extent]) -> list[Extent]:
    """The same extents end to end, as they travel."""
    stops = accumulate(extent.stop - extent.start for extent in extents)
    return [
        extent._replace(start=stop - (extent.stop - extent.start), stop=stop)
        for extent, stop in zip(extents, stops, strict=True)
    ]


class GroupCaches:
    """The leader's side. `followers` has a wire to each other rank, by its place in `form.extents`.

    The wires have no time limit. A write that was given up on could land later, in a page that
    another sequence has by then, and a rank that hangs has its whole group rebuilt anyway.
    """

    def __init__(self, form: Form, own: RankCaches, rank: int, followers: dict[int, Wire]) -> None:
        self._form, self._own, self._rank, self._followers = form, own, rank, followers
        self._lock = threading.Lock()

    def read(self, kind: int, places: PageNumbers, payloads: Bytes) -> None:
        """Fill a row of `payloads` from each record's pages."""
        own = self._form.extents[self._rank][kind]
        covered, asked = {extent[2:] for extent in own}, []
        with self._talking():
            for wire, extents in self._others(kind):
                if not covered.issuperset(bounds := {extent[2:] for extent in extents}):
                    covered |= bounds  # a rank that has only what others have is spared
                    self._ask(wire, "read", kind, places)
                    asked.append((wire, extents))
            self._own.read(_pieces(own, places, payloads))
            for wire, extents in asked:
                rows = wire.receive(payloads.nbytes * len(extents)).reshape(len(places), -1)
                for extent, packed in zip(extents, _packed(extents), strict=True):
                    payloads[:, extent.start : extent.stop] = rows[:, packed.start : packed.stop]

    def write(self, kind: int, places: PageNumbers, payloads: Bytes) -> None:
        """Fill these pages on every rank."""
        with self._talking():
            for wire, extents in self._others(kind):
                self._ask(wire, "write", kind, places)
                wire.send(np.hstack([payloads[:, each.start : each.stop] for each in extents]))
            self._own.write(_pieces(self._form.extents[self._rank][kind], places, payloads))
            for wire, _ in self._others(kind):
                wire.receive(0)

    def close(self) -> None:
        for wire in self._followers.values():
            wire.close()

    def _others(self, kind: int) -> list[tuple[Wire, list[Extent]]]:
        pairs = ((wire, self._form.extents[rank][kind]) for rank, wire in self._followers.items())
        return [(wire, extents) for wire, extents in pairs if extents]

    def _ask(self, wire: Wire, verb: str, kind: int, places: PageNumbers) -> None:
        wire.send(json.dumps([verb, kind, places.tolist(), self._own.forwards()]).encode())

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if not self._followers:
            yield
            return
        with self._lock:
            try:
                yield
            except BaseException:
                self.close()  # or the next copy would take this one's replies for its own
                raise


def serve_leader(extents: dict[int, list[Extent]], caches: RankCaches, wire: Wire) -> None:
    """A follower's side, until the wire is closed."""
    packed = {kind: _packed(own) for kind, own in extents.items()}
    while True:
        verb, kind, pages, forwards = json.loads(wire.receive(_MOST_REQUEST_BYTES).tobytes())
        places, shape = np.array(pages, np.int64), (len(pages), packed[kind][-1].stop)
        _catch_up(caches, forwards)
        if verb == "read":
            rows = np.empty(shape, np.uint8)
            caches.read(_pieces(packed[kind], places, rows))
            wire.send(rows)
        else:
            rows = wire.receive(shape[0] * shape[1]).reshape(shape)
            caches.write(_pieces(packed[kind], places, rows))
            wire.send(b"")


def _catch_up(caches: RankCaches, forwards: Sequence[int]) -> None:
    """A follower may still be in the last layer of a step that its leader has finished."""
    deadline_s = time.monotonic() + _CATCH_UP_S
    while any(own < due for own, due in zip(caches.forwards(), forwards, strict=False)):
        if time.monotonic() > deadline_s:
            raise TimeoutError("this rank has fallen behind its leader")
        time.sleep(_CATCH_UP_RETRY_S)
