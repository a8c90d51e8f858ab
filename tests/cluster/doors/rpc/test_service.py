"""The gRPC door as plain clients see it: generated stubs with gRPC's default limits."""

import dataclasses
import json
import shutil
import subprocess
import threading
import time

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from lockstep import Client, SamplingParams
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import QueueFullError, UnavailableError
from lockstep.protos.inference_pb2_grpc import InferenceStub
from tests.support.backends import scripted_bundle
from tests.support.call_templates import TEMPLATES
from tests.support.doors import wait_until

SERVICE = "lockstep.v1.Inference"


def channel_to(site):
    return grpc.insecure_channel(site.address, [("grpc.enable_http_proxy", 0)])


def generate(site, timeout=None, **fields):
    request = pb.GenerateRequest(**{"prompt": "Hi", **fields})
    return InferenceStub(channel_to(site)).Generate(request, timeout=timeout)


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    return caught.value


def text_of(responses):
    return "".join(output.text for response in responses for output in response.outputs)


def test_generate(site):
    *before, last = responses = list(generate(site, request_id="a"))
    assert text_of(responses) == "Hello there"
    assert {response.request_id for response in responses} == {"a"}
    assert not any(r.HasField("usage") or r.HasField("prompt") for r in before)
    assert last.outputs[0].finish_reason == "stop"
    assert last.usage.completion_tokens == site.observer.generated_tokens
    assert 0 < last.metrics.arrival_time <= last.metrics.finished_time


@pytest.mark.skipif(shutil.which("grpcurl") is None, reason="needs grpcurl")
def test_the_documented_grpcurl_line(site):
    request = '{"request_id":"a","prompt":"Hello","sampling":{"max_tokens":8,"temperature":0}}'
    command = ["grpcurl", "-plaintext", "-d", request, site.address, f"{SERVICE}/Generate"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    messages = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert "".join(o.get("text", "") for m in messages for o in m["outputs"]) == "Hello there"


def test_reflection_describes_the_service(site):
    database = ProtoReflectionDescriptorDatabase(channel_to(site))
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)
    calls = {"Generate", "Chat", "Abort", "Tokenize", "Detokenize", "GetModelInfo"}
    assert set(service.methods_by_name) == {*calls, "GetTokenizerInfo", "ListModels", "Pool"}


def test_health_follows_the_monitor(site):
    health = HealthStub(channel_to(site))
    watch = health.Watch(HealthCheckRequest())
    for serving in (True, False, True):
        site.monitor.is_serving = serving
        expected = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        assert next(watch).status == expected
        assert health.Check(HealthCheckRequest(service=SERVICE)).status == expected
    assert health.Check.future(HealthCheckRequest(service="x")).code() == StatusCode.NOT_FOUND
    site.run(site.doors.close(600))  # a watcher does not use up the grace
    assert [response.status for response in watch] == [HealthCheckResponse.NOT_SERVING]


def test_a_client_gets_custom_calls_and_reasoning(serve):
    call = '<tool_call>{"name": "run", "arguments": {"input": "ls\\n"}}</tool_call>'
    config = RequestConfig(chat_template=TEMPLATES["hermes"].source)
    site, tool = (
        serve(f"<think>Hm</think>\n\n{call}", requests=config),
        {"type": "custom", "custom": {"name": "run"}},
    )
    options = {"tools": [tool], "tool_choice": tool, "parse_output": True}
    with Client(site.address) as client:
        for max_tokens, inputs in ((200, ["ls\n"]), (30, [])):
            params = SamplingParams(max_tokens=max_tokens, thinking_token_budget=9)
            [said] = client.chat([{"role": "user", "content": "Hi"}], params, **options).outputs
            assert [(c.name, c.custom, c.arguments) for c in said.tool_calls] == [
                ("run", True, text) for text in inputs
            ]
            assert (said.reasoning, site.backend.submissions[-1].task.thought_tokens) == ("Hm", 8)


