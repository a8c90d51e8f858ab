"""A Gemma 3 checkpoint starts with the same options as it would with its tower left out."""

import itertools
import json
import shutil
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, SamplingParams
from lockstep.protos.config import CacheConfig, GroupConfig, ModelConfig
from lockstep.protos.errors import InvalidRequestError, ModelError, StartupError
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.rank.memory import cache_sizes
from lockstep.workers.rank.memory.host import count_host_pages
from lockstep.workers.rank.start import start_engine
from tests.support.engine.groups import bundle_of, started_engine
from tests.support.engine.pictures import alone, submissions, vision_of
from tests.support.engine.runs import run
from tests.support.models.checkpoints import VOCAB_SIZE
from tests.support.models.vision import vision_checkpoint
from tests.support.pictures import file_of, noise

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


def spoiling(word, change):
    def spoil(folder, _):
        tensors = load_file(path := folder / "model.safetensors")
        key = next(key for key in tensors if "vision_tower" in key and word in key)
        save_file(tensors | {key: change(tensors[key]).contiguous()}, path)

    return spoil


def starve_the_last_rank_once(_, monkeypatch):
    calls = itertools.count()

    def count_pages(*arguments):
        if next(calls) == 1:
            raise StartupError("no memory is left")
        return count_host_pages(*arguments)

    monkeypatch.setattr(cache_sizes, "count_host_pages", count_pages)


# Only the ranks can find these. Each has its ranks in a stage, its stages, and the log's words.
LOAD_FAULTS = {
    "more ranks than heads": (lambda *_: None, 4, 1, "3 attention heads"),
    "a missing tensor": (lambda f, _: strip(f, "post_layernorm.bias"), 1, 2, "is missing"),
    "a wrong shape": (spoiling("fc1.weight", lambda x: x[1:]), 1, 1, "has shape"),
    "an overflow": (spoiling("patch_embedding.bias", lambda x: x * 0 + 3e38), 2, 2, "not finite"),
    "no memory on one rank": (starve_the_last_rank_once, 2, 1, "no memory is left"),
}


@pytest.mark.parametrize("fault", LOAD_FAULTS)
def test_a_group_starts_again_without_a_tower_that_does_not_load(
    fault, folder, caplog, monkeypatch
):
    spoil, ranks, stages, words = LOAD_FAULTS[fault]
    expected = alone("gemma3")[2]
    spoil(folder, monkeypatch)
    with started_engine(folder, ranks, stages=stages, num_gpu_blocks_override=16) as engine:
        pictured, text = run(engine, submissions("gemma3")[1:])
    assert text == expected
    assert isinstance(pictured.error, InvalidRequestError) and "only text" in str(pictured.error)
    [_, reason] = caplog.text.split("takes only text")
    assert words in reason


def test_a_group_that_is_told_about_the_tower_does_as_it_is_told(folder, caplog):
    config = GroupConfig(cache=CacheConfig(num_gpu_blocks_override=16))
    for with_tower in (True, False):
        with closing(start_engine(bundle_of(folder), config, with_tower=with_tower)) as engine:
            assert engine.capacity.has_tower is with_tower
    strip(folder, "post_layernorm.bias")
    with pytest.raises(ModelError, match=r"vision tower.*is missing"):
        start_engine(resolve_bundle(ModelConfig(str(folder))), config, with_tower=True)
    assert "takes only text" not in caplog.text


def test_a_fault_outside_the_tower_or_a_wish_for_pictures_still_stops_the_start(folder, caplog):
    strip(folder, "post_layernorm.bias")
    with pytest.raises(ModelError, match=r"vision tower.*is missing.*--language-model-only"):
        LLM(folder, device="cpu", limit_mm_per_prompt={"image": 1})
    strip(folder, "input_layernorm")
    with pytest.raises(ModelError, match=r"input_layernorm.* is missing"):
        LLM(folder, device="cpu")
    assert "takes only text" not in caplog.text


@pytest.mark.parametrize("is_in_the_tower", [True, False])
def test_a_client_is_refused_a_picture_and_served_text(is_in_the_tower, folder):
    if is_in_the_tower:
        strip(folder, "post_layernorm.bias")
    else:
        (folder / SETTINGS).write_text(json.dumps({"resample": "bicubic"}))
    vision, picture = vision_of("gemma3"), file_of(noise(8, 8))
    ids = [7, *[vision.token_id] * vision.max_tokens]
    with LLM(folder, device="cpu", num_gpu_blocks_override=16) as llm:
        generate = partial(llm.generate, sampling_params=SamplingParams(max_tokens=1))
        with pytest.raises(InvalidRequestError, match="only text"):
            generate({"prompt_token_ids": ids, "multi_modal_data": {"image": picture}})
        assert generate({"prompt_token_ids": ids})[0].outputs[0].token_ids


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
