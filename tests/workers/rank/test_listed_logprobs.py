"""Logprobs of named tokens and of the whole vocabulary, from the kernel's inputs to each door."""

import pytest
import torch

from lockstep import LLM, Client, InvalidRequestError, SamplingParams
from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos.config import DeviceConfig, GroupConfig, ModelConfig, RequestConfig
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.rank import listed_logprobs
from tests.support.backends import RecordingObserver, scripted_layer
from tests.support.doors import serving
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.decoding import load_oracle

PROMPT = [5, 6, 7, 5, 6, 7, 5, 6]
NAMED = [200, 3, 41, 3]


@pytest.fixture(autouse=True)
def a_tiny_vocabulary_is_a_long_list(monkeypatch):
    monkeypatch.setattr(listed_logprobs, "MAX_SAMPLER_LOGPROBS", 20)


@pytest.mark.parametrize("speculation", [None, {"method": "ngram"}])
def test_they_are_the_model_s_own_and_change_no_token_and_no_neighbour(speculation):
    shared = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "allowed_token_ids": [5, 6, 7]}
    asks = [{"logprobs": 2}, {"logprob_token_ids": NAMED}, {"logprobs": -1, "prompt_logprobs": -1}]
    params = [SamplingParams(**shared, **ask) for ask in asks]
    with LLM(
        tiny_checkpoint(), device="cpu", max_logprobs=-1, speculative_config=speculation
    ) as llm:
        (alone,) = llm.generate(PROMPT, params[0], use_tqdm=False)
        beside, named, whole = llm.generate([PROMPT] * 3, params, use_tqdm=False)
    assert beside.outputs == alone.outputs
    tokens = alone.outputs[0].token_ids
    assert named.outputs[0].token_ids == whole.outputs[0].token_ids == tokens
    with torch.no_grad():
        logits = load_oracle(tiny_checkpoint())(torch.tensor([PROMPT + tokens[:-1]])).logits[0]
    expected = logits.log_softmax(-1).tolist()
    every = whole.prompt_logprobs[1:] + whole.outputs[0].logprobs
    for position, row in zip(every, expected, strict=True):
        assert [position[i].logprob for i in range(len(row))] == pytest.approx(row, abs=1e-4)
        by_rank = [entry.logprob for entry in sorted(position.values(), key=lambda e: e.rank)]
        assert by_rank == sorted(by_rank, reverse=True)
    generated = whole.outputs[0].logprobs
    for token, few, full in zip(tokens, named.outputs[0].logprobs, generated, strict=True):
        assert set(few) == {token, *NAMED}
        assert all(entry.logprob == full[i].logprob for i, entry in few.items())


def test_each_door_lists_them():
    bundle = resolve_bundle(ModelConfig(str(tiny_checkpoint())))
    backend = EmbeddedBackend(bundle, GroupConfig(device=DeviceConfig(num_threads=1)))
    layer = RequestLayer(bundle, RequestConfig(max_logprobs=-1), backend, RecordingObserver())
    shared = {"max_tokens": 1, "allowed_token_ids": [9], "return_tokens_as_token_ids": True}
    try:
        with serving(layer) as site, Client(site.address) as client:
            for ask, ids in [({"logprob_token_ids": NAMED}, {9, *NAMED}), ({}, None)]:
                ids, top = (ids, 1) if ask else (set(range(bundle.model.vocab_size)), -1)
                (text,) = site.complete(logprobs=top, **ask, **shared).body["choices"]
                (chat,) = site.chat(logprobs=True, top_logprobs=top, **ask, **shared).body[
                    "choices"
                ]
                names = {f"token_id:{i}" for i in ids}
                assert set(text["logprobs"]["top_logprobs"][0]) == names
                assert {e["token"] for e in chat["logprobs"]["content"][0]["top_logprobs"]} == names
                params = SamplingParams(max_tokens=1, allowed_token_ids=[9], logprobs=top, **ask)
                assert set(client.generate("Hi", params).outputs[0].logprobs[0]) == ids
            too_many = site.complete(prompt=["a"] * 2048, logprobs=-1, max_tokens=100)
            assert "the limit is" in too_many.body["error"]["message"]
    finally:
        backend.close()


def test_what_cannot_be_listed_is_refused():
    with serving(scripted_layer().layer) as site:
        assert "--max-logprobs" in site.complete(logprobs=-1).body["error"]["message"]
        for fields in [
            {"logprobs": None},
            {"max_tokens": 0},
            {"use_beam_search": True},
            {"logprob_token_ids": [10**6]},
            {"logprob_token_ids": list(range(129))},
        ]:
            reply = site.complete(**{"logprobs": 1, "logprob_token_ids": [3], **fields})
            assert reply.body["error"]["param"] == "logprob_token_ids"
        assert site.chat(logprob_token_ids=[3]).status == 400
    with pytest.raises(InvalidRequestError, match="logprobs"):
        SamplingParams(logprobs=-2)
