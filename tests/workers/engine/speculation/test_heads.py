"""Draft heads in the real engine. A head that is always wrong gives the right replies too, so its
logits are compared with its publisher's definition, and a planted one must be accepted."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.protos.config import LoraConfig, SpeculativeConfig
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.architectures.families import describe, describe_head
from lockstep.workers.engine.speculation import heads
from tests.support.engine.groups import bundle_of, shared_memory_seats, started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import random_tokens
from tests.support.models.draft_heads import TAPS, Eagle3, Mtp, reference_logits
from tests.support.models.hybrids import HYBRIDS, hybrid_checkpoint
from tests.support.models.minifloats import minifloat_checkpoint
from tests.support.models.quantized import quantize_checkpoint
from tests.support.models.shapes import DEEPSEEK, SIGMOID_EXPERTS

STEM = tuple(random_tokens(40, VOCAB_SIZE))
# They part from each other inside a page, and just after the end of one.
PROMPTS = [STEM, (*STEM[:32], 7, 8, 9), (*STEM[:20], 5), STEM[:1], (*STEM[:32], 7, *STEM[:20])]
SUBMISSIONS = [
    Submission(i, TokenPrompt(prompt), TokenSampling(7, i, i % 2, ignore_eos=True, logprobs=1))
    for i, prompt in enumerate(PROMPTS)
]
EAGLES = {
    "original": {},
    "SpecForge": {
        "options": {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "qwen2",
            "sliding_window": 4,  # copied from the served model's config, and not used
            "eagle_config": {TAPS: [1, 3, 5], "use_aux_hidden_state": True},
        }
    },
    "speculators": {
        "layout": "speculators",
        "own_embedding": True,
        "window": 12,
        "options": {"norm_before_residual": True, "norm_before_fc": True, TAPS: [0, 1, 8]},
    },
    "narrow, deep and with every token": {
        "layout": "speculators",
        "own_embedding": True,
        "hidden": 128,
        "layers": 2,
        "draft_vocab": VOCAB_SIZE,
        "options": {"target_hidden_size": 192, "fc_norm": True, "norm_output": True},
    },
}


def qwen_mtp(name):
    names = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    block = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return Mtp(*HYBRIDS[name], block, "mtp.layers.{}", names, norm_offset=1.0)


def deepseek_mtp(family, settings, **block):
    names = [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    return Mtp(family, settings, {"num_hidden_layers": 1, **block}, "model.layers.2", tuple(names))


MTPS = {
    "qwen3.5": qwen_mtp("qwen3.5"),
    "qwen3.5-moe": qwen_mtp("qwen3.5-moe"),
    "qwen3-next": qwen_mtp("qwen3-next"),
    "deepseek-v3": deepseek_mtp("deepseek_v3", DEEPSEEK, first_k_dense_replace=0),
    "glm4-moe": deepseek_mtp("glm4_moe", SIGMOID_EXPERTS, first_k_dense_replace=0),
    "glm4-moe-lite": deepseek_mtp("glm4_moe_lite", DEEPSEEK, mlp_layer_types=["sparse"]),
    "nemotron-h": Mtp(
        *HYBRIDS["nemotron-h-moe"],
        {"hybrid_override_pattern": "*E"},
        "mtp.layers.{}",
        tuple(f"mtp.layers.{x}" for x in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")),
        config={"num_nextn_predict_layers": 1},
    ),
}


def deep_llama():
    return tiny_checkpoint(num_hidden_layers=8, intermediate_size=64)


def check_guesses(served, speculative, head, monkeypatch, ranks=1, **options):
    """Compare every guess's logits, while drafts are in turn kept whole, in part and not at all."""
    with started_engine(served, **options) as engine:
        expected = run(engine, SUBMISSIONS)
    options |= {"max_num_batched_tokens": 24}
    with started_engine(served, ranks, speculative, **options) as engine:
        speculator, drafter = engine._speculator, engine._speculator._drafter
        decoder, propose, pick = (
            drafter._executor.runner._decoder,
            drafter.propose,
            heads.pick_guesses,
        )
        logits, seen = {}, []

        def recording_pick(executor, positions):
            for sequence, row in zip(positions, decoder.logits, strict=False):
                logits.setdefault(sequence, []).append(row.clone())
            return pick(executor, positions)

        def steered_propose(wanted):
            drafts = []
            for (sequence, _), draft in zip(wanted, propose(wanted), strict=True):
                made = len(sequence.tokens) - len(sequence.submission.prompt.ids)
                if draft:
                    seen.append((sequence, tuple(sequence.tokens), draft, logits.pop(sequence)))
                right = expected[sequence.submission.sequence_id].token_ids[made:][: len(seen) % 3]
                drafts.append((*right, *draft[len(right) :])[: len(draft)])
            return drafts

        monkeypatch.setattr(heads, "pick_guesses", recording_pick)
        drafter.cost, drafter.propose, speculator._balance_rows = 0.0, steered_propose, 1000
        speculator._depth = lambda sequence, _: 3 - sequence.submission.sequence_id % 2
        speculator.observe = lambda *_: None
        assert run(engine, SUBMISSIONS) == expected
        assert run(engine, SUBMISSIONS[:2]) == expected[:2]
        assert engine.load.prefix_hit_tokens >= 64
        assert 0 < engine.load.accepted_draft_tokens < engine.load.draft_tokens
    assert len(seen) > 8
    for sequence, tokens, draft, rows in seen:
        references = reference_logits(head, tokens, draft[:-1])
        for row, reference, guess in zip(rows, references, draft, strict=True):
            torch.testing.assert_close(row, reference[list(decoder.token_ids)], atol=2e-3, rtol=0)
            assert sequence.sampling.temperature or guess == reference.argmax()


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in EAGLES), ("speculators", 2)])
def test_eagle3_gives_the_logits_of_its_definition(name, ranks, tmp_path, monkeypatch):
    head = Eagle3(deep_llama(), **EAGLES[name])
    # With no method, the config shows that it is a head.
    method = "eagle3" if name == "original" else "draft_model"
    speculative = SpeculativeConfig(method, str(head.save(tmp_path / "head")))
    check_guesses(deep_llama(), speculative, head, monkeypatch, ranks)


