"""Generated input for the APIs of agents and of models that pool, and for pictures."""

import contextlib
import json
import logging.handlers
import re

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS, THOUGHT_FORMATS
from lockstep.protos.config import DeviceConfig, GroupConfig, ModelConfig, RequestConfig
from lockstep.protos.inference_codec.pooling import encode_pooling
from lockstep.protos.text.pooling import PoolingRequest, TextPair
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support import pictures
from tests.support.agents import AGENT_TEMPLATE, WEATHER, written_call
from tests.support.backends import RecordingObserver, scripted_layer
from tests.support.doors import HELLO, PATIENCE_S, serving, wait_until
from tests.support.fuzzing import fuzz
from tests.support.spoiling import damaged, spoiled
from tests.support.together import models

SAID = f"<think>Hm</think>So{written_call('weather', city='Rome')}"
SCHEMA, PNG = WEATHER["parameters"], pictures.file_of(pictures.noise(8, 8))
COMMON = {"stream": True, "seed": 1, "priority": 1, "chat_template_kwargs": {"a": 1}, "stop": ["x"]}

FUNCTION = {"type": "function", **WEATHER, "strict": True, "defer_loading": True}
CUSTOM = {"type": "custom", "name": "patch"}
CUSTOM["format"] = {"type": "grammar", "syntax": "regex", "definition": "a+"}
PARTS = [
    {"type": "input_text", "text": "Hi"},
    {"type": "input_image", "image_url": pictures.data_url(PNG), "detail": "low"},
]
ITEMS = [
    [{"role": "developer", "content": PARTS}, {"type": "item_reference", "id": "msg_1"}],
    [
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"text": "Hm"}],
            "encrypted_content": "SG0=",
        },
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "web_search_call"},
    ],
    [
        {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [*PARTS, {"type": "input_file"}],
        },
    ],
    [
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "aa"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
    ],
    [
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {}},
        {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [FUNCTION]},
        {"type": "additional_tools", "role": "developer", "tools": [CUSTOM]},
    ],
]
RESPONSES_TOOLS = [
    {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "weather"}},
    {"tools": [CUSTOM, {"type": "web_search"}], "tool_choice": {"type": "custom", "name": "patch"}},
    {
        "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}, CUSTOM],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CUSTOM]},
    },
    {"tools": [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}]},
]
RESPONSES_OPTIONS = {
    "instructions": "Be brief.",
    "previous_response_id": "resp_1",
    "store": False,
    "parallel_tool_calls": False,
    "max_output_tokens": 30,
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA, "strict": True}},
    "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
    "top_logprobs": 2,
    "metadata": {"a": "b"},
}

TOOL = {"name": "weather", "input_schema": SCHEMA, "input_examples": [{"city": "Rome"}]}
TEXT = {"type": "text", "text": "Hi"}
IMAGE = {"type": "image", "source": {"type": "base64", "data": PARTS[1]["image_url"][22:]}}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "content", "content": [TEXT]}}
FOUND = {"type": "search_result", "source": "S", "title": "T", "content": [TEXT]}
USE = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Rome"}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "is_error": True}
RESULT["content"] = [IMAGE, {"type": "tool_reference", "tool_name": "weather"}]
CHANGES = [
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}},
    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
]
TURNS = [
    [{"role": "user", "content": [IMAGE, DOCUMENT, FOUND]}],
    [
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "", "signature": "SG0="}],
        },
        {"role": "system", "content": CHANGES, "clear_at": "never"},
    ],
    [{"role": "assistant", "content": [TEXT, USE]}, {"role": "user", "content": [RESULT, TEXT]}],
]
MESSAGES_OPTIONS = {
    "system": [TEXT],
    "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    "stop_sequences": ["x"],
    "thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "context_management": {"edits": [{"keep": "all"}]},
}


def responses_bodies():
    bodies = [{"input": [*HELLO, *items]} for items in ITEMS]
    bodies += [{"input": "Hi", **tools} for tools in RESPONSES_TOOLS]
    return st.one_of(spoiled(body, COMMON | RESPONSES_OPTIONS) for body in bodies)


