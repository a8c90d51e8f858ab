"""What the three chat APIs have in common, through the official SDKs."""

import asyncio
import contextlib
import itertools
import json
import random

import anthropic
import grpc
import openai
import pytest

from lockstep.cluster.apis.core import runner
from lockstep.cluster.apis.formats import FORMATS
from lockstep.protos import inference_pb2 as pb
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import GenerationError, QueueFullError
from lockstep.protos.inference_pb2_grpc import InferenceStub
from lockstep.protos.text.requests import (
    ChoiceDelta,
    PromptEcho,
    RequestDelta,
    ToolCallDelta,
    Usage,
)
from tests.support.agents import (
    AGENTS,
    WEATHER,
    MessagesAgent,
    ResponsesAgent,
    written_call,
)
from tests.support.doors import HELLO, read_reply

PARIS, ROME = written_call("weather", city="Paris"), written_call("weather", city="Róma")
# Only a chat completion needs this to split off its reasoning.
SPLITTING = RequestConfig(reasoning_parser="auto")
# Each of these ends a line or an event for some reader.
BREAKERS = '\n\nevent: error\ndata: {"error": 1}\r\n\r\ndata: [DONE]\n\n\x00\x1c\x85\u2028\u2029"\\'
SCRIPTS = {
    "text": ("Hello café 😀", "", "Hello café 😀", []),
    "nothing": ("", "", "", []),
    "thought": ("<think>Hm.</think>Yes", "Hm.", "Yes", []),
    "only a thought": ("<think>Hm.</think>", "Hm.", "", []),
    "calls": (f"<think>Ask.</think>Wait.{PARIS}{ROME}", "Ask.", "Wait.", ["Paris", "Róma"]),
    "text around calls": (f"One{PARIS}two{ROME}three", "", "Onetwothree", ["Paris", "Róma"]),
    "framing": (
        f"<think>a{BREAKERS}</think>b{BREAKERS}{written_call('weather', city=BREAKERS)}",
        *(f"a{BREAKERS}", f"b{BREAKERS}", [BREAKERS]),
    ),
}
BODIES = {
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": WEATHER}],
    },
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **WEATHER}]},
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 999,
        "tools": [{"name": "weather", "input_schema": {}}],
    },
}
NEW_PATHS = ["/v1/responses", "/v1/messages"]


@pytest.mark.parametrize("pace", [1, 7])
def test_each_api_gives_the_same_reply_and_then_the_same_next_prompt(model, pace):
    site = model(pace=pace, config=SPLITTING)
    agents = [kind(site.url, "scripted") for kind in AGENTS]
    for script, thought, text, cities in SCRIPTS.values():
        site.backend.script, replies, prompts = script, [], []
        for agent, stream in itertools.product(agents, (False, True)):
            agent.history.clear()
            replies.append(agent.say("Hi").turn(stream))
            (agent.answer_calls("Sunny") if cities else agent.say("And?")).turn(limit=1)
            prompts.append(site.prompt())
        calls = [("weather", {"city": city}) for city in cities]
        assert (replies[0].thought, replies[0].text, replies[0].calls) == (thought, text, calls)
        assert replies == [replies[0]] * 6 and prompts == [prompts[0]] * 6


@pytest.mark.parametrize("kind", AGENTS)
def test_a_next_prompt_goes_on_from_all_that_was_sent_and_generated(model, kind):
    site, script = model(pace=9, config=SPLITTING), f"<think>\nAsk.\n</think>\n\nWait.{PARIS}{ROME}"
    site.backend.script, agent = script, kind(site.url, "scripted").say("Hi")
    agent.turn(stream=True)
    first = site.prompt()
    agent.answer_calls("Sunny").say("Be kind.", role="system").turn()
    assert site.prompt().startswith(first + script) and "Be kind." in site.prompt()
    assert "billing" not in first


@pytest.mark.parametrize("kind", AGENTS)
def test_usage_is_what_the_counters_got(model, kind):
    site = model(f"<think>Hm.</think>{PARIS}")
    site.backend.cached_tokens = 16
    for stream in (False, True):
        said = kind(site.url, "scripted").say("Hi").turn(stream, priority=5, seed=9)
        usage = site.observer.records[-1].usage
        assert (said.prompt_tokens, said.output_tokens) == (
            usage.prompt_tokens,
            usage.completion_tokens,
        )
        assert (said.cached_tokens, site.last().priority, site.last().task.seed) == (16, 5, 9)


