"""The routes that get and delete a stored response."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from lockstep.cluster.apis.core.errors import HttpError
from lockstep.cluster.apis.responses.store import OwnResponses, Responses, not_stored
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http.body import json_response
from lockstep.protos.reading.checks import invalid

_SWEEP_S = 60.0


class StoredResponses:
    """GET and DELETE /v1/responses/ID. The store may be in another process, so threads ask it."""

    def __init__(self, desk: Desk, store: Responses) -> None:
        self.settle = store.settle
        self._desk = desk
        self._store = store

    def own(self) -> OwnResponses | None:
        """The caller's, or None on a server that stores none."""
        return OwnResponses(self._store, self._desk.caller.owner) if self._store.max_bytes else None

    async def retrieve(self, request: web.Request) -> web.Response:
        """The response, as its last event or its whole reply had it."""
        if request.query.get("stream", "false") != "false":
            raise invalid("stream", "is not supported: a stored response is whole")
        response_id = request.match_info["id"]
        stored = await asyncio.to_thread(self._store.get, self._desk.caller.owner, response_id)
        if stored is None:
            raise HttpError(404, not_stored(response_id))
        return web.Response(body=stored.document, content_type="application/json")

    async def delete(self, request: web.Request) -> web.Response:
        """Forget the response. Those that went on from it keep their own copy of its turns."""
        response_id = request.match_info["id"]
        if not await asyncio.to_thread(self._store.delete, self._desk.caller.owner, response_id):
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
