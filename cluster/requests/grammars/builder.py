"""Structured output: constraints as llguidance grammars, checked before the engine sees them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher

from lockstep.cluster.requests.bounds.limits import MAX_FORCED_CALLS, MAX_GRAMMAR_CHARS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.grammars.checker import GrammarChecker
from lockstep.cluster.requests.grammars.schemas import close_objects, has_finite_instance
from lockstep.cluster.requests.parsers.reply import THINK_CLOSE, THINK_GAP, THINK_OPEN, Thinking
from lockstep.protos.bounded_json import JsonGauge
from lockstep.protos.checks import check_text, invalid
from lockstep.protos.model import TokenizerSpec
from lockstep.protos.sampling import StructuredOutputsParams

# Between two JSON tokens: one space, or a new line and its indent.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,20}"


class GrammarBuilder:
    """Its methods may take seconds, so they run on worker threads."""

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._checker = GrammarChecker(tokenizer)

    def close(self) -> None:
        self._checker.close()

    def constraint(self, params: StructuredOutputsParams) -> str:
        """The grammar of a request's structured output."""
        if params.regex is not None:
            regex = _bounded("regex", params.regex)
            return self._checked("regex", LLMatcher.grammar_from_regex(regex))
        if params.choice is not None:
            return self._checked("choice", _choice_grammar(params.choice))
        if params.grammar is not None:
            return self._checked("grammar", _bounded("grammar", params.grammar), may_be_gbnf=True)
        return self._checked("json", _json_grammar(params))

    def arguments(self, parameters: Mapping[str, Any]) -> str:
        """The grammar of one named tool's arguments."""
        _check_schemas("tools", [parameters])
        return self._checked("tools", LLMatcher.grammar_from_json_schema(_tool_schema(parameters)))

    def calls(self, tools: Mapping[str, Mapping[str, Any]], parallel: bool) -> str:
        """The grammar of a JSON list of one or more calls to these tools."""
        _check_schemas("tools", tools.values())
        more = f'(", " call){{0,{MAX_FORCED_CALLS - 1}}}' if parallel else ""
        rules = [
            f'start: "[" call {more} "]"',
            "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
        ]
        for index, (name, parameters) in enumerate(tools.items()):
            opening = f'{{"name": {json.dumps(name)}, "arguments": '
            rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
            # Each schema is a document of its own, so its "$ref"s keep their meaning.
            rules.append(f"arguments_{index}: %json {_tool_schema(parameters)}")
        return self._checked("tools", LLMatcher.grammar_from_lark("\n".join(rules)))

    def _checked(self, name: str, text: str, may_be_gbnf: bool = False) -> str:
        grammar, problem = self._checker.check(text, may_be_gbnf)
        if problem:
            raise invalid(name, f"cannot be used: {problem:.600}")
        return grammar


def after_thinking(grammar: str, thinking: Thinking, added_ids: Mapping[str, int]) -> str:
    """`grammar`, holding only once the model has thought freely. `added_ids` is by token text."""
    if thinking == "off":
        return grammar
    # llguidance matches an added token by its id alone, never by its text.
    opening, closing = (
        f"<[{added_ids[tag]}]>" if tag in added_ids else None for tag in (THINK_OPEN, THINK_CLOSE)
    )
    closed = f"/(?s:.*)/ {json.dumps(THINK_CLOSE)}"
    thought = f"thought[lazy]: {closed}"
    if closing is not None:  # spelled out in other tokens, the tag would mislead the parser
        thought = f"thought: TEXT {closing}\nTEXT: /(?s:.*)/ & ~({closed} /(?s:.*)/)"
    start = f"thought {json.dumps(THINK_GAP)}"
    if thinking == "tagged":
        start = f"({opening or json.dumps(THINK_OPEN)} {start})?"
    elif opening is not None:
        start = f"{opening}? {start}"
    is_lark = not grammar.lstrip().startswith("{")
    [answer] = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
    outer = {"lark_grammar": f"start: {start} @answer\n{thought}"}
    return json.dumps({"grammars": [outer, {**answer, "name": "answer"}]})


def _bounded(name: str, text: str) -> str:
    return check_text(name, text, MAX_GRAMMAR_CHARS)


def _check_schemas(name: str, schemas: Iterable[Mapping[str, Any]]) -> None:
    """The limit counts what the sender wrote, without its spacing or anything that we add."""
    try:
        texts = [json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in schemas]
    except ValueError as error:  # an integer of thousands of digits
        raise invalid(name, f"is not valid JSON: {error}") from None
    _bounded(name, "".join(texts))


def _choice_grammar(choices: list[str]) -> str:
    if not choices:
        raise invalid("choice", "must not be empty")
    _bounded("choice", "".join(choices))
    options = " | ".join(map(json.dumps, choices))
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")


def _json_grammar(params: StructuredOutputsParams) -> str:
    given = {"type": "object"} if params.json is None else params.json
    if isinstance(given, str):
        given = JsonGauge().load(_bounded("json", given), "json")
    schema = plain_copy("json", given)
    if not isinstance(schema, dict):
        raise invalid("json", "must be a JSON schema object")
    _check_schemas("json", [schema])
    if params.disable_additional_properties:
        close_objects(schema)
    whitespace: dict[str, object] = {"whitespace_pattern": _WHITESPACE}
    if params.disable_any_whitespace:
        whitespace = {"whitespace_pattern": None, "whitespace_flexible": False}
    elif params.whitespace_pattern is not None:
        whitespace = {
            "whitespace_pattern": _bounded("whitespace_pattern", params.whitespace_pattern)
        }
    return LLMatcher.grammar_from_json_schema(_schema_text("json", schema, whitespace))


def _tool_schema(parameters: Mapping[str, Any]) -> str:
    schema = plain_copy("tools", parameters)
    if "properties" in schema:  # a function takes no argument that it does not declare
        schema.setdefault("additionalProperties", False)
    return _schema_text("tools", schema, {"whitespace_pattern": _WHITESPACE})


def _schema_text(name: str, schema: dict[str, Any], options: dict[str, object]) -> str:
    if not has_finite_instance(schema):
        raise invalid(
            name, "cannot be met: every value of the schema must contain another, without end"
        )
    own = schema.get("x-guidance")
    options = {**own, **options} if isinstance(own, dict) else options
    return json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
