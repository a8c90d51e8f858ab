"""Where both doors admit a caller, and get the services that this caller may use."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from lockstep.cluster.directory import Directory, Visit
from lockstep.cluster.doors.access.keys import Caller, Keyring
from lockstep.cluster.doors.access.rights import Right
from lockstep.cluster.monitor import Monitor
from lockstep.cluster.requests.bounds.portions import WORKING_FOR
from lockstep.protos.tenants import Sender
from lockstep.protos.text.pooling import PoolingReply, PoolingRequest
from lockstep.protos.text.requests import (
    ChatPrompt,
    ModelInfo,
    Request,
    RequestService,
    RequestStream,
)
from lockstep.protos.text.tracing import trace_headers_in

R = TypeVar("R", Request, PoolingRequest)

# Each HTTP request and each RPC has a task of its own. With no default, none can run unadmitted.
_CALLER: ContextVar[Caller] = ContextVar("caller")
_TRACE: ContextVar[dict[str, str]] = ContextVar("trace")


class Desk:
    """Handlers reach the models only through this, so none can forget whose request it is."""

    def __init__(self, directory: Directory, keys: Keyring, monitor: Monitor) -> None:
        self.keys = keys
        self._directory = directory
        self._monitor = monitor
        self._visits = itertools.count(1)

    def admit(self, headers: Iterable[Any], need: Right | None) -> None:
        """Make the sender this task's `caller`, or raise the error that refuses them.

        `headers` are HTTP's or gRPC's, as (name, value) pairs.
        """
        pairs = [(name.lower(), value) for name, value in headers]
        caller = self.keys.admit(dict(reversed(pairs)), need)  # the first of each name counts
        _CALLER.set(caller)
        _TRACE.set(trace_headers_in(pairs))
        WORKING_FOR.set(caller.tenant)

    @property
    def caller(self) -> Caller:
        return _CALLER.get()

    def visit(self, request_id: str | None, size_bytes: int, timeout_s: float | None) -> Visit:
        """The caller's, for `serving`."""
        key = self.caller.tenant.own(request_id) if request_id else None
        return Visit(key, size_bytes, timeout_s)

    @contextlib.asynccontextmanager
    async def serving(self, name: object, visit: Visit | None) -> AsyncIterator[RequestService]:
        """As `Directory.serving`, among the caller's models and on its account."""
        tenant = self.caller.tenant
        async with self._directory.serving(name, tenant.models, visit) as service:
            # The directory goes by whole models, and this tenant may have only some adapters.
            is_listed = tenant.models is None or name in tenant.models
            if not (is_listed or self._has_whole(await service.model_info())):
                raise self._directory.unknown(name, tenant.models)
            sender = Sender(tenant, next(self._visits))
            if visit is not None:
                sender = sender._replace(held_s=visit.held_s, is_aborted=visit.is_aborted)
            yield _OwnService(service, sender, self)

    def describing(self, name: object) -> contextlib.AbstractAsyncContextManager[RequestService]:
        """As `serving`, for a call that computes nothing."""
        return self.serving(name, None)

    async def catalog(self) -> list[tuple[ModelInfo, list[str]]]:
        """Each of the caller's models, with those of its names and adapters that it may use."""
        services = self._directory.services(self.caller.tenant.models)
        infos = [await service.model_info() for service in services]
        return [(info, self.names_in(info)) for info in infos]

    def names_in(self, info: ModelInfo) -> list[str]:
        """Those of a model's names and adapters that the caller may use."""
        whole, listed = self._has_whole(info), self.caller.tenant.models or ()
        return [name for name in (*info.names, *info.adapters) if whole or name in listed]

    async def abort(self, request_id: str) -> bool:
        """End one of the caller's own requests, whichever model and door it is on."""
        key = self.caller.tenant.own(request_id)
        return await self._directory.abort(key) or await self._monitor.abort_elsewhere(key)

    def _has_whole(self, info: ModelInfo) -> bool:
        models = self.caller.tenant.models
        return models is None or any(name in models for name in info.names)


class _OwnService:
    """A `RequestService` that puts one sender's name, and its trace headers, on each request."""

    def __init__(self, service: RequestService, sender: Sender, desk: Desk) -> None:
        self._service = service
        self._sender = sender
        self._desk = desk

    async def start(self, request: Request) -> RequestStream:
        return await self._service.start(self._signed(request))

    async def pool(self, request: PoolingRequest) -> PoolingReply:
        return await self._service.pool(self._signed(request))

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

    def _signed(self, request: R) -> R:
        """This copy is made here, and not with a route's own, so that no route can leave it out."""
        sender = self._sender._replace(has_spare_id=request.sender.has_spare_id)
        return replace(request, sender=sender, trace_headers=_TRACE.get())
