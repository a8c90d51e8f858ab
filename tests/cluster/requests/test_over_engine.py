"""The request layer over a real engine, with `transformers` as the oracle."""

import asyncio
import json

import jsonschema
import pytest
import torch

from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos.config import CacheConfig, GroupConfig, ModelConfig, RequestConfig
from lockstep.protos.text.requests import ChatPrompt
from lockstep.protos.text.sampling import StructuredOutputsParams
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.backends import RecordingObserver, collect
from tests.support.models.checkpoints import chat_model, tiny_checkpoint
from tests.support.models.decoding import load_oracle

pytestmark = pytest.mark.asyncio(loop_scope="module")

EOS = 2
PROMPT = [17, 203, 45, 99, 120]
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "city": {"type": "string", "maxLength": 8}},
    "required": ["unit", "city"],
    "additionalProperties": False,
}


def serve(model):
    bundle = resolve_bundle(ModelConfig(str(model)))
    cache = CacheConfig(kv_cache_dtype="float32", num_gpu_blocks_override=256)
    backend = EmbeddedBackend(bundle, GroupConfig(cache=cache))
    layer = RequestLayer(bundle, RequestConfig(), backend, RecordingObserver())
    yield layer
    layer.close()
    backend.close()


@pytest.fixture(scope="module")
def tiny():
    yield from serve(tiny_checkpoint())


@pytest.fixture(scope="module")
def chatty():
    yield from serve(chat_model())


@pytest.fixture(scope="module")
def oracle():
    return load_oracle(tiny_checkpoint())


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -1.0])
@pytest.mark.parametrize(("width", "n", "min_tokens"), [(2, 2, 0), (4, 3, 2)])
async def test_beams_agree_with_transformers(
    tiny, oracle, early_stopping, length_penalty, width, n, min_tokens
):
    # So many ending tokens that beams finish at many lengths, and the stopping rule matters.
    endings = [EOS, *range(5, 300, 7)]
    shared = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    expected = oracle.generate(
        torch.tensor([PROMPT]),
        num_beams=width,
        num_return_sequences=n,
        max_new_tokens=8,
        min_new_tokens=min_tokens,
        eos_token_id=endings,
        pad_token_id=EOS,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **shared,
    )
    reply = await collect(
        tiny,
        PROMPT,
        use_beam_search=True,
        best_of=width,
        n=n,
        max_tokens=8,
        min_tokens=min_tokens,
        stop_token_ids=endings,
        **shared,
    )
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    beams = expected.sequences[:, len(PROMPT) :].tolist()
    assert [c.token_ids for c in reply.choices] == [
        beam[:length] for beam, length in zip(beams, lengths, strict=True)
    ]
    scores = [c.cumulative_logprob / len(c.token_ids) ** length_penalty for c in reply.choices]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), rel=1e-3)


async def test_a_beam_of_one_is_greedy_with_the_same_logprobs(tiny):
    options = {"max_tokens": 6, "logprobs": 3, "prompt_logprobs": 1, "ignore_eos": True}
    beam = await collect(tiny, PROMPT, use_beam_search=True, **options)
    greedy = await collect(tiny, PROMPT, temperature=0, **options)
    assert (beam.choices, beam.prompt.logprobs) == (greedy.choices, greedy.prompt.logprobs)


async def test_seeded_choices_differ_and_repeat_with_the_prefix_cached(tiny):
    first, again = [await collect(tiny, PROMPT * 9, n=3, seed=7, max_tokens=12) for _ in range(2)]
    assert first.choices == again.choices
    assert len({tuple(choice.token_ids) for choice in first.choices}) == 3
    assert first.usage.cached_tokens == 0 < again.usage.cached_tokens
    ends = [c.index for delta in first.deltas for c in delta.choices if c.finish_reason]
    assert sorted(ends) == [0, 1, 2]


async def test_min_tokens_turns_an_empty_reply_into_a_token(tiny):
    [empty] = (await collect(tiny, PROMPT, logit_bias={EOS: 100})).choices
    assert (empty.token_ids, empty.text, empty.stop_reason) == ([EOS], "", EOS)
    [forced] = (await collect(tiny, PROMPT, logit_bias={EOS: 100}, min_tokens=1)).choices
    assert [token == EOS for token in forced.token_ids] == [False, True]


async def test_json_mode_ends_on_a_model_that_loves_whitespace(tiny):
    bias = {(await tiny.tokenize(space, False))[0]: 100 for space in " \n\t"}
    constraint = StructuredOutputsParams(json=SCHEMA)
    reply = await collect(tiny, PROMPT, structured_outputs=constraint, logit_bias=bias, seed=0)
    assert len(reply.choices[0].text) < 300
    jsonschema.validate(json.loads(reply.choices[0].text), SCHEMA)


@pytest.mark.parametrize("named", [False, True])
async def test_even_a_random_model_makes_the_call_that_is_forced(tiny, named):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    chat = ChatPrompt([{"role": "user", "content": "Hi"}], [tool], tool if named else "required")
    for choice in (await collect(tiny, chat, n=3, seed=0)).choices:
        assert (choice.text, choice.finish_reason) == ("", "stop" if named else "tool_calls")
        assert {call.name for call in choice.tool_calls} == {"weather"}
        for call in choice.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMA)


async def test_a_chat_model_s_sampled_replies_meet_the_schema(chatty):
    chat = ChatPrompt([{"role": "user", "content": "Name a city and a unit, in JSON."}])
    constraint = StructuredOutputsParams(json=SCHEMA)
    replies = (collect(chatty, chat, structured_outputs=constraint, seed=seed) for seed in range(4))
    for reply in await asyncio.gather(*replies):
        jsonschema.validate(json.loads(reply.choices[0].text), SCHEMA)


async def test_a_real_template_and_tokenizer_agree_with_transformers(chatty):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chat_model())
    messages = [{"role": "user", "content": "Repeat this: 日本語 😀"}]
    reply = await collect(chatty, ChatPrompt(messages), temperature=0, max_tokens=12)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert reply.prompt.token_ids == expected["input_ids"]
    text = tokenizer.decode(reply.choices[0].token_ids, skip_special_tokens=True)
    assert reply.choices[0].text == text.rstrip("\ufffd")
