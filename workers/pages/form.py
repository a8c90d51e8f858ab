"""The one form of a page outside its pool, which is the same for any ranks and stages.

A *record* holds one page of all the layers of one *kind*: those that see a whole sequence, those
that have one window, or the recurrent ones, whose "page" is a saved state. The layers follow one
another in order, and within a layer its *units*, which are KV heads or recurrent groups.
"""

import json
import struct
import zlib
from collections.abc import Sequence
from hashlib import sha256
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 1
WHOLE, STATE = 0, -1  # the two kinds that are not a window
# A copy moves about so much at once: enough to hide Python's costs, and soon over if it must stop.
BATCH_BYTES = 8 * 2**20

Bytes = NDArray[np.uint8]
Fault = Literal["damaged", "foreign"]

_MAGIC = b"lockstep-kv\n"
# The magic, the version, the record's digest, the payload's length, and the payload's CRC-32.
_HEADER = struct.Struct("<12sI32sQI4x")


class Name(NamedTuple):
    """Which record. The key is the prefix cache's, so it covers the prompt's whole identity."""

    key: bytes
    kind: int


class Share(NamedTuple):
    """The units of one layer that lie in one of a rank's caches."""

    model: int  # 0 for the served model, and 1 for its draft head
    layer: int
    kind: int
    table: int
    first_unit: int
    units: int
    unit_bytes: int  # of one page


class Extent(NamedTuple):
    """Where one of a rank's shares lies in a payload."""

    share: int
    table: int
    start: int
    stop: int


class Form:
    """Every rank works it out from the shares of all. `label` is whatever else shapes the bytes."""

    def __init__(self, shares_by_rank: Sequence[Sequence[Share]], label: object) -> None:
        everyone = sorted(share for shares in shares_by_rank for share in shares)
        layers: dict[tuple[int, int, int], int] = {}  # their sizes, by model, layer and kind
        for share in everyone:
            end = (share.first_unit + share.units) * share.unit_bytes
            layers[share[:3]] = max(layers.get(share[:3], 0), end)
        self.payload_bytes = dict.fromkeys(sorted({share.kind for share in everyone}), 0)
        starts = {}
        for layer, size in layers.items():
            starts[layer] = self.payload_bytes[layer[-1]]
            self.payload_bytes[layer[-1]] += size
        self.paged_kinds = [kind for kind in self.payload_bytes if kind != STATE]
        # Which page tables hold a kind's layers differs with the stages, so no record says.
        self.tables = {
            kind: sorted({share.table for share in everyone if share.kind == kind})
            for kind in self.payload_bytes
        }
        self.extents: list[dict[int, list[Extent]]] = []  # by rank, then by kind
        for shares in shares_by_rank:
            self.extents.append({kind: [] for kind in self.payload_bytes})
            for index, share in enumerate(shares):
                start = starts[share[:3]] + share.first_unit * share.unit_bytes
                stop = start + share.units * share.unit_bytes
                self.extents[-1][share.kind].append(Extent(index, share.table, start, stop))
        self.description = json.dumps([VERSION, label, list(layers.items())])

    def record_bytes(self, kind: int) -> int:
        return _HEADER.size + self.payload_bytes[kind]

    def new_rows(self, kind: int, count: int) -> Bytes:
        """Memory for so many records, a row for each."""
        return np.empty((count, self.record_bytes(kind)), np.uint8)

    def batch_size(self, kind: int) -> int:
        """How many records to copy at once."""
        return max(1, BATCH_BYTES // self.record_bytes(kind))


class Records:
    """Makes and checks the records of one form, for the model that has one fingerprint."""

    def __init__(self, form: Form, fingerprint: str) -> None:
        self.form = form
        self.namespace = sha256(f"{fingerprint}\n{form.description}".encode()).digest()

    def digest(self, name: Name) -> bytes:
        """What tells this record from every other of any model, in a folder and in its header."""
        return sha256(self.namespace + name.key + b"%d" % name.kind).digest()

    def seal(self, name: Name, record: Bytes) -> Bytes:
        """Write the header of a record whose payload is filled, and give the record."""
        record.data[: _HEADER.size] = self._header(name, payload_of(record))
        return record

    def fault(self, name: Name, record: Bytes) -> Fault | None:
        """What is wrong with the bytes that came for this name, if anything is."""
        if len(record) < _HEADER.size:
            return "damaged"
        magic, version, digest, _, _ = _HEADER.unpack_from(record.data)
        if magic == _MAGIC and (version, digest) != (VERSION, self.digest(name)):
            return "foreign"
        header, payload = record[: _HEADER.size].tobytes(), payload_of(record)
        is_whole = len(payload) == self.form.payload_bytes[name.kind]
        return None if is_whole and header == self._header(name, payload) else "damaged"

    def _header(self, name: Name, payload: Bytes) -> bytes:
        checksum = zlib.crc32(payload.data)
        return _HEADER.pack(_MAGIC, VERSION, self.digest(name), len(payload), checksum)


def payload_of(record: Bytes) -> Bytes:
    """A view of its payload, or of each one's if it is given rows of records."""
    return record[..., _HEADER.size :]
