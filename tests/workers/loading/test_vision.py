"""A Gemma 3 checkpoint starts with the same options as it would with its tower left out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, SamplingParams
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.workers.loading.resolve import resolve_bundle
from tests.support.engine.groups import started_engine
from tests.support.engine.pictures import alone, started, submissions
from tests.support.engine.runs import run
from tests.support.models.checkpoints import VOCAB_SIZE
from tests.support.models.vision import vision_checkpoint

SETTINGS = "preprocessor_config.json"


def strip(folder, *modules, pickled=False):
    tensors = load_file(path := folder / "model.safetensors")
    kept = {key: x for key, x in tensors.items() if not any(name in key for name in modules)}
    if pickled:
        torch.save(kept, folder / "pytorch_model.bin")
        path.unlink()
    else:
        save_file(kept, path)


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


FAULTS = {
    "no settings": (lambda f: (f / SETTINGS).unlink(), SETTINGS),
    "broken settings": (lambda f: (f / SETTINGS).write_text("{"), "not valid JSON"),
    "no tower": (lambda f: strip(f, "vision_tower", "multi_modal"), "weights for vision_tower"),
    "no projector": (lambda f: strip(f, "multi_modal"), "weights for multi_modal_projector"),
    "no tower in a pickle": (lambda f: strip(f, "vision_tower", pickled=True), "vision_tower"),
    "a pruned vocabulary": (lambda f: configure(f, image_token_index=VOCAB_SIZE), "token"),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(vision_checkpoint("gemma3"), tmp_path / "model")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_tower_that_cannot_serve_stops_only_a_start_that_asks_for_pictures(fault, folder, caplog):
    spoil, words = FAULTS[fault]
    spoil(folder)
    with started_engine(folder) as engine:
        assert run(engine, submissions("gemma3")[2:]) == alone("gemma3")[2:]
    assert words in caplog.text.partition("takes only text")[2]
    for asking in ({"max_pictures": 2}, {"mm_processor_kwargs": {"do_pan_and_scan": True}}):
        with pytest.raises(ModelError, match=f"{words}.*--language-model-only"):
            resolve_bundle(ModelConfig(str(folder), **asking))


def test_a_tower_in_a_pickle_is_found(folder):
    strip(folder, pickled=True)
    with started_engine(folder) as engine:
        assert run(engine, submissions("gemma3")) == alone("gemma3")


def test_more_ranks_than_the_tower_has_heads_are_refused_in_its_name():
    refusal = "vision tower.* 3 attention heads.*--language-model-only"
    with pytest.raises(ConfigError, match=refusal), started("gemma3", 4):
        pass


def test_settings_that_are_null_as_published_and_a_context_shorter_than_a_picture(folder):
    nulls = ("do_convert_rgb", "do_pan_and_scan", "pan_and_scan_max_num_crops")
    nulls += ("pan_and_scan_min_crop_size", "pan_and_scan_min_ratio_to_activate")
    (folder / SETTINGS).write_text(json.dumps(dict.fromkeys(nulls) | {"resample": 2}))
    options = {"max_model_len": 8, "num_gpu_blocks_override": 1, "max_num_batched_tokens": 2}
    replies, params = [], SamplingParams(temperature=0, max_tokens=4)
    for text_only in (False, True):
        with LLM(folder, device="cpu", language_model_only=text_only, **options) as llm:
            [output] = llm.generate({"prompt_token_ids": [7, 8, 9]}, params, use_tqdm=False)
        replies.append(output.outputs[0].token_ids)
    assert replies[0] == replies[1]
