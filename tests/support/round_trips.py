"""Random calls through a chat template and back, for tests and for scripts/check/templates."""

import json
import re
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from lockstep.cluster.requests.parsers.calls import ExpectedCalls
from lockstep.cluster.requests.parsers.reply import ReplyFormat, ReplyParser, thinking_after
from lockstep.cluster.requests.prompts.conversation import read_conversation
from lockstep.cluster.requests.prompts.fitting import ChatTemplate
from lockstep.cluster.requests.prompts.forms import shared_start
from lockstep.cluster.requests.replies.collect import ReplyCollector
from lockstep.protos.text.requests import ChatPrompt, ChoiceDelta, RequestDelta
from tests.support.backends import byte_level_tokenizer

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
ASKED = [{"role": "user", "content": "Please do it."}]

# A model's text stops before the token that ends its turn.
_TURN_END = re.compile(
    r"(?:</s>|<\|(?:im_end|eot_id|eom_id|end_of_text|call|observation)\|>|<\|tool_response>|<turn\|>"
    r"|<SPECIAL_12>|<\uff5cend\u2581of\u2581sentence\uff5c>)\s*\Z"
)
_PIECES = [
    *("a", "Paris", " ", "\n", "\t", "é", "日本", "😀", "12", "true", "None", "1.5", "\\", "\\n"),
    *('"', "'", "{", "}", "[", "]", "(", ")", ",", ":", "=", ";", "<", ">", "```", '{"a": 1}'),
]
# No grammar lets a value hold the marker that ends it, but a parser bears these.
_MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "</parameter>x", "</arg_value>x"]
_KEYS = ["a", "ab", "City", "file_path", "x-y", "n2"]
_TYPES = ["string", "string", "integer", "number", "boolean", "null", "array", "object"]


def parse(form, chunks):
    """The reasoning, the content and each call's name and arguments."""
    parser, reply = ReplyParser(form), ReplyCollector()
    for index, chunk in enumerate(chunks, 1):
        parser.feed(chunk, last=index == len(chunks))
        parser.output.move_into(delta := ChoiceDelta(0))
        reply.add(RequestDelta("", [delta]))
    [choice] = reply.choices
    return choice.reasoning, choice.text, [(c.name, c.arguments) for c in choice.tool_calls]


def cut_anywhere(text, rng):
    """The text in chunks, which are often single characters and sometimes empty."""
    count = rng.choice([0, 3, len(text) // 4, 2 * len(text)])
    places = sorted(rng.randint(0, len(text)) for _ in range(count))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


def tokenizer_with(*formats):
    """The tests' tokenizer, with each marker of these formats that is in brackets as a token."""
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    texts = {
        text for each in formats if each for text in (*each.markers, *getattr(each, "ends", ()))
    }
    markers = sorted(text for text in texts if re.fullmatch(r"<.+>|\[.+\]", text))
    tokenizer.add_special_tokens([AddedToken(text, special=True) for text in markers])
    return tokenizer


def _value(rng, pieces, depth):
    """A schema and a value of it."""
    kind = rng.choice(_TYPES if depth else _TYPES[:-2])
    schema = {"type": kind, "description": "d"}
    if kind == "string":
        return schema, "".join(rng.choices(pieces, k=rng.randint(0, 6)))
    if kind == "array":
        item, value = _value(rng, pieces, depth - 1)
        return {**schema, "items": item}, [value] * rng.randint(0, 2)
    if kind == "object":
        return _members(rng, pieces, depth - 1)
    number = rng.choice([0.5, -2.25, 1e-7, 3.0])
    values = {"integer": rng.randint(-99, 10**12), "number": number, "boolean": rng.random() < 0.5}
    return schema, values.get(kind)


def _members(rng, pieces, depth):
    members = {key: _value(rng, pieces, depth) for key in rng.sample(_KEYS, rng.randint(0, 4))}
    schema = {
        "type": "object",
        "description": "d",
        "properties": {key: schema for key, (schema, _) in members.items()},
        "required": [key for key in members if rng.random() < 0.5],
    }
    given = {k: v for k, (_, v) in members.items() if k in schema["required"] or rng.random() < 0.8}
    return schema, given


def _message(reasoning, content, calls):
    listed = [
        {"id": f"a1b2c3d4{i}", "type": "function", "function": {"name": name, "arguments": text}}
        for i, (name, text) in enumerate(calls)
    ]
    thought = {"reasoning_content": reasoning} if reasoning else {}
    return {"role": "assistant", "content": content, "tool_calls": listed, **thought}


class Turn(NamedTuple):
    tools: list
    message: dict
    calls: list  # each one's name and arguments
    prompt: str  # as much of the prompt as the template keeps once the turn is added
    text: str  # what a model would write after that


class RoundTrip:
    def __init__(self, source):
        self.template = ChatTemplate(source, SPECIAL_TOKENS)
        self.formats = self.template.formats
        self._effort = "high"

    def turn(self, rng, plain=False):
        """A random turn of calls. A `plain` one is calls alone, with no marker in their strings."""
        pieces = _PIECES if plain else _PIECES + _MARKERS
        tools, calls = [], []
        # Llama's own templates take one call a turn, and a model's turn ends at a call in Harmony.
        most = 1 if self.formats.calls.name in ("openai", "llama3_json") else 3
        for name in rng.sample(["f", "get_weather", "mcp__a.b-c", "f2"], rng.randint(1, most)):
            schema, arguments = _members(rng, pieces, 2)
            function = {"name": name, "description": "d", "parameters": schema}
            tools.append({"type": "function", "function": function})
            calls.append((name, arguments))
        thought = "I think a < b.\nSo." if self.formats.thought else ""
        content = "" if plain else rng.choice(["", "Let me look."])
        message = _message(thought, content, [(name, json.dumps(each)) for name, each in calls])
        # A template that drops every thought keeps its prompt only where that asked for none.
        for self._effort in ("high", "none", "high"):
            prompt, whole = self.render(ASKED, tools), self.render([*ASKED, message], tools, False)
            if whole.startswith(prompt):
                break
        prompt = shared_start(prompt, whole)
        return Turn(tools, message, calls, prompt, _TURN_END.sub("", whole.removeprefix(prompt)))

    def render(self, messages, tools, opens_turn=True):
        chat = ChatPrompt(messages, tools, chat_template_kwargs={"reasoning_effort": self._effort})
        return self.template.render(read_conversation(chat), "", opens_turn, False).text

    def thinking(self, turn):
        return thinking_after(turn.prompt, self.formats.thought)

    def read(self, turn, rng):
        """The turn's text, cut at random places and parsed, as the message that a client keeps."""
        schemas = {t["function"]["name"]: t["function"]["parameters"] for t in turn.tools}
        form = ReplyFormat(self.thinking(turn), ExpectedCalls(self.formats.calls, schemas))
        parsed = parse(form, cut_anywhere(turn.text, rng))
        assert parsed == parse(form, [turn.text]), f"the cuts changed the reading of {turn.text!r}"
        return _message(*parsed)

    def next_prompt(self, turn, message):
        """The prompt of the turn after, once each call of `message` has its result."""
        ids = [call["id"] for call in message["tool_calls"]]
        results = [{"role": "tool", "tool_call_id": each, "content": "Done."} for each in ids]
        return self.render([*ASKED, message, *results], turn.tools)


def calls_of(message):
    """Each call's name and arguments, as text in which 1, 1.0 and true all differ."""
    functions = [call["function"] for call in message["tool_calls"]]
    return [(f["name"], json.dumps(json.loads(f["arguments"]), sort_keys=True)) for f in functions]
