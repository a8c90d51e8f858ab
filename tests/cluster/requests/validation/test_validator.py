"""What is refused at the door, and what the engine is given."""

import dataclasses
import math
import random

import numpy as np
import pytest

from lockstep.cluster.requests.bounds import limits
from lockstep.cluster.requests.prompts.options import check_request_config
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import ConfigError, InvalidRequestError, UnknownModelError
from lockstep.protos.text.requests import ChatPrompt, Request
from lockstep.protos.text.sampling import SamplingParams
from tests.support.backends import collect, read_all, scripted_bundle, scripted_layer

SCHEMA = "[{__SYS_PROMPT}] {x}\n{__USR_PROMPT}!"


@pytest.mark.parametrize(
    ("field", "prompt", "options"),
    [
        *(
            ("prompt", p, {})
            for p in ("", [], [200000], [-1], [1.0], [True], b"ab", None, "\ud800")
        ),
        ("prompt", [10**5000], {}),
        ("logit_bias", "Hi", {"logit_bias": {200000: 1}}),
        ("stop_token_ids", "Hi", {"stop_token_ids": [200000]}),
        ("allowed_token_ids", "Hi", {"allowed_token_ids": [200000]}),
        ("allowed_token_ids", "Hi", {"allowed_token_ids": [0], "min_tokens": 1}),
        ("logprobs", "Hi", {"logprobs": 21}),
        ("prompt_logprobs", "Hi", {"prompt_logprobs": 21}),
        ("stop", "Hi", {"use_beam_search": True, "stop": "a"}),
        ("repetition_penalty", "Hi", {"use_beam_search": True, "repetition_penalty": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
async def test_a_bad_request_is_refused_by_field(field, prompt, options):
    served = scripted_layer()
    with pytest.raises(InvalidRequestError, match=field) as caught:
        await collect(served.layer, prompt, **options)
    assert caught.value.field == field
    assert (served.layer.num_in_flight, served.backend.submissions) == (0, [])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("request_id", ""),
        ("request_id", 7),
        ("request_id", "a" * (limits.MAX_REQUEST_ID_CHARS + 1)),
        ("params", {}),
        ("priority", 2**31),
        ("cache_salt", "\ud800"),
        ("timeout_s", math.nan),
        ("add_special_tokens", "yes"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_the_envelope_is_checked(field, value):
    request = dataclasses.replace(Request("a", "Hi", SamplingParams()), **{field: value})
    with pytest.raises(InvalidRequestError, match=field):
        await scripted_layer().layer.start(request)


async def test_only_served_names_are_known():
    layer = scripted_layer(config=RequestConfig(served_model_names=("a", "b"))).layer
    await read_all(await layer.start(Request("1", "Hi", SamplingParams(), model="b")))
    with pytest.raises(UnknownModelError):
        await layer.start(Request("2", "Hi", SamplingParams(), model="scripted"))


async def test_options_changed_after_they_were_made_are_served_or_refused():
    rng, served = random.Random(0), scripted_layer(bundle=scripted_bundle(max_model_len=16))
    values = [None, True, False, -1, 0, 1, 3, 2**31, 2**70, 0.5, 1e-300, 1e39, math.nan, "a", ""]
    values += [[], [1], ["a"], [None], {}, {1: 1}, {"a": "b"}, "\x00", "never", object()]
    names = [field.name for field in dataclasses.fields(SamplingParams)]
    refused = 0
    for index in range(3000):
        params = SamplingParams()
        for name in rng.sample(names, rng.randint(1, 2)):
            setattr(params, name, rng.choice(values))
        try:
            stream = await served.layer.start(Request(str(index), "Hi", params))
        except InvalidRequestError as error:
            assert error.field in names
            refused += 1
        else:
            assert len((await read_all(stream)).choices) == params.n
    assert 1000 < refused < 2900


async def test_a_running_request_does_not_see_later_changes():
    served, params = scripted_layer(), SamplingParams(stop=["zzz"])
    stream = await served.layer.start(Request("a", "Hi", params))
    params.stop[0], params.detokenize = "e", False
    assert (await read_all(stream)).choices[0].text == "Hello there"


async def test_a_prompt_that_does_not_fit_is_refused_with_both_numbers():
    served = scripted_layer(bundle=scripted_bundle(max_model_len=64))
    with pytest.raises(InvalidRequestError, match=r"64 tokens.* 64 tokens"):
        await collect(served.layer, [9] * 64)
    assert (await collect(served.layer, [9] * 64, max_tokens=0)).usage.prompt_tokens == 64
    with pytest.raises(InvalidRequestError, match=r"more than \d+ tokens \(1000000 char.* 64 tok"):
        await collect(served.layer, "x " * 500_000)
    with pytest.raises(InvalidRequestError, match=f"limit is {limits.MAX_PROMPT_CHARS}"):
        await collect(served.layer, "x" * (limits.MAX_PROMPT_CHARS + 1))
    served.backend.max_sequence_tokens = 32
    with pytest.raises(InvalidRequestError, match=r"40 tokens.* 32 tokens.*KV cache"):
        await collect(served.layer, [9] * 40)


async def test_max_tokens_is_clamped_to_the_context_unless_the_caller_asks_otherwise():
    served = scripted_layer(bundle=scripted_bundle(max_model_len=64))
    for max_tokens in (None, 1000):
        reply = await collect(served.layer, [9] * 60, max_tokens=max_tokens, ignore_eos=True)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")
    strict = Request("a", [9] * 60, SamplingParams(max_tokens=5), clamp_max_tokens=False)
    with pytest.raises(InvalidRequestError, match=r"60 tokens.*=5.*context length is 64"):
        await served.layer.start(strict)


@pytest.mark.parametrize(("keep", "max_tokens", "kept"), [(3, 4, 3), (-1, 4, 60), (-1, None, 63)])
async def test_truncation_keeps_the_end(keep, max_tokens, kept):
    served = scripted_layer(bundle=scripted_bundle(max_model_len=64))
    ids = np.arange(100)
    reply = await collect(served.layer, ids, truncate_prompt_tokens=keep, max_tokens=max_tokens)
    assert reply.prompt.token_ids == ids[-kept:].tolist()


async def test_control_characters_are_served_whole():
    layer, text = scripted_layer().layer, "a\x00b\x1b[0m\u2028\r\n"
    assert await layer.detokenize((await collect(layer, text)).prompt.token_ids) == text
    with pytest.raises(InvalidRequestError, match="vocabulary"):
        await layer.detokenize([200000])


async def test_a_token_that_the_tokenizer_has_and_the_model_lacks_is_refused():
    bundle = scripted_bundle()
    bundle = dataclasses.replace(bundle, model=dataclasses.replace(bundle.model, vocab_size=260))
    with pytest.raises(InvalidRequestError, match="outside the model's vocabulary of 260"):
        await collect(scripted_layer(bundle=bundle).layer, " the")


async def test_the_engine_gets_rules_in_token_ids():
    served = scripted_layer()
    await collect(served.layer, temperature=1e-9, top_k=-1, bad_words=["fox"], logit_bias={"5": 2})
    rules = served.backend.submissions[0].task
    assert (rules.temperature, rules.top_k, rules.logit_bias) == (0.0, 0, ((5, 2.0),))
    assert {await served.layer.detokenize(word) for word in rules.bad_words} == {"fox", " fox"}


@pytest.mark.parametrize("relay", [False, True])
async def test_the_system_prompt_wraps_text_and_relay_pins_it(relay):
    config = RequestConfig(
        sys_prompt=" Be brief. ", sys_schema=SCHEMA, enable_relay_attention=relay
    )
    served = scripted_layer(config=config)

    async def seen(prompt, **envelope):
        await read_all(await served.layer.start(Request("a", prompt, SamplingParams(), **envelope)))
        submission = served.backend.submissions[-1]
        ids, pinned = submission.prompt.ids, submission.pinned_tokens
        return await served.layer.detokenize(ids), await served.layer.detokenize(ids[:pinned])

    assert await seen(" Hi ") == ("[Be brief.] {x}\nHi!", "[Be brief.] {x}\n" * relay)
    assert await seen("Hi", cache_salt="mine") == ("[Be brief.] {x}\nHi!", "")
    assert (await seen([9]))[1] == ""
    text, pinned = await seen(ChatPrompt([{"role": "user", "content": "Hi"}]))
    prefix = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    assert text.startswith(prefix + "Hi")
    assert pinned == prefix * relay


async def test_an_empty_system_prompt_turns_the_schema_off(caplog):
    config = RequestConfig(sys_prompt=" ", sys_schema=SCHEMA, enable_relay_attention=True)
    assert (await collect(scripted_layer(config=config).layer, " Hi")).prompt.text == " Hi"
    assert "no sys_prompt" in caplog.text


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("hermes", {"tool_call_parser": "xml"}),
        ("qwen3", {"reasoning_parser": "deep"}),
        ("tool_call_parser", {"enable_auto_tool_choice": True, "tool_call_parser": "none"}),
        ("sys_schema", {"sys_prompt": "a"}),
        ("sys_schema", {"sys_prompt": "a", "sys_schema": "{__USR_PROMPT}{__SYS_PROMPT}"}),
        ("line 2", {"chat_template": "\n{% for %}"}),
    ],
)
def test_a_bad_config_is_refused(message, options):
    with pytest.raises(ConfigError, match=message):
        check_request_config(RequestConfig(**options))
