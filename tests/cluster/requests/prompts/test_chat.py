"""Chat prompts, with `apply_chat_template` as the oracle."""

import random
import subprocess
import sys

import pytest

from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt
from tests.support.backends import collect, scripted_bundle, scripted_layer
from tests.support.models.sentencepiece import sentencepiece_bundle, sentencepiece_tokenizer

USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f", "description": "<é> & 'x'"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": "é"}}}

# It uses every filter, global and tag that `transformers` adds to Jinja.
TEMPLATE = """{{ bos_token }}
{% set ns = namespace(turns=0) %}
{% if strftime_now('%Y') | int < 2000 %}{{ raise_exception('no clock') }}{% endif %}
{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{% if documents is not none %}{{ documents }}{% endif %}
{% for m in messages %}
    {% if m.role == 'system' and skip_system %}{% continue %}{% endif %}
    {% set ns.turns = ns.turns + 1 %}
    {% generation %}[{{ m.role }} {{ ns.turns }}]{{ m.reasoning_content }}{% endgeneration %}
    {{- m.content | trim if trim else m.content }}
    {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "😀", "tool_call_id": "1"},
    {"role": "assistant", "content": " It is "},
]


async def rendered(layer, messages, **options):
    return (await collect(layer, ChatPrompt(messages, parse_output=False, **options))).prompt.text


@pytest.mark.parametrize("tools", [None, [TOOL]], ids=["", "tools"])
@pytest.mark.parametrize("variables", [{}, {"trim": True, "skip_system": True}], ids=["", "kwargs"])
@pytest.mark.parametrize("continued", [False, True], ids=["", "continued"])
async def test_chats_get_the_ids_that_transformers_gives(tools, variables, continued):
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(), bos_token="<s>", eos_token="</s>"
    )
    options = {"add_generation_prompt": not continued, "continue_final_message": continued}
    expected = oracle.apply_chat_template(
        MESSAGES, tools, chat_template=TEMPLATE, **options, **variables
    )
    layer = scripted_layer(bundle=sentencepiece_bundle(TEMPLATE)).layer
    chat = ChatPrompt(MESSAGES, tools, chat_template_kwargs=variables, **options)
    assert await layer.tokenize(chat) == expected["input_ids"]


@pytest.mark.parametrize("add_special_tokens", [None, True, False])
async def test_one_bos(add_special_tokens):
    layer = scripted_layer(bundle=sentencepiece_bundle(TEMPLATE)).layer
    for prompt in (ChatPrompt([USER]), "<s>Hi"):
        assert (await layer.tokenize(prompt, add_special_tokens)).count(1) == 1
    assert (await layer.tokenize("Hi", add_special_tokens)).count(1) == (
        add_special_tokens is not False
    )


async def test_openai_shapes_are_put_as_templates_expect():
    layer = scripted_layer(bundle=sentencepiece_bundle(TEMPLATE)).layer
    call = {**CALL, "function": {"name": "f", "arguments": '{"z": 1, "a": "\\u00e9"}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    meant = [{"role": "system", "content": "a\nb"}]
    meant += [{"role": "assistant", "content": "", "tool_calls": [CALL]}] * 2
    assert await rendered(layer, given) == await rendered(layer, meant)


async def test_a_base_model_chats_through_the_plain_template_with_one_warning(caplog):
    served = scripted_layer("Hello\nUser: more", bundle=sentencepiece_bundle(chat_template=None))
    for _ in range(2):
        reply = await collect(served.layer, ChatPrompt([MESSAGES[0], USER]))
    assert reply.prompt.text == "System: Be brief.\nUser: Hi\nAssistant:"
    assert reply.prompt.token_ids[0] == 1
    assert (reply.choices[0].text, reply.choices[0].stop_reason) == (" Hello", "\nUser:")
    assert ["no chat template" in line for line in caplog.messages] == [True]


async def test_the_request_template_beats_the_flag_which_beats_the_model():
    layer = scripted_layer(config=RequestConfig(chat_template="flag", trusted_clients=True)).layer
    assert await rendered(layer, [USER]) == "flag"
    assert await rendered(layer, [USER], chat_template="own") == "own"


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("messages must not be empty", {"messages": []}),
        ("messages must be a list", {"messages": "Hi"}),
        ("limit is 8192", {"messages": [USER] * 8193}),
        (r"messages\[1\].role", {"messages": [USER, {"role": 7, "content": ""}]}),
        (r"messages\[0\].content is missing", {"messages": [{"role": "user"}]}),
        (r"content\[0\]", {"messages": [{**USER, "content": [{"type": "image_url"}]}]}),
        ("lone surrogate", {"messages": [{**USER, "content": "\ud800"}]}),
        ("nested", {"messages": [{**USER, "extra": nested(100)}]}),
        ("repeats the name", {"tools": [TOOL, TOOL]}),
        ("at least one tool", {"tool_choice": "required"}),
        ("not among the tools", {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}),
        ("--tool-call-parser", {"tools": [TOOL]}),
        ("cannot set messages", {"chat_template_kwargs": {"messages": []}}),
        ("add_generation_prompt", {"continue_final_message": True}),
        ("alternate", {"chat_template": "{{ raise_exception('roles must alternate') }}"}),
        ("unsafe", {"chat_template": "{{ messages.pop() }}"}),
        ("limit", {"chat_template": "{% for _ in range(9999) %}{{ 'a' * 9999 }}{% endfor %}"}),
    ],
)
async def test_a_bad_chat_is_refused_with_the_reason(message, options):
    layer = scripted_layer(config=RequestConfig(trusted_clients=True)).layer
    with pytest.raises(InvalidRequestError, match=message):
        await collect(layer, ChatPrompt(**{"messages": [USER], **options}))


async def test_a_chat_with_any_part_replaced_is_served_or_refused():
    rng, layer = random.Random(0), scripted_layer(bundle=scripted_bundle()).layer
    junk = [None, True, 0, 1.5, "", "x", "{", '"\\ud800"', [], [None], [[]], {}, {"type": []}, b"x"]

    def mutated(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
            return rng.choice(junk)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = mutated(value[key])
        return changed

    parts = {"role": "user", "content": [{"type": "text", "text": "a"}]}
    whole = {"messages": [*MESSAGES, parts], "tools": [TOOL], "tool_choice": TOOL}
    whole |= {"chat_template_kwargs": {"a": 1}}
    refused = 0
    for _ in range(1500):
        name = rng.choice(list(whole))
        try:
            assert await layer.tokenize(ChatPrompt(**{**whole, name: mutated(whole[name])}))
        except InvalidRequestError:
            refused += 1
    assert 300 < refused < 1400


def test_the_layer_imports_neither_torch_nor_transformers():
    code = (
        "import sys, lockstep.cluster.requests.prompts.options; assert 'jinja2' not in sys.modules;"
        "import lockstep.cluster.requests.layer;"
        "assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
