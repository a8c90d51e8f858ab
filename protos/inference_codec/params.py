"""Sampling options on the wire."""

from collections.abc import Mapping

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.inference_codec.fields import build, dump_json, given
from lockstep.protos.reading.checks import check_length
from lockstep.protos.text.sampling import (
    MAX_CHOICE_STRINGS,
    RULES,
    SamplingParams,
    StructuredOutputsParams,
    checked_copy,
    constraint_of,
    over_defaults,
)

_UNLIMITED_TOKENS = -1
_EARLY_STOPPING = {
    False: pb.EARLY_STOPPING_UNSPECIFIED,
    True: pb.EARLY_STOPPING_EAGER,
    "never": pb.EARLY_STOPPING_NEVER,
}
_EARLY_STOPPING_BY_NUMBER = {number: value for value, number in _EARLY_STOPPING.items()}


def encode_sampling(params: SamplingParams) -> pb.SamplingParams:
    """Every option is sent, so that the model's defaults change none of them."""
    params = checked_copy(params)
    fields = {name: getattr(params, name) for name in pb.SamplingParams.DESCRIPTOR.fields_by_name}
    if params.max_tokens is None:
        fields["max_tokens"] = _UNLIMITED_TOKENS
    if params.seed is not None:
        fields["seed"] = params.seed % 2**64  # as the request layer reads a negative one
    fields["early_stopping"] = _EARLY_STOPPING[params.early_stopping]
    constraint = constraint_of(params)
    fields["structured_outputs"] = constraint and _encode_constraint(constraint)
    return build(pb.SamplingParams, **fields)


def decode_sampling(message: pb.SamplingParams, defaults: Mapping[str, float]) -> SamplingParams:
    """Unset options take `defaults`, and failing that those of `SamplingParams`."""
    options = given(message)
    for name, value in options.items():
        if limit := RULES[name].limit:  # a collection is measured before it is copied
            check_length(name, value, limit)
            options[name] = dict(sorted(value.items())) if isinstance(value, Mapping) else value[:]
    if message.max_tokens == _UNLIMITED_TOKENS:
        options["max_tokens"] = None
    if "early_stopping" in options:
        options["early_stopping"] = _EARLY_STOPPING_BY_NUMBER.get(message.early_stopping)
    if "structured_outputs" in options:
        options["structured_outputs"] = _decode_constraint(message.structured_outputs)
    return over_defaults(defaults, options)


def _encode_constraint(constraint: StructuredOutputsParams) -> pb.StructuredOutputs:
    names = pb.StructuredOutputs.DESCRIPTOR.fields_by_name
    fields = {name: getattr(constraint, name) for name in names}
    if isinstance(constraint.json, Mapping):
        fields["json"] = dump_json(constraint.json, "json")
    if constraint.choice is not None:
        fields["choice"] = pb.StructuredOutputs.Choices(values=constraint.choice)
    fields["json_object"] = constraint.json_object or None  # False would displace the constraint
    return build(pb.StructuredOutputs, **fields)


def _decode_constraint(message: pb.StructuredOutputs) -> StructuredOutputsParams:
    options = given(message)
    if "choice" in options:
        given(message.choice)
        check_length("choice", message.choice.values, MAX_CHOICE_STRINGS)
        options["choice"] = message.choice.values[:]
    return StructuredOutputsParams(**options)
