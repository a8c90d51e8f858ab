"""What is particular to the Messages API."""

import itertools
import json
import re

import anthropic
import pytest

from lockstep.cluster.apis.messages import body as messages_body
from lockstep.cluster.requests.prompts.templates import PLAIN_TEMPLATE_STOP
from tests.support.agents import MessagesAgent, written_call
from tests.support.backends import scripted_bundle
from tests.support.doors import HELLO

TOOL = {"name": "weather", "input_schema": {"type": "object"}}
ASKED = {"model": "scripted", "max_tokens": 500, "messages": HELLO}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
NOTICE = "X-Lockstep-Notice"


def messages(site):
    return MessagesAgent(site.url, "scripted").client.messages


def both_ways(site, **fields):
    """The whole reply, having checked that a stream adds up to the same."""
    api, body = messages(site), ASKED | fields
    with api.stream(**body) as stream:
        replies = [stream.get_final_message(), api.create(**body)]
    streamed, whole = (
        re.sub(r"(msg|call)_\w+", "", each.model_dump_json(exclude_none=True, warnings=False))
        for each in replies
    )
    assert json.loads(streamed) == json.loads(whole)
    return replies[1]


def test_a_streams_blocks_come_one_after_another(model):
    site = model(f"<think>Hm.</think>Wait.{written_call('weather', city='Paris')}")
    events = list(messages(site).create(**ASKED, tools=[TOOL], stream=True))
    names = (e.delta.type if e.type == "content_block_delta" else e.type for e in events)
    block = "content_block_start {} content_block_stop".format
    assert " ".join(name for name, _ in itertools.groupby(names)) == (
        f"message_start {block('thinking_delta signature_delta')} {block('text_delta')} "
        f"{block('input_json_delta')} message_delta message_stop"
    )
    assert [e.index for e in events if e.type == "content_block_start"] == [0, 1, 2]
    reply = both_ways(site, tools=[TOOL])
    assert reply.stop_reason == "tool_use" and reply.system_fingerprint == "fp_scripted"
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens


def test_each_ending_has_its_stop_reason(model):
    site = model("Hello there, the quick brown fox " * 3, context=200)
    assert both_ways(site).stop_reason == "end_turn"
    assert both_ways(site, max_tokens=2).stop_reason == "max_tokens"
    stopped = both_ways(site, stop_sequences=["never", "the quick"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "the quick")
    assert stopped.content[0].text == "Hello there, "
    site.backend.script *= 9
    assert both_ways(site).stop_reason == "model_context_window_exceeded"


def test_only_the_clients_own_stop_sequences_are_reported(serve):
    site = serve(f"Yes{PLAIN_TEMPLATE_STOP} more", bundle=scripted_bundle(chat_template=None))
    reply = both_ways(site, stop_sequences=["never"])
    assert reply.content[0].text == "Yes"
    assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)


def test_the_sdk_finds_the_requests_id(model):
    api = messages(model())
    assert api.create(**ASKED, extra_body={"request_id": "mine"})._request_id == "mine"
    with pytest.raises(anthropic.BadRequestError) as raised:
        api.create(**ASKED | {"messages": []})
    assert raised.value.request_id


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": "raw\nline"}', {"a": "raw\nline"}),
        ('{"a": 123456789012345678901234567890}', {"a": 123456789012345678901234567890}),
        *(
            (text, {"arguments": text})
            for text in ('{"a": nope}', '{"a": NaN}', '{"a": "\\ud800"}')
        ),
        (deep := '{"a": ' + "[" * 60 + "]" * 60 + "}", {"arguments": deep}),
    ],
)
def test_whatever_a_model_writes_as_arguments_is_an_object_that_can_come_back(
    model, arguments, expected
):
    site = model(
        f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>', pace=3
    )
    (call,) = both_ways(site, tools=[TOOL]).content
    assert call.input == expected
    messages(site).create(
        **ASKED | {"messages": [*HELLO, {"role": "assistant", "content": [call]}]}
    )


def test_thinking_sets_the_switch_and_the_budget_and_may_be_hidden(model):
    site = model("<think>Hm é.</think>Yes")
    thought, text = both_ways(site, thinking={"type": "adaptive", "display": "omitted"}).content
    assert thought.thinking == ""
    turns = [*HELLO, {"role": "assistant", "content": [thought, text]}, *HELLO]
    messages(site).create(**ASKED | {"messages": turns}, thinking={"type": "disabled"})
    assert "<think>Hm é.</think>Yes" in site.prompt() and site.prompt().endswith("<think></think>")
    messages(site).create(
        **ASKED, thinking={"type": "enabled", "budget_tokens": 7}, extra_body={"seed": 1}
    )
    budgeted = site.last().task
    adaptive = {"thinking": {"type": "adaptive", "budget_tokens": 7}, "seed": 1}
    assert site.ask("/v1/messages", ASKED | adaptive).status == 200 and site.last().task == budgeted
    site.chat(max_tokens=500, seed=1, thinking_token_budget=7)
    assert site.last().task == budgeted
    site.chat(max_tokens=500, seed=1)
    assert site.last().task != budgeted


def test_a_last_message_of_the_assistants_is_continued(model):
    site = model(" there")
    reply = both_ways(site, messages=[*HELLO, {"role": "assistant", "content": "Hello"}])
    assert site.prompt().endswith("assistant\nHello") and reply.content[0].text == " there"
    both_ways(site, messages=[*HELLO, {"role": "assistant", "content": []}])
    assert site.prompt().count("assistant") == 1


