"""LoRA in the engine, against `peft`."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig
from lockstep.protos.errors import ModelError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.adapters import CONFIG, WEIGHTS, find_adapter
from lockstep.workers.rank import start
from tests.support.engine.groups import bundle_of, shared_memory_seats, started_engine
from tests.support.engine.runs import run
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import load_oracle, oracle_logits, random_tokens

LORA = LoraConfig(max_loras=2, max_rank=8)
PROMPT = tuple(random_tokens(40, VOCAB_SIZE))
GREEDY = TokenSampling(8, ignore_eos=True, logprobs=2)
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.1.self_attn.q_proj": 20}}
STYLES = {
    "llama": ({}, ATTENTION | PATTERNS | {"use_rslora": True}),
    "phi3": ({}, {"target_modules": ["gate_up_proj"], "layers_to_transform": [1]}),
    "gpt2": ({"fan_in_fan_out": True}, {"fan_in_fan_out": True, "target_modules": ["c_attn"]}),
}


def found(folder, model=None):
    return find_adapter(str(folder), bundle_of(model or tiny_checkpoint(), lora=LORA).model).adapter


def submissions_for(adapters):
    return [
        Submission(i, TokenPrompt(PROMPT, adapter=adapter), GREEDY)
        for i, adapter in enumerate(adapters)
    ]


def assert_is_greedy_output_of(oracle, outcome):
    logits = oracle_logits(oracle, [*PROMPT, *outcome.token_ids[:-1]])[len(PROMPT) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert list(outcome.token_ids) == best.indices.tolist()
    assert [p.logprob for p in outcome.logprobs] == pytest.approx(best.values.tolist(), abs=3e-4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    for seed, folder in enumerate(folders):
        make_adapter(tiny_checkpoint(), folder, seed, **(ATTENTION if seed == 2 else {}))
    return folders


@pytest.fixture(scope="module")
def alone(folders):
    """Each adapter's outcome by itself, then that of an engine without LoRA."""
    with started_engine(tiny_checkpoint(), lora=LORA, enable_prefix_caching=False) as engine:
        adapted = [run(engine, submissions_for([found(folder)]))[0] for folder in folders]
    with started_engine(tiny_checkpoint()) as engine:
        return adapted + run(engine, submissions_for([None]))


@pytest.mark.parametrize("family", STYLES)
def test_two_adapters_and_the_base_in_one_batch_equal_peft(family, tmp_path, monkeypatch):
    model, places = tiny_checkpoint(family), (tmp_path / "a", tmp_path / "b")
    oracles = [make_adapter(model, places[i], i, **style) for i, style in enumerate(STYLES[family])]
    submissions = submissions_for([*(found(place, model) for place in places), None])
    with started_engine(model, lora=LORA) as engine:
        outcomes = run(engine, submissions)
        assert engine.load.steps < 2 * GREEDY.max_tokens
    assert len({outcome.token_ids for outcome in outcomes}) == 3
    # As on CUDA, where the closing matrices are divided by their inputs.
    monkeypatch.setattr(start, "build_kernels", lambda *_: ReferenceKernels(fixed_order=False))
    with started_engine(model, 2, lora=LORA) as engine:
        outcomes += run(engine, submissions)
    for oracle, outcome in zip([*oracles, load_oracle(model)] * 2, outcomes, strict=True):
        assert_is_greedy_output_of(oracle, outcome)


@pytest.mark.parametrize(
    ("ranks", "group"), [(1, {}), (4, {}), (2, {"stages": 2}), (4, {"seats": shared_memory_seats})]
)
def test_more_adapters_than_slots_keep_their_bits(ranks, group, folders, alone):
    options = {"lora": LORA, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 10}
    with started_engine(tiny_checkpoint(), ranks, **group, **options) as engine:
        assert run(engine, submissions_for([*map(found, folders), None] * 2)) == alone * 2


def test_pages_are_shared_by_an_adapters_contents_alone(folders, tmp_path):
    copy = shutil.copytree(folders[0], tmp_path / "copy")
    adapters = [None, found(folders[0]), found(folders[1]), found(copy), None]
    with started_engine(tiny_checkpoint(), lora=LORA) as engine:
        cached = [run(engine, [s])[0].cached_tokens for s in submissions_for(adapters)]
    assert cached == [0, 0, 0, 32, 32]


def rewritten(folder, copy, change):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    save_file(change(load_file(folder / WEIGHTS)), copy / WEIGHTS)
    return copy


def nan_in_layer_0(tensors):
    return {name: t * (torch.nan if ".0.mlp.up" in name else 1) for name, t in tensors.items()}


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 2)])
def test_an_adapter_that_does_not_load_fails_only_its_requests(
    ranks, stages, folders, alone, tmp_path
):
    broken = found(rewritten(folders[0], tmp_path, nan_in_layer_0))
    changed = replace(found(folders[0]), digest="before")
    adapters = [found(folders[1]), broken, changed, broken, found(folders[2]), None]
    with started_engine(tiny_checkpoint(), ranks, stages=stages, lora=LORA) as engine:
        first, nan, stale, nan_again, *rest = run(engine, submissions_for(adapters))
    assert "holds NaN" in str(nan.error) == str(nan_again.error)
    assert "has changed" in str(stale.error)
    assert [first, *rest] == alone[1:]


def test_a_broken_named_adapter_stops_the_start(folders, tmp_path):
    lora = replace(LORA, modules=(("sql", str(rewritten(folders[0], tmp_path, nan_in_layer_0))),))
    refused = pytest.raises(ModelError, match=r"'sql' did not load.*up_proj\.lora_A")
    with refused, started_engine(tiny_checkpoint(), lora=lora):
        pass


def test_an_engine_without_lora_refuses_an_adapter(folders):
    with started_engine(tiny_checkpoint()) as engine:
        assert "enable_lora" in str(run(engine, submissions_for([found(folders[0])]))[0].error)


@pytest.mark.parametrize(
    ("style", "named"),
    [
        ({"r": 9}, "rank 9, above max_lora_rank=8"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* is not LoRA on"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_adapter_are_refused_by_name(style, named, tmp_path):
    make_adapter(tiny_checkpoint(), tmp_path, **style)
    with pytest.raises(ModelError, match=named):
        found(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: {k: t[1:, 1:].clone() for k, t in tensors.items()}, "the model implies"),
        (lambda tensors: {k: t for k, t in tensors.items() if "lora_A" in k}, "None"),
        (lambda tensors: {}, "holds no tensor"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, named, folders, tmp_path):
    with pytest.raises(ModelError, match=named):
        found(rewritten(folders[0], tmp_path, change))


@pytest.mark.parametrize("name", ["pissa_niter_4", "lora_ga", "astra", "from_a_later_peft"])
def test_a_start_that_is_not_known_to_leave_the_base_is_refused(name, folders, tmp_path):
    config = shutil.copytree(folders[0], tmp_path / "copy") / CONFIG
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": name}))
    with pytest.raises(ModelError, match=f"init_lora_weights='{name}'"):
        found(config.parent)


def test_a_file_cut_short_is_refused(folders, tmp_path):
    weights = rewritten(folders[0], tmp_path, dict) / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ModelError, match="cannot read the adapter"):
        found(tmp_path)
