import json
import shutil
import subprocess
import sys

import pytest

from lockstep.protos.config import ModelConfig, SpeculativeConfig
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.workers.loading.resolve import resolve_bundle, resolve_model
from tests.support.models.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, chat_model, tiny_checkpoint


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "model")


def resolve(folder, **config):
    return resolve_model(ModelConfig(str(folder), **config))


def test_resolving_imports_neither_torch_nor_transformers():
    script = f"""
import sys
from lockstep.protos.config import ModelConfig
from lockstep.workers.loading.resolve import resolve_bundle
for name in {[chat_model(), "openai-community/gpt2", str(tiny_checkpoint())]}:
    resolve_bundle(ModelConfig(name))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_folder_becomes_absolute_and_keeps_its_name(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    bundle = resolve_bundle(ModelConfig("model"))
    model = bundle.model
    assert (model.name, model.config.model, model.config.revision) == ("model", str(folder), None)
    assert (model.dtype, model.vocab_size, model.max_model_len) == ("float32", VOCAB_SIZE, 2048)
    assert bundle.tokenizer.chat_templates == {"default": CHAT_TEMPLATE}


def test_generation_config_gives_stop_tokens_and_sampling_defaults(folder):
    generation = {"eos_token_id": [7, 9, VOCAB_SIZE], "temperature": 0.6, "top_k": 20}
    generation |= {"top_p": None, "max_new_tokens": 5, "do_sample": True, "num_beams": 4}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    model = resolve_bundle(ModelConfig(str(folder), hf_overrides={"eos_token_id": 5})).model
    assert model.eos_token_ids == (7, 9, 5, 2)
    assert model.default_sampling == {"temperature": 0.6, "top_k": 20, "max_tokens": 5}


def test_the_user_may_drop_or_replace_the_sampling_defaults(folder):
    def defaults(source, **overrides):
        config = ModelConfig(
            str(folder), generation_config=source, override_generation_config=overrides
        )
        return resolve_bundle(config).model.default_sampling

    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    assert defaults("auto", top_k=3) == {"temperature": 0.6, "top_k": 3}
    assert defaults("vllm", max_new_tokens=9) == {"max_tokens": 9}
    for wrong in ({"temprature": 1}, {"top_p": 2}):
        with pytest.raises(ConfigError, match="override_generation_config"):
            defaults("auto", **wrong)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_auto_dtype_is_the_checkpoints(folder, key):
    overrides = {"dtype": None} | {key: "bfloat16"}
    assert resolve(folder, hf_overrides=overrides).dtype == "bfloat16"
    assert resolve(folder, hf_overrides=overrides, dtype="float16").dtype == "float16"


@pytest.mark.parametrize(
    ("scaling", "default", "limit"),
    [
        (None, 2048, 2048),
        ({"type": "linear", "factor": 2}, 4096, 4096),
        ({"type": "dynamic", "factor": 2}, 4096, 4096),
        ({"type": "yarn", "factor": 8}, 4096, 4096),
        ({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 2048, 2048),
        ({"type": "longrope", "short_factor": [1] * 16, "long_factor": [2] * 16}, 512, 2048),
    ],
)
def test_context_length_follows_the_rope_scaling(scaling, default, limit):
    folder = tiny_checkpoint()
    overrides = {"rope_scaling": scaling and scaling | {"original_max_position_embeddings": 512}}
    assert resolve(folder, hf_overrides=overrides).max_model_len == default
    assert resolve(folder, hf_overrides=overrides, max_model_len=limit).max_model_len == limit
    with pytest.raises(ConfigError, match=f"max_model_len={limit + 1} .* {limit}"):
        resolve(folder, hf_overrides=overrides, max_model_len=limit + 1)


def test_a_context_has_a_limit_whatever_the_config_claims():
    folder, endless = tiny_checkpoint(), {"max_position_embeddings": 10**12}
    assert resolve(folder, hf_overrides=endless, max_model_len=2**24).max_model_len == 2**24
    for length in (None, 2**24 + 1):
        with pytest.raises(ConfigError, match=f"max_model_len.* {2**24}"):
            resolve(folder, hf_overrides=endless, max_model_len=length)


def test_overrides_reach_a_nested_text_config(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"hidden_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = {"max_position_embeddings": 99, "text_config": {"vocab_size": 7}}
    model = resolve(tmp_path, load_format="dummy", hf_overrides=overrides)
    assert (model.max_model_len, model.vocab_size) == (99, 7)
    assert model.hf_config["text_config"]["hidden_size"] == 64


def test_another_tokenizer_replaces_the_models(folder):
    (folder / "tokenizer.json").unlink()
    bundle = resolve_bundle(ModelConfig(str(folder), tokenizer=str(tiny_checkpoint("gpt2"))))
    assert bundle.tokenizer.eos_token_id == 2


def test_a_draft_follows_its_target():
    config = ModelConfig(str(tiny_checkpoint()), dtype="bfloat16", max_model_len=64)

    def draft(folder):
        return resolve_bundle(config, SpeculativeConfig("draft_model", str(folder))).draft

    model = draft(tiny_checkpoint("gpt2"))
    assert (model.hf_config["model_type"], model.dtype) == ("gpt2", "bfloat16")
    assert model.max_model_len == 64
    assert resolve_bundle(config, SpeculativeConfig("ngram")).draft is None
    with pytest.raises(ConfigError, match=f"vocabulary of 400, .* {VOCAB_SIZE}"):
        draft(tiny_checkpoint(vocab_size=400))


@pytest.mark.parametrize(
    "config",
    [
        {"quantization": "awq"},
        {"max_model_len": 0},
        {"revision": "main"},
        {"tokenizer_revision": "main"},
    ],
)
def test_a_bad_field_is_named(config):
    with pytest.raises(ConfigError, match=next(iter(config)).removeprefix("tokenizer_")):
        resolve_bundle(ModelConfig(str(tiny_checkpoint()), **config))


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("config.json", b"{"),
        ("config.json", b"[]"),
        ("config.json", b"\xff"),
        ("generation_config.json", b'{"top_p": 2}'),
        ("generation_config.json", b'{"top_p": 0}'),
        ("generation_config.json", b'{"top_k": 1.5}'),
        ("generation_config.json", b'{"temperature": Infinity}'),
        ("generation_config.json", b'{"eos_token_id": "2"}'),
        ("tokenizer_config.json", b'{"split_special_tokens": true}'),
    ],
)
def test_a_bad_file_is_named(folder, filename, content):
    (folder / filename).write_bytes(content)
    with pytest.raises(ModelError, match=filename):
        resolve_bundle(ModelConfig(str(folder)))


def test_a_path_that_holds_no_model_is_named(tmp_path):
    (tmp_path / "model.gguf").touch()
    for path, fault in [
        (tmp_path, "has no config.json"),
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "model.gguf", "is a file"),
    ]:
        with pytest.raises(ModelError, match=f"{path} {fault}"):
            resolve(path)
