"""A body's sampling fields as `SamplingParams`, which checks their types and ranges."""

from collections.abc import Mapping
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject, take
from lockstep.cluster.apis.core.unknown import Known, known_in
from lockstep.cluster.apis.openai.constraints import (
    CONSTRAINT_FIELDS,
    GUIDED,
    ResponseFormat,
    take_constraint,
)
from lockstep.protos.reading.checks import check_integer
from lockstep.protos.text.sampling import RULES, SamplingParams, over_defaults

_PLAIN = tuple(name for name, rule in RULES.items() if rule.in_body)
# These are the fields that `take_sampling` takes.
SAMPLING_FIELDS: Known = {
    **dict.fromkeys((*_PLAIN, *GUIDED, "max_completion_tokens")),
    "response_format": known_in(ResponseFormat),
    "structured_outputs": dict.fromkeys(sorted(CONSTRAINT_FIELDS)),
}


def take_sampling(fields: JsonObject) -> tuple[JsonObject, dict[str, str]]:
    """Remove the sampling fields, and return them under the names of `SamplingParams`.

    With them comes the body's own name for each that the request layer calls otherwise.
    """
    options, names = take(fields, _PLAIN), {"timeout_s": "timeout"}
    if (limit := fields.pop("max_completion_tokens", None)) is not None:
        options["max_tokens"] = check_integer("max_completion_tokens", limit, 0, 2**63 - 1)
        names["max_tokens"] = "max_completion_tokens"
    if found := take_constraint(fields):
        name, options["structured_outputs"] = found
        names |= dict.fromkeys((*CONSTRAINT_FIELDS, "structured_outputs"), name)
    return options, names


def sampling_params(
    options: JsonObject, defaults: Mapping[str, float], *, open_ended: bool, **fixed: Any
) -> SamplingParams:
    """The body's options over the model's defaults.

    With `open_ended`, a reply that is given no limit runs to the end of the context.
    """
    fallback: JsonObject = {"max_tokens": None} if open_ended else {}
    return over_defaults({**fallback, **defaults}, {**options, **fixed})
