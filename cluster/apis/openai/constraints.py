"""The fields of a body that constrain the reply: `response_format`, and vLLM's two spellings."""

import dataclasses
from typing import Literal

from lockstep.cluster.apis.core.fields import JsonObject, Strict, blaming, convert, take
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.sampling import GuidedDecodingParams, StructuredOutputsParams

GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "guided_decoding_backend": "backend",
}
CONSTRAINT_FIELDS = {field.name for field in dataclasses.fields(GuidedDecodingParams)}
_KINDS = ("json", "regex", "choice", "grammar", "json_object")


class NamedSchema(Strict):
    """`response_format.json_schema`. With `strict`, a rule that cannot be enforced is refused."""

    schema: JsonObject
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    """OpenAI's way to ask for JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


def take_constraint(fields: JsonObject) -> tuple[str, StructuredOutputsParams] | None:
    """One constraint, gathered from the three ways to spell it, and the field that asks for it."""
    sources = {name: {GUIDED[name]: value} for name, value in take(fields, GUIDED).items()}
    if "structured_outputs" in fields:
        sources["structured_outputs"] = _structured_outputs(fields.pop("structured_outputs"))
    if "response_format" in fields:
        sources["response_format"] = _response_format(fields.pop("response_format"))
    if not sources:
        return None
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
        named = wanted.json_schema
        options = {"disable_additional_properties": True, "strict": bool(named.strict)}
        return {"json": named.schema, **options}
    return {"json_object": True} if wanted.type == "json_object" else {}
