"""Both doors over a real engine with a tiny model: known hard cases, then generated bad input."""

import copy
import json
import random

import grpc
import jsonschema
import pytest
from google.protobuf import json_format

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
from lockstep.protos.inference_pb2_grpc import InferenceStub
from lockstep.protos.sampling import SamplingParams
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.backends import RecordingObserver
from tests.support.checkpoints import EOS_TOKEN_ID, tiny_checkpoint
from tests.support.doors import HELLO, PATIENCE_S, serving, wait_until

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
        yield site
    backend.close()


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


ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, -2, 21, 300, 301, 2**31 - 1, 2**31, 2**63, 2**64, -(2**70)),
    *(0.5, -0.0, 1e-320, 1e-7, 2.0000001, 1e6, 1e39, 1e308, float("nan"), float("inf")),
    *("", " ", "1", "none", "required", "\x00", "\ud800", "😀\n", "{{ x }}", "%s", "(", "a" * 5000),
    *([], [[]], [None], [0], [-1], [""], [1.5], [True], ["a", 1], [{}], [[1], "a"], [301]),
    *({}, {"": ""}, {"1": 1e308}, {"-1": 1}, {"type": "function"}, {"$ref": "#"}, {"type": []}),
]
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


def spoiled(rng, required, optional):
    """A request with a few options, in which one value at any depth is replaced or removed."""
    chosen = rng.sample(sorted(optional), min(len(optional), rng.randint(1, 3)))
    document = copy.deepcopy({**required, **{name: optional[name] for name in chosen}})
    holder, key = document, rng.choice(list(document))
    while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.7:
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if rng.random() < 0.1:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)
    return document


def reference_reply(site):
    return site.complete(prompt=PROMPT, temperature=0, logprobs=1).body["choices"]


@pytest.mark.parametrize("path", ROUTES)
def test_no_generated_body_causes_a_server_error(site, path, errors_logged):
    rng, before, statuses = random.Random(path), reference_reply(site), set()
    for _ in range(700):
        document = spoiled(rng, *ROUTES[path])
        status, _, body = site.ask(path, document)
        assert status in (200, 400, 404), (document, body)
        assert not (isinstance(body, list) and "error" in body[-1]), (document, body[-1])
        statuses.add(status)
    assert {200, 400} <= statuses
    wait_until(lambda: site.layer.num_in_flight == 0)
    assert reference_reply(site) == before
    assert errors_logged() == []


@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
def test_no_generated_message_causes_a_server_error(site, errors_logged):
    rng, codes = random.Random(0), set()
    tool = {"name": "f", "parameters_json": json.dumps(SCHEMA)}
    conversation = {"messages": HELLO, "tools": [tool], "tool_name": "f"}
    prompts = [{"prompt": "Hi"}, {"prompt_token_ids": {"ids": [5]}}, {"conversation": conversation}]
    with grpc.insecure_channel(site.address) as channel:
        stub = InferenceStub(channel)
        for _ in range(1500):
            prompt = rng.choice(prompts)
            sampling = spoiled(rng, {"max_tokens": 2, **prompt}, SAMPLING)
            document = {name: sampling.pop(name, None) for name in prompt} | {"sampling": sampling}
            is_chat = "conversation" in prompt
            try:
                request = json_format.ParseDict(
                    document, pb.ChatRequest() if is_chat else pb.GenerateRequest()
                )
            except (json_format.ParseError, TypeError, ValueError, OverflowError, SystemError):
                continue  # protobuf cannot carry it
            call = (stub.Chat if is_chat else stub.Generate)(request, timeout=PATIENCE_S)
            try:
                assert list(call)[-1].HasField("usage"), document
            except grpc.RpcError:
                assert call.code() == grpc.StatusCode.INVALID_ARGUMENT, (document, call.details())
            codes.add(call.code())
    assert len(codes) == 2
    assert errors_logged() == []
