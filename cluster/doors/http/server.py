"""The HTTP listener: its routes, and what every request passes on its way to them."""

import asyncio
import logging
import socket
import ssl
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from lockstep.cluster.apis.core.errors import HttpError
from lockstep.cluster.apis.formats import CHAT, COUNTERS, FORMATS, ApiFormat
from lockstep.cluster.apis.pooling.formats import POOLING_FORMATS
from lockstep.cluster.apis.responses.store import Responses
from lockstep.cluster.doors.access.rights import ROUTES, Right
from lockstep.cluster.doors.capacity import connections_per_door
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.http import request_ids
from lockstep.cluster.doors.http.answers import ApiRoutes, error_response
from lockstep.cluster.doors.http.connections import Connections
from lockstep.cluster.doors.http.control import ControlRoutes
from lockstep.cluster.doors.http.cors import Cors
from lockstep.cluster.doors.http.model import ModelRoutes
from lockstep.cluster.doors.http.notices import HttpNotices
from lockstep.cluster.doors.http.pooling import PoolingRoutes
from lockstep.cluster.doors.http.stored import StoredResponses
from lockstep.cluster.doors.http.training import TrainingRoutes
from lockstep.cluster.monitor import Monitor
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import LockstepError, StartupError

_BACKLOG = 4096
_STALLED_READER_MS = 300_000
_FLUSH_S = 1.0
# The pattern keeps a route that we lack, such as /v1/responses/compact, from passing for an id.
_STORED_RESPONSE = "/v1/responses/{id:resp_[^/]*}"
_MAIN_ROUTES = "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /v1/models"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed requests with the line at fault, which may hold the API key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


logger = logging.getLogger(__name__)
logger.addFilter(_is_our_fault)


class HttpDoor:
    """One HTTP server."""

    def __init__(self, desk: Desk, monitor: Monitor, store: Responses, config: DoorConfig) -> None:
        self._desk = desk
        self._is_shared = config.api_server_count > 1
        roots = {"", config.root_path.rstrip("/")}
        rights = ROUTES | ({"GET /metrics": Right.PUBLIC} if config.public_metrics else {})
        self._rights = {
            name.replace(" ", f" {root}"): right for root in roots for name, right in rights.items()
        }
        self._formats = {root + path: api for root in roots for path, api in FORMATS.items()}
        self._cors = Cors(config.allowed_origins)
        self._in_flight: set[asyncio.Task[object]] = set()
        app = web.Application(middlewares=[self._guard])
        stored = StoredResponses(desk, store)
        app.cleanup_ctx.append(stored.sweeping)
        for route in _routes(desk, monitor, stored, config):
            app.add_routes(web.route(route.method, r + route.path, route.handler) for r in roots)
        app.on_response_prepare.append(self._add_headers)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,  # a disconnect cancels the handler, and so its requests
            auto_decompress=False,
            access_log=None,
            logger=logger,
            shutdown_timeout=_FLUSH_S,
        )

    async def open(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Listen, and return the port."""
        listener = _listen(host, port, self._is_shared)
        await self._runner.setup()
        assert self._runner.server is not None
        self._connections = Connections(listener, self._runner.server, tls, connections_per_door())
        return int(listener.getsockname()[1])

    async def close(self, grace_s: float) -> None:
        """Refuse new connections, and cut off the requests that outlast `grace_s`."""
        self._connections.stop_listening()
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=grace_s)
        for task in self._in_flight:
            task.cancel()
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (preflight := self._cors.preflight(request)) is not None:
            return preflight
        api = self._api_at(request.path)
        try:
            self._desk.admit(request.headers.items(), self._right_for(request))
        except LockstepError as refusal:
            return error_response(api, refusal)
        task = asyncio.current_task()
        assert task is not None
        self._in_flight.add(task)
        if (connection := request.get_extra_info("socket")) is not None:
            self._connections.keep_during(task, connection.fileno())
        try:
            return await handler(request)
        except web.HTTPException as error:  # no such route or method
            problem = f"{request.method} {request.path}: {error.reason}"
            if isinstance(error, web.HTTPMethodNotAllowed):
                problem += f"; use {min(error.allowed_methods)}"
            else:
                problem += f"; see {_MAIN_ROUTES}"
            return error_response(api, HttpError(error.status, problem))
        except Exception as error:
            return error_response(api, error)
        finally:
            self._in_flight.discard(task)

    def _right_for(self, request: web.Request) -> Right | None:
        if (resource := request.match_info.route.resource) is None:
            return Right.USE  # to be told that there is no such route
        method = "GET" if request.method == "HEAD" else request.method
        return self._rights.get(f"{method} {resource.canonical}")

    def _api_at(self, path: str) -> ApiFormat:
        """The API whose errors a path has: that of the path or its parent, and else OpenAI's."""
        return self._formats.get(path) or self._formats.get(path.rpartition("/")[0], CHAT)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers[request_ids.HEADER] = request_ids.id_for_reply(request)
        if (name := self._api_at(request.path).id_header) is not None:
            response.headers[name] = response.headers[request_ids.HEADER]
        self._cors.mark(request, response)


def _routes(
    desk: Desk, monitor: Monitor, stored: StoredResponses, config: DoorConfig
) -> list[web.RouteDef]:
    """Each of these needs an entry in `ROUTES` too."""
    notices, ids = HttpNotices(config.strict_fields), request_ids.RequestIds(desk)
    apis, model = ApiRoutes(desk, ids, notices, stored, config), ModelRoutes(desk, notices)
    control = ControlRoutes(monitor)
    pooling = PoolingRoutes(desk, ids, notices)
    return [
        *(web.post(path, partial(apis.answer, api)) for path, api in FORMATS.items()),
        *(web.post(path, partial(apis.count, *counter)) for path, counter in COUNTERS.items()),
        *(web.post(path, partial(pooling.answer, api)) for path, api in POOLING_FORMATS.items()),
        web.get(_STORED_RESPONSE, stored.retrieve),
        web.delete(_STORED_RESPONSE, stored.delete),
        web.get("/v1/models", model.list_models),
        web.get("/v1/models/{name:.+}", model.retrieve_model),
        web.post("/tokenize", model.tokenize),
        web.post("/detokenize", model.detokenize),
        web.get("/tokenizer_info", model.tokenizer_info),
        web.get("/health", control.health),
        web.get("/ping", control.health),  # SageMaker's name for it, which may be posted to
        web.post("/ping", control.health),
        web.get("/load", control.load),
        web.get("/metrics", control.metrics),
        web.get("/status", control.status),
        web.get("/version", control.version),
        web.post("/scale", control.scale),
        web.post("/deploy", control.deploy),
        web.post("/undeploy", control.undeploy),
        web.post("/shutdown", control.shutdown),
        *TrainingRoutes(monitor, config.enable_training_routes).routes(),
    ]


def _listen(host: str, port: int, is_shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port),
            family=family,
            backlog=_BACKLOG,
            reuse_port=is_shared,
            dualstack_ipv6=host == "::",
        )
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"cannot listen for HTTP on {host}:{port}: {error}; choose another with --port"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this, so a client that never reads cannot hold its reply for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_READER_MS)
    return listener
