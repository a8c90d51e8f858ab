"""How each family of models writes its calls and its thoughts.

This is data alone. The readers in this folder, `writing.py` and the grammars all follow it.
"""

import enum
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple


class Slot(enum.Enum):
    """A place in a call that its text fills."""

    NAME = enum.auto()
    QUOTED_NAME = enum.auto()  # the name as a JSON string
    ARGUMENTS = enum.auto()  # in the format's `syntax`
    OBJECT = enum.auto()  # a JSON object that holds the name and the arguments


class Maybe(NamedTuple):
    """A marker that some models leave out. With `word`, letters and digits follow it."""

    marker: str
    word: bool = False


# A string of whitespace is what templates write there, and a model may write other space or none.
# Any other string must come as it is. One that may be a token of its own must stand alone.
Parts = tuple[str | Slot | Maybe, ...]


class Spelling(NamedTuple):
    """One way to write what comes between a format's opening and its closing."""

    call: Parts
    before: tuple[str, ...] = ()
    separator: tuple[str, ...] = ()  # with none, each call has an opening of its own
    after: tuple[str, ...] = ()


class Tags(NamedTuple):
    """Arguments as keys and values between tags. Only the tool's schema tells a value's type."""

    key_opening: str
    key_closing: str
    value_opening: str
    value_closing: str
    pad: str = ""  # on both sides of a value, and no part of it


class Literals(NamedTuple):
    """Arguments as in a programming language: bare keys, and values that show their types."""

    brackets: str
    assign: str
    comma: str
    quotes: tuple[str, ...]  # templates write the last
    # A raw syntax has no escapes in its strings, and sorted, bare keys at every depth. In any
    # other, a value is JSON or Python.
    raw: bool = False


class Channels(NamedTuple):
    """A reply made of messages, each under a header that says what it is. This is Harmony."""

    start: str = "<|start|>"
    role: str = "assistant"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"
    thought_channel: str = "analysis"
    call_channel: str = "commentary"
    answer_channel: str = "final"
    recipient: str = "to="
    namespace: str = "functions."


@dataclass(frozen=True)
class CallFormat:
    """All that is known of one way to write calls."""

    name: str
    opening: str
    spellings: tuple[Spelling, ...]  # all but the last are told by their `before`
    closing: str = ""
    syntax: Tags | Literals | None = None  # None is JSON
    # Whether every call has the opening, and so may come anywhere. If not, calls begin the reply.
    marks_calls: bool = True
    # Models often forget the opening, so this first marker of a call may begin one without it.
    bare_start: str = ""
    arguments_key: str = "arguments"  # in a `Slot.OBJECT`
    short_ids: bool = False  # its templates refuse any id but nine letters and digits
    ends: tuple[str, ...] = ()  # tokens that end a turn, which not every checkpoint lists as EOS
    channels: Channels | None = None
    # A template that never shows a call has this format if its source holds all of these.
    signs: tuple[str, ...] = ()

    @cached_property
    def markers(self) -> frozenset[str]:
        """Every text of the format that a tokenizer may hold as a special token."""
        found: list[object] = [self.opening, self.closing, *(self.channels or ())]
        for spelling in self.spellings:
            for parts in spelling:
                found += (part.marker if isinstance(part, Maybe) else part for part in parts)
        found += self.syntax.quotes if isinstance(self.syntax, Literals) else self.syntax or ()
        return frozenset(part for part in found if isinstance(part, str) and part.strip())


