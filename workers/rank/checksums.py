"""Checksums of a rank's resident weights, by which it finds out whether they have changed."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

# One part is checked between two steps. Reading this much takes a CPU core about 10 ms.
PART_BYTES = 64 * 2**20
# The words of a block are summed, at the speed of memory, and only the sums are hashed. Any change
# to one word shows, and changes can cancel each other only within a block.
_BLOCK_BYTES = 4096


class WeightChecksums:
    """Takes the checksums when it is made. It holds views of the tensors, and no copies."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._parts: list[list[Tensor]] = []
        room = 0
        for memory in map(_bytes_of, tensors):
            for piece in torch.split(memory, PART_BYTES):
                if len(piece) > room or not self._parts:
                    self._parts.append([])
                    room = PART_BYTES
                self._parts[-1].append(piece)
                room -= len(piece)
        self._sums = [_checksum(part) for part in self._parts]

    def __len__(self) -> int:
        return len(self._parts)

    def has_changed(self, part: int) -> bool:
        """Whether a part differs from what it was. One past the last has not."""
        return part < len(self) and _checksum(self._parts[part]) != self._sums[part]


def _bytes_of(tensor: Tensor) -> Tensor:
    """Its whole storage, which lies in one piece whatever its strides."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _checksum(pieces: list[Tensor]) -> int:
    checksum = 0
    for piece in pieces:
        whole = len(piece) - len(piece) % _BLOCK_BYTES
        if whole:
            sums = piece[:whole].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(1)
            checksum = zlib.crc32(sums.cpu().numpy().data, checksum)
        checksum = zlib.crc32(piece[whole:].cpu().numpy().data, checksum)
    return checksum
