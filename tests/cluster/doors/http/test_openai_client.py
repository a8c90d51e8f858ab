"""The official client, unchanged, on every route."""

import json

import openai
import pytest

from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import GenerationError, QueueFullError, UnavailableError
from tests.support.call_templates import TEMPLATES
from tests.support.doors import HELLO

# The client calls its own `completions` route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
HERMES = RequestConfig(tool_call_parser="hermes", enable_auto_tool_choice=True)


def connect(site, kind=openai.OpenAI):
    # Strict validation holds every reply to the client's own types.
    return kind(
        base_url=f"{site.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )


def lenient(site, kind=openai.OpenAI):
    """The client's types have no null `finish_reason` or logprob, which OpenAI itself sends."""
    return kind(base_url=f"{site.url}/v1", api_key="none", max_retries=0)


def hermes_call(city):
    return f"<tool_call>{json.dumps({'name': 'weather', 'arguments': {'city': city}})}</tool_call>"


def test_models(serve):
    client = connect(serve(requests=RequestConfig(served_model_names=("org/a", "b"))))
    assert [model.id for model in client.models.list()] == ["org/a", "b"]
    assert client.models.retrieve("org/a").max_model_len == 2048
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("c")
    assert client.completions.create(model="b", prompt="Hi").model == "org/a"


def test_completion(site):
    site.backend.cached_tokens = 1
    reply = connect(site).completions.create(model="scripted", prompt="Hi", user="someone")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello there", "stop")
    assert reply.usage.prompt_tokens == site.observer.prompt_tokens
    assert reply.usage.completion_tokens == site.observer.generated_tokens
    assert reply.usage.prompt_tokens_details.cached_tokens == 1
    assert reply.id == f"cmpl-{reply._request_id}"


def test_streamed_completion(site):
    *chunks, last = lenient(site).completions.create(
        model="scripted", prompt="Hi", stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello there"
    assert [c.choices[0].finish_reason for c in chunks if c.choices[0].finish_reason] == ["stop"]
    assert last.choices == []
    assert last.usage.completion_tokens == site.observer.generated_tokens


def test_chat(site):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = connect(site).chat.completions.create(
        model="scripted", messages=parts, logprobs=True, top_logprobs=2, max_completion_tokens=50
    )
    choice = reply.choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello there")
    assert all(len(token.top_logprobs) == 2 for token in choice.logprobs.content)
    assert site.backend.submissions[0].task.max_tokens == 50


def test_streamed_chat_through_the_accumulating_helper(site):
    with connect(site).chat.completions.stream(
        model="scripted", messages=HELLO, n=2, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    assert [(c.message.role, c.message.content, c.finish_reason) for c in reply.choices] == [
        ("assistant", "Hello there", "stop")
    ] * 2
    assert reply.usage.completion_tokens == site.observer.generated_tokens


async def test_every_route_with_the_async_client(site):
    async with lenient(site, openai.AsyncOpenAI) as client:
        assert [model.id async for model in client.models.list()] == ["scripted"]
        text = {"model": "scripted", "prompt": "Hi"}
        chat = {"model": "scripted", "messages": HELLO}
        assert (await client.completions.create(**text)).choices[0].text == "Hello there"
        chunks = await client.completions.create(**text, stream=True)
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == "Hello there"
        reply = await client.chat.completions.create(**chat)
        assert reply.choices[0].message.content == "Hello there"
        chunks = await client.chat.completions.create(**chat, stream=True)
        assert "".join([c.choices[0].delta.content async for c in chunks]) == "Hello there"


@pytest.mark.parametrize("streamed", [False, True])
def test_tool_calls_arrive_intact_and_can_be_sent_back(serve, streamed):
    cities = ["Paris", "a </tool_call> b"]
    site = serve("".join(map(hermes_call, cities)), requests=HERMES)
    completions = connect(site).chat.completions
    request = {"model": "scripted", "messages": HELLO, "tools": [WEATHER]}
    if streamed:
        with completions.stream(**request) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        choice = completions.create(**request).choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    assert [json.loads(call.function.arguments)["city"] for call in calls] == cities
    assert len({call.id for call in calls}) == 2

    site.backend.script = "Sunny"
    turn = {"role": "assistant", "tool_calls": [call.model_dump() for call in calls]}
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "20 degrees"}
    reply = completions.create(**{**request, "messages": [*HELLO, turn, result]})
    assert reply.choices[0].message.content == "Sunny"


def test_a_named_tool_is_called(serve):
    site = serve('{"city": "Paris"}')
    named = {"type": "function", "function": {"name": "weather"}}
    reply = connect(site).chat.completions.create(
        model="scripted", messages=HELLO, tools=[WEATHER], tool_choice=named
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Paris"}')


def test_a_custom_tool_and_a_thinking_budget(serve):
    call = '<tool_call><function=run><parameter=input>\nls "a"\n</parameter></function></tool_call>'
    config = RequestConfig(chat_template=TEMPLATES["qwen3.5"].source, reasoning_parser="auto")
    site, tools = (
        serve(f"Hm</think>{call}", requests=config),
        [{"type": "custom", "custom": {"name": "run"}}],
    )
    create = connect(site).chat.completions.create
    reply = create(model="scripted", messages=HELLO, tools=tools, reasoning_effort="low")
    task = site.backend.submissions[-1].task
    assert 1000 < task.thought_tokens < 1024 < task.thought_tokens + len(task.thought_closings[0])
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    [made] = (message := reply.choices[0].message).tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "run", 'ls "a"')
    result = {"role": "tool", "tool_call_id": made.id, "content": "a"}
    body = {"messages": [*HELLO, message.model_dump(), result], "tools": tools}
    events = site.chat(**body, stream=True, thinking_token_budget=5).body
    assert site.backend.submissions[-1].task.thought_tokens == 4
    deltas = [event["choices"][0]["delta"] for event in events]
    pieces = [piece["custom"]["input"] for d in deltas for piece in d.get("tool_calls", ())]
    assert "".join(pieces) == 'ls "a"'


def test_reasoning_has_both_its_names(serve):
    site = serve("<think>Hmm</think>Hello", requests=RequestConfig(reasoning_parser="qwen3"))
    create = connect(site).chat.completions.create
    message = create(model="scripted", messages=HELLO).choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("Hmm", "Hmm")
    assert message.content == "Hello"
    chunks = create(model="scripted", messages=HELLO, stream=True)
    assert "".join(getattr(c.choices[0].delta, "reasoning", "") for c in chunks) == "Hmm"
    hidden = create(model="scripted", messages=HELLO, extra_body={"include_reasoning": False})
    assert hidden.choices[0].message.reasoning is None
    site.backend.script = "No thought"
    message = create(model="scripted", messages=HELLO).choices[0].message
    assert (message.reasoning, message.reasoning_content) == (None, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("refusal", "options", "expected"),
    [
        (None, {"temperature": -1}, openai.BadRequestError),
        (None, {"model": "other"}, openai.NotFoundError),
        (QueueFullError("full"), {}, openai.RateLimitError),
        (UnavailableError("no group"), {}, openai.InternalServerError),
    ],
)
def test_refusals_are_the_clients_own_errors(site, stream, refusal, options, expected):
    site.backend.refusal = refusal
    with pytest.raises(expected) as caught:
        lenient(site).chat.completions.create(
            **{"model": "scripted", "messages": HELLO, "stream": stream, **options}
        )
    assert ("retry-after" in caught.value.response.headers) == (refusal is not None)
    assert caught.value.param == ("temperature" if "temperature" in options else None)


def test_a_failure_in_mid_stream_raises_after_the_text_so_far(serve):
    site = serve([40, 41, GenerationError("the logits are not finite")])
    texts = []
    with pytest.raises(openai.APIError, match="not finite"):
        for chunk in lenient(site).completions.create(model="scripted", prompt="Hi", stream=True):
            texts.append(chunk.choices[0].text)
    assert len("".join(texts)) == 2
