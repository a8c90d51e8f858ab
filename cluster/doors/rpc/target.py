"""Where a client connects, and how. Shared by the blocking and the asyncio client."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import grpc
from google.protobuf.message import Message

from lockstep.cluster.doors.access.keys import check_key_text
from lockstep.protos.errors import ConfigError, LockstepError, UnavailableError
from lockstep.protos.inference_codec import NOTICE_KEY
from lockstep.protos.inference_codec.errors import decode_error, is_ours
from lockstep.protos.inference_codec.requests import check_request_size
from lockstep.protos.reading.checks import check_text
from lockstep.protos.text.tracing import trace_headers_in

C = TypeVar("C")

DEFAULT_ADDRESS = "127.0.0.1:50051"

_LOOPBACK = ("127.", "localhost:", "[::1]:")
_OPTIONS = (
    # A server that vanished fails its calls instead of hanging them.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A restarted router is back within seconds, and a new client owes nothing to an old one.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC sends a call again if a closing server turned it away. If it then cannot connect, it
    # never finishes the call, and its caller waits for ever (seen in 1.86).
    ("grpc.enable_retries", 0),
    # One position's logprobs are never cut up, and `--max-logprobs` may be a whole vocabulary.
    ("grpc.max_receive_message_length", -1),
)


class Call(NamedTuple):
    """One call, ready for either kind of channel to send."""

    path: str
    data: bytes
    metadata: tuple[tuple[str, str], ...]


class Target:
    """One server's address and credentials, and the model of the calls that name none."""

    def __init__(
        self,
        address: str,
        api_key: str | None,
        tls: grpc.ChannelCredentials | None,
        model: str | None = None,
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise ConfigError(
                f"address must be the gRPC host:port, such as {DEFAULT_ADDRESS}, not {address!r}"
            )
        self._address = address
        self._credentials = tls
        self._model = model and check_text("model", model)
        self.advice = "Is `lockstep serve` running there, and do both sides agree on TLS?"
        self._key = (("authorization", f"Bearer {check_key_text(api_key)}"),) if api_key else ()

    def prepare(self, message: Message, trace_headers: Mapping[str, str] | None = None) -> Call:
        """The call that sends `message` with the key and the trace, if it is within the limit."""
        if self._model:
            naming: Any = getattr(message, "options", message)
            if "model" in naming.DESCRIPTOR.fields_by_name and not naming.model:
                naming.model = self._model
        data = message.SerializeToString()
        check_request_size(type(message), data)
        path = _path_for(message.DESCRIPTOR)
        return Call(path, data, (*self._key, *trace_headers_in(trace_headers).items()))

    def dial(self, plain: Callable[..., C], secure: Callable[..., C]) -> C:
        """A channel from whichever of these two constructors fits."""
        # `http_proxy` in the environment would otherwise carry loopback traffic off the host.
        proxy = ("grpc.enable_http_proxy", int(not self._address.startswith(_LOOPBACK)))
        if self._credentials is None:
            return plain(self._address, options=(*_OPTIONS, proxy))
        return secure(self._address, self._credentials, options=(*_OPTIONS, proxy))

    def translate(self, failure: grpc.RpcError) -> LockstepError:
        """The server's own error, or one that says which server could not be reached."""
        trailers: Iterable[Any] = failure.trailing_metadata() or ()
        metadata = dict(iter(trailers))  # an older `grpc.aio.Metadata` only looks like a mapping
        code, details = failure.code(), failure.details() or ""
        if code is grpc.StatusCode.UNAVAILABLE and not is_ours(metadata):
            return UnavailableError(
                f"cannot reach a Lockstep server at {self._address}. {self.advice} ({details})"
            )
        if code is grpc.StatusCode.INTERNAL and not is_ours(metadata):
            # A stream that gRPC or a proxy reset is no fault of the request, which may be retried.
            return UnavailableError(f"the connection to {self._address} broke: {details}")
        return decode_error(code, details, metadata)


@cache
def _path_for(descriptor: Any) -> str:
    """In our .proto files, each method takes a message of its own."""
    services = descriptor.file.services_by_name.values()
    (method,) = (m for s in services for m in s.methods if m.input_type is descriptor)
    return f"/{method.containing_service.full_name}/{method.name}"


def notices_in(metadata: Iterable[Any] | None) -> list[str]:
    """The notices in a call's initial metadata."""
    return [value for key, value in metadata or () if key == NOTICE_KEY]
