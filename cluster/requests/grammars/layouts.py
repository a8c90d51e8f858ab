"""Lark grammars for a whole reply, which put a thought, calls and an answer in their order.

They follow the same formats as the parsers. A marker may be spelled out, or be one token of
`token_ids`: llguidance matches a special token by its id alone, never by its text.
"""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lockstep.cluster.requests.bounds.limits import MAX_FORCED_CALLS
from lockstep.cluster.requests.grammars.lark import symbol, text_through
from lockstep.cluster.requests.grammars.schemas.document import Json
from lockstep.cluster.requests.grammars.schemas.sets import inline_grammar
from lockstep.cluster.requests.parsers.formats import CallFormat, Channels, Maybe, Parts, Slot
from lockstep.cluster.requests.parsers.reply import MENTION, Thinking

_TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,2}/", "WORD: /[A-Za-z0-9]{1,32}/"]
_SHORT_ID = {"type": "string", "pattern": "^[A-Za-z0-9]{9}$"}


class Calls(NamedTuple):
    """The calls that a grammar allows."""

    form: CallFormat
    tools: Mapping[str, Json]  # each one's lowered schema, by its name
    options: Json  # llguidance's, for JSON
    parallel: bool
    # Unless the format's arguments are JSON, these define `arguments_0` and so on, one a tool.
    argument_rules: Sequence[str] = ()


