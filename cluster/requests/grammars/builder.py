"""What a request demands of its reply, as an llguidance grammar that has been checked."""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llguidance import LLMatcher

from lockstep.cluster.requests.bounds.limits import MAX_GRAMMAR_CHARS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.grammars.checker import GrammarChecker
from lockstep.cluster.requests.grammars.layouts import Calls, Layout
from lockstep.cluster.requests.grammars.schemas.document import Json, mapped
from lockstep.cluster.requests.grammars.schemas.sets import whole_grammar
from lockstep.cluster.requests.parsers.formats import PLAIN_CALL, CallFormat
from lockstep.cluster.requests.parsers.output import CUSTOM_KEY
from lockstep.cluster.requests.parsers.reply import Thinking
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.model import TokenizerSpec
from lockstep.protos.reading.bounded_json import JsonGauge
from lockstep.protos.reading.checks import check_text, invalid
from lockstep.protos.text.sampling import StructuredOutputsParams

# Between two JSON tokens: one space, or a new line and its indent.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,20}"


@dataclass(frozen=True, slots=True)
class Demand:
    """What a reply must be: an answer under a constraint, calls, or either."""

    constraint: StructuredOutputsParams | None = None
    tools: Mapping[str, Json] = field(default_factory=dict)  # each one's schema, by its name
    strict_tools: frozenset[str] = frozenset()
    calls: CallFormat | None = None
    forced: bool = False  # otherwise the model may choose to write calls
    parallel_calls: bool = True
    thinking: Thinking | None = None
    # The syntax and the definition of the grammar of each custom tool that has one.
    input_grammars: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def allows_any_text(self) -> bool:
        """Whether it holds only the calls that the model chooses to begin."""
        return self.constraint is None and not self.forced


class BuiltGrammar(NamedTuple):
    """A `Demand`'s grammar."""

    of_tokens: str  # for the engine
    of_text: str  # the same with every marker spelled out, to match the reply's text against
    notices: tuple[str, ...]  # each names a rule that is not enforced


class _Schema(NamedTuple):
    label: str  # how a notice names it
    schema: Json
    strict: bool


class GrammarBuilder:
    """`build` may take seconds, so it runs on worker threads."""

    def __init__(self, tokenizer: TokenizerSpec, token_ids: Mapping[str, int]) -> None:
        """`token_ids` holds, by text, the tokens that llguidance treats as special, less EOS."""
        self._checker = GrammarChecker(tokenizer)
        self._token_ids = token_ids

    def close(self) -> None:
        self._checker.close()

    def build(self, demand: Demand) -> BuiltGrammar:
        notices: list[str] = []
        write = self._writer(demand, notices)
        grammars = (write(Layout(demand.thinking, ids)) for ids in (self._token_ids, {}))
        return BuiltGrammar(next(grammars), next(grammars), tuple(notices))

    def _writer(self, demand: Demand, notices: list[str]) -> Callable[[Layout], str]:
        if demand.calls is None:
            assert demand.constraint is not None
            grammar = self._answer(demand.constraint, notices)
            return lambda layout: layout.answer(grammar)
        tools = {**demand.tools, **self._custom_tools(demand, notices)}
        if not demand.forced:
            return self._chosen_calls(demand, demand.calls, tools, notices)
        if demand.calls is PLAIN_CALL:
            [schema] = self._tools(tools, demand.strict_tools, notices).values()
            grammar = self._checked("tools", whole_grammar(schema, _whitespace(None)))
            return lambda layout: layout.answer(grammar)
        return self._calls_writer(demand, demand.calls, tools, None, notices)

    def _chosen_calls(
        self, demand: Demand, form: CallFormat, tools: Mapping[str, Json], notices: list[str]
    ) -> Callable[[Layout], str]:
        """A model that chooses its calls is served whatever its tools are, even strict ones.

        The grammar holds the schemas of all the tools, or else of the strict ones, or else of none.
        """
        answer = self._answer(demand.constraint, notices) if demand.constraint else None
        attempts = dict.fromkeys((frozenset(tools), demand.strict_tools, frozenset[str]()))
        problem = ""
        for held in attempts:
            found: list[str] = []
            schemas = {n: s if n in held else {"type": "object"} for n, s in tools.items()}
            try:
                write = self._calls_writer(demand, form, schemas, answer, found)
            except InvalidRequestError as error:
                problem = str(error)
                continue
            if problem:
                which = "only the schemas of strict tools are" if held else "no tool's schema is"
                notices.append(f"{which} enforced: {problem}")
            notices += found
            return write
        if answer is None:
            raise InvalidRequestError(problem, "tools")
        notices.append(f"no tool can be called beside this structured output: {problem}")
        return lambda layout: layout.answer(answer)

    def _calls_writer(
        self,
        demand: Demand,
        form: CallFormat,
        schemas: Mapping[str, Json],
        answer: str | None,
        notices: list[str],
    ) -> Callable[[Layout], str]:
        """A writer whose grammar has been checked."""
        strict = demand.strict_tools if demand.forced else ()
        tools, options = self._tools(schemas, strict, notices), _whitespace(demand.constraint)

        def arguments(token_ids: Mapping[str, int]) -> Any:
            """The rules of a syntax other than JSON, and each tool's gaps."""
            if form.syntax is None:
                return (), [()] * len(tools)
            markers = tuple((m, token_ids[m]) for m in sorted(form.markers) if m in token_ids)
            texts = json.dumps([*tools.values()]), json.dumps(options)
            return self._asked("tools", "arguments", form.name, texts[0], markers, texts[1])

        def write(layout: Layout) -> str:
            rules, _ = arguments(layout.token_ids)
            calls = Calls(form, tools, options, demand.parallel_calls, rules)
            if demand.allows_any_text:
                return layout.calls_in_text(calls)
            return layout.calls_or_answer(calls, answer)

        for schema, gaps in zip(_labelled(schemas, strict), arguments({})[1], strict=True):
            notices += _gap_notices("tools", schema, gaps)
        self._checked("tools", write(Layout(demand.thinking if form.channels else None, {})))
        return write

    def _custom_tools(self, demand: Demand, notices: list[str]) -> dict[str, Json]:
        """The schema of each custom tool that has a grammar, with that as its input's pattern."""
        schemas = {}
        _bounded("tools", "".join(text for _, text in demand.input_grammars.values()))
        for name, grammar in demand.input_grammars.items():
            found, problem = self._checker.ask("input", *grammar)
            label = f"the grammar of the tool {name!r}"
            if problem:
                raise invalid("tools", f"cannot be used: in {label}, {problem:.600}")
            pattern, depth = found
            if depth is not None:
                notices.append(f"{label} is held to texts whose rules nest at most {depth} deep")
            text = {"type": "string", "pattern": pattern}
            schemas[name] = {**demand.tools[name], "properties": {CUSTOM_KEY: text}}
        return schemas

    def _answer(self, params: StructuredOutputsParams, notices: list[str]) -> str:
        if params.regex is not None:
            regex = _bounded("regex", params.regex)
            return self._checked("regex", LLMatcher.grammar_from_regex(regex))
        if params.choice is not None:
            return self._checked("choice", _choice_grammar(params.choice))
        if params.grammar is not None:
            return self._checked("grammar", _bounded("grammar", params.grammar), may_be_gbnf=True)
        given = {"type": "object"} if params.json is None else params.json
        if isinstance(given, str):
            given = JsonGauge().load(_bounded("json", given), "json")
        if not isinstance(schema := plain_copy("json", given), dict):
            raise invalid("json", "must be a JSON schema object")
        schemas = [_Schema("the JSON schema", schema, params.strict)]
        [lowered] = self._lowered("json", schemas, params.disable_additional_properties, notices)
        options = mapped(schema, "x-guidance") | _whitespace(params)
        return self._checked("json", whole_grammar(lowered, options))

    def _tools(
        self, tools: Mapping[str, Json], strict: Container[str], notices: list[str]
    ) -> dict[str, Json]:
        lowered = self._lowered("tools", _labelled(tools, strict), True, notices)
        return dict(zip(tools, lowered, strict=True))

    def _lowered(
        self, name: str, schemas: list[_Schema], closed: bool, notices: list[str]
    ) -> list[Json]:
        """The schemas in llguidance's keywords. `name` is the field that they came in."""
        texts = _schema_texts(name, (each.schema for each in schemas))
        results = self._asked(name, "lower", texts, closed)
        for schema, (_, gaps) in zip(schemas, results, strict=True):
            notices += _gap_notices(name, schema, gaps)
        return [schema for schema, _ in results]

    def _asked(self, name: str, *question: object) -> Any:
        result, problem = self._checker.ask(*question)
        if problem:
            raise invalid(name, f"cannot be used: {problem:.600}")
        return result

    def _checked(self, name: str, text: str, may_be_gbnf: bool = False) -> str:
        grammar, problem = self._checker.check(text, may_be_gbnf)
        if problem:
            raise invalid(name, f"cannot be used: {problem:.600}")
        return grammar


