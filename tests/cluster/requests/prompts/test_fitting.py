"""Whatever a template's habits, each message is in the prompt or is named in a notice."""

import json
import random
import re

import pytest

from lockstep import AsyncClient, Request, SamplingParams
from lockstep.client import Client
from lockstep.cluster.requests.prompts import templates
from lockstep.cluster.requests.prompts.encoder import PromptEncoder
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.notices import RequestWarning
from lockstep.protos.text.requests import ChatPrompt
from tests.support.backends import scripted_bundle, scripted_layer
from tests.support.doors import serving

BUNDLE = scripted_bundle()
VOCABULARY = Vocabulary(BUNDLE.tokenizer)
TOOLS = [{"type": "function", "function": {"name": "f"}}]
LONG_ID = "call_" + "0123456789abcdef01234567"


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def calls(body):
    return "{% for c in m.tool_calls %}(" + body + "){% endfor %}"


ROLE, TEXT = "<{{ m.role }}>", "<{{ m.role }}>{{ m.content }}"
CALLS = calls("{{ c.function.arguments | tojson }}")
LOOP = (
    "{% for p in m['content'] | selectattr('type', 'equalto', 'text') %}{{ p.text }};{% endfor %}"
)

# Each has one habit of some publisher's template.
OPEN = each(TEXT + CALLS)
LOOPS_OVER_PARTS = each(ROLE + LOOP + CALLS)
FIRST_PART = each(ROLE + "{{ m.content[0]['text'] }}" + CALLS)
USER_PARTS = each(
    ROLE + "{% if m.role == 'user' %}" + LOOP + "{% else %}{{ '' + m.content }}{% endif %}" + CALLS
)
ONE_SYSTEM = each(refuse("m.role == 'system' and not loop.first") + TEXT + CALLS)
SKIPS_LATER_SYSTEM = each(
    "{% if m.role != 'system' or loop.first %}" + TEXT + CALLS + "{% endif %}"
)
LAST_SYSTEM_WINS = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
)
LAST_SYSTEM_WINS += each("{% if m.role != 'system' %}" + TEXT + CALLS + "{% endif %}")
SYSTEMS_FIRST = each("{{ m.content if m.role == 'system' }}")
SYSTEMS_FIRST += each("{% if m.role != 'system' %}" + TEXT + CALLS + "{% endif %}")
TWO_ROLES = each("{% if m.role in ('user', 'assistant') %}" + TEXT + "{% endif %}")
ALTERNATES = each(refuse("m.role != loop.cycle('user', 'assistant')") + TEXT)
NINE_CHARACTER_IDS = each(
    TEXT
    + calls(refuse("c.id | length != 9") + "{{ c.id }} {{ c.function.arguments | tojson }}")
    + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
    + "{{ m.tool_call_id }}"
)
ONE_CALL = each(refuse("m.tool_calls | length > 1") + TEXT + CALLS)
FIRST_CALL = each(TEXT + "{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}")
ARGUMENT_ITEMS = each(TEXT + calls("{{ c.function.arguments | items | map('join', '=') | join }}"))
ARGUMENT_TEXT = each(TEXT + calls("{{ '' + c.function.arguments }}"))
NULL_CONTENT = each(
    ROLE + "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
)
CALLS_OR_TEXT = each(
    ROLE + "{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
)
NAMED_RESULTS = each(TEXT + CALLS + "{{ ' from ' + m.name if m.role == 'tool' }}")
THINKS = each(ROLE + "{{ '[' + m.reasoning_content + ']' if m.reasoning_content }}{{ m.content }}")
ONE_PREFACE = each(refuse("m.thinking and m.content and m.tool_calls") + TEXT + CALLS)
HABITS = [
    *(OPEN, LOOPS_OVER_PARTS, FIRST_PART, USER_PARTS, ONE_SYSTEM, SKIPS_LATER_SYSTEM),
    *(LAST_SYSTEM_WINS, TWO_ROLES, ALTERNATES, NINE_CHARACTER_IDS, ONE_CALL, FIRST_CALL),
    *(ARGUMENT_ITEMS, ARGUMENT_TEXT, NULL_CONTENT, CALLS_OR_TEXT, NAMED_RESULTS, ONE_PREFACE),
    SYSTEMS_FIRST,
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def calling(*arguments, content=None, ids=(LONG_ID, LONG_ID + "b"), **fields):
    made = [
        {"id": call_id, "type": "function", "function": {"name": "f", "arguments": each}}
        for call_id, each in zip(ids, arguments, strict=False)
    ]
    return say("assistant", content, tool_calls=made, **fields)


def result(content, call_id=LONG_ID):
    return say("tool", content, tool_call_id=call_id)


def encoder(source, **config):
    return PromptEncoder(BUNDLE, RequestConfig(chat_template=source, **config), VOCABULARY)


def encode(source, messages, **options):
    return encoder(source).encode(ChatPrompt(messages, **options), None)


USER, SYSTEM, DEVELOPER = say("user", "U"), say("system", "S"), say("developer", "D")
ANSWER = say("assistant", "A")
THOUGHT = {"type": "thinking", "thinking": "T", "signature": "x"}


@pytest.mark.parametrize(
    ("source", "messages", "prompt"),
    [
        (LOOPS_OVER_PARTS, [SYSTEM, USER], "<system>S;<user>U;"),
        (LOOPS_OVER_PARTS, [say("user", parts("a", "b"))], "<user>a;b;"),
        (FIRST_PART, [say("user", parts("a", "b"))], "<user>a\nb"),
        (USER_PARTS, [SYSTEM, USER, ANSWER], "<system>S<user>U;<assistant>A"),
        (ONE_SYSTEM, [SYSTEM, DEVELOPER, USER], "<system>S\n\nD<user>U"),
        (SKIPS_LATER_SYSTEM, [SYSTEM, SYSTEM, USER], "<system>S\n\nS<user>U"),
        (LAST_SYSTEM_WINS, [DEVELOPER, SYSTEM, USER], "D\n\nS<user>U"),
        ("{# developer #}" + ONE_SYSTEM, [SYSTEM, DEVELOPER], "<system>S<developer>D"),
        (OPEN, [SYSTEM, DEVELOPER, USER, USER], "<system>S<system>D<user>U<user>U"),
        (ALTERNATES, [USER, USER, ANSWER, ANSWER], "<user>U\n\nU<assistant>A\n\nA"),
        (OPEN, [say("narrator", "N")], "<narrator>N"),
        (OPEN, [say("user", parts("a", "b", kind="input_text"))], "<user>a\nb"),
        (OPEN, [say("assistant", parts("a", kind="output_text"))], "<assistant>a"),
        (OPEN, [say("assistant", None, refusal="No")], "<assistant>No"),
        (OPEN, [say("assistant", [THOUGHT, *parts("A")])], "<assistant>T\nA"),
        (THINKS, [say("assistant", [THOUGHT, *parts("A")])], "<assistant>[T]A"),
        (THINKS, [say("assistant", [{**THOUGHT, "thinking": parts("T")}])], "<assistant>[T]"),
        (THINKS, [say("assistant", [{"type": "reasoning", "reasoning": "T"}])], "<assistant>[T]"),
        (THINKS, [say("assistant", [{"type": "redacted_thinking"}, "A"])], "<assistant>A"),
        (OPEN, [calling('{"city')], '<assistant>("{\\"city")'),
        (OPEN, [calling('{"a": NaN}')], '<assistant>("{\\"a\\": NaN}")'),
        (OPEN, [calling("[" * 99)], '<assistant>("' + "[" * 99 + '")'),
        (OPEN, [calling('}"', '{"a":"]"}')], '<assistant>("}\\"")({"a": "]"})'),
        (ARGUMENT_ITEMS, [calling('{"city', "5")], '<assistant>(arguments={"city)(arguments=5)'),
        (ARGUMENT_TEXT, [calling('{"a":"é"}', '{"b')], '<assistant>({"a": "é"})({"b)'),
        (NULL_CONTENT, [calling("{}")], "<assistant>({})"),
        (NAMED_RESULTS, [calling("{}"), result("R")], "<assistant>({})<tool>R from f"),
        (ONE_PREFACE, [calling("", content="A", reasoning="T")], "<assistant>T\n\nA({})"),
        (OPEN, [say("assistant", None, function_call={"name": "f"})], "<assistant>({})"),
        (
            ONE_CALL,
            [calling("1", "2"), result("R2", LONG_ID + "b"), result("R1")],
            "<assistant>(1)<tool>R1<assistant>(2)<tool>R2",
        ),
    ],
)
def test_what_a_template_can_show_it_shows_with_no_notice(source, messages, prompt):
    encoded = encode(source, messages)
    assert (encoded.text, encoded.notices) == (prompt, ())


@pytest.mark.parametrize(
    ("source", "messages", "prompt", "notices"),
    [
        (TWO_ROLES, [SYSTEM, USER], "<user>S\n\nU", ["for system messages"]),
        (ALTERNATES, [SYSTEM, DEVELOPER, USER], "<user>S\n\nD\n\nU", ["for system messages"]),
        (ONE_SYSTEM, [SYSTEM, USER, SYSTEM], "<system>S<user>U<user>S", ["later system"]),
        (SYSTEMS_FIRST, [SYSTEM, USER, SYSTEM], "S<user>U<user>S", ["later system"]),
        (TWO_ROLES, [say("narrator", "N")], "<user>narrator: N", ["other roles"]),
        (ALTERNATES, [ANSWER, USER], "<user> <assistant>A<user>U", ["blank"]),
        (
            TWO_ROLES,
            [calling('{"a": 1}'), result("R")],
            '<assistant>{"name": "f", "arguments": {"a": 1}}<user>Result of f: R',
            ["tool results", "tool calls"],
        ),
        (CALLS_OR_TEXT, [calling("", content="A")], "<assistant>({})", [r"messages\[0\].content"]),
        (
            each(calls("{{ c.function.name }}")),
            [calling('{"a": 1}')],
            "(f)",
            [r"messages\[0\].tool_calls\[0\]"],
        ),
        ("{{ messages[-1].content }}", [USER, ANSWER], "A", [r"prompt: messages\[0\].content$"]),
        ("x", [USER] * 20, "x", [r"messages\[7\].content and 12 more"]),
        (
            each("{{ m.content if m.content[0] != '#' }}"),
            [USER, say("user", "# aside")],
            "U",
            [r"prompt: messages\[1\].content$"],
        ),
    ],
)
def test_what_is_moved_or_left_out_is_named(source, messages, prompt, notices):
    encoded = encode(source, messages)
    assert encoded.text == prompt
    for pattern, notice in zip(notices, encoded.notices, strict=True):
        assert re.search(pattern, notice)


@pytest.mark.parametrize("source", HABITS, ids=range(len(HABITS)))
def test_a_later_system_message_leaves_the_prompt_before_it_as_it_was(source):
    before = [SYSTEM, USER, ANSWER]
    later = encode(source, [*before, say("system", "Later"), USER])
    assert later.text.startswith(encode(source, before).text) and "Later" in later.text


HEADER = "x-anthropic-billing-header: cc_version=2.1.328.a3f; cc_entrypoint=cli; cch=1b2c3;"


@pytest.mark.parametrize(
    "content",
    [
        parts(HEADER, "S"),
        parts("S", HEADER),
        f"{HEADER}\n\nS",
        f"{HEADER}S",
        f"{HEADER[:-1]}\r\nX-Anthropic-Other: any words\nS",
    ],
)
def test_a_billing_header_is_no_part_of_a_system_prompt(content):
    assert encode(OPEN, [say("system", content)]).text == "<system>S"


def test_what_only_resembles_a_billing_header_stays():
    messages = [say("system", f"x-axis: time\n{HEADER}"), say("user", HEADER)]
    assert encode(OPEN, messages).text == f"<system>x-axis: time\n{HEADER}<user>{HEADER}"


def random_conversation(rng):
    """Each text and each call's arguments hold a word of their own."""
    words = (f"word{number}x" for number in range(1000))
    messages = []
    for _ in range(rng.randint(1, 5)):
        role = rng.choice(["system", "developer", "narrator", "user", "user", "assistant", None])
        content = rng.choice([next(words), parts(next(words), next(words))])
        if role:
            messages.append(say(role, content))
            continue
        shapes = rng.choices(['{"a": "%s"}', '{"%s', '["%s"]'], k=rng.randint(1, 2))
        turn = calling(
            *(shape % next(words) for shape in shapes), reasoning=rng.choice([None, "T"])
        )
        messages += [turn, *(result(next(words), call["id"]) for call in turn["tool_calls"])]
    return messages


@pytest.mark.parametrize("source", HABITS, ids=range(len(HABITS)))
def test_every_word_of_any_conversation_is_in_the_prompt_once(source):
    rng, prompts = random.Random(0), encoder(source)
    for _ in range(60):
        messages = random_conversation(rng)
        encoded = prompts.encode(ChatPrompt(messages), None)
        said, shown = (re.findall(r"word\d+x", t) for t in (json.dumps(messages), encoded.text))
        assert sorted(shown) == sorted(said), messages
        assert "'type'" not in encoded.text
        assert not any("leaves" in notice for notice in encoded.notices)


@pytest.mark.parametrize("ids", [(LONG_ID, LONG_ID + "b"), ("1", "a1b2c3d4e"), (None, None)])
def test_short_ids_pair_calls_with_results_and_are_the_same_on_every_turn(ids):
    history = [USER, calling("1", "2", ids=ids), result("a", ids[0]), result("b", ids[1])]
    text = encode(NINE_CHARACTER_IDS, history).text
    found = re.fullmatch(r"<user>U<assistant>\((\w{9}) 1\)\((\w{9}) 2\)<tool>a\1<tool>b\2", text)
    assert found[1] != found[2]
    assert (found[2] == ids[1]) == (ids[1] == "a1b2c3d4e")
    assert encode(NINE_CHARACTER_IDS, [*history, ANSWER, USER]).text.startswith(text)
    assert str(ids[0] or "") in encode(each("{{ m.tool_call_id }}" + TEXT + CALLS), history).text


@pytest.mark.parametrize(
    ("variables", "prompt"),
    [
        ({}, "|"),
        ({"reasoning_effort": "none"}, "False|False"),
        ({"reasoning_effort": "low"}, "True|True"),
        ({"reasoning_effort": "none", "enable_thinking": True}, "True|True"),
        ({"reasoning_effort": "high", "thinking": False}, "False|False"),
    ],
)
def test_the_effort_sets_the_thinking_switches_unless_the_caller_did(variables, prompt):
    source = "{{ enable_thinking }}|{{ thinking }}"
    assert encode(source, [USER], chat_template_kwargs=variables).text == prompt


def test_fields_that_the_template_never_shows_are_named(caplog):
    on_a_message = each(TEXT + "{{ m.tools if 'tools' in m }}")
    variables = {"documents": [{"text": "a"}], "reasoning_effort": "none"}
    chat = ChatPrompt([USER], TOOLS, chat_template_kwargs=variables)
    blind = encoder(on_a_message)
    for _ in range(2):
        tools, documents, effort = blind.encode(chat, None).notices
    assert "tools" in tools and "documents" in documents and "reasoning_effort" in effort
    seeing = encoder("{{ tools }}{{ documents }}{{ enable_thinking }}" + OPEN)
    assert seeing.encode(chat, None).notices == ()
    assert not caplog.messages  # whoever passes a notice on logs it


@pytest.mark.parametrize(
    ("role", "key", "value"),
    [
        ("tool", "output", "Sunny"),
        ("tool", "result", 0),
        ("assistant", "contents", "Hello"),
        ("assistant", "parts", [{"text": "Hello"}]),
        ("assistant", "toolCalls", [{"function": {"name": "f"}}]),
        ("assistant", "audio", {"id": "a"}),
    ],
)
def test_a_message_whose_words_are_under_another_key_is_named(role, key, value):
    messages = [USER, {"role": role, "tool_call_id": LONG_ID, "annotations": [], key: value}]
    (notice,) = encode(OPEN, messages).notices
    assert notice.endswith(f"out of the prompt: messages[1].{key}")
    assert encode(each(TEXT + f"{{{{ m.{key} }}}}"), messages).notices == ()
    assert encode(OPEN, [USER, messages[1] | {"content": "A"}]).notices == ()


def test_a_message_that_the_caller_switched_off_stays_out_and_is_named():
    source = each("{% if not (brief and m.role == 'system') %}" + TEXT + "{% endif %}")
    encoded = encode(source, [SYSTEM, USER], chat_template_kwargs={"brief": True})
    assert encoded.text == "<user>U"
    assert "messages[0].content" in encoded.notices[0]


def test_the_servers_system_prompt_is_fitted_too():
    prompts = encoder(ALTERNATES, sys_prompt="S", sys_schema="{__SYS_PROMPT}{__USR_PROMPT}")
    assert prompts.encode(ChatPrompt([USER]), None).text == "<user>S\n\nU"


def test_a_final_message_of_parts_is_continued():
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert encode(LOOPS_OVER_PARTS, [USER, ANSWER], **options).text == "<user>U;<assistant>A"


def test_a_refusal_that_no_rewrite_mends_keeps_the_templates_words():
    with pytest.raises(InvalidRequestError, match="the chat template failed: refused"):
        encode(refuse("true"), [SYSTEM, DEVELOPER, calling("{}"), result("R")])


@pytest.mark.parametrize("source", [OPEN, LOOPS_OVER_PARTS, ALTERNATES])
def test_a_start_renders_a_few_samples_and_a_known_shape_renders_once(source, monkeypatch):
    renders, render = [], templates.render
    monkeypatch.setattr(templates, "render", lambda *given: renders.append(1) or render(*given))
    prompts = encoder(source)
    assert len(renders) < 16
    prompts.encode(ChatPrompt([SYSTEM, USER], TOOLS), None)
    renders.clear()
    prompts.encode(ChatPrompt([say("system", "other"), say("user", "words")], TOOLS), None)
    assert len(renders) == 1


async def test_http_and_grpc_get_the_same_prompt_and_the_same_notices():
    messages = [say("narrator", parts("N", kind="input_text")), calling('{"city'), result("R")]
    source = "{{ enable_thinking }}" + TWO_ROLES
    effort = {"reasoning_effort": "none"}
    expected = encode(source, messages, chat_template_kwargs=effort)
    assert expected.text.startswith("False<user>narrator: N") and len(expected.notices) == 3
    with serving(scripted_layer(config=RequestConfig(chat_template=source)).layer) as site:
        body = {"messages": messages, "return_token_ids": True, **effort}
        reply = site.ask("/v1/chat/completions", body)
        assert reply.body["prompt_token_ids"] == expected.token_ids
        assert reply.headers["X-Lockstep-Notice"] == "; ".join(expected.notices)
        counted = site.ask("/tokenize", {"messages": messages, "chat_template_kwargs": effort})
        assert counted.headers["X-Lockstep-Notice"] == "; ".join(expected.notices)
        chat = ChatPrompt(messages, chat_template_kwargs=effort)
        with Client(site.address) as blocking, pytest.warns(RequestWarning) as caught:
            assert blocking.tokenize(chat) == expected.token_ids
        assert tuple(str(each.message) for each in caught) == expected.notices
        async with AsyncClient(site.address) as client:
            ids = await client.tokenize(chat)
            assert (ids, ids.notices) == (expected.token_ids, expected.notices)
            stream = await client.start(Request("1", chat, SamplingParams()))
            assert tuple(stream.notices) == expected.notices


@pytest.mark.parametrize("start", ["zq", "zqn"])
def test_text_that_looks_like_a_mark_is_served(start):
    name = start + "1" * 5000 + "qz"
    source = each(TEXT + "{{ m.name }}")  # it shows no call, so names' marks are searched for too
    assert name in encode(source, [say("user", "U", name=name), calling("{}")]).text


def test_a_template_that_needs_further_fields_of_a_part_gets_those_that_it_names():
    part = {"type": "text", "text": "Hallo", "language": "de", "cache_control": {}}
    needy = each(refuse("not m.content[0].language") + "{{ m.content | tojson }}")
    prompt = encode(needy, [say("user", [part])])
    assert json.loads(prompt.text) == [{"type": "text", "text": "Hallo", "language": "de"}]
    assert not prompt.notices
    for source, text in ((OPEN, "<user>Hallo"), (LOOPS_OVER_PARTS, "<user>Hallo;")):
        assert encode("{# language #}" + source, [say("user", [part])]).text == text