class Layout:
    """Writes the grammars of one request's replies."""

    def __init__(self, thinking: Thinking | None, token_ids: Mapping[str, int]) -> None:
        self._thinking = thinking
        self._channels = thinking.form.channels if thinking else None
        self.token_ids = token_ids

    def answer(self, grammar: str) -> str:
        """A reply that meets `grammar` once the model has thought freely."""
        if self._thinking is None:
            return grammar
        return _with_answer(self._after_thought(self._as_answer("@answer")), grammar)

    def calls_or_answer(self, calls: Calls, answer: str | None) -> str:
        """A reply that is either calls, or meets the grammar `answer` if there is one."""
        form, opening = calls.form, self._symbols([calls.form.opening])
        other = "" if answer is None else f"{self._as_answer('@answer')} | "
        if form.channels is not None:
            rules = self._after_thought(f"({other}addressed)")
        elif form.marks_calls:
            again = _more(f"SPACE? {opening} one", calls.parallel)
            runs = {"several" if s.separator else f"one {again}" for s in form.spellings}
            rest = f"({' | '.join(sorted(runs))}) SPACE? {self._ending(form)}"
            rules = self._after_thought(f"({other or 'SPACE? '}{opening} {rest})", form, rest)
        else:
            body = self._as_answer(f"{opening and opening + '?'} body {self._ending(form)}")
            rules = self._after_thought(f"({other}{body})")
        rules += self._body(calls)
        return "\n".join(rules) if answer is None else _with_answer(rules, answer)

    def calls_in_text(self, calls: Calls) -> str:
        """Any text, in which each call that begins is a whole call to one of the tools."""
        form, opening = calls.form, calls.form.opening
        others = self._ids_but(opening)
        if (c := form.channels) is not None:
            preamble = self._message(c, c.call_channel)
            rules = self._after_thought(f"({preamble})? ({self._as_answer('TEXT?')} | addressed)")
        elif form.marks_calls:
            tokens = others and f"(TEXT? <[{others}]>)*"
            rules = [
                *self._mentions_before("reply", form),
                f"reply: ({tokens} opened body)* {tokens} TEXT?",
                *text_through("opened", opening, self.token_ids),
                *_TERMINALS,
            ]
        else:  # a bracket at the start is all that begins a call
            body = f"SPACE? {self._symbols([opening])}? body {self._ending(form)}"
            tokens = others and f"(<[{others}]> TEXT?)*"
            bracket = "".join(form.spellings[0].before) or "{"
            starts = [opening]
            if self._thinking and not self._thinking.is_open:
                starts.append("".join(self._thinking.form.opening))
            rules = [
                *self._after_thought(f"({body} | (PROSE {tokens})?)"),
                rf"PROSE: /\s*[^\s\{bracket}](?s:.*)/"
                + "".join(rf" & ~(/\s*/ {json.dumps(each)} /(?s:.*)/)" for each in starts),
            ]
        return "\n".join([*rules, *self._body(calls._replace(parallel=True))])

    def _mentions_before(self, reply: str, form: CallFormat) -> list[str]:
        """The rule `start`, for a `reply` that may hold a thought but no mention of a marker."""
        if self._thinking is None:
            return [f"start: {reply}"]
        thought = self._thinking.form
        others = self._ids_but(form.opening, thought.closing)
        tokens = others and f"(TEXT? <[{others}]>)*"
        rules = [
            f"thought: ({tokens} opened mention)* ({tokens} closed)? {reply}",
            *text_through("closed", thought.closing, self.token_ids),
            *self._mention(form),
        ]
        if self._thinking.is_open:
            return ["start: thought", *rules]
        # A tag that is spelled out must be lazy, or TEXT would run on through it.
        tag = thought.opening[0]
        lazy = "" if tag in self.token_ids else "[lazy]"
        return [f"start: tag thought | {reply}", f"tag{lazy}: {self._symbols([tag])}", *rules]

    def _mention(self, form: CallFormat) -> list[str]:
        """The rule for what follows an opening marker that a thought only speaks of."""
        closing = form.closing and f" | {self._symbols([form.closing])}"
        return [f"mention: MENTION{closing}", f"MENTION: /{MENTION}/"]

    def _after_thought(
        self, reply: str, form: CallFormat | None = None, after_opening: str = ""
    ) -> list[str]:
        """The rule `start`. A call in `form`, if that is given, also ends the thought."""
        if self._thinking is None:
            return [f"start: {reply}", *_TERMINALS]
        own, ids = self._thinking.form, self.token_ids
        rules = [f"reply: {reply}", *text_through("closed", own.closing, ids), *_TERMINALS]
        if (c := own.channels) is not None:
            return [f"start: ({self._message(c, c.thought_channel)})? reply", *rules]
        thought = f"thought: closed {own.gap and json.dumps(own.gap)} reply"
        if form is not None:
            thought += f" | opened ({after_opening} | mention thought)"
            rules += [*text_through("opened", form.opening, ids), *self._mention(form)]
        opening = self._symbols(own.opening)
        if not self._thinking.is_open:
            start = f"{own.lead and json.dumps(own.lead) + '?'} {opening} thought | reply"
        else:
            start = f"({opening})? thought" if own.opening[0] in ids else "thought"
        return [f"start: {start}", thought, *rules]

    def _message(self, c: Channels, channel: str) -> str:
        """A message of free text, through the start of the next one."""
        header = self._symbols([c.channel, channel, c.message])
        return f"{header} closed {self._symbols([c.start, c.role])}"

    def _as_answer(self, rule: str) -> str:
        if (c := self._channels) is None:
            return rule
        return f"{self._symbols([c.channel, c.answer_channel, c.message])} {rule}"

    def _ending(self, form: CallFormat) -> str:
        """A model that may not end its turn in its own way would sooner make another call."""
        ends = [self._symbols([end]) for end in form.ends if end in self.token_ids]
        return f"({' | '.join(ends)})?" if ends else ""

    def _body(self, calls: Calls) -> list[str]:
        """The rule `body`, for what follows an opening: `one` call, or a list of `several`."""
        form, rules = calls.form, list(calls.argument_rules)
        slots = {part for spelling in form.spellings for part in spelling.call}
        if Slot.OBJECT in slots:
            rules.append(f"object: {_call_object(calls)}")
        if form.syntax is None and (Slot.ARGUMENTS in slots or form.channels):
            each = enumerate(calls.tools.values())
            rules += (f"arguments_{i}: {inline_grammar(s, calls.options)}" for i, s in each)
        if form.channels is not None:
            return [*rules, self._addressed(form.channels, calls)]
        runs = {}
        for spelling in form.spellings:
            name = "several" if spelling.separator else "one"
            each_call = (self._call(spelling.call, *tool) for tool in enumerate(calls.tools))
            more = spelling.separator and _more(
                f"{self._symbols(spelling.separator)} {name}_call", calls.parallel
            )
            before, after = map(self._symbols, (spelling.before, (*spelling.after, form.closing)))
            rules.append(f"{name}_call: {' | '.join(dict.fromkeys(each_call))}")
            runs[name] = f"{name}: {before} {name}_call {more or ''} {after}"
        return [*rules, *runs.values(), f"body: {' | '.join(runs)}"]

    def _call(self, parts: Parts, index: int, name: str) -> str:
        slots = {
            Slot.NAME: json.dumps(name),
            Slot.QUOTED_NAME: json.dumps(json.dumps(name)),
            Slot.ARGUMENTS: f"arguments_{index}",
            Slot.OBJECT: "object",
        }
        symbols = []
        for part in parts:
            if isinstance(part, Maybe):
                symbols.append(f"({self._symbols([part.marker])}{' WORD' * part.word})?")
            else:
                symbols.append(slots[part] if isinstance(part, Slot) else self._symbols([part]))
        return " ".join(symbols)

    def _addressed(self, c: Channels, calls: Calls) -> str:
        """The rule for a message to a tool, which is named before the channel or after it."""
        channel = self._symbols([c.channel, c.call_channel])
        kind = f'(" "? {self._symbols([c.constrain])} "json" | " " "json")?'
        options = []
        for index, name in enumerate(calls.tools):
            to = f'" " {json.dumps(c.recipient + c.namespace)} {json.dumps(name)}'
            header = f"({channel} {to} | {to} {channel}) {kind} {self._symbols([c.message])}"
            options.append(f"{header} arguments_{index}")
        return f"addressed: ({' | '.join(options)}) {self._ending(calls.form)}"

    def _ids_but(self, *markers: str) -> str:
        return _ranges(sorted(i for text, i in self.token_ids.items() if text not in markers))

    def _symbols(self, texts: Iterable[str]) -> str:
        ids = self.token_ids
        return " ".join("SPACE?" if text.isspace() else symbol(text, ids) for text in texts if text)


def _call_object(calls: Calls) -> str:
    """One schema for all the calls lets llguidance try it beside an answer that is JSON too."""
    options = []
    definitions: Json = {}
    for name, parameters in calls.tools.items():
        definitions |= parameters.get("$defs", {})
        arguments = {key: value for key, value in parameters.items() if key != "$defs"}
        members = {"name": {"const": name}, calls.form.arguments_key: arguments}
        optional = {"id": _SHORT_ID} if calls.form.short_ids else {}
        closed = {"type": "object", "additionalProperties": False}
        options.append({"properties": members | optional, "required": [*members], **closed})
    return inline_grammar({"anyOf": options, "$defs": definitions}, calls.options)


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
