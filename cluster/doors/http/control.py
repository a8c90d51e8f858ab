"""The routes that watch and steer the cluster."""

from typing import Any

from aiohttp import web

from lockstep.cluster.apis.core.errors import HttpError
from lockstep.cluster.apis.core.fields import Count, Strict, convert
from lockstep.cluster.doors.http.body import json_response, read_body
from lockstep.cluster.monitor import Monitor
from lockstep.protos.errors import UnavailableError
from lockstep.protos.version import VERSION

_PROMETHEUS_TEXT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class ScaleBody(Strict):
    """POST /scale."""

    replicas: Count
    model: str | None = None


class DeployBody(Strict):
    """POST /deploy."""

    options: dict[str, Any]  # a model's, as an entry of the config file's `models` has them
    reset: bool = False


class UndeployBody(Strict):
    """POST /undeploy."""

    model: str


class ControlRoutes:
    """/health, /load, /metrics, /status and /version, and the routes that change the cluster."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    async def health(self, _: web.Request) -> web.Response:
        """200 only while a group can serve."""
        if not self._monitor.serving():
            raise UnavailableError("no group is able to serve")
        return web.Response()

    async def load(self, _: web.Request) -> web.Response:
        """The requests in flight, under vLLM's name."""
        return json_response({"server_load": self._monitor.requests_in_flight()})

    async def metrics(self, _: web.Request) -> web.Response:
        """Totals for the whole cluster."""
        return web.Response(body=await self._monitor.metrics(), headers=_PROMETHEUS_TEXT)

    async def status(self, _: web.Request) -> web.Response:
        """The cluster's actors and groups."""
        return json_response(await self._monitor.status())

    async def version(self, _: web.Request) -> web.Response:
        """Lockstep's version."""
        return json_response({"version": VERSION})

    async def scale(self, request: web.Request) -> web.Response:
        """Ask for a number of groups."""
        _check_change(request)
        body = await read_body(request, lambda fields: convert(fields, ScaleBody))
        await self._monitor.scale(body.replicas, body.model)
        return json_response({"replicas": body.replicas})

    async def deploy(self, request: web.Request) -> web.Response:
        """Add a model or roll its name over, and answer when that is done."""
        _check_change(request)
        body = await read_body(request, lambda fields: convert(fields, DeployBody))
        return json_response(await self._monitor.deploy(body.options, body.reset))

    async def undeploy(self, request: web.Request) -> web.Response:
        """Remove a model, and answer when it has gone."""
        _check_change(request)
        body = await read_body(request, lambda fields: convert(fields, UndeployBody))
        await self._monitor.undeploy(body.model)
        return json_response({"undeployed": body.model})

    async def shutdown(self, request: web.Request) -> web.Response:
        """Ask the cluster to drain and stop."""
        _check_change(request)
        await self._monitor.shutdown()
        return json_response({"stopping": True})


def refuse_web_pages(request: web.Request) -> None:
    """A server with no key trusts whatever reaches it, and any page can reach loopback."""
    if "Origin" in request.headers:
        raise HttpError(403, f"{request.path} cannot be called from a web page")


def _check_change(request: web.Request) -> None:
    refuse_web_pages(request)
    if request.content_type != "application/json":
        raise HttpError(415, f"{request.path} needs Content-Type: application/json")