def _waives(schema: Json, keyword: str) -> bool:
    """Whether the schema's own options for llguidance let this keyword go unenforced."""
    options = mapped(schema, "x-guidance")
    return bool(options.get("lenient") or (keyword == "oneOf" and options.get("coerce_one_of")))


def _labelled(tools: Mapping[str, Json], strict: Container[str]) -> list[_Schema]:
    return [_Schema(f"the tool {name!r}", schema, name in strict) for name, schema in tools.items()]


def _gap_notices(name: str, schema: _Schema, gaps: Iterable[Sequence[str]]) -> Iterator[str]:
    """A notice for each rule that is left out, or a refusal if the schema is strict."""
    for keyword, path, caveat in gaps:
        rule = f"{keyword} at {path:.200} in {schema.label}"
        if schema.strict and not caveat and not _waives(schema.schema, keyword):
            advice = "remove it, or turn strict off"
            raise invalid(name, f"is strict, but {rule} cannot be enforced: {advice}")
        yield f"{rule} is not enforced" + (caveat and f" exactly: {caveat}")


def _bounded(name: str, text: str) -> str:
    return check_text(name, text, MAX_GRAMMAR_CHARS)


def _schema_texts(name: str, schemas: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    """The limit counts what the sender wrote, without its spacing or anything that we add."""
    try:
        texts = [json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in schemas]
    except ValueError as error:  # an integer of thousands of digits
        raise invalid(name, f"is not valid JSON: {error}") from None
    _bounded(name, "".join(texts))
    return tuple(texts)


def _choice_grammar(choices: list[str]) -> str:
    if not choices:
        raise invalid("choice", "must not be empty")
    _bounded("choice", "".join(choices))
    options = " | ".join(map(json.dumps, choices))
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")


def _whitespace(params: StructuredOutputsParams | None) -> Json:
    """llguidance's options for the space between two JSON tokens."""
    if params is not None and params.disable_any_whitespace:
        return {"whitespace_pattern": None, "whitespace_flexible": False}
    if params is not None and params.whitespace_pattern is not None:
        return {"whitespace_pattern": _bounded("whitespace_pattern", params.whitespace_pattern)}
    return {"whitespace_pattern": _WHITESPACE}
