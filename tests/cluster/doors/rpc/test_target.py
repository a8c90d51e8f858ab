import grpc
import pytest

from lockstep.cluster.doors.rpc.target import Target
from lockstep.protos.errors import GenerationError, UnavailableError
from lockstep.protos.inference_codec.errors import encode_error


def translated(code, details, trailers=()):
    failure = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)
    return Target("127.0.0.1:1", None, None).translate(failure)


@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL", "UNKNOWN", "CANCELLED"])
def test_a_broken_stream_is_an_outage(code):
    error = translated(grpc.StatusCode[code], "Received RST_STREAM")
    assert type(error) is UnavailableError and "RST_STREAM" in str(error)


def test_the_servers_own_failure_is_the_requests():
    assert type(translated(*encode_error(GenerationError("NaN")))) is GenerationError
