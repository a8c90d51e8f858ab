"""What a request demands of its reply, as an llguidance grammar that has been checked."""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher

from lockstep.cluster.requests.bounds.limits import MAX_GRAMMAR_CHARS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.grammars.checker import GrammarChecker
from lockstep.cluster.requests.grammars.layouts import Layout, listed_calls
from lockstep.cluster.requests.grammars.schemas.document import Json, mapped
from lockstep.cluster.requests.grammars.schemas.sets import whole_grammar
from lockstep.cluster.requests.parsers.reply import Thinking
from lockstep.cluster.requests.parsers.tools import ToolFormat
from lockstep.protos.bounded_json import JsonGauge
from lockstep.protos.checks import check_text, invalid
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.model import TokenizerSpec
from lockstep.protos.sampling import StructuredOutputsParams

# Between two JSON tokens: one space, or a new line and its indent.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,20}"


@dataclass(frozen=True, slots=True)
class Demand:
    """What a reply must be: an answer under a constraint, calls, or either."""

    constraint: StructuredOutputsParams | None = None
    tools: Mapping[str, Json] = field(default_factory=dict)  # each one's schema, by its name
    strict_tools: frozenset[str] = frozenset()
    # How a call is forced, or else the format in which the model may choose to write one.
    calls: Literal["named", "required"] | ToolFormat | None = None
    parallel_calls: bool = True
    thinking: Thinking = "off"

    @property
    def allows_any_text(self) -> bool:
        """Whether it holds only the calls that the model chooses to begin."""
        return self.constraint is None and isinstance(self.calls, ToolFormat)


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
        elif isinstance(demand.calls, ToolFormat):
            return self._chosen_calls(demand, demand.calls, notices)
        else:
            tools = self._tools(demand.tools, demand.strict_tools, notices)
            options = _whitespace(None)
            if demand.calls == "named":
                text = whole_grammar(next(iter(tools.values())), options)
            else:
                text = listed_calls(tools, options, demand.parallel_calls)
            grammar = self._checked("tools", text)
        return lambda layout: layout.answer(grammar)

    def _chosen_calls(
        self, demand: Demand, form: ToolFormat, notices: list[str]
    ) -> Callable[[Layout], str]:
        """A model that chooses its calls is served whatever its tools are, even strict ones.

        The grammar holds the schemas of all the tools, or else of the strict ones, or else of none.
        """
        answer = self._answer(demand.constraint, notices) if demand.constraint else None
        attempts = dict.fromkeys((frozenset(demand.tools), demand.strict_tools, frozenset[str]()))
        problem = ""
        for held in attempts:
            found: list[str] = []
            schemas = {n: s if n in held else {"type": "object"} for n, s in demand.tools.items()}
            try:
                write = _calls_writer(demand, form, self._tools(schemas, (), found), answer)
                self._checked("tools", write(Layout("off", {})))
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
        schemas = [
            _Schema(f"the tool {name!r}", schema, name in strict) for name, schema in tools.items()
        ]
        return dict(zip(tools, self._lowered("tools", schemas, True, notices), strict=True))

    def _lowered(
        self, name: str, schemas: list[_Schema], closed: bool, notices: list[str]
    ) -> list[Json]:
        """The schemas in llguidance's keywords. `name` is the field that they came in."""
        texts = _schema_texts(name, (each.schema for each in schemas))
        results, problem = self._checker.ask("lower", texts, closed)
        if problem:
            raise invalid(name, f"cannot be used: {problem:.600}")
        for (label, schema, strict), (_, gaps) in zip(schemas, results, strict=True):
            for keyword, path, caveat in gaps:
                rule = f"{keyword} at {path:.200} in {label}"
                if strict and not caveat and not _waives(schema, keyword):
                    advice = "remove it, or turn strict off"
                    raise invalid(name, f"is strict, but {rule} cannot be enforced: {advice}")
                notices.append(f"{rule} is not enforced" + (caveat and f" exactly: {caveat}"))
        return [schema for schema, _ in results]

    def _checked(self, name: str, text: str, may_be_gbnf: bool = False) -> str:
        grammar, problem = self._checker.check(text, may_be_gbnf)
        if problem:
            raise invalid(name, f"cannot be used: {problem:.600}")
        return grammar


def _waives(schema: Json, keyword: str) -> bool:
    """Whether the schema's own options for llguidance let this keyword go unenforced."""
    options = mapped(schema, "x-guidance")
    return bool(options.get("lenient") or (keyword == "oneOf" and options.get("coerce_one_of")))


def _calls_writer(
    demand: Demand, form: ToolFormat, tools: Mapping[str, Json], answer: str | None
) -> Callable[[Layout], str]:
    options, parallel = _whitespace(demand.constraint), demand.parallel_calls
    if answer is None:
        return lambda layout: layout.calls_in_text(form, tools, options)
    return lambda layout: layout.calls_or_answer(form, tools, options, parallel, answer)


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
