"""Adapters through `LLM`, and by name through both doors."""

import shutil

import pytest

from lockstep import LLM, Client, EngineArgs, SamplingParams
from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.lora.request import LoRARequest
from lockstep.options.configure import cluster_config
from lockstep.protos.errors import ConfigError, InvalidRequestError
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.backends import RecordingObserver
from tests.support.doors import serving
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import tiny_checkpoint

PROMPT = "The future of AI is in the hands of the people. " * 3
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        make_adapter(tiny_checkpoint(), folder, seed)
    return [LoRARequest("same name", 1, folder) for folder in folders]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_checkpoint(), enable_lora=True, num_threads=1) as llm:
        yield llm


def texts(llm, *lora_requests):
    prompts = [PROMPT] * len(lora_requests)
    outputs = llm.generate(prompts, GREEDY, lora_request=lora_requests, use_tqdm=False)
    return [output.outputs[0].text for output in outputs]


def test_each_prompt_has_its_own_adapter(llm, adapters):
    together = texts(llm, *adapters, None)
    assert len(set(together)) == 3
    assert together == [texts(llm, one)[0] for one in (*adapters, None)]
    chat = [{"role": "user", "content": "Hello"}]
    replies = [llm.chat(chat, GREEDY, False, lora_request=one)[0] for one in (adapters[0], None)]
    assert replies[0].outputs[0].token_ids != replies[1].outputs[0].token_ids


def test_room_for_adapters_changes_neither_the_bits_nor_the_fingerprint(llm):
    params = SamplingParams(seed=1, max_tokens=8, logprobs=2)
    with LLM(tiny_checkpoint()) as plain:
        first, second = (each.generate(PROMPT, params, use_tqdm=False)[0] for each in (llm, plain))
    assert first.outputs == second.outputs
    assert first.system_fingerprint == second.system_fingerprint is not None


def test_an_adapter_that_is_saved_again_takes_effect(llm, adapters, tmp_path):
    for adapter in adapters:
        shutil.copytree(adapter.path, tmp_path, dirs_exist_ok=True)
        assert texts(llm, LoRARequest("training", 7, tmp_path)) == texts(llm, adapter)


def test_a_request_that_cannot_have_its_adapter_is_refused(llm, adapters, tmp_path):
    with pytest.raises(InvalidRequestError, match=r"lora_request: .*adapter_config\.json"):
        texts(llm, LoRARequest("empty", 1, tmp_path))
    with LLM(tiny_checkpoint()) as plain, pytest.raises(InvalidRequestError, match="enable_lora"):
        texts(plain, adapters[0])


@pytest.mark.parametrize("modules", [["sql"], ["=x"], ["a=x", "a=y"], ["base=x"]])
def test_bad_lora_modules_are_refused(modules):
    with pytest.raises(ConfigError, match="lora_modules"):
        cluster_config(EngineArgs("base", lora_modules=modules))


def test_a_server_picks_by_name_and_reads_no_path(llm, adapters):
    modules = f"sql={adapters[0].path}"
    config = cluster_config(
        EngineArgs(tiny_checkpoint(), served_model_name="base", lora_modules=modules, num_threads=1)
    )
    bundle = resolve_bundle(config.model)
    backend = EmbeddedBackend(bundle, config.group)
    layer = RequestLayer(
        bundle, config.requests, backend, RecordingObserver(), None, lambda: "fp_0"
    )
    with serving(layer) as site, Client(site.address) as client:
        cards = site.ask("/v1/models").body["data"]
        assert [(c["id"], c.get("parent")) for c in cards] == [("base", None), ("sql", "base")]
        assert client.model_info().adapters == ("sql",)
        fingerprints = {card["id"]: card["fingerprint"] for card in cards}
        assert fingerprints["sql"] != fingerprints["base"] == "fp_0"
        for name, text in zip(("sql", "base"), texts(llm, adapters[0], None), strict=True):
            body = site.complete(model=name, prompt=PROMPT, temperature=0, max_tokens=8).body
            assert (body["model"], body["choices"][0]["text"]) == (name, text)
            assert body["system_fingerprint"] == fingerprints[name]
            assert client.generate(PROMPT, GREEDY, model=name).outputs[0].text == text
        with pytest.raises(InvalidRequestError, match="lora_path is refused"):
            client.generate(PROMPT, GREEDY, lora_path=adapters[1].path)
    backend.close()
