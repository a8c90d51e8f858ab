"""Carries the APIs that embed, rerank, score and classify over HTTP."""

from dataclasses import replace

from aiohttp import web

from lockstep.cluster.apis.pooling.formats import PoolingFormat
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http.answers import whole_response
from lockstep.cluster.doors.http.body import read_document
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.cluster.doors.http.request_ids import RequestIds
from lockstep.protos.tenants import Sender


class PoolingRoutes:
    """The routes in `POOLING_FORMATS`."""

    def __init__(self, desk: Desk, ids: RequestIds, notices: HttpNotices) -> None:
        self._desk = desk
        self._ids = ids
        self._notices = notices

    async def answer(self, api: PoolingFormat, http: web.Request) -> web.StreamResponse:
        """The reply to a body of this API."""
        document = await read_document(http)
        visit = self._ids.visit(http, document, "timeout_s")
        async with self._desk.serving(document.model, visit) as service:
            call = await document.parsed(api.parse)
            self._notices.check(call.ignored)

            async def run(request_id: str, sender: Sender) -> web.StreamResponse:
                call.request = replace(call.request, request_id=request_id, sender=sender)
                pieces = await call.answer(service, await service.model_info())
                return whole_response(pieces, self._notices.headers(call.notices))

            return await self._ids.run(http, call.request.request_id, run)
