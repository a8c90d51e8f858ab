"""Both doors over a real engine with a tiny model: known hard cases, then generated bad input."""

import json
import re

import grpc
import jsonschema
import pytest
from google.protobuf import json_format
from hypothesis import given, reject
from hypothesis import strategies as st

from lockstep.client import Client
from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.config import (
    CacheConfig,
    DeviceConfig,
    GroupConfig,
    ModelConfig,
    RequestConfig,
)
from lockstep.protos.text.sampling import SamplingParams
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.backends import RecordingObserver
from tests.support.doors import HELLO, PATIENCE_S, serving, wait_until
from tests.support.fuzzing import fuzz
from tests.support.models.checkpoints import EOS_TOKEN_ID, tiny_checkpoint
from tests.support.spoiling import damaged, spoiled

POOL_TOKENS = 192
PROMPT = "The future of AI is in the hands of the people. " * 3
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": [1, "x"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def site():
    bundle = resolve_bundle(ModelConfig(str(tiny_checkpoint()), max_model_len=256))
    cache = CacheConfig(num_gpu_blocks_override=POOL_TOKENS // 16)
    backend = EmbeddedBackend(bundle, GroupConfig(device=DeviceConfig(num_threads=1), cache=cache))
    config = RequestConfig(tool_call_parser="hermes", enable_auto_tool_choice=True)
    with serving(RequestLayer(bundle, config, backend, RecordingObserver())) as site:
        before = reference_reply(site)
        with grpc.insecure_channel(site.address) as site.channel:
            yield site
        wait_until(lambda: site.layer.num_in_flight == 0)
        assert reference_reply(site) == before
    backend.close()


def reference_reply(site):
    return site.complete(prompt=PROMPT, temperature=0, logprobs=1).body["choices"]


def test_seeded_choices_are_the_same_through_every_door(site):
    options = {"n": 3, "seed": 7, "max_tokens": 12}
    whole = [choice["text"] for choice in site.complete(**options).body["choices"]]
    pieces = [c for event in site.complete(stream=True, **options).body for c in event["choices"]]
    streamed = ["".join(p["text"] for p in pieces if p["index"] == i) for i in range(3)]
    with Client(site.address) as client:
        over_grpc = [o.text for o in client.generate("Hi", SamplingParams(**options)).outputs]
    assert whole == streamed == over_grpc and len(set(whole)) == 3
    assert sorted(piece["index"] for piece in pieces if piece["finish_reason"]) == [0, 1, 2]


def test_a_cached_prompt_gets_the_same_reply(site):
    options = {"prompt": PROMPT, "temperature": 0, "logprobs": 2}
    cold, warm, salted = (site.complete(cache_salt=salt, **options).body for salt in "aab")
    cached = [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in (cold, warm, salted)]
    assert cached[0] == cached[2] == 0 < cached[1]
    assert cold["choices"] == warm["choices"] == salted["choices"]


def test_min_tokens_overrules_a_model_that_would_stop_at_once(site):
    options = {"logit_bias": {str(EOS_TOKEN_ID): 100}, "return_token_ids": True}
    assert site.complete(**options).body["choices"][0]["stop_reason"] == EOS_TOKEN_ID
    first, second = site.complete(min_tokens=1, **options).body["choices"][0]["token_ids"]
    assert first != EOS_TOKEN_ID == second


def test_a_prompt_that_the_pool_can_never_hold_is_refused(site):
    status, _, body = site.complete(prompt=[5] * (POOL_TOKENS + 8), max_tokens=1)
    assert status == 400 and str(POOL_TOKENS + 8) in body["error"]["message"]


def test_a_schema_is_met_by_a_model_that_loves_whitespace(site):
    (space,) = site.ask("/tokenize", {"prompt": " "}).body["tokens"]
    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    body = site.complete(
        response_format=named, logit_bias={str(space): 5}, seed=1, max_tokens=None
    ).body
    jsonschema.validate(json.loads(body["choices"][0]["text"]), SCHEMA)


SAMPLING = {
    "n": 1,
    "best_of": 1,
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "min_tokens": 1,
    "stop": ["x"],
    "stop_token_ids": [9],
    "logit_bias": {"5": 1},
    "allowed_token_ids": [5, 6, 40],
    "bad_words": ["the"],
    "ignore_eos": True,
    "use_beam_search": True,
    "length_penalty": 1,
    "truncate_prompt_tokens": 4,
    "prompt_logprobs": 1,
    "structured_outputs": {"regex": "[ab]+"},
}
HTTP_OPTIONS = {
    **SAMPLING,
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "echo": True,
    "return_token_ids": True,
    "request_id": "a",
    "priority": 1,
    "cache_salt": "a",
    "timeout": 1000,
    "max_completion_tokens": 2,
    "return_tokens_as_token_ids": True,
    "guided_regex": "a",
    "guided_whitespace_pattern": " ",
    "add_special_tokens": True,
    "guided_json": SCHEMA,
    "guided_choice": ["a", "b"],
    "guided_grammar": 'start: "a"',
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
}
CHAT_OPTIONS = {
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "chat_template_kwargs": {"a": 1},
    "continue_final_message": True,
    "parallel_tool_calls": False,
    "documents": [{"a": 1}],
}
ROUTES = {
    "/v1/completions": (
        {"prompt": [[5, 6], "Hi"], "max_tokens": 2},
        {**HTTP_OPTIONS, "logprobs": 1},
    ),
    "/v1/chat/completions": (
        {**CHAT, "max_tokens": 2},
        {**HTTP_OPTIONS, **CHAT_OPTIONS, "logprobs": True, "top_logprobs": 1},
    ),
    "/tokenize": (CHAT, {**CHAT_OPTIONS, "prompt": "Hi", "add_special_tokens": True}),
    "/detokenize": ({"tokens": [5, 200]}, {"model": ""}),
}


# An error may name one of these though the body lacks it, or has it under a garbled name.
IMPLIED = {"body", "prompt", "messages", "tokens", "tool_choice"}
# The engine finds that a grammar and other options exclude each other, and names them all.
CONFLICT = "no token is allowed: together"


@pytest.mark.parametrize("path", ROUTES)
@fuzz(examples=120)
@given(data=st.data())
def test_any_body_is_served_or_refused_by_the_name_of_a_field(site, path, data):
    document = data.draw(spoiled(*ROUTES[path]))
    sent, is_garbled = json.dumps(document).encode(), data.draw(st.integers(0, 5)) == 5
    status, _, body = site.ask(path, data.draw(damaged(sent)) if is_garbled else sent)
    last = body[-1] if isinstance(body, list) else body
    code = last["error"]["code"] if "error" in last else status
    if code == 400 and last["error"]["message"].startswith(CONFLICT):
        return
    if code == 504:
        assert is_garbled or document["timeout"] < 1000
    elif code != 404 or "model" not in document:
        assert code == status and status in (200, 400), last
    if status == 400:
        field = re.split(r"[.\[]", body["error"]["param"])[0]
        assert is_garbled or field in {*document, *IMPLIED}, body


def conversation_with(**more):
    tool = {"name": "f", "parameters_json": json.dumps(SCHEMA)}
    turn = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]}
    messages = [turn, {"json": json.dumps(HELLO[0])}, *HELLO]
    return {"conversation": {"messages": messages, "tools": [tool], **more}}


