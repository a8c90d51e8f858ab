"""The standard health service, answered from the monitor so that it is never stale."""

import asyncio
import contextlib
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from lockstep.cluster.monitor import Monitor
from lockstep.protos.inference_codec import SERVICE

HEALTH_SERVICE = "grpc.health.v1.Health"
_WATCH_INTERVAL_S = 0.25

Context = grpc.aio.ServicerContext[Any, Any]


class Health(HealthServicer):
    """SERVING while a group can serve, for the whole server and for the inference service."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._closed = asyncio.Event()

    def close(self) -> None:
        """Tell watchers, and end their calls so that they do not hold up a graceful stop."""
        self._closed.set()

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        """The status now."""
        response = self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return response

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        """The status now, and again whenever it changes."""
        sent = None
        while True:
            closed = self._closed.is_set()
            if (response := self._status(request.service)) != sent:
                await context.write(sent := response)
            if closed:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_INTERVAL_S):
                    await self._closed.wait()

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in ("", SERVICE):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        if self._monitor.serving() and not self._closed.is_set():
            return HealthCheckResponse(status=HealthCheckResponse.SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