def test_eagle3_beside_layers_that_give_back_their_pages(tmp_path, monkeypatch):
    served = tiny_checkpoint(
        "qwen3", use_sliding_window=True, sliding_window=8, max_window_layers=1
    )
    head = Eagle3(served, options={TAPS: [0, 1, 2]})
    speculative = SpeculativeConfig("eagle3", str(head.save(tmp_path / "head")))
    check_guesses(served, speculative, head, monkeypatch, block_size=8)
    with started_engine(served, 1, speculative) as engine:
        assert engine._scheduler.cache.layout.windows == (None, 8)


@pytest.mark.parametrize("name", MTPS)
def test_mtp_gives_the_logits_of_its_definition(name, tmp_path, monkeypatch):
    served, ranks = MTPS[name].save(tmp_path / "model"), 1 + list(MTPS).index(name) % 2
    check_guesses(served, SpeculativeConfig("mtp"), MTPS[name], monkeypatch, ranks)


@pytest.mark.parametrize("name", ["speculators", "glm4-moe"])
def test_heads_on_ranks_that_divide_attention_by_span(name, tmp_path, monkeypatch):
    if name in EAGLES:
        served, head = deep_llama(), Eagle3(deep_llama(), **EAGLES[name])
        speculative = SpeculativeConfig("eagle3", str(head.save(tmp_path / "head")))
    else:
        head, speculative = MTPS[name], SpeculativeConfig("mtp")
        served = head.save(tmp_path / "model")
    # Both models have three KV heads.
    check_guesses(served, speculative, head, monkeypatch, 2, seats=shared_memory_seats)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("deepseek-v3", "fp8-block"), ("qwen3.5-moe", "modelopt-nvfp4"), ("eagle3", "gptq4")],
)
def test_a_quantized_head_gives_the_logits_of_its_values(name, layout, tmp_path):
    if name == "eagle3":
        head = Eagle3(deep_llama(), "speculators").save(tmp_path / "head")
        folders = quantize_checkpoint(head, layout, tmp_path)
        runs = [(deep_llama(), SpeculativeConfig("eagle3", str(folder))) for folder in folders]
    else:
        folders = minifloat_checkpoint(MTPS[name].save(tmp_path / "model"), tmp_path, layout)
        runs = [(folder, SpeculativeConfig("mtp")) for folder in folders]
    logits = []
    for served, speculative in runs:
        with started_engine(served, 1, speculative, kernel_backend="reference") as engine:
            engine._speculator._drafter.cost = 0.0
            run(engine, [replace(SUBMISSIONS[0], task=TokenSampling(3, ignore_eos=True))])
            assert engine.load.draft_tokens == 1
            logits.append(engine._speculator._drafter._executor.runner._decoder.logits[0].clone())
    torch.testing.assert_close(*logits, atol=2e-3, rtol=0)


WIDTH = 192
ONE, SHIFT = torch.eye(WIDTH), torch.eye(WIDTH).roll(1, 0)  # `SHIFT` turns token k into k + 1


