"""A body's sampling fields as `SamplingParams`, which checks their types and ranges."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lockstep.cluster.apis.fields import JsonObject, blaming, convert, take
from lockstep.cluster.apis.openai.schema import ResponseFormat
from lockstep.protos.checks import check_integer
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.sampling import (
    RULES,
    GuidedDecodingParams,
    SamplingParams,
    StructuredOutputsParams,
    over_defaults,
)

_PLAIN = tuple(name for name, rule in RULES.items() if rule.in_body)
_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "guided_decoding_backend": "backend",
}
_CONSTRAINT_FIELDS = {field.name for field in dataclasses.fields(GuidedDecodingParams)}
_KINDS = ("json", "regex", "choice", "grammar", "json_object")


def take_sampling(fields: JsonObject) -> tuple[JsonObject, dict[str, str]]:
    """Remove the sampling fields, and return them under the names of `SamplingParams`.

    With them comes the body's own name for each that the request layer calls otherwise.
    """
    options, names = take(fields, _PLAIN), {"timeout_s": "timeout"}
    if (limit := fields.pop("max_completion_tokens", None)) is not None:
        options["max_tokens"] = check_integer("max_completion_tokens", limit, 0, 2**63 - 1)
        names["max_tokens"] = "max_completion_tokens"
    if found := _take_constraint(fields):
        name, options["structured_outputs"] = found
        names |= dict.fromkeys((*_CONSTRAINT_FIELDS, "structured_outputs"), name)
    return options, names


def sampling_params(
    options: JsonObject, defaults: Mapping[str, float], *, open_ended: bool, **fixed: Any
) -> SamplingParams:
    """The body's options over the model's defaults.

    With `open_ended`, a reply that is given no limit runs to the end of the context.
    """
    fallback: JsonObject = {"max_tokens": None} if open_ended else {}
    return over_defaults({**fallback, **defaults}, {**options, **fixed})


def _take_constraint(fields: JsonObject) -> tuple[str, StructuredOutputsParams] | None:
    """One constraint, gathered from the three ways to spell it, and the field that asks for it."""
    sources = {name: {_GUIDED[name]: value} for name, value in take(fields, _GUIDED).items()}
    if "structured_outputs" in fields:
        sources["structured_outputs"] = _structured_outputs(fields.pop("structured_outputs"))
    if "response_format" in fields:
        sources["response_format"] = _response_format(fields.pop("response_format"))
    asking = [name for name, part in sources.items() if any(kind in part for kind in _KINDS)]
    if not asking:
        return None
    if len(asking) > 1:
        problem = f"{' and '.join(asking)} each constrain the reply; give only one"
        raise InvalidRequestError(problem, asking[-1])
    options = {key: value for part in sources.values() for key, value in part.items()}
    try:
        return asking[0], GuidedDecodingParams(**options)
    except InvalidRequestError as error:
        raise blaming(asking[0], error) from None


def _structured_outputs(value: object) -> JsonObject:
    given = convert(value, JsonObject, "structured_outputs")
    options = {key: item for key, item in given.items() if item is not None and item is not False}
    for key in options.keys() - _CONSTRAINT_FIELDS:
        field = f"structured_outputs.{key}"
        raise InvalidRequestError(f"{field} is not a known field", field)
    if options and not any(kind in options for kind in _KINDS):
        problem = f"structured_outputs needs one of {', '.join(_KINDS)}"
        raise InvalidRequestError(problem, "structured_outputs")
    return options


def _response_format(value: object) -> JsonObject:
    wanted = convert(value, ResponseFormat, "response_format")
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        field = "response_format.json_schema"
        raise InvalidRequestError(f'{field} goes with the type "json_schema", and only it', field)
    if wanted.json_schema is not None:
        return {"json": wanted.json_schema.schema}
    return {"json_object": True} if wanted.type == "json_object" else {}