@pytest.mark.parametrize("path", BODIES)
def test_no_reader_finds_a_line_end_inside_an_event(model, path):
    site = model(SCRIPTS["framing"][0])
    with contextlib.closing(site.send(path, BODIES[path] | {"stream": True})) as connection:
        text = connection.getresponse().read().decode()
    assert text.splitlines() == text.split("\n")[:-1]
    assert all(line.startswith(("event: ", "data: {")) for line in text.splitlines()[:-2] if line)


def test_a_call_that_is_cut_short_is_never_closed_and_is_in_no_whole_reply(model):
    site = model(f"Wait.{PARIS}")
    limit = {"max_tokens": site.chat().body["usage"]["completion_tokens"] - 17}
    response, message = (site.ask(path, BODIES[path] | limit).body for path in NEW_PATHS)
    assert [part["type"] for part in response["output"] + message["content"]] == ["message", "text"]
    events = [site.ask(path, BODIES[path] | limit | {"stream": True}).body for path in NEW_PATHS]
    kinds = [event["type"] for event in itertools.chain(*events)]
    assert kinds.count("response.output_item.added") == kinds.count("content_block_start") == 2
    assert kinds.count("response.output_item.done") == kinds.count("content_block_stop") == 1
    assert len(events[0][-1]["response"]["output"]) == 1


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        pytest.param("hermes", PARIS, marks=pytest.mark.slow),
        pytest.param(
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n"
            "<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
            marks=pytest.mark.slow,
        ),
        ("pythonic", '[weather(city="Paris", far=True)]'),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_wherever_a_reply_is_cut_a_stream_closes_just_the_calls_of_the_whole_reply(
    model, parser, call
):
    site = model(call, config=RequestConfig(tool_call_parser=parser, enable_auto_tool_choice=True))

    def ask(**fields):
        return site.ask("/v1/responses", BODIES["/v1/responses"] | fields).body

    def calls(items):
        return [item["arguments"] for item in items if item["type"] == "function_call"]

    for limit in range(1, ask()["usage"]["output_tokens"] + 1):
        whole, events = ask(max_output_tokens=limit), ask(max_output_tokens=limit, stream=True)
        closed = [event["item"] for event in events if event["type"].endswith("item.done")]
        assert calls(closed) == calls(whole["output"]) == calls(events[-1]["response"]["output"])
        opened = [event["output_index"] for event in events if event["type"].endswith("item.added")]
        assert opened == list(range(len(opened)))
    assert len(calls(closed)) == 1


@pytest.mark.parametrize("path", NEW_PATHS)
def test_text_that_comes_with_the_cut_does_not_close_the_call(path):
    writer = FORMATS[path].parse({}, BODIES[path] | {"stream": True}).writer(None, "id", "model")
    prompt = PromptEcho("", [1], None, 0)
    asyncio.run(writer.begin(0, prompt))
    begun = ChoiceDelta(0, tool_calls=[ToolCallDelta(0, "c", "weather", '{"city": ')])
    sent = writer.events(0, RequestDelta("id", [begun], prompt))
    sent += writer.events(0, RequestDelta("id", [ChoiceDelta(0, "Tr", finish_reason="length")]))
    sent += writer.last_events(Usage(1, 9, 0))
    events = [json.loads(line[6:]) for line in sent.splitlines() if line.startswith(b"data: ")]
    closed = [e for e in events if e["type"].endswith(("item.done", "block_stop"))]
    assert [event.get("index", event.get("output_index")) for event in closed] == [1]


@pytest.mark.parametrize(
    ("path", "last"), [("/v1/responses", "response.incomplete"), ("/v1/messages", "message_stop")]
)
def test_an_aborted_stream_ends_in_order(model, path, last):
    site = model()
    site.hold()
    body = BODIES[path] | {"stream": True, "request_id": "mine"}
    with contextlib.closing(site.send(path, body)) as connection:
        response = connection.getresponse()
        assert site.run(site.layer.abort("mine"))
        events = read_reply(response).body
    assert events[0]["type"] in ("response.created", "message_start") and events[-1]["type"] == last