def plant(folder, changes=lambda _: {}, norm=1.0):
    """Make a model count: its layers add nothing, and each token's logits favour the next id."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            tensor.zero_()
        elif "norm" in name:
            tensor.fill_(norm)
        elif "embed" in name or "lm_head" in name:
            tensor.zero_()[:WIDTH] = WIDTH**0.5 * (SHIFT if "lm_head" in name else ONE)
    save_file(tensors | changes(tensors), folder / "model.safetensors")
    return folder


def acceptance(served, speculative, **options):
    task = TokenSampling(60, ignore_eos=True, temperature=1.0)
    prompts = [tuple(range(3, 40)), tuple(range(3, 50))]
    with started_engine(served, 1, speculative, **options) as engine:
        for index, prompt in enumerate(prompts):
            [outcome] = run(engine, [Submission(index, TokenPrompt(prompt), task)])
            assert outcome.token_ids == tuple(range(prompt[-1] + 1, prompt[-1] + 61))
        assert engine.load.draft_tokens > 60 and engine.load.prefix_hit_tokens
        return engine.load.accepted_draft_tokens / engine.load.draft_tokens


@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "lora": LoraConfig()}], ids=str)
def test_a_planted_eagle3_head_is_accepted(tmp_path, options):
    """It knows the next token only from the hidden state, which its MLP moves on by one."""
    served = plant(shutil.copytree(deep_llama(), tmp_path / "model"))
    head = Eagle3(served, draft_vocab=WIDTH - 2)
    w, head.token_ids = head.weights, torch.arange(2, WIDTH)
    for name, tensor in w.items():
        tensor.fill_("norm" in name)
    w["fc"][:, WIDTH : 2 * WIDTH], w["lm_head"][:] = ONE, WIDTH**0.5 * SHIFT[2:]
    w["layers.0.mlp.gate_proj"][:WIDTH] = w["layers.0.mlp.up_proj"][:WIDTH] = ONE
    w["layers.0.mlp.down_proj"][:, :WIDTH] = (SHIFT - ONE) / WIDTH**0.5
    speculative = SpeculativeConfig("eagle3", str(head.save(tmp_path / "head")))
    assert acceptance(served, speculative, **options) > 0.9


@pytest.mark.parametrize("name", MTPS)
def test_a_planted_mtp_head_is_accepted(tmp_path, name):
    """It too knows the next token only from the hidden state."""
    head = MTPS[name]
    joiner = {f"{head.names[2]}.weight": torch.cat([0 * ONE, SHIFT], 1)}
    served = plant(head.save(tmp_path / "model"), lambda _: joiner, 1 - head.norm_offset)
    assert acceptance(served, SpeculativeConfig("mtp")) > 0.9


def test_mtp_may_come_from_another_checkpoint_of_the_model(tmp_path, monkeypatch):
    head = MTPS["qwen3.5"]
    speculative = SpeculativeConfig("mtp", str(head.save(tmp_path / "model")))
    check_guesses(hybrid_checkpoint("qwen3.5"), speculative, head, monkeypatch)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 300}, "vocab_size=300 must be the served model's, 301"),
        ({"hidden_size": 128}, "hidden_size=128 must be the served model's hidden size, 192"),
        ({"draft_vocab_size": 999}, "draft_vocab_size=999 must be at most 301"),
        ({"model_type": "gpt2"}, "model_type='gpt2' is not supported"),
        ({TAPS: [1, 2, 9]}, f"{TAPS}=.* must list numbers from 0 to 8"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type='dflash' is not supported"),
        ({"fc_norm": True, "norm_before_fc": True}, "fc_norm=True cannot be set beside"),
    ],
)
def test_an_eagle3_head_that_does_not_fit_is_refused_by_its_key(tmp_path, changes, message):
    config = json.loads((deep_llama() / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=f"speculative_config: eagle3 from .*{message}"):
        bundle_of(deep_llama(), SpeculativeConfig("eagle3", str(tmp_path)))


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({}, (2, 4, 5)),
        ({TAPS: [1, 3, 4]}, (1, 3, 4)),
        ({"eagle_config": {TAPS: [1, 3, 4]}}, (2, 4, 5)),
        ({"eagle_config": {TAPS: [2, 4, 5]}}, (2, 4, 5)),
        ({"eagle_config": {TAPS: [1, 6, 8]}}, (1, 6, 8)),
    ],
)
def test_each_publishers_way_to_name_the_layers_that_a_head_reads(changes, taps):
    config = json.loads((deep_llama() / "config.json").read_text())
    assert describe_head("eagle3", config | changes, describe(config)).taps == taps


def test_a_map_that_leaves_the_vocabulary_is_refused(tmp_path):
    head = Eagle3(deep_llama())
    head.token_ids[-1] = VOCAB_SIZE
    speculative = SpeculativeConfig("eagle3", str(head.save(tmp_path / "head")))
    with pytest.raises(ModelError, match="d2t names"), started_engine(deep_llama(), 1, speculative):
        pass


def test_a_head_is_refused_in_a_pipeline(tmp_path):
    speculative = SpeculativeConfig("eagle3", str(Eagle3(deep_llama()).save(tmp_path / "head")))
    refused = pytest.raises(ConfigError, match="eagle3 cannot run with pipeline_parallel_size=2")
    with refused, started_engine(deep_llama(), 1, speculative, stages=2):
        pass


def test_mtp_is_refused_where_the_family_or_the_checkpoint_has_no_head():
    with pytest.raises(ModelError, match=r"mtp from .*model_type='llama' .* qwen3_5"):
        bundle_of(tiny_checkpoint(), SpeculativeConfig("mtp"))
    with pytest.raises(ModelError, match=r"num_nextn_predict_layers=0 .* no MTP head"):
        bundle_of(hybrid_checkpoint("nemotron-h-moe"), SpeculativeConfig("mtp"))
    headless = hybrid_checkpoint("qwen3.5")
    refused = pytest.raises(ModelError, match=r"mtp\.pre_fc_norm_hidden.* no such draft head")
    with refused, started_engine(headless, 1, SpeculativeConfig("mtp")):
        pass
