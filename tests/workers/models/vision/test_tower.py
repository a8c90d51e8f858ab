"""Every family's tower, through the engine, against `transformers` and against itself."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.isa import ISA_VARIABLE, supported_isas
from lockstep.protos.config import (
    GroupConfig,
    LoraConfig,
    ModelConfig,
    RequestConfig,
    SpeculativeConfig,
)
from lockstep.protos.errors import ModelError
from lockstep.protos.pictures import Picture
from lockstep.protos.tokens.sequences import Submission
from lockstep.workers.architectures.towers import TOWERS
from lockstep.workers.engine.cache import loads
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.loading.version import fingerprint_of
from lockstep.workers.rank.rehearsal import rehearse
from lockstep.workers.rank.start import start_engine
from tests.support.engine.groups import shared_memory_seats, started_engine
from tests.support.engine.pictures import (
    SAMPLING,
    alone,
    pictures_of,
    started,
    submissions,
    vision_of,
)
from tests.support.engine.runs import run, step_into
from tests.support.marks import slow
from tests.support.models.vision import (
    CASES,
    oracle_logprobs,
    prompt_of,
    random_picture,
    vision_checkpoint,
)

UNLIKE = ("idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4")
each_kind = pytest.mark.parametrize("name", [x if x in UNLIKE else slow(x) for x in CASES])


def test_every_tower_has_a_case():
    assert {case.model_type for case in CASES.values()} == set(TOWERS)


@pytest.mark.parametrize("name", CASES)
def test_the_logprobs_are_those_of_transformers(name):
    prompt, ours = submissions(name)[0].prompt, alone(name)[0]
    expected = oracle_logprobs(name, prompt, ours.token_ids)
    ids = [*prompt.ids[1:], *ours.token_ids]
    got = [entry.logprob for entry in (*ours.prompt_logprobs, *ours.logprobs)]
    assert got == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-4)


def test_qwen2_5_vl_with_its_config_flat_as_it_is_published(tmp_path):
    folder = shutil.copytree(vision_checkpoint("qwen2_5_vl"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(config))
    with started_engine(folder) as engine:
        assert run(engine, submissions("qwen2_5_vl")) == alone("qwen2_5_vl")


@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_gemma3s_tower_under_its_older_and_newer_names(prefix, tmp_path):
    folder = shutil.copytree(vision_checkpoint("gemma3"), tmp_path / "model")
    tensors, module = load_file(folder / "model.safetensors"), r".*vision_tower\.(vision_model\.)?"
    renamed = {re.sub(module, prefix, key): tensor for key, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    with started_engine(folder) as engine:
        assert run(engine, submissions("gemma3")) == alone("gemma3")


@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"lora": LoraConfig(1, 4)}, {"kv_cache_dtype": "fp8_e4m3"}],
    ids=lambda options: next(iter(options)),
)
def test_the_same_bits_beside_the_decoders_options(options):
    with started("gemma4", max_num_batched_tokens=256, **options) as engine:
        expected = run(engine, submissions("gemma4"))
    with started("gemma4", 2, **options) as engine:
        assert run(engine, submissions("gemma4")) == expected
    assert {outcome.finish for outcome in expected} == {"length"}


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 as E2B"])
def test_random_weights_take_pictures(name):
    bundle = resolve_bundle(ModelConfig(str(vision_checkpoint(name)), load_format="dummy"))
    with closing(start_engine(bundle, GroupConfig())) as engine:
        assert run(engine, submissions(name)[:1])[0].finish == "length"


def test_pages_kept_in_host_memory_serve_only_their_own_picture():
    vision, options = vision_of("idefics3"), {"num_gpu_blocks_override": 16}
    requests = [
        Submission(i, prompt_of(vision, 4, random_picture(16, 16, i % 3), 20), SAMPLING)
        for i in range(6)
    ]
    with started("idefics3", kv_offloading_size=0.01, **options) as engine:
        engine.open_pages("fp_test")
        outcomes = [run(engine, [request])[0] for request in requests]
    assert outcomes[3:] == outcomes[:3] and outcomes[0] != outcomes[1] != outcomes[2]
    assert [outcome.cached_tokens for outcome in outcomes[:3]] == [0, 4, 4]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", slow("qwen2_5_vl"), slow("gemma4")])
def test_pages_from_a_folder_may_end_inside_a_picture_or_after_it(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loads, "LEAST_TOKENS", 4)
    monkeypatch.setattr(loads, "GRACE_S", 600.0)
    (first, second), vision = pictures_of(name), vision_of(name)
    other = random_picture(first.height, first.width, 9)
    layouts = [(5, first, 3, second, 7), (5, first), (5, other, 3, second, 7)]
    requests = [Submission(i, prompt_of(vision, *x), SAMPLING) for i, x in enumerate(layouts)]
    with started(name, enable_prefix_caching=False) as engine:
        expected = run(engine, requests)
    with started(name, 2, seats=shared_memory_seats, kv_cache_dir=str(tmp_path)) as engine:
        engine.open_pages("fp_test")
        run(engine, requests[:2])
    with started(name, kv_cache_dir=str(tmp_path)) as engine:
        engine.open_pages("fp_test")
        outcomes = []
        for request in requests:
            outcomes += run(engine, [request])
            engine.reset_prefix_cache()
    whole = [(len(request.prompt.ids) - 1) // 4 * 4 for request in requests]
    assert outcomes == expected and [x.cached_tokens for x in outcomes[:2]] == whole[:2]
    assert outcomes[2].cached_tokens <= 4


def test_experts_may_be_stored_transposed_as_qwen_publishes_them(tmp_path):
    folder = shutil.copytree(vision_checkpoint("qwen3_vl_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    turned = {k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors | turned, folder / "model.safetensors")
    with started_engine(folder) as engine:
        assert turned and run(engine, submissions("qwen3_vl_moe")) == alone("qwen3_vl_moe")


@each_kind
def test_the_same_bits_in_chunks_then_cached_then_resumed_as_after_a_failure(name):
    with started(name) as engine:
        assert run(engine, submissions(name)) == alone(name)
        assert (cached := run(engine, submissions(name))) == alone(name)
        assert cached[1].cached_tokens > 0 and engine.load.encoded_pictures == 2
    with started(name) as engine:
        whole, submission = alone(name)[0], submissions(name)[0]
        [rest] = run(engine, [replace(submission, output_ids=whole.token_ids[:3], attempt=1)])
        assert rest.logprobs == whole.logprobs[3:]


@each_kind
def test_the_same_bits_on_two_ranks_with_speculation(name):
    speculation = SpeculativeConfig(prompt_lookup_min=1)
    with started(name, 2, speculation, seats=shared_memory_seats) as engine:
        assert run(engine, submissions(name)) == alone(name)
        assert engine.load.draft_tokens


@pytest.mark.parametrize(
    ("name", "ranks", "stages"), [("qwen3_vl", 2, 2), ("gemma3", 1, 3), slow("qwen3_5", 1, 2)]
)
def test_the_same_bits_in_a_pipeline(name, ranks, stages):
    with started(name, ranks, stages=stages) as engine:
        assert run(engine, submissions(name)) == alone(name)


def test_a_first_stage_must_hold_the_layers_that_pictures_enter(caplog):
    with started("qwen3_vl", stages=3) as engine:
        assert run(engine, submissions("qwen3_vl")[2:]) == alone("qwen3_vl")[2:]
    assert "takes only text: pipeline_parallel_size=3 leaves" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
@pytest.mark.parametrize("isa", supported_isas()[1:])
def test_the_same_bits_on_every_instruction_set(name, isa, monkeypatch):
    expected = alone(name)
    monkeypatch.setenv(ISA_VARIABLE, isa)
    with started(name, num_threads=2) as engine:
        assert run(engine, submissions(name)) == expected


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_the_same_bits_after_preemption(name):
    task = replace(SAMPLING, max_tokens=30)
    prompts = [prompt_of(vision_of(name), 1 + i, pictures_of(name)[1], 1) for i in range(3)]
    requests = [Submission(i, prompt, task) for i, prompt in enumerate(prompts)]
    with started(name) as engine:
        expected = run(engine, requests)
    with started(name, num_gpu_blocks_override=18, max_num_batched_tokens=64) as engine:
        assert run(engine, requests) == expected
        assert engine.load.preemptions


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_an_audit_on_another_group_gives_the_same_marks(name):
    marked = replace(submissions(name)[0], marked=True)
    with started(name, audit_fraction=1.0) as engine:
        [reply] = run(engine, [marked])
    with started(name, audit_fraction=1.0) as engine:
        [replay] = run(engine, [replace(marked, replayed_ids=reply.token_ids)])
        assert replay.marks == reply.marks != () and engine.load.encoded_pictures == 2


@each_kind
def test_prompts_that_differ_in_one_pixel_share_no_page_from_the_picture_on(name):
    picture = pictures_of(name)[0]
    changed = bytes([picture.pixels[0] ^ 128]) + picture.pixels[1:]
    other = Picture.of(picture.height, picture.width, changed)
    first, second = (
        Submission(i, prompt_of(vision_of(name), 9, each, 20), SAMPLING)
        for i, each in enumerate((picture, other))
    )
    with started(name) as engine:
        [fresh] = run(engine, [second])
    with started(name) as engine:
        [before], [after] = run(engine, [first]), run(engine, [second])
    assert after == fresh != before
    # A recurrent model can also skip only as far as a state was saved.
    assert after.cached_tokens == 8 or (name.startswith("qwen3_5") and after.cached_tokens < 8)


def test_a_picture_is_encoded_once_for_each_salt():
    vision, picture = vision_of("idefics3"), pictures_of("idefics3")[0]
    with started("idefics3") as engine:
        for index, (salt, encoded) in enumerate([("", 1), ("", 1), ("a", 2), ("", 2)]):
            prompt = prompt_of(vision, index, picture, 1, picture, cache_salt=salt)
            run(engine, [Submission(index, prompt, SAMPLING)])
            assert engine.load.encoded_pictures == encoded


def test_a_stream_gets_a_token_in_every_step_while_a_picture_is_encoded():
    vision, outcomes = vision_of("qwen3_vl"), {}
    stream = Submission(0, prompt_of(vision, 1), replace(SAMPLING, max_tokens=400))
    with started("qwen3_vl") as engine:
        engine.submit([stream, Submission(1, prompt_of(vision, random_picture(32, 32)), SAMPLING)])
        steps = 0
        while not engine.load.encoded_pictures:
            step_into(engine, outcomes)
            assert len(outcomes[0].token_ids) == (steps := steps + 1)
    assert steps > 20


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "gemma4"])
def test_text_has_the_same_bits_without_the_tower_which_then_refuses_pictures(name, tmp_path):
    folder = shutil.copytree(vision_checkpoint(name), tmp_path / "text")
    (folder / "preprocessor_config.json").unlink()
    with started_engine(folder) as engine:
        assert run(engine, submissions(name)[2:]) == alone(name)[2:]
        assert "vision tower" in str(run(engine, submissions(name)[:1])[0].error)


def test_the_tower_is_left_out_when_no_picture_is_allowed_or_its_weights_are_gone(tmp_path):
    folder = shutil.copytree(vision_checkpoint("gemma3"), tmp_path / "model")

    def resolved(**options):
        bundle = resolve_bundle(ModelConfig(str(folder), **options))
        return bundle.model.vision, fingerprint_of(bundle, GroupConfig(), RequestConfig())

    usual, without = resolved(), resolved(max_pictures=0)
    assert usual[0] and not without[0]
    assert len({usual[1], without[1], resolved(mm_processor_kwargs={"image_std": 1})[1]}) == 3
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "vision" not in k}, folder / "model.safetensors")
    assert resolved()[0] is None


@pytest.mark.parametrize(
    ("name", "file", "changes", "fault"),
    [
        ("gemma3", "config", {"mm_tokens_per_image": 9}, "mm_tokens_per_image=9"),
        ("idefics3", "config", {"scale_factor": 3}, "scale_factor=3"),
        ("qwen3_vl", "config", {"vision_config": {"depth": 2}}, "deepstack_visual_indexes"),
        ("qwen3_vl", "config", {"vision_config": {"num_heads": 7}}, "num_heads=7"),
        ("qwen3_vl", "preprocessor_config", {"max_pixels": "all"}, "max_pixels='all'"),
        ("gemma3", "preprocessor_config", {"image_std": [1, 0, 1]}, "image_std"),
        ("gemma3", "preprocessor_config", {"image_mean": [1, "0", 1]}, "image_mean"),
    ],
)
def test_a_bad_setting_is_named_with_the_way_around_it(name, file, changes, fault, tmp_path):
    folder = shutil.copytree(vision_checkpoint(name), tmp_path / "model")
    path = folder / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelError, match=f"{fault}.*--language-model-only"):
        resolve_bundle(ModelConfig(str(folder), max_pictures=1))
    assert resolve_bundle(ModelConfig(str(folder), max_pictures=0)).model.vision is None
    assert resolve_bundle(ModelConfig(str(folder))).model.vision is None


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 as E2B"])
def test_new_weights_are_refused_ahead_of_an_update_if_the_tower_lacks_one(name, tmp_path):
    folder = shutil.copytree(vision_checkpoint(name), tmp_path / "model")
    rehearse(model := resolve_bundle(ModelConfig(str(folder))).model)
    tensors = load_file(folder / "model.safetensors")
    del tensors[next(key for key in tensors if "patch_embed" in key)]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"patch_embed.* is missing.*--language-model-only"):
        rehearse(model)


def test_a_picture_that_does_not_fit_fails_alone():
    good = submissions("idefics3")[1]
    span, vision = good.prompt.pictures[0], vision_of("idefics3")
    bad = [
        prompt_of(vision, 2, random_picture(8, 8)),
        replace(good.prompt, pictures=(replace(span, length=3),)),
        replace(good.prompt, pictures=(replace(span, start=3),)),
        replace(good.prompt, pictures=(span, span)),
        prompt_of(vision, 2, replace(span.picture, pixels=b"")),
    ]
    requests = [Submission(10 + i, prompt, SAMPLING) for i, prompt in enumerate(bad)]
    with started("idefics3") as engine:
        *refused, served = run(engine, [*requests, good])
    assert all(str(outcome.error).startswith("a picture is") for outcome in refused)
    assert served == alone("idefics3")[1]