GRPC_SAMPLING = {**SAMPLING, "logprobs": 1, "detokenize": False, "early_stopping": 1}
GRPC_OPTIONS = {"priority": 1, "cache_salt": "a", "echo_prompt": True, "lora_path": "a"}
CALLS = [
    ("Generate", {"prompt": "Hi"}),
    ("Generate", {"prompt_token_ids": {"ids": [5]}}),
    ("Chat", conversation_with(tool_name="f")),
    ("Chat", conversation_with(tool_choice="auto", chat_template_kwargs_json="{}")),
    ("Tokenize", conversation_with()),
    ("Detokenize", {"token_ids": [5, 200]}),
]


@st.composite
def grpc_requests(draw):
    name, required = draw(st.sampled_from(CALLS))
    if name in ("Generate", "Chat"):
        flat = draw(spoiled({"max_tokens": 2, **required}, {**GRPC_SAMPLING, **GRPC_OPTIONS}))
        document = {key: flat.pop(key, None) for key in required}
        document["options"] = {key: flat.pop(key, None) for key in GRPC_OPTIONS}
        document["sampling"] = flat
    else:
        document = draw(spoiled(required, required))
    try:
        message = json_format.ParseDict(document, getattr(pb, f"{name}Request")())
    except (json_format.ParseError, TypeError, ValueError, OverflowError, SystemError):
        reject()  # protobuf cannot carry it
    data = message.SerializeToString()
    return (name, data, False) if draw(st.integers(0, 2)) < 2 else (name, draw(damaged(data)), True)


@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
@fuzz(examples=150)
@given(generated=grpc_requests())
def test_any_message_is_served_or_refused_by_the_name_of_a_field(site, generated):
    name, data, is_garbled = generated
    call = site.channel.unary_stream(f"/lockstep.v1.Inference/{name}")(data, timeout=PATIENCE_S)
    try:
        *_, last = call
    except grpc.RpcError:
        garbling_explains = is_garbled and call.code().name in ("NOT_FOUND", "DEADLINE_EXCEEDED")
        assert call.code().name == "INVALID_ARGUMENT" or garbling_explains, call.details()
        field = dict(call.trailing_metadata())["lockstep-field-bin"]
        assert is_garbled or field or call.details().startswith(CONFLICT), call.details()
    else:
        assert name in ("Tokenize", "Detokenize") or pb.GenerateResponse.FromString(last).HasField(
            "usage"
        )