def messages_bodies():
    bodies = [{"messages": [*HELLO, *turns], "tools": [TOOL], "max_tokens": 99} for turns in TURNS]
    return st.one_of(spoiled(body, COMMON | MESSAGES_OPTIONS) for body in bodies)


AGENTS_ROUTES = {
    "/v1/responses": (responses_bodies(), "/input_tokens"),
    "/v1/messages": (messages_bodies(), "/count_tokens"),
}


@contextlib.contextmanager
def watched(layer):
    """A `Site` whose `ask` fails if an error is logged, and which must end with nothing open."""
    errors, logger = logging.handlers.BufferingHandler(capacity=100), logging.getLogger()
    errors.setLevel(logging.ERROR)
    errors.addFilter(lambda record: record.name.startswith(("lockstep", "aiohttp")))
    logger.addHandler(errors)
    try:
        with serving(layer) as site:
            ask = site.ask

            def checked(*arguments):
                errors.flush()
                reply = ask(*arguments)
                assert not [errors.format(record) for record in errors.buffer]
                return reply

            site.ask = checked
            yield site
            wait_until(lambda: layer.num_in_flight == 0)
    finally:
        logger.removeHandler(errors)


@pytest.fixture(scope="module")
def agent():
    """A scripted model that sees, thinks and calls."""
    bundle = pictures.picture_bundle(template=AGENT_TEMPLATE)
    with watched(scripted_layer(SAID, bundle=bundle, tokens_per_update=16).layer) as site:
        yield site


def check_served_or_refused_by_name(reply, document):
    status, _, body = reply
    if isinstance(body, list):
        assert body[-1]["type"] in ("response.completed", "response.incomplete", "message_stop")
    elif status != 200:
        assert status == 400 and body["error"]["param"], body
        field = re.split(r"[.\[]", body["error"]["param"])[0]
        assert field in (*document, "body") or "is required" in body["error"]["message"], body


@pytest.mark.parametrize("path", AGENTS_ROUTES)
@fuzz(examples=60)
@given(data=st.data())
def test_any_body_of_an_agent_is_served_or_refused_by_the_name_of_a_field(agent, path, data):
    bodies, counting = AGENTS_ROUTES[path]
    document, suffix = data.draw(bodies), data.draw(st.sampled_from(["", "", "", counting]))
    check_served_or_refused_by_name(agent.ask(path + suffix, document), document)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF"])
@fuzz(examples=10)
@given(data=st.data())
def test_a_damaged_picture_is_read_or_refused_by_its_place(agent, form, data):
    file = data.draw(damaged(pictures.file_of(pictures.noise(8, 8), form)))
    body = {"messages": pictures.asking(pictures.url_part(file)), "max_tokens": 1}
    status, _, reply = agent.ask("/v1/chat/completions", body)
    assert status == 200 or (status == 400 and "messages[0].content[0]" in str(reply)), reply


@pytest.fixture(scope="module", params=["hermes qwen3", "qwen3_xml glm45", "openai openai_gptoss"])
def babbler(request):
    """A scripted model, and the pieces from which its replies are made."""
    calls, thoughts = request.param.split()
    config = RequestConfig(tool_call_parser=calls, reasoning_parser=thoughts)
    served = scripted_layer(config=config, tokens_per_update=5)
    pieces = sorted(CALL_FORMATS[calls].markers | THOUGHT_FORMATS[thoughts].markers)
    pieces += [SAID, "weather", "city", '{"city": "a"}', '{"name": "weather", "arguments": ']
    pieces += ["<tool_call><function=weather>", "<|channel|>commentary to=functions.weather"]
    with watched(served.layer) as site:
        yield site, served.backend, st.sampled_from([*pieces, *'{}[]"\\ \n\u2028é7'])