def test_every_block_that_has_text_reaches_the_model_in_order(model):
    site = model()
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Doc"}}
    found = {"type": "search_result", "title": "F", "source": "U", "content": [{"text": "Hit"}]}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "is_error": True,
        "content": [found, {"type": "document", "source": {"type": "content", "content": [IMAGE]}}],
    }
    turns = [
        {"role": "user", "content": [document, result]},
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "system", "content": "Gone", "clear_at": "next_user_message"},
        *HELLO,
        {"role": "system", "content": "Here", "clear_at": "next_user_message"},
    ]
    headers = site.ask("/v1/messages", ASKED | {"messages": turns}).headers
    assert site.prompt().replace("<|im_start|>", "").split("<|im_end|>\n")[:-1] == [
        "tool\nError: F\nU\nHit\n[image left out: the model reads only text]",
        *("user\nT\nDoc", "user\nHello", "system\nHere"),
    ]
    assert "'image' was left out" in headers[NOTICE]


def test_tools_that_are_loaded_later_leave_the_head_of_the_prompt_as_it_was(model):
    site, search = model(written_call("search")), TOOL | {"name": "search"}
    deferred = TOOL | {"description": "Looks up", "defer_loading": True}
    (call,) = both_ways(site, tools=[search]).content
    before = site.prompt() + site.backend.script
    found = [{"type": "tool_reference", "tool_name": "weather"}] * 2
    defined = {"type": "tool_definition", "definition": deferred | {"name": "tides"}}
    changes = [
        {"type": "tool_addition", "tool": defined},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    turns = [
        *HELLO,
        {"role": "assistant", "content": [call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": found}],
        },
        {"role": "system", "content": changes},
    ]
    site.backend.script = written_call("weather") + written_call("tides")
    reply = both_ways(site, messages=turns, tools=[deferred, search])
    assert [block.name for block in reply.content] == ["weather", "tides"]
    assert site.prompt().startswith(before) and site.prompt().count("Looks up") == 2
    assert "search can no longer" in site.prompt()
    both_ways(site, tools=[{"type": "tool_search_tool_bm25", "name": "find"}, deferred])
    assert "Looks up" in site.prompt()  # no hosted search could find it


def test_count_tokens_counts_the_prompt_that_the_request_would_get(model):
    site, asked = (
        model(),
        {"system": "Be brief.", "tools": [TOOL], "thinking": {"type": "disabled"}},
    )
    count = messages(site).count_tokens(model="scripted", messages=HELLO, **asked).input_tokens
    assert not site.backend.submissions
    site.backend.cached_tokens = 16
    usage = messages(site).create(**ASKED, **asked).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - 16, 16)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages(site).count_tokens(model="other", messages=HELLO)


def test_output_config_and_tool_choice_constrain_the_reply(model):
    site = model()
    for fields in (
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
        {"tools": [TOOL], "tool_choice": {"type": "any"}},
        {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}},
        {"tools": [TOOL | {"strict": True}]},
    ):
        messages(site).create(**ASKED, **fields)
        assert site.last().task.grammar is not None
    site.backend.script = written_call("weather") * 2
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(both_ways(site, tools=[TOOL], tool_choice=one).content) == 1
    assert both_ways(site, tools=[TOOL], tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_what_has_no_effect_is_named(model):
    site = model()
    keep_all = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert NOTICE not in site.ask("/v1/messages", ASKED | {"context_management": keep_all}).headers
    theirs = [{"type": "thinking", "thinking": "", "signature": "x"}, {"type": "mcp_tool_listing"}]
    fields = {
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, TOOL | {"colour": 1}],
        "tool_choice": {"type": "tool", "name": "web_search"},
        "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
        "thinking": {"type": "adaptive", "display": "titles"},
        "messages": [*HELLO, {"role": "assistant", "content": theirs}, *HELLO],
    }
    status, headers, _ = site.ask("/v1/messages", ASKED | fields)
    for name in (
        *("'web_search_20250305'", "tools[].colour", "tool_choice", "context_management"),
        *("thinking.display", "signature", "'mcp_tool_listing'"),
    ):
        assert status == 200 and name in headers[NOTICE]


def test_a_bodys_notices_do_not_grow_with_its_blocks():
    blocks = [{"type": f"{number // 2}_tool_use"} for number in range(2000)]
    turns = [{"role": "assistant", "content": blocks}, *HELLO]
    notices = messages_body.parse({}, ASKED | {"messages": turns}).notices
    assert 0 < len(set(notices)) == len(notices) < 100


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "c", "name": "f", "input": "x"}],
                    }
                ]
            },
            "messages[0].content[0].input",
        ),
        ({"system": [{"type": "text"}]}, "system[0].text"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config.format",
        ),
        ({"temperature": -1}, "temperature"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"tools": [TOOL | {"descripton": ""}]}, "tools[0].descripton"),
        ({"logprob_token_ids": [9]}, "logprob_token_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_path(model, fields, path):
    status, _, reply = model().ask("/v1/messages", ASKED | fields)
    error = anthropic.types.ErrorResponse(**reply).error
    assert (status, error.type, error.param) == (400, "invalid_request_error", path)
    assert error.message.startswith(path)


def test_a_prompt_that_does_not_fit_is_refused_in_the_words_that_make_claude_code_compact(model):
    api, long = messages(model(context=64)), [{"role": "user", "content": "word " * 99}]
    count = api.count_tokens(model="scripted", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 63"):
        api.create(**ASKED | {"messages": long})
