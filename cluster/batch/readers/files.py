"""One file of the input: its bytes, unpacked if need be, and their digest."""

import contextlib
import functools
import hashlib
import io
from collections.abc import Iterator
from typing import IO

from lockstep.cluster.batch.storage.locations import LocalPath, Location, Status
from lockstep.protos.errors import ConfigError, LockstepError

# A compressed file may expand to this, and then by its codec's factor. A run of one byte reaches
# about 1,000 under gzip and 30,000 under zstd, and rows that share a long prompt stay far below.
FREE_BYTES = 256 * 2**20
MAX_EXPANSION = {"gzip": 500, "zstd": 5000}

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_BLOCK_BYTES = 2**20
_HELD_BYTES = 16 * 2**20


class InputFile:
    """A file as it was when the job first read it. `str` gives its name."""

    def __init__(self, location: Location, status: Status | None = None) -> None:
        self.location = location
        if (status := status or location.status()) is None:
            raise ConfigError(f"cannot read {location}: there is no such file")
        if status.kind != "file":
            raise ConfigError(f"{location} is not a regular file, which a job reads more than once")
        self._status = status
        with self._open_packed() as packed:
            head = packed.read(4)
            self.codec = next((c for magic, c in _CODECS.items() if head.startswith(magic)), None)
            packed.seek(0)
            self.digest = self._checked_digest(packed)

    def __str__(self) -> str:
        return str(self.location)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its content. Only that of a file with no `codec` can seek."""
        with self._open_packed() as packed, self._unpacked(packed) as content:
            yield content

    def check_unchanged(self) -> None:
        """Refuse to go on with a file that is no longer the one that was checked."""
        if self.location.status() != self._status:
            raise self.changed()

    def changed(self) -> LockstepError:
        return LockstepError(f"{self} changed while the job ran; restore it to resume")

    def _open_packed(self) -> IO[bytes]:
        if isinstance(self.location, LocalPath) or self._status.size > _HELD_BYTES:
            return self.location.open()
        return io.BytesIO(_held(self.location))

    def _unpacked(self, packed: IO[bytes]) -> IO[bytes]:
        if self.codec is None:
            return packed
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(packed, self.codec))

    def _checked_digest(self, packed: IO[bytes]) -> str:
        """The SHA-256 of the content, so that it is the same however the file is compressed."""
        digest, size, lines = hashlib.sha256(), 0, 0
        content = self._unpacked(packed)
        try:
            while block := content.read(_BLOCK_BYTES):
                digest.update(block)
                if self.codec is None:
                    continue
                size, lines = size + len(block), lines + block.count(b"\n")
                if size > FREE_BYTES + MAX_EXPANSION[self.codec] * packed.tell():
                    raise ConfigError(
                        f"{self} expands over {MAX_EXPANSION[self.codec]} times, which is the "
                        f"limit for {self.codec}. If it really is data, unpack it first"
                    )
        except OSError as error:
            if self.codec is None or error.errno:
                raise
            raise ConfigError(
                f"{self}, after line {lines}: its {self.codec} is damaged or cut short ({error})"
            ) from None
        return digest.hexdigest()


@functools.lru_cache(1)
def _held(location: Location) -> bytes:
    """A store's small file is fetched once, though finding its format opens it several times."""
    return location.read()