def test_a_failure_has_each_apis_own_shape_before_and_during_a_stream(model):
    site = model([40, 41, GenerationError("broken")])
    client = ResponsesAgent(site.url, "scripted").client
    for tokens in (site.backend.script, [GenerationError("broken")]):
        site.backend.script = tokens
        first, *_, last = client.responses.create(input="Hi", stream=True)
        assert (first.type, last.type) == ("response.created", "response.failed")
        assert (last.response.error.code, last.response.error.message) == ("server_error", "broken")
        with pytest.raises(anthropic.APIStatusError, match=r"broken.*api_error"):
            MessagesAgent(site.url, "scripted").say("Hi").turn(stream=True)
    site.backend.refusal = QueueFullError("full")
    with pytest.raises(openai.RateLimitError):
        client.responses.create(input="Hi", stream=True)
    with pytest.raises(anthropic.RateLimitError) as raised:
        MessagesAgent(site.url, "scripted").say("Hi").turn()
    assert anthropic.types.ErrorResponse(**raised.value.body).error.type == "rate_limit_error"


@pytest.mark.parametrize(
    ("path", "pulse"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")]
)
def test_a_stream_that_waits_for_its_first_token_shows_signs_of_life(
    model, monkeypatch, path, pulse
):
    monkeypatch.setattr(runner, "PULSE_S", 0.001)
    site = model()
    site.hold()
    with contextlib.closing(site.send(path, BODIES[path] | {"stream": True})) as connection:
        response, heard = connection.getresponse(), b""
        while heard.count(f"event: {pulse}\n".encode()) < 2:
            heard += response.readline()
        site.release()
        rest = response.read()
        response.read = lambda: heard + rest
        events = read_reply(response).body
    assert events[-1]["type"] in ("response.completed", "message_stop")
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))


def test_the_key_is_taken_from_either_header_at_both_doors(model):
    site = model(api_key="right")
    for kind in AGENTS:
        assert kind(site.url, "scripted", api_key="right").say("Hi").turn().text == "Hello there"
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            kind(site.url, "scripted", api_key="wrong").say("Hi").turn()
    assert (
        site.ask("/v1/models", None, {"X-Api-Key": "right", "Authorization": "Bearer x"}).status
        == 200
    )
    assert site.ask("/v1/messages/count_tokens", {}).body["error"]["type"] == "authentication_error"
    with grpc.insecure_channel(site.address) as channel:
        tokenize, request = InferenceStub(channel).Tokenize, pb.TokenizeRequest(prompt="Hi")
        assert tokenize(request, metadata=[("x-api-key", "right")]).token_ids
        with pytest.raises(grpc.RpcError, match="wrong"):
            tokenize(request, metadata=[("x-api-key", "other")])


SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}}
TEXT = {"type": "text", "text": "a"}
FULL_BODIES = {
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [TEXT], "encrypted_content": "lockstep1:YQ=="},
            {
                "type": "function_call",
                "call_id": "c",
                "namespace": "n",
                "name": "f",
                "arguments": "{}",
            },
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
            {"type": "tool_search_call", "execution": "client", "call_id": "s", "arguments": {}},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **WEATHER}]},
            {"type": "web_search"},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "g"}, {"type": "namespace", "name": "n"}],
        },
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "metadata": {"a": "b"},
        "max_output_tokens": 2,
        "top_logprobs": 1,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "lockstep1:YQ=="},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}],
            },
            {
                "role": "system",
                "content": [
                    {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}
                ],
                "clear_at": "never",
            },
        ],
        "tools": [
            {"name": "f", "input_schema": SCHEMA, "input_examples": [{}]},
            {"type": "web_search_20250305"},
        ],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stop_sequences": ["z"],
        "max_tokens": 2,
    },
}
ABSENT = object()
ODD_VALUES = [ABSENT, None, True, -1, 1e300, "", "x", [], [[]], [{}], {}, {"type": []}]


def places(value, path=()):
    members = enumerate(value) if isinstance(value, list) else value.items()
    for key, member in members:
        yield (*path, key)
        if isinstance(member, dict | list):
            yield from places(member, (*path, key))


@pytest.mark.parametrize("path", FULL_BODIES)
def test_a_body_with_any_value_spoiled_is_served_or_refused_with_a_path(model, path, errors_logged):
    site, rng = model(pace=9), random.Random(0)
    assert site.ask(path, FULL_BODIES[path]).status == 200
    for *parents, key in places(FULL_BODIES[path]):
        for value in rng.sample(ODD_VALUES, 3):
            holder = body = json.loads(json.dumps(FULL_BODIES[path]))
            for parent in parents:
                holder = holder[parent]
            holder.pop(key) if value is ABSENT else holder.__setitem__(key, value)
            status, _, reply = site.ask(path, body)
            assert status in (200, 400), json.dumps(body)
            if status == 400:
                error = reply["error"]
                assert error["param"].startswith(((*parents, key)[0], "tool_choice")), (error, body)
                assert error["message"].startswith(error["param"]), error
    assert not errors_logged()
