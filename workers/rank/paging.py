"""Joins a rank's caches to its group's `PageStore`. Every rank makes one collective call here."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch

from lockstep.kernels.cache_views import CacheCopier, ViewKernels, beside_the_step
from lockstep.kernels.interface import Kernels
from lockstep.kernels.recurrence import StateShape
from lockstep.protos.config import CacheConfig
from lockstep.protos.errors import StartupError
from lockstep.protos.model import ModelBundle
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.pages.folder import FolderTier
from lockstep.workers.pages.form import STATE, WHOLE, Form, Records, Share
from lockstep.workers.pages.memory import MemoryTier
from lockstep.workers.pages.neighbours import SILENCE_S, Access, Neighbour, serve_neighbour
from lockstep.workers.pages.ranks import GroupCaches, Piece, serve_leader
from lockstep.workers.pages.store import PageStore
from lockstep.workers.pages.wire import Port, Wire
from lockstep.workers.rank.host import memory_limits
from lockstep.workers.rank.peers import Peers
from lockstep.workers.rank.runner import ModelRunner

_GIB = 2**30


class OwnCaches:
    """`RankCaches` over the served model and any draft head.

    A whole draft model has no part here, since it catches up by itself from the tokens.
    """

    def __init__(
        self, kernels: Kernels, runners: Sequence[ModelRunner], page_size: int, dtype: torch.dtype
    ) -> None:
        self.shares: list[Share] = []
        self._device, self._runners = kernels.device, runners
        self._copiers: list[CacheCopier] = []
        views = cast(ViewKernels, kernels)
        for model, runner in enumerate(runners):
            for layer, window, shape, (table, first), cache in runner.filled_caches():
                if isinstance(shape, StateShape):
                    kind, seen = STATE, views.state_views(cache, shape)
                else:
                    kind = WHOLE if model else window or WHOLE
                    seen = views.page_views(cache, page_size, dtype)[: 1 if shape.latent else 2]
                self._copiers.append(copier := CacheCopier(seen))
                units = (first, copier.units, copier.unit_bytes)
                self.shares.append(Share(model, layer, kind, table, *units))

    def forwards(self) -> list[int]:
        return [runner.forwards for runner in self._runners]

    def read(self, pieces: Sequence[Piece]) -> None:
        with beside_the_step(self._device):
            for share, pages, rows in pieces:
                self._copiers[share].read(pages, rows)

    def write(self, pieces: Sequence[Piece]) -> None:
        with beside_the_step(self._device):
            for share, pages, rows in pieces:
                self._copiers[share].write(pages, rows)


class Paging:
    """One rank's part. A follower serves its leader from a port at `host` until `close`."""

    def __init__(
        self,
        caches: OwnCaches,
        bundle: ModelBundle,
        config: CacheConfig,
        layout: PoolLayout,
        dtype: torch.dtype,
        peers: Peers,
        host: str,
    ) -> None:
        self._caches, self._config, self._layout = caches, config, layout
        self._port: Port | None = None
        contact = None
        if not (peers.stage.is_last and (peers.exchange is None or peers.exchange.rank == 0)):
            self._port = Port(host, secret := secrets.token_hex(32), None)
            contact = [self._port.address, secret]
        self._contacts, shares = zip(*peers.poll([contact, caches.shares]), strict=True)
        self._rank = self._contacts.index(contact)
        # A head's pages change no reply, but those of another head would spoil its guesses.
        head = bundle.draft if bundle.draft_head else None
        head_name = head and [head.config.model, head.config.revision]
        label = [layout.limits.page_size, str(dtype), head_name]
        self._form = Form([[Share(*share) for share in own] for own in shares], label)
        if self._port:
            self._port.serve(partial(serve_leader, self._form.extents[self._rank], caches))

    def open_store(self, fingerprint: str, access: Access | None) -> PageStore:
        """On the leader. With `access`, it also lends pages to other groups and borrows theirs."""
        config, form = self._config, self._form
        records, memory, folder = Records(form, fingerprint), None, None
        if config.kv_offloading_size:
            memory = MemoryTier(self._bytes_of("kv_offloading_size", config.kv_offloading_size))
            if memory.limit_bytes > (total := min(each.total_bytes for each in memory_limits())):
                raise StartupError(
                    f"kv_offloading_size={config.kv_offloading_size:g} GiB is more than the "
                    f"{total / _GIB:.1f} GiB of memory that this host allows"
                )
        if config.kv_cache_dir:
            limit_bytes = self._bytes_of("kv_cache_dir_size", config.kv_cache_dir_size)
            folder = FolderTier(config.kv_cache_dir, limit_bytes, records)
        wires = {
            rank: Wire.dial(contact[0], contact[1], None)
            for rank, contact in enumerate(self._contacts)
            if contact
        }
        caches = GroupCaches(form, self._caches, self._rank, wires)
        dial = partial(Neighbour, form, access.secret) if access else None
        store = PageStore(records, caches, self._layout.num_pages, memory, folder, dial)
        store.on_close.callback(caches.close)
        if access:
            port = Port(access.host, access.secret, SILENCE_S)
            port.serve(partial(serve_neighbour, store))
            store.address = port.address
            store.on_close.callback(port.close)
        return store

    def close(self) -> None:
        if self._port:
            self._port.close()

    def _bytes_of(self, option: str, gib: float) -> int:
        least_bytes = 2 * sum(map(self._form.record_bytes, self._form.payload_bytes)) + 2**14
        if gib * _GIB < least_bytes:
            raise StartupError(
                f"{option}={gib:g} GiB holds no more than a page or two of this model: give it at "
                f"least {least_bytes / _GIB:.3g}"
            )
        return int(gib * _GIB)
