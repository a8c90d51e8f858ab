import dataclasses
import math

import numpy as np
import pytest

from lockstep.protos import inference_pb2
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text import sampling
from lockstep.protos.text.sampling import (
    GuidedDecodingParams,
    SamplingParams,
    StructuredOutputsParams,
    checked_copy,
    constraint_of,
)

REALS = [
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "temperature",
    "top_p",
    "min_p",
    "length_penalty",
]
INTEGERS = ["n", "best_of", "top_k", "seed", "max_tokens", "min_tokens", "truncate_prompt_tokens"]


def assert_refused(field, make=SamplingParams, **options):
    with pytest.raises(InvalidRequestError, match=field) as caught:
        make(**options)
    assert caught.value.field == field


def test_defaults_are_those_of_vllm():
    params = SamplingParams()
    assert (params.n, params.temperature, params.top_p, params.top_k) == (1, 1.0, 1.0, 0)
    assert (params.max_tokens, params.stop, params.skip_special_tokens) == (16, [], True)


@pytest.mark.parametrize("name", REALS)
def test_reals_refuse_what_float32_cannot_hold_and_other_types(name):
    for value in (math.nan, math.inf, -math.inf, 1e39, -1e39, 10**5000, True, "1", None, [1.0]):
        assert_refused(name, **{name: value})


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_refuse_huge_values_and_other_types(name):
    for value in (2**64, -(2**64), 10**5000, True, 1.0, math.nan, "1", [1]):
        assert_refused(name, **{name: value})


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("n", {"n": 0}),
        ("n", {"n": sampling.MAX_CHOICES + 1}),
        ("best_of", {"n": 3, "best_of": 2}),
        ("top_p", {"top_p": 0}),
        ("top_k", {"top_k": -2}),
        ("repetition_penalty", {"repetition_penalty": 0}),
        ("min_tokens", {"min_tokens": 17}),
        ("logprobs", {"logprobs": -2}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
        ("ignore_eos", {"ignore_eos": 1}),
        ("early_stopping", {"early_stopping": "soon", "use_beam_search": True}),
        ("early_stopping", {"early_stopping": True}),
        ("length_penalty", {"length_penalty": 2}),
        ("output_kind", {"output_kind": 1}),
        ("stop", {"stop": ""}),
        ("stop", {"stop": [1]}),
        ("stop", {"stop": ["\ud800"]}),
        ("stop", {"stop": ["a"] * (sampling.MAX_STOP_STRINGS + 1)}),
        ("stop", {"stop": "a" * (sampling.MAX_PHRASE_CHARS + 1)}),
        ("stop", {"stop": "a", "detokenize": False}),
        ("bad_words", {"bad_words": "word"}),
        ("stop_token_ids", {"stop_token_ids": [-1]}),
        ("stop_token_ids", {"stop_token_ids": [True]}),
        ("allowed_token_ids", {"allowed_token_ids": []}),
        ("logit_bias", {"logit_bias": {"x": 1}}),
        ("logit_bias", {"logit_bias": {1: math.nan}}),
        ("logit_bias", {"logit_bias": dict.fromkeys(range(sampling.MAX_BIAS_ENTRIES + 1), 1)}),
        ("structured_outputs", {"structured_outputs": {"regex": "a"}}),
        ("logits_processors", {"logits_processors": [print]}),
        ("extra_args", {"extra_args": {"a": 1}}),
    ],
)
def test_a_bad_option_is_refused_by_name(field, options):
    assert_refused(field, **options)


def test_a_constraint_is_exactly_one_kind():
    assert_refused("structured_outputs", StructuredOutputsParams)
    assert_refused("structured_outputs", StructuredOutputsParams, regex="a", json_object=True)
    assert_refused("backend", GuidedDecodingParams, regex="a", backend="outlines")
    both = dict.fromkeys(["structured_outputs", "guided_decoding"], GuidedDecodingParams(regex="a"))
    assert_refused("guided_decoding", **both)


def test_values_are_normalised():
    params = SamplingParams(
        n=np.int64(2),
        top_p=np.float32(0.5),
        seed=-1,
        stop="x",
        logit_bias={"7": 1e9},
        logprobs=True,
    )
    assert (params.seed, params.stop, params.logit_bias) == (None, ["x"], {7: 100.0})
    assert [type(v) for v in (params.n, params.top_p, params.logprobs)] == [int, float, int]


def test_copies_share_nothing():
    params = SamplingParams(stop=["a"], guided_decoding=GuidedDecodingParams(choice=["a"]))
    before = dataclasses.asdict(params)
    for copy in (params.clone(), checked_copy(params)):
        assert copy == params
        copy.stop.append("b")
        constraint_of(copy).choice.append("b")
    assert dataclasses.asdict(params) == before


def test_the_public_wire_has_every_option_that_a_server_acts_on():
    refused = {"logits_processors", "extra_args", "flat_logprobs"}
    settled_by_the_client = {"output_kind", "guided_decoding"}
    on_the_wire = set(inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name)
    assert on_the_wire == sampling.RULES.keys() - refused - settled_by_the_client
