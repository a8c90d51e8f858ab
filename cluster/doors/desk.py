"""Where both doors admit a caller, and get the services that this caller may use."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from lockstep.cluster.directory import Directory
from lockstep.cluster.doors.access.keys import Caller, Headers, Keyring
from lockstep.cluster.doors.access.rights import Right
from lockstep.cluster.monitor import Monitor
from lockstep.protos.pooling import PoolingReply, PoolingRequest
from lockstep.protos.requests import ChatPrompt, ModelInfo, Request, RequestService, RequestStream
from lockstep.protos.tenants import Sender

# Each HTTP request and each RPC has a task of its own. With no default, none can run unadmitted.
_CALLER: ContextVar[Caller] = ContextVar("caller")


class Desk:
    """Handlers reach the models only through this, so none can forget whose request it is."""

    def __init__(self, directory: Directory, keys: Keyring, monitor: Monitor) -> None:
        self.keys = keys
        self._directory = directory
        self._monitor = monitor
        self._visits = itertools.count(1)

    def admit(self, headers: Headers, need: Right | None) -> None:
        """Make the sender this task's `caller`, or raise the error that refuses them."""
        _CALLER.set(self.keys.admit(headers, need))

    @property
    def caller(self) -> Caller:
        return _CALLER.get()

    @contextlib.asynccontextmanager
    async def serving(
        self,
        name: object,
        *,
        computes: bool = True,
        timeout_s: float | None = None,
        size_bytes: int = 0,
    ) -> AsyncIterator[RequestService]:
        """As `Directory.serving`, among the caller's models and on its account."""
        tenant = self.caller.tenant
        async with self._directory.serving(
            name, tenant.models, computes=computes, timeout_s=timeout_s, size_bytes=size_bytes
        ) as service:
            # The directory goes by whole models, and this tenant may have only some adapters.
            if not (await self._has_model(service) or name in (tenant.models or ())):
                raise self._directory.unknown(name, tenant.models)
            yield _OwnService(service, Sender(tenant, next(self._visits)), self)

    async def catalog(self) -> list[tuple[ModelInfo, list[str]]]:
        """Each of the caller's models, with those of its names and adapters that it may use."""
        services = self._directory.services(self.caller.tenant.models)
        return [(await service.model_info(), await self.names_on(service)) for service in services]

    async def abort(self, request_id: str) -> bool:
        """End one of the caller's own requests, whichever model and door it is on."""
        key = self.caller.tenant.own(request_id)
        return await abort_in(self._directory, key) or await self._monitor.abort_elsewhere(key)

    async def _has_model(self, service: RequestService) -> bool:
        models = self.caller.tenant.models
        return models is None or any(name in models for name in (await service.model_info()).names)

    async def names_on(self, service: RequestService) -> list[str]:
        """Those of a model's names and adapters that the caller may use."""
        info, whole = await service.model_info(), await self._has_model(service)
        listed = self.caller.tenant.models or ()
        return [name for name in (*info.names, *info.adapters) if whole or name in listed]


async def abort_in(directory: Directory, key: str) -> bool:
    """End the request that the layers of this directory know by this key, if any."""
    return any([await service.abort(key) for service in directory.all_services()])


class _OwnService:
    """A `RequestService` that puts one sender's name on each request."""

    def __init__(self, service: RequestService, sender: Sender, desk: Desk) -> None:
        self._service = service
        self._sender = sender
        self._desk = desk

    async def start(self, request: Request) -> RequestStream:
        return await self._service.start(replace(request, sender=self._signed(request.sender)))

    async def pool(self, request: PoolingRequest) -> PoolingReply:
        return await self._service.pool(replace(request, sender=self._signed(request.sender)))

    async def abort(self, request_id: str) -> bool:
        return await self._desk.abort(request_id)

    async def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool | None = None
    ) -> list[int]:
        return await self._service.tokenize(prompt, add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await self._service.detokenize(token_ids)

    async def token_strs(self, token_ids: Sequence[int]) -> list[str]:
        return await self._service.token_strs(token_ids)

    async def tokenizer_info(self) -> dict[str, Any]:
        return await self._service.tokenizer_info()

    async def model_info(self) -> ModelInfo:
        return await self._service.model_info()

    def _signed(self, sender: Sender) -> Sender:
        return Sender(self._sender.tenant, self._sender.visit, sender.has_spare_id)
