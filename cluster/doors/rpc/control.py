"""The calls of `lockstep.v1.Control`."""

import json

import grpc
from google.protobuf.message import Message

from lockstep.cluster.doors.rpc.inference import unary_handler
from lockstep.cluster.monitor import Monitor
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.inference_codec import CONTROL_SERVICE
from lockstep.protos.inference_codec.requests import parse
from lockstep.protos.reading.bounded_json import JsonGauge


class Control:
    """A `Monitor` as gRPC calls. Each needs an entry in `RPCS` too."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def handler(self) -> grpc.GenericRpcHandler:
        """What a server needs to route calls here."""
        methods = {
            "GetStatus": self._status,
            "Scale": self._scale,
            "Deploy": self._deploy,
            "Undeploy": self._undeploy,
            "Shutdown": self._shutdown,
        }
        handlers = {name: unary_handler(method) for name, method in methods.items()}
        return grpc.method_handlers_generic_handler(CONTROL_SERVICE, handlers)

    async def _status(self, data: bytes) -> Message:
        parse(pb.GetStatusRequest, data)
        return pb.GetStatusResponse(json=json.dumps(await self._monitor.status()))

    async def _scale(self, data: bytes) -> Message:
        message = parse(pb.ScaleRequest, data)
        if not message.HasField("replicas"):
            raise InvalidRequestError("replicas is required", "replicas")
        await self._monitor.scale(message.replicas, message.model or None)
        return pb.ScaleResponse()

    async def _deploy(self, data: bytes) -> Message:
        message = parse(pb.DeployRequest, data)
        options = JsonGauge().load_object(message.options_json, "options_json")
        return pb.DeployResponse(
            json=json.dumps(await self._monitor.deploy(options, message.reset))
        )

    async def _undeploy(self, data: bytes) -> Message:
        await self._monitor.undeploy(parse(pb.UndeployRequest, data).model)
        return pb.UndeployResponse()

    async def _shutdown(self, data: bytes) -> Message:
        parse(pb.ShutdownRequest, data)
        await self._monitor.shutdown()
        return pb.ShutdownResponse()
