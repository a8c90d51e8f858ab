"""A small chat template for each format of calls. They share no code with the parsers."""

from typing import NamedTuple


class Template(NamedTuple):
    source: str
    calls: str  # the parsers that it must be given
    thought: str | None = None


def _template(calls, thought="", opens="", text="{{ m.content }}", head=""):
    """Turns are as in ChatML. `calls` and `thought` are parts of the assistant's."""
    return (
        head + "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
        "{% if m.reasoning_content %}" + thought + "{% endif %}" + text
        + "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}" + opens + "{% endif %}"
    ).replace("\n", "{{ '\\n' }}")  # fmt: skip


def _each(call, between=""):
    return "{% for c in calls %}" + call + "{{ '" + between + "' if not loop.last }}{% endfor %}"


def _arguments(member, between=""):
    loop = "{% for k, v in c.arguments.items() %}"
    return loop + member + "{{ '" + between + "' if not loop.last }}{% endfor %}"


def _deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("~", "\u2581")


_OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
_LIST = "[" + _each(_OBJECT, ", ") + "]"
_JSON = "{{ c.arguments | tojson }}"
_THINK = "<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n"
_TRIMMED = "{{ m.content | trim }}"
_AFTER_TEXT = "{{ '\\n' if m.content | trim }}"
_BARE = "{{ v if v is string else v | tojson }}"
# Python prints the scalars here, as in Qwen's and Nemotron's own templates.
_PRINTED = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
_XML = _each(
    "<tool_call>\n<function={{ c.name }}>\n"
    + _arguments("<parameter={{ k }}>\n" + _PRINTED + "\n</parameter>\n")
    + "</function>\n</tool_call>",
    "\\n",
)
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_GLM = _each(
    "<tool_call>{{ c.name }}\n"
    + _arguments("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>\n")
    + "</tool_call>"
)
_NEXT = "<|end|><|start|>assistant"
_NO_TEXT = "{{ m.content if not m.tool_calls }}"


def _python(value):
    calls = _each("{{ c.name }}(" + _arguments("{{ k }}=" + value, ", ") + ")", ", ")
    return _template(f"[{calls}]", text=_NO_TEXT)


def _harmony(header):
    return _template(
        "{% if calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        + _each(header + "<|message|>" + _JSON),
        "<|channel|>analysis<|message|>{{ m.reasoning_content }}" + _NEXT,
        text="{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}"
        "{% elif m.content %}<|channel|>commentary<|message|>{{ m.content }}"
        + _NEXT
        + "{% endif %}",
    )


TEMPLATES = {
    "hermes": Template(
        _template(
            _AFTER_TEXT + _each(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\\n"),
            _THINK,
            text="{{ m.content.lstrip() }}",
        ),
        "hermes",
        "qwen3",
    ),
    "qwen3.5": Template(
        _template(_AFTER_TEXT + _XML, _THINK, "<think>\n", _TRIMMED), "qwen3_xml", "qwen3"
    ),
    "nemotron 3": Template(
        _template(
            _AFTER_TEXT + _XML + "\n",
            "<think>\n{{ m.reasoning_content }}\n</think>\n",
            "<think>\n",
            head="{# truncate_history_thinking #}",
        ),
        "qwen3_xml",
        "nemotron_v3",
    ),
    "nemotron 2": Template(_template(f"<TOOLCALL>{_LIST}</TOOLCALL>"), "nemotron_json"),
    "glm 4.5": Template(
        _template(_AFTER_TEXT + _GLM, "\n<think>{{ m.reasoning_content }}</think>\n"),
        "glm45",
        "glm45",
    ),
    "glm 4.7": Template(
        _template(_GLM.replace("\n", ""), "<think>{{ m.reasoning_content }}</think>", "<think>"),
        "glm45",
        "glm45",
    ),
    "gemma 4": Template(
        _template(
            _each("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            head=_GEMMA_VALUE,
        ),
        "gemma4",
        "gemma4",
    ),
    "mistral list": Template(_template(f"[TOOL_CALLS] {_LIST}"), "mistral"),
    "mistral args": Template(
        _template(
            _each("[TOOL_CALLS]{{ c.name }}[ARGS]" + _JSON),
            "[THINK]{{ m.reasoning_content }}[/THINK]",
        ),
        "mistral",
        "mistral",
    ),
    # This one reads a thought only as a part of the content, as Ministral's does.
    "mistral parts": Template(
        _template(
            _each("[TOOL_CALLS]{{ c.name }}[ARGS]" + _JSON),
            text="{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
            "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
            "{% endfor %}{% endif %}",
        ),
        "mistral",
        "mistral",
    ),
    "mistral ids": Template(
        _template(_each("[TOOL_CALLS]{{ c.name }}[CALL_ID]a1b2c3d4e[ARGS]" + _JSON)), "mistral"
    ),
    "deepseek v3": Template(
        _template(
            _deepseek("<|tool~calls~begin|>")
            + _each(
                _deepseek("<|tool~call~begin|>function<|tool~sep|>{{ c.name }}\n```json\n")
                + _JSON
                + _deepseek("\n```<|tool~call~end|>"),
                "\\n",
            )
            + _deepseek("<|tool~calls~end|>")
        ),
        "deepseek_v3",
    ),
    "deepseek v3.1": Template(
        _template(
            _deepseek(
                "<|tool~calls~begin|>"
                + _each("<|tool~call~begin|>{{ c.name }}<|tool~sep|>" + _JSON + "<|tool~call~end|>")
                + "<|tool~calls~end|>"
            ),
            "<think>{{ m.reasoning_content }}</think>",
            "<think>",
            head=_deepseek("{# thinking <|Assistant|> #}"),
        ),
        "deepseek_v31",
        "deepseek_v3",
    ),
    "granite 3": Template(_template(f"<|tool_call|>{_LIST}"), "granite"),
    "olmo 3": Template(
        _template(
            "<function_calls>"
            + _each("{{ c.name }}(" + _arguments("{{ k }}={{ v | tojson }}", ", ") + ")", "\\n")
            + "</function_calls>"
        ),
        "olmo3",
    ),
    "llama json": Template(
        _template(_each(_OBJECT.replace('"arguments"', '"parameters"'), "; "), text=_NO_TEXT),
        "llama3_json",
    ),
    "llama python": Template(
        _python("{{ v if v is boolean or v is none else v | tojson }}"), "pythonic"
    ),
    # A grammar allows only JSON for strings, lists and dicts. The parser takes Python's too.
    "llama repr": Template(_python("{{ '%r' % (v,) }}"), "pythonic"),
    "harmony": Template(
        _harmony("<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json"),
        "openai",
        "openai_gptoss",
    ),
    "harmony, tool first": Template(
        _harmony(" to=functions.{{ c.name }}<|channel|>commentary json"), "openai", "openai_gptoss"
    ),
    # This one tells the model of its format and shows no call, as SmolLM3's does.
    "smollm3": Template(
        _template("", head='Call with <tool_call>{"name": ..., "arguments": ...}</tool_call>'),
        "hermes",
    ),
}
