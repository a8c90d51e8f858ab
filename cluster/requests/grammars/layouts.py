"""Lark grammars for a whole reply, which put a thought, calls and an answer in their order.

They follow what the parsers read. A marker may be spelled out, or be one token of `token_ids`:
llguidance matches a special token by its id alone, never by its text.
"""

import itertools
import json
from collections.abc import Mapping

from lockstep.cluster.requests.bounds.limits import MAX_FORCED_CALLS
from lockstep.cluster.requests.grammars.schemas.document import Json
from lockstep.cluster.requests.grammars.schemas.sets import inline_grammar
from lockstep.cluster.requests.parsers.reply import (
    MENTION,
    THINK_CLOSE,
    THINK_GAP,
    THINK_OPEN,
    Thinking,
)
from lockstep.cluster.requests.parsers.tools import ToolFormat

_TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,2}/"]


def listed_calls(tools: Mapping[str, Json], options: Json, parallel: bool) -> str:
    """A JSON list of one or more calls. `options` are llguidance's, for each tool's arguments."""
    more = _more('", " call', parallel)
    rules = [
        f'start: "[" call {more} "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
    ]
    for index, (name, parameters) in enumerate(tools.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        rules.append(f'call_{index}: {opening} {inline_grammar(parameters, options)} "}}"')
    return "\n".join(rules)


class Layout:
    """Writes the grammars of one request's replies."""

    def __init__(self, thinking: Thinking, token_ids: Mapping[str, int]) -> None:
        self._thinking = thinking
        self._ids = token_ids

    def answer(self, grammar: str) -> str:
        """A reply that meets `grammar` once the model has thought freely."""
        if self._thinking == "off":
            return grammar
        return _with_answer(self._after_thought("@answer"), grammar)

    def calls_or_answer(
        self,
        form: ToolFormat,
        tools: Mapping[str, Json],
        options: Json,
        parallel: bool,
        answer: str,
    ) -> str:
        """A reply that is either calls in the model's own format, or meets the grammar `answer`."""
        opening = self._marker(form.markers[0])
        if form.marks_calls:
            rest = f"body {_more(f'SPACE? {opening} body', parallel)}"
            rules = self._after_thought(f"(@answer | {opening} {rest})", form, rest)
        else:
            rules = self._after_thought(f"(@answer | {opening}? body)")
        return _with_answer([*rules, *self._body(form, tools, options, parallel)], answer)

    def calls_in_text(self, form: ToolFormat, tools: Mapping[str, Json], options: Json) -> str:
        """Any text, in which each call that begins is a whole call to one of `tools`."""
        opening = form.markers[0]
        others = self._ids_but(opening)
        if form.marks_calls:
            tokens = others and f"(TEXT? <[{others}]>)*"
            rules = [
                *self._mentions_before("reply", form),
                f"reply: ({tokens} opened body)* {tokens} TEXT?",
                *self._text_through("opened", opening),
                *_TERMINALS,
            ]
        else:  # a brace at the start is all that begins a call
            calls = f"SPACE? {self._marker(opening)}? body"
            tokens = others and f"(<[{others}]> TEXT?)*"
            rules = [
                *self._after_thought(f"({calls} | (PROSE {tokens})?)"),
                r"PROSE: /\s*[^\s{](?s:.*)/ & ~(/\s*/ " + f"{json.dumps(opening)} /(?s:.*)/)",
            ]
            if self._thinking == "tagged":
                rules[-1] += rf" & ~(/\s*/ {json.dumps(THINK_OPEN)} /(?s:.*)/)"
        return "\n".join([*rules, *self._body(form, tools, options, parallel=True)])

    def _mentions_before(self, reply: str, form: ToolFormat) -> list[str]:
        """The rule `start`, for a `reply` that may hold a thought but no mention of a marker."""
        if self._thinking == "off":
            return [f"start: {reply}"]
        others = self._ids_but(form.markers[0], THINK_CLOSE)
        tokens = others and f"(TEXT? <[{others}]>)*"
        rules = [
            f"thought: ({tokens} opened mention)* ({tokens} closed)? {reply}",
            *self._text_through("closed", THINK_CLOSE),
            *self._mention(form),
        ]
        if self._thinking == "open":
            return ["start: thought", *rules]
        lazy = "" if THINK_OPEN in self._ids else "[lazy]"  # or TEXT would run on through the tag
        return [f"start: tag thought | {reply}", f"tag{lazy}: {self._marker(THINK_OPEN)}", *rules]

    def _mention(self, form: ToolFormat) -> list[str]:
        """The rule for what follows an opening marker that a thought only speaks of."""
        return [f"mention: MENTION | {self._marker(form.markers[1])}", f"MENTION: /{MENTION}/"]

    def _after_thought(
        self, reply: str, form: ToolFormat | None = None, after_opening: str = ""
    ) -> list[str]:
        """The rule `start`. A call in `form`, if that is given, also ends the thought."""
        if self._thinking == "off":
            return [f"start: {reply}", *_TERMINALS]
        rules = [f"reply: {reply}", *self._text_through("closed", THINK_CLOSE), *_TERMINALS]
        thought = f"thought: closed {json.dumps(THINK_GAP)} reply"
        if form is not None:
            thought += f" | opened ({after_opening} | mention thought)"
            rules += [*self._text_through("opened", form.markers[0]), *self._mention(form)]
        if self._thinking == "tagged":
            start = f"{self._marker(THINK_OPEN)} thought | reply"
        else:
            start = f"{self._marker(THINK_OPEN)}? thought" if THINK_OPEN in self._ids else "thought"
        return [f"start: {start}", thought, *rules]

    def _text_through(self, name: str, marker: str) -> list[str]:
        """A rule for any text up to the first `marker`, with the marker."""
        token = f" | TEXT? {self._marker(marker)}" if marker in self._ids else ""
        return [
            f"{name}: {name}_in_text{token}",
            f"{name}_in_text[lazy]: /(?s:.*)/ {json.dumps(marker)}",
        ]

    def _body(
        self, form: ToolFormat, tools: Mapping[str, Json], options: Json, parallel: bool
    ) -> list[str]:
        """The rule `body`, and those that a format's own grammar may use."""
        markers = [self._marker(marker) for marker in form.markers]
        body = form.grammar.format(*markers, more=_more(f"{form.separator} call", parallel))
        # One schema for all the calls lets llguidance try it beside an answer that is JSON too.
        calls = []
        definitions: Json = {}
        for name, parameters in tools.items():
            definitions |= parameters.get("$defs", {})
            arguments = {key: value for key, value in parameters.items() if key != "$defs"}
            members = {"name": {"const": name}, form.arguments_key: arguments}
            closed = {"type": "object", "additionalProperties": False}
            calls.append({"properties": members, "required": [*members], **closed})
        call = inline_grammar({"anyOf": calls, "$defs": definitions}, options)
        rules = [f"body: {body}", f"call: {call}"]
        if "bare_call" in form.grammar:
            each = (
                f"{json.dumps(n)} {markers[1]}? {inline_grammar(s, options)}"
                for n, s in tools.items()
            )
            rules.append(f"bare_call: {' | '.join(each)}")
        return rules

    def _ids_but(self, *markers: str) -> str:
        return _ranges(sorted(i for text, i in self._ids.items() if text not in markers))

    def _marker(self, text: str) -> str:
        return f"<[{self._ids[text]}]>" if text in self._ids else json.dumps(text)


def _more(rule: str, parallel: bool) -> str:
    return f"({rule}){{0,{MAX_FORCED_CALLS - 1}}}" if parallel else ""


def _with_answer(rules: list[str], grammar: str) -> str:
    is_lark = not grammar.lstrip().startswith("{")
    first, *others = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
    outer = {"lark_grammar": "\n".join(rules)}
    return json.dumps({"grammars": [outer, {**first, "name": "answer"}, *others]})


def _ranges(ids: list[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(ids), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" for run in runs)
