"""Pictures beside draft models and heads, moved pages, and weights that are stored quantized."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.protos.config import SpeculativeConfig
from lockstep.protos.tokens.sequences import Submission
from lockstep.workers.pages.neighbours import Access
from tests.support.engine.groups import shared_memory_seats, started_engine
from tests.support.engine.pictures import (
    SAMPLING,
    alone,
    pictures_of,
    started,
    submissions,
    vision_of,
)
from tests.support.engine.runs import run
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.draft_heads import TAPS, Eagle3
from tests.support.models.minifloats import minifloat_checkpoint
from tests.support.models.quantized import quantize_checkpoint
from tests.support.models.vision import prompt_of, vision_checkpoint

NARROW = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


def draft_model(folder):
    return SpeculativeConfig("draft_model", str(tiny_checkpoint(**NARROW)))


def eagle3(folder):
    head = Eagle3(tiny_checkpoint(**NARROW), hidden=48, options={TAPS: [0, 1, 3]})
    return SpeculativeConfig("eagle3", str(head.save(folder)))


def mtp(folder):
    """Its block is a copy of the model's layer of full attention."""
    path = shutil.copytree(vision_checkpoint("qwen3_5"), folder) / "model.safetensors"
    parts = [(key.partition("layers.1.")[2], x) for key, x in load_file(path).items()]
    head = {f"mtp.layers.0.{name}": x.clone() for name, x in parts if name}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head |= {f"mtp.{name}.weight": torch.zeros(48) for name in norms}
    save_file(head | {"mtp.fc.weight": torch.eye(48).repeat(1, 2)}, path)
    return SpeculativeConfig("mtp", str(folder))


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        *((name, drafter) for name in ("gemma3", "qwen3_vl") for drafter in (draft_model, eagle3)),
        ("qwen3_5", mtp),
    ],
)
def test_the_same_bits_with_a_draft_model_or_head(name, drafter, tmp_path):
    tokens = 64 if drafter is draft_model else 11  # a model must catch up before it can guess
    with started(name, 2, drafter(tmp_path / "head"), max_num_batched_tokens=tokens) as engine:
        speculator = engine._speculator
        speculator._drafter.cost, speculator._depth = 0.0, lambda *_: 2
        speculator.observe = lambda *_: None
        for _ in ("computed", "cached"):
            assert run(engine, submissions(name)) == alone(name)
        assert engine.load.draft_tokens


@pytest.mark.usefixtures("no_load_is_late")
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_a_group_goes_on_within_a_picture_from_the_pages_of_a_prefill_group(name):
    first, second = pictures_of(name)
    request = Submission(0, prompt_of(vision_of(name), 70, first, 61, second), SAMPLING)
    options = {"kv_offloading_size": 0.01, "seats": shared_memory_seats}
    with started(name, **options) as lender, started(name, 2, **options) as borrower:
        for engine in (lender, borrower):
            engine.open_pages("fp_test", Access("127.0.0.1", "a secret"))
        expected = run(lender, [request])
        [outcome] = run(borrower, [replace(request, source=lender._cache.moves.store.address)])
        assert [outcome] == expected and borrower.load.encoded_pictures == 1
    assert outcome.cached_tokens > request.prompt.pictures[1].start


@pytest.mark.parametrize("modules", [r".*language_model.*_proj", r".*layers\..*(_proj|fc[12])"])
@pytest.mark.parametrize("layout", ["gptq8-act-order", "w8a16-act-order", "fp8-block"])
def test_weights_that_are_stored_quantized_with_the_tower_or_without(layout, modules, tmp_path):
    model = vision_checkpoint("gemma3")
    if layout.startswith("fp8"):
        packed, plain = minifloat_checkpoint(model, tmp_path, {modules: layout})
    else:
        packed, plain = quantize_checkpoint(model, layout, tmp_path, modules)
    outcomes = []
    for folder, ranks in ((plain, 1), (packed, 1), (packed, 2)):
        with started_engine(folder, ranks, num_gpu_blocks_override=64) as engine:
            outcomes += run(engine, submissions("gemma3")[:1])
    floats, ours = ([x.logprob for x in each.prompt_logprobs] for each in outcomes[:2])
    # Products with integers round their inputs to 8 bits as well.
    assert ours == pytest.approx(floats, abs=1e-3 if layout.startswith("fp8") else 0.2)
    assert outcomes[1] == outcomes[2]
