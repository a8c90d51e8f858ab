"""A trainer's weights as commands. Only this side needs torch, and only for tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lockstep.protos.reading.checks import check_text, invalid
from lockstep.protos.training import (
    MAX_SENT_BYTES,
    MAX_SENT_PIECES,
    SendFolder,
    SendTensors,
    TensorPiece,
)

Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_EXPECTED = "must be a folder, or (name, tensor) pairs such as model.named_parameters()"


def parts_of(weights: Weights, update_id: str) -> Iterator[SendFolder | SendTensors]:
    """What goes between `StartUpdate` and `FinishUpdate`.

    Each tensor is copied before the next is asked for, so a trainer may gather them one at a time.
    """
    if isinstance(weights, str | os.PathLike):
        yield SendFolder(update_id, os.path.abspath(os.path.expanduser(weights)))
        return
    if not isinstance(weights, Iterable):
        raise invalid("weights", _EXPECTED)
    batch: list[TensorPiece] = []
    size = 0
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        for piece in _pieces_of(pair):
            if size + len(piece.data) > MAX_SENT_BYTES or len(batch) == MAX_SENT_PIECES:
                yield SendTensors(update_id, tuple(batch))
                batch, size = [], 0
            batch.append(piece)
            size += len(piece.data)
    yield SendTensors(update_id, tuple(batch))


def _pieces_of(pair: object) -> Iterator[TensorPiece]:
    import torch

    if not (isinstance(pair, tuple | list) and len(pair) == 2 and torch.is_tensor(pair[1])):
        raise invalid("weights", _EXPECTED)
    name, tensor = check_text("a tensor's name", pair[0]), pair[1].detach()
    if hasattr(tensor, "full_tensor") or tensor.is_meta or tensor.is_sparse:
        raise invalid("weights", f"has {name:.200} only in part: gather it, or make it dense")
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    for offset in range(0, len(data) or 1, MAX_SENT_BYTES):
        part = data[offset : offset + MAX_SENT_BYTES]
        yield TensorPiece(name, dtype, shape, offset, part.tobytes())