@dataclass(frozen=True)
class ThoughtFormat:
    """How a model sets its reasoning apart from its answer."""

    name: str
    opening: tuple[str, ...] = ("<think>",)
    closing: str = "</think>"
    gap: str = "\n\n"  # what a grammar puts between the thought and the answer
    # What ends a thought that a budget cuts. A model may not heed a closing in mid-sentence.
    cue: str = "\n"
    lead: str = ""  # what the model may write before the opening
    # With None, all whitespace is kept. Otherwise this, just inside either marker, is no part of
    # the thought, nor is the whitespace after it part of the answer: the template adds them back.
    pad: str | None = None
    always: bool = False  # every reply starts as a thought, with or without the opening
    answer_tags: tuple[str, str] | None = None  # around the answer that follows a thought
    channels: Channels | None = None
    signs: tuple[str, ...] = ()  # a template has this format if its source holds all of these

    @cached_property
    def markers(self) -> frozenset[str]:
        """Every text of the format that a tokenizer may hold as a special token."""
        others = (*(self.answer_tags or ()), *(self.channels or ()))
        return frozenset((*self.opening, self.closing, *others))


NAME, QUOTED_NAME, ARGUMENTS, OBJECT = Slot
PYTHON = Literals("()", "=", ", ", ('"""', "'''", "'", '"'))
HARMONY = Channels()

_JSON_LIST = Spelling((OBJECT,), before=("[",), separator=(",", " "), after=("]",))
_PYTHON_TAG = "<|python_tag|>"
# DeepSeek's markers have full-width bars, and a block in place of each space.
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_FENCED = ("\n", "```json", "\n", ARGUMENTS, "\n", "```")

# A template's format is the first of these that reads what it writes.
_CALL_FORMATS = (
    CallFormat(
        "hermes",
        "<tool_call>",
        (Spelling(("\n", OBJECT, "\n")),),
        "</tool_call>",
        signs=("<tool_call>", "arguments"),
    ),
    CallFormat(
        "qwen3_xml",
        "<tool_call>",
        (Spelling(("\n", "<function=", NAME, ">", "\n", ARGUMENTS, "</function>", "\n")),),
        "</tool_call>",
        Tags("<parameter=", ">", "", "</parameter>", pad="\n"),
        bare_start="<function=",
    ),
    CallFormat(
        "glm45",
        "<tool_call>",
        (Spelling((NAME, "\n", ARGUMENTS)),),
        "</tool_call>",
        Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ends=("<|observation|>",),
    ),
    CallFormat(
        "gemma4",
        "<|tool_call>",
        (Spelling(("call:", NAME, ARGUMENTS)),),
        "<tool_call|>",
        Literals("{}", ":", ",", ('<|"|>',), raw=True),
        ends=("<|tool_response>",),
    ),
    CallFormat(
        "mistral",
        "[TOOL_CALLS]",
        (
            _JSON_LIST._replace(before=(" ", "[")),
            Spelling((NAME, Maybe("[CALL_ID]", word=True), Maybe("[ARGS]"), ARGUMENTS)),
        ),
        short_ids=True,
    ),
    CallFormat(
        "deepseek_v31",
        _CALLS_BEGIN,
        (Spelling((_CALL_BEGIN, NAME, _SEP, ARGUMENTS, _CALL_END), separator=("\n",)),),
        _CALLS_END,
    ),
    CallFormat(
        "deepseek_v3",
        _CALLS_BEGIN,
        (Spelling((_CALL_BEGIN, "function", _SEP, NAME, *_FENCED, _CALL_END), separator=("\n",)),),
        _CALLS_END,
        signs=(_CALLS_BEGIN, "```json"),
    ),
    CallFormat("nemotron_json", "<TOOLCALL>", (_JSON_LIST,), "</TOOLCALL>"),
    CallFormat("granite", "<|tool_call|>", (_JSON_LIST,), signs=("<|tool_call|>",)),
    CallFormat(
        "olmo3",
        "<function_calls>",
        (Spelling((NAME, ARGUMENTS), separator=("\n",)),),
        "</function_calls>",
        PYTHON,
        signs=("<function_calls>", "<functions>"),
    ),
    CallFormat(
        "llama3_json",
        _PYTHON_TAG,
        (Spelling((OBJECT,), separator=(";", " ")),),
        marks_calls=False,
        arguments_key="parameters",
        ends=("<|eom_id|>",),
    ),
    CallFormat(
        "pythonic",
        _PYTHON_TAG,
        (_JSON_LIST._replace(call=(NAME, ARGUMENTS)),),
        syntax=PYTHON,
        marks_calls=False,
        ends=("<|eom_id|>",),
    ),
    CallFormat(
        "openai",
        "",
        (),
        marks_calls=False,
        ends=("<|call|>", "<|return|>"),
        channels=HARMONY,
        signs=(HARMONY.channel, HARMONY.message),
    ),
)

