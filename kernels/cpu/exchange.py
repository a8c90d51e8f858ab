"""The link between ranks on one host."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lockstep.kernels.cpu import _native

if TYPE_CHECKING:
    from torch import Tensor

SHARED_MEMORY_DIR = "/dev/shm"


class SharedMemoryExchange:
    """An `Exchange` of f32 buffers through a file that every rank maps.

    Once any rank has closed it, calls on every rank raise `ExchangeClosedError`. A rank that is
    killed closes nothing: whoever watches the ranks must close or end the others.
    """

    def __init__(self, name: str, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.native = _native.Exchange(np.memmap(name, np.uint8, "r+"), rank, size)

    @staticmethod
    def create(size: int) -> str:
        """Make the file for `size` ranks, readable by this user alone, and return its name."""
        nbytes = _native.Exchange.bytes_for(size)
        folder = SHARED_MEMORY_DIR if os.access(SHARED_MEMORY_DIR, os.W_OK) else None
        descriptor, name = tempfile.mkstemp(prefix="lockstep-exchange-", dir=folder)
        try:
            # A full file system is an error here, instead of a SIGBUS at the first write.
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            os.unlink(name)
            raise OSError(error.errno, f"cannot reserve {nbytes} bytes", name) from error
        finally:
            os.close(descriptor)
        return name

    @staticmethod
    def unlink(name: str) -> None:
        """Remove the file, if it is there. Ranks that have mapped it carry on."""
        Path(name).unlink(missing_ok=True)

    def all_gather(self, buffer: "Tensor", bounds: Sequence[int]) -> None:
        self.native.all_gather(buffer.numpy(), bounds)

    def all_reduce(self, buffer: "Tensor") -> None:
        self.native.all_reduce(buffer.numpy())

    def broadcast(self, message: bytes | None, source: int = 0) -> bytes:
        if self.rank != source:
            return self.native.broadcast(b"", source)
        if message is None:
            raise ValueError("the source of a broadcast needs a message")
        return self.native.broadcast(message, source)

    def close(self) -> None:
        self.native.close()
