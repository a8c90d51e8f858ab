"""The sampling options of an API that gives one reply, with vLLM's additions as a chat has them."""

from collections.abc import Mapping
from typing import Any, Literal

from lockstep.cluster.apis.core.fields import JsonObject, blaming
from lockstep.cluster.apis.openai.constraints import CONSTRAINT_FIELDS
from lockstep.cluster.apis.openai.params import sampling_params, take_sampling
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.sampling import SamplingParams, StructuredOutputsParams

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Options:
    """Takes the sampling fields out of a body. The API's own fields are then set over them."""

    def __init__(self, fields: JsonObject) -> None:
        self._values, self.names = take_sampling(fields)  # `names` is as `ApiCall.field_names`

    def __contains__(self, option: str) -> bool:
        return option in self._values

    def set(self, option: str, name: str, value: object) -> None:
        """Unless it is None, give an option the value of the body's field `name`."""
        if value is not None:
            self._values[option], self.names[option] = value, name

    def constrain(self, name: str, schema: JsonObject | None, strict: bool) -> None:
        """Hold the reply to a schema as `response_format` does, or with None to any JSON object."""
        constraint = StructuredOutputsParams(
            json=schema,
            json_object=schema is None or None,
            disable_additional_properties=schema is not None,
            strict=strict,
        )
        self.set("structured_outputs", name, constraint)
        self.names |= dict.fromkeys(CONSTRAINT_FIELDS, name)

    def params(self, defaults: Mapping[str, float], **fixed: Any) -> SamplingParams:
        """The options over the model's `defaults`."""
        try:
            params = sampling_params(self._values, defaults, open_ended=True, **fixed)
        except InvalidRequestError as error:
            raise blaming(self.names.get(error.field or "", error.field), error) from None
        if params.n != 1:
            raise invalid("n", "must be 1: this API gives one reply, and a chat completion several")
        if params.logprob_token_ids:
            raise invalid("logprob_token_ids", "is not supported here: use a chat completion")
        return params