# A grammar forces calls in these forms on a model whose own format is not known.
PLAIN_CALL = CallFormat("named", "", (Spelling((ARGUMENTS,)),), marks_calls=False)
_PLAIN_OBJECT = ('{"name": ', QUOTED_NAME, ', "arguments": ', ARGUMENTS, "}")
PLAIN_CALLS = CallFormat(
    "required", "", (Spelling(_PLAIN_OBJECT, ("[",), (", ",), ("]",)),), marks_calls=False
)

_THINK = ThoughtFormat("qwen3", signs=("<think>",))
_DEEPSEEK_TURN = "<\uff5cAssistant\uff5c>"
# A template's format is the first of these whose signs it has.
_THOUGHT_FORMATS = (
    ThoughtFormat(
        "openai_gptoss",
        (HARMONY.channel, HARMONY.thought_channel, HARMONY.message),
        HARMONY.end,
        cue="",
        channels=HARMONY,
        signs=(HARMONY.channel, HARMONY.message),
    ),
    ThoughtFormat(
        "gemma4", ("<|channel>", "thought"), "<channel|>", gap="", pad="\n", signs=("<channel|>",)
    ),
    ThoughtFormat("mistral", ("[THINK]",), "[/THINK]", gap="", cue="", signs=("[THINK]",)),
    ThoughtFormat("glm45", gap="", cue="", lead="\n", pad="", signs=("</think>", "<arg_key>")),
    ThoughtFormat("nemotron_v3", gap="\n", pad="\n", signs=("truncate_history_thinking",)),
    ThoughtFormat("deepseek_v3", gap="", cue="", signs=("</think>", _DEEPSEEK_TURN, "thinking")),
    ThoughtFormat("deepseek_r1", signs=("</think>", _DEEPSEEK_TURN)),
    ThoughtFormat(
        "granite",
        ("Here is my thought process:",),
        "Here is my response:",
        "\n",
        pad="\n",
        signs=("Here is my thought process:",),
    ),
    ThoughtFormat(
        "granite33",
        gap="",
        cue="",
        answer_tags=("<response>", "</response>"),
        signs=("<think></think>", "<response></response>"),
    ),
    _THINK,
    replace(_THINK, signs=("</think>",)),
)

# The keys are the values of the two flags, and are vLLM's wherever it has the format.
CALL_FORMATS = {form.name: form for form in _CALL_FORMATS}
CALL_FORMATS |= {
    alias: CALL_FORMATS[name]
    for alias, name in (("qwen3_coder", "qwen3_xml"), ("glm47", "glm45"), ("granite4", "hermes"))
}
THOUGHT_FORMATS = {form.name: form for form in reversed(_THOUGHT_FORMATS)}
THOUGHT_FORMATS |= {"glm47": THOUGHT_FORMATS["glm45"], "olmo3": _THINK}
# Only the flag says so. R1's templates open no thought after a tool's result, where it may answer.
THOUGHT_FORMATS["deepseek_r1"] = replace(THOUGHT_FORMATS["deepseek_r1"], always=True)


def call_format_by_signs(source: str) -> CallFormat | None:
    """The format that a template's source speaks of."""
    return next((form for form in _CALL_FORMATS if _has(source, form.signs)), None)


def thought_format_by_signs(source: str) -> ThoughtFormat | None:
    """The format that a template's source speaks of."""
    return next((form for form in _THOUGHT_FORMATS if _has(source, form.signs)), None)


def _has(source: str, signs: tuple[str, ...]) -> bool:
    return bool(signs) and all(sign in source for sign in signs)
