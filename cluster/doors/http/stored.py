"""The door's stored responses, and the routes that get and delete one."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from lockstep.cluster.apis.core.errors import HttpError
from lockstep.cluster.apis.responses.store import OwnResponses, ResponseStore, not_stored
from lockstep.cluster.doors.access.keys import KeyCheck
from lockstep.cluster.doors.http.body import json_response
from lockstep.protos.checks import invalid
from lockstep.protos.config import DoorConfig

_SWEEP_S = 60.0


class StoredResponses:
    """GET and DELETE /v1/responses/ID."""

    def __init__(self, keys: KeyCheck, config: DoorConfig) -> None:
        self._keys = keys
        self._max_bytes = int(config.response_store_mib * 2**20)
        self._store = ResponseStore(self._max_bytes, config.response_store_ttl_s)

    def of(self, request: web.Request) -> OwnResponses | None:
        """Those of this request's key, or None on a server that stores none."""
        return OwnResponses(self._store, self._owner(request)) if self._max_bytes else None

    async def retrieve(self, request: web.Request) -> web.Response:
        """The response, as its last event or its whole reply had it."""
        if request.query.get("stream", "false") != "false":
            raise invalid("stream", "is not supported: a stored response is whole")
        response_id = request.match_info["id"]
        if (stored := self._store.get(self._owner(request), response_id)) is None:
            raise HttpError(404, not_stored(response_id))
        return web.Response(body=stored.document, content_type="application/json")

    async def delete(self, request: web.Request) -> web.Response:
        """Forget the response. Those that went on from it keep their own copy of its turns."""
        response_id = request.match_info["id"]
        if not self._store.delete(self._owner(request), response_id):
            raise HttpError(404, not_stored(response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def sweeping(self, _: web.Application) -> AsyncIterator[None]:
        """While the door is open, expired responses leave memory even if no request comes."""

        async def sweep() -> None:
            while True:
                await asyncio.sleep(_SWEEP_S)
                self._store.trim()

        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    def _owner(self, request: web.Request) -> bytes:
        return self._keys.holder(request.headers)