@fuzz(examples=10)
@given(data=st.data())
def test_whatever_a_model_says_each_api_ends_its_reply_and_takes_it_back(babbler, data):
    site, backend, pieces = babbler
    backend.script = "".join(data.draw(st.lists(pieces, max_size=8)))
    stream, limit = data.draw(st.booleans()), data.draw(st.just(999) | st.integers(1, 60))
    tools = [{"type": "function", **WEATHER}]
    body = {"input": HELLO, "tools": tools, "max_output_tokens": limit, "stream": stream}
    status, _, reply = site.ask("/v1/responses", body)
    response = reply[-1]["response"] if stream else reply
    assert status == 200 and response["status"] in ("completed", "incomplete")
    again = {"input": [*HELLO, *response["output"], *HELLO], "tools": tools}
    assert (counted := site.ask("/v1/responses/input_tokens", again)).status == 200, counted.body

    body = {"messages": HELLO, "tools": [TOOL], "max_tokens": limit, "stream": stream}
    status, _, reply = site.ask("/v1/messages", body)
    assert status == 200 and (reply[-1]["type"] if stream else reply["type"]).startswith("message")
    if not stream:
        body["messages"] = [*HELLO, {"role": "assistant", "content": reply["content"]}, *HELLO]
        assert (counted := site.ask("/v1/messages/count_tokens", body)).status == 200, counted.body


POOLED = {"truncate_prompt_tokens": 4, "truncation_side": "left", "use_activation": True}
POOLED |= {"prompt_name": "query", "instruction": "Find: ", "add_special_tokens": False}
POOLED |= {"priority": 1, "cache_salt": "a", "request_id": "a", "user": "a"}
EMBEDDINGS = {"encoding_format": "base64", "dimensions": 3, "normalize": True}
COHERE = {"embedding_types": ["float"], "output_dimension": 3, "truncate": "START", "max_tokens": 4}
RERANK = {"top_n": 1, "return_documents": True, "rank_fields": ["text"], "max_tokens_per_doc": 9}
POOLING_BODIES = [
    ("/v1/embeddings", {"input": ["Hi", "Ho"]}, EMBEDDINGS | {"input_type": "query"}),
    ("/v1/embeddings", {"input": [[5, 6], [7]]}, EMBEDDINGS),
    ("/v1/embed", {"texts": ["Hi"]}, COHERE),
    ("/v2/embed", {"texts": ["Hi"], "input_type": "search_query"}, COHERE),
    ("/classify", {"input": ["Hi", [5]]}, {}),
    ("/score", {"queries": ["Hi", "Ho"], "documents": ["a", "b"]}, {"text_1": "Hi"}),
    ("/v2/rerank", {"query": "Hi", "documents": ["a", {"text": "b", "n": 1}]}, RERANK),
]


@pytest.fixture(scope="module", params=["bert", "qwen3 by its last token"])
def pooler(request):
    """An embedder, and a reranker."""
    family = request.param
    config = ModelConfig(str(models.checkpoint(family)), tokenizer=str(models.tokenizer(family)))
    bundle, group = resolve_bundle(config), GroupConfig(device=DeviceConfig(num_threads=1))
    with contextlib.closing(EmbeddedBackend(bundle, group)) as backend:
        layer = RequestLayer(bundle, RequestConfig(), backend, RecordingObserver())
        with watched(layer) as site, grpc.insecure_channel(site.address) as site.channel:
            yield site


@fuzz(examples=40)
@given(data=st.data())
def test_any_body_that_pools_is_served_or_refused_by_the_name_of_a_field(pooler, data):
    path, required, optional = data.draw(st.sampled_from(POOLING_BODIES))
    document = data.draw(spoiled(required, POOLED | optional))
    reply = pooler.ask(path, json.dumps(document).encode())
    check_served_or_refused_by_name(reply, {*document, "model"})


@fuzz(examples=15)
@given(data=st.data(), task=st.sampled_from(["embed", "score"]))
def test_a_damaged_message_that_pools_is_served_or_refused(pooler, data, task):
    inputs = ["Hi", (5, 6)] if task == "embed" else [TextPair("Hi", "Ho")]
    request = PoolingRequest("r", task, inputs, truncate_prompt_tokens=4, instruction="Find: ")
    sent = data.draw(damaged(encode_pooling(request).SerializeToString()))
    call = pooler.channel.unary_stream("/lockstep.v1.Inference/Pool")(sent, timeout=PATIENCE_S)
    with contextlib.suppress(grpc.RpcError):
        list(call)
    assert call.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), call.details()
