"""A cache's memory in the one order that pages have outside it, and the copies in that order.

A cache is seen as tensors of [places, units, ...], where a place is a page or a state slot, and a
unit is a KV head or a recurrent group. One unit's bytes are its part of each view, one view after
another, in C order:

    pages    keys [position, dim], then values [position, dim], which latent pages lack
    states   matrices [value, head, key], then the convolution's inputs for Q, K and V, each as
             [age, channel]

The views have an integer type as wide as the cache's values, so that no copy can change a bit.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.interface import KVCache
from lockstep.kernels.recurrence import States, StateShape

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class ViewKernels(Protocol):
    """What every back end offers for its caches."""

    def page_views(self, cache: KVCache, page_size: int, dtype: torch.dtype) -> list[Tensor]:
        """Of the keys and the values, of which latent pages need only the first."""

    def state_views(self, states: States, shape: StateShape) -> list[Tensor]:
        """Of the matrices, and of the convolution's inputs."""


def as_integers(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same memory, as integers that are as wide as `dtype`, or as its own values."""
    return x.view(_INTEGERS[(dtype or x.dtype).itemsize])


def views_by_position(keys: Tensor, values: Tensor, page_size: int) -> list[Tensor]:
    """The views of pages that lie as [..., position, head, dim]."""
    pools = (as_integers(x).view(-1, page_size, *x.shape[-2:]) for x in (keys, values))
    return [pool.transpose(1, 2) for pool in pools]


def tail_views(tails: Tensor, shape: StateShape) -> list[Tensor]:
    """The views of the convolution's inputs, which lie as [slot, age, channel]."""
    keys = shape.groups * shape.key_dim
    parts = torch.split(as_integers(tails), [keys, keys, shape.heads * shape.value_dim], -1)
    return [torch.unflatten(part, -1, (shape.groups, -1)).transpose(1, 2) for part in parts]


def views_by_head(tails: Tensor, matrices: Tensor, shape: StateShape) -> list[Tensor]:
    """The views of states whose matrices lie as [slot, head * value, key]."""
    heads = (shape.groups, shape.heads // shape.groups, shape.value_dim)
    by_value = torch.unflatten(as_integers(matrices), 1, heads).transpose(2, 3)
    return [by_value, *tail_views(tails, shape)]


class CacheCopier:
    """Copies between some of one cache's places and rows of bytes, one row for each place."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        self.units = views[0].shape[1]
        self.unit_bytes = 0
        self._parts: list[tuple[Any, slice]] = []
        for view in views:
            start = self.unit_bytes
            self.unit_bytes += view.shape[2:].numel() * view.itemsize
            if self.unit_bytes > start:
                # NumPy copies on the calling thread. torch would wake threads that spin on the
                # cores of the step.
                memory = view.numpy() if view.device.type == "cpu" else view
                self._parts.append((memory, slice(start, self.unit_bytes)))

    def read(self, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        for view, part in self._in_rows(rows):
            if isinstance(view, Tensor):
                part[...] = view[torch.from_numpy(places.copy())].cpu().numpy()
            else:
                part[...] = view[places]

    def write(self, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        for view, part in self._in_rows(rows):
            if isinstance(view, Tensor):
                values = torch.from_numpy(part.copy()).to(view.device)
                view[torch.from_numpy(places.copy())] = values
            else:
                view[places] = part

    def _in_rows(self, rows: NDArray[np.uint8]) -> Iterator[tuple[Any, NDArray[Any]]]:
        """Each view, with its part of `rows`. The reshapes only split axes, so none copies."""
        units = rows.reshape(len(rows), self.units, self.unit_bytes)
        for view, columns in self._parts:
            part = units[:, :, columns].view(f"i{view.itemsize}" if view.itemsize > 1 else np.uint8)
            yield view, part.reshape(len(rows), *view.shape[1:])


@contextmanager
def beside_the_step(device: torch.device) -> Iterator[None]:
    """A scope for copies that begin after the work queued so far, and hold up no later work."""
    if device.type == "cpu":
        yield
        return
    # A new thread starts on card 0, where leaving the stream's scope would make a context.
    torch.cuda.set_device(device)
    stream = _copying_stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()  # even a write that failed must not land in a page's next use


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, since torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