def test_typed_messages_and_tools_render_as_they_do_over_http(serve):
    config = RequestConfig(tool_call_parser="hermes", enable_auto_tool_choice=True)
    site = serve('<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', requests=config)
    schema = {"type": "object", "properties": {"b": {}, "a": {"minimum": 1}}}
    conversation = pb.Conversation(
        messages=[
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        tools=[{"name": "f", "description": "d", "parameters_json": json.dumps(schema)}],
    )
    request = pb.ChatRequest(conversation=conversation, sampling={"max_tokens": -1})
    responses = list(InferenceStub(channel_to(site)).Chat(request))
    calls = [call for r in responses for output in r.outputs for call in output.tool_calls]
    assert (calls[0].name, json.loads("".join(c.arguments for c in calls))) == ("f", {"a": 1})

    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    function = {"name": "f", "description": "d", "parameters": schema}
    site.chat(
        messages=[
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        tools=[{"type": "function", "function": function}],
    )
    over_grpc, over_http = site.backend.submissions
    assert over_grpc.prompt.ids == over_http.prompt.ids


def test_unset_differs_from_zero(serve):
    bundle = scripted_bundle()
    model = dataclasses.replace(bundle.model, default_sampling={"temperature": 0.5, "top_k": 7})
    site = serve(bundle=dataclasses.replace(bundle, model=model))
    list(generate(site))
    list(generate(site, sampling={"temperature": 0, "top_k": 0, "seed": 0}))
    list(generate(site, sampling={"max_tokens": 0}))
    unset, zero, scoring = (submission.task for submission in site.backend.submissions)
    assert (unset.temperature, unset.top_k, unset.max_tokens) == (0.5, 7, 16)
    assert (zero.temperature, zero.top_k, scoring.max_tokens, zero.seed) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("refusal", "fields", "code"),
    [
        (None, {"prompt": None}, StatusCode.INVALID_ARGUMENT),
        (None, {"sampling": {"temperature": float("nan")}}, StatusCode.INVALID_ARGUMENT),
        (None, {"sampling": {"early_stopping": 9}}, StatusCode.INVALID_ARGUMENT),
        (None, {"prompt": "a" * 5 * 2**20}, StatusCode.INVALID_ARGUMENT),
        (None, {"options": {"model": "other"}}, StatusCode.NOT_FOUND),
        (QueueFullError("é" * 100_000), {}, StatusCode.RESOURCE_EXHAUSTED),
        (UnavailableError("no group"), {}, StatusCode.UNAVAILABLE),
        (KeyError("private"), {}, StatusCode.INTERNAL),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_refusals_have_their_codes(site, refusal, fields, code):
    site.backend.refusal = refusal
    error = failure(generate(site, **fields))
    assert error.code() == code
    assert "private" not in error.details() and "metadata" not in error.details()


@pytest.mark.parametrize(
    "data",
    [
        b"\xff\xff",
        b"\x12\x01\xff",  # a prompt that is not UTF-8
        b"\x12\x01a\x78\x01",  # field 15, from a newer API
        b"\x12\x01a\x22\x03\xa0\x06\x01",  # sampling option 100
    ],
)
def test_a_message_that_cannot_be_understood_is_invalid(site, data):
    call = channel_to(site).unary_stream(f"/{SERVICE}/Generate")(data)
    assert failure(call).code() == StatusCode.INVALID_ARGUMENT


def test_a_duplicate_id_leaves_the_first_request_untouched(site):
    site.hold()
    first = generate(site, request_id="a")
    first.initial_metadata()
    assert failure(generate(site, request_id="a")).code() == StatusCode.ALREADY_EXISTS
    site.release()
    assert text_of(first) == text_of(generate(site, request_id="a")) == "Hello there"


def test_a_cancel_frees_a_request_that_has_nothing_to_send(site, errors_logged):
    site.hold()
    call = generate(site)
    call.initial_metadata()
    call.cancel()
    wait_until(lambda: site.backend.aborted)
    assert errors_logged() == []


def test_a_cancel_in_mid_stream_is_no_error(site, errors_logged):
    for _ in range(20):
        call = generate(site, sampling={"max_tokens": -1, "ignore_eos": True})
        next(call)
        call.cancel()
    wait_until(lambda: site.layer.num_in_flight == 0)
    assert errors_logged() == []


def test_a_deadline_frees_the_request(site):
    site.hold()
    assert failure(generate(site, timeout=0.3)).code() == StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: site.layer.num_in_flight == 0)


def test_keepalive_pings_are_welcome(site):
    options = {"keepalive_time_ms": 1000, "http2.max_pings_without_data": 0}
    site.hold()
    with grpc.insecure_channel(site.address, [(f"grpc.{k}", v) for k, v in options.items()]) as c:
        call = InferenceStub(c).Generate(pb.GenerateRequest(prompt="Hi"))
        time.sleep(4.5)  # by default the third ping would end the connection
        site.release()
        assert text_of(call) == "Hello there"


def test_a_burst_that_meets_a_busy_server_is_not_dropped(site):
    async def block():
        released.wait()

    released = threading.Event()
    stub = InferenceStub(channel_to(site))
    stub.Abort(pb.AbortRequest())
    site.submit(block())
    calls = [stub.Abort.future(pb.AbortRequest()) for _ in range(1500)]
    time.sleep(0.3)  # lets them reach the server; on a slow machine the test only asks less
    released.set()
    assert {call.code() for call in calls} == {StatusCode.OK}


def test_a_reply_past_the_message_limit_comes_in_pieces(serve):
    site = serve(bundle=scripted_bundle(max_model_len=20_000))
    sampling = {"prompt_logprobs": 20}
    ids = {"ids": [300] * 9000}
    responses = list(generate(site, prompt=None, prompt_token_ids=ids, sampling=sampling))
    assert sum(response.prompt.ByteSize() for response in responses) > 4 * 2**20
    assert sum(len(response.prompt.logprobs) for response in responses) == 9000
    assert text_of(responses) == "Hello there"
