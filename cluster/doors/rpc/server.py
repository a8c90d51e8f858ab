"""The gRPC listener: inference, health and reflection, each behind the right that it needs."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lockstep.cluster.doors.access.rights import RPCS, Right
from lockstep.cluster.doors.capacity import connections_per_door
from lockstep.cluster.doors.desk import Desk
from lockstep.cluster.doors.rpc.control import Control
from lockstep.cluster.doors.rpc.health import HEALTH_SERVICE, Health
from lockstep.cluster.doors.rpc.inference import Inference
from lockstep.cluster.doors.rpc.training import training_handler
from lockstep.cluster.monitor import Monitor
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import LockstepError, StartupError
from lockstep.protos.inference_codec import CONTROL_SERVICE, MAX_MESSAGE_BYTES, SERVICE
from lockstep.protos.inference_codec.errors import encode_error
from lockstep.protos.inference_codec.training import TRAINING_SERVICE
from lockstep.protos.media import MAX_REQUEST_BYTES

_MAX_UNACCEPTED_CALLS = 65_536

_OPTIONS = (
    # Above our own limit, so that we refuse an oversized request with the right code.
    ("grpc.max_receive_message_length", 8 * MAX_MESSAGE_BYTES + MAX_REQUEST_BYTES),
    # Clients may ping as often as they like.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # A client that vanished without closing its connection frees its requests.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    # gRPC would cancel calls that wait 30 s to be accepted, and at random once 1,000 wait.
    ("grpc.server_max_unrequested_time_in_server", 600),
    ("grpc.server.max_pending_requests", _MAX_UNACCEPTED_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_UNACCEPTED_CALLS),
)


class GrpcDoor:
    """One gRPC server."""

    def __init__(self, desk: Desk, monitor: Monitor, config: DoorConfig) -> None:
        self._health = Health(monitor)
        self._server = grpc.aio.server(
            handlers=[
                Inference(desk).handler(),
                Control(monitor).handler(),
                training_handler(monitor, config.enable_training_routes),
            ],
            interceptors=[_KeyInterceptor(desk)],
            options=(
                *_OPTIONS,
                ("grpc.max_allowed_incoming_connections", connections_per_door()),
                # With this on, as by default, a second server binds the port and shares its calls.
                ("grpc.so_reuseport", int(config.api_server_count > 1)),
            ),
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        ours = (SERVICE, CONTROL_SERVICE, TRAINING_SERVICE)
        names = (*ours, HEALTH_SERVICE, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)

    async def open(self, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
        """Listen, and return the port."""
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if tls is None:
                port = self._server.add_insecure_port(address)
            else:
                port = self._server.add_secure_port(address, tls)
        except RuntimeError:
            raise StartupError(
                f"cannot listen for gRPC on {address}: the port is in use or not allowed; "
                "choose another with --grpc-port"
            ) from None
        await self._server.start()
        return port

    async def close(self, grace_s: float) -> None:
        """Refuse new calls, and cancel those that outlast `grace_s`."""
        self._health.close()
        await self._server.stop(grace_s)


class _KeyInterceptor(grpc.aio.ServerInterceptor):
    """Runs once per call, before its request is read, and adds nothing to its messages."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)  # this only looks it up
        # Clients try a method and go on if it is UNIMPLEMENTED, as they do with reflection's v1.
        need = Right.USE if handler is None else RPCS.get(handler_call_details.method)
        try:
            self._desk.admit(handler_call_details.invocation_metadata or (), need)
        except LockstepError as refusal:
            status = encode_error(refusal)
        else:
            return handler

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(*status)

        return grpc.stream_stream_rpc_method_handler(refuse)
