"""What is particular to latent attention. Its families are in the tests that all families share."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.resolve import resolve_model
from tests.support.cpu.steps import randn
from tests.support.engine.exchange import run_ranks
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import (
    PAGE_SIZE,
    Driver,
    decoder_logits,
    load_oracle,
    oracle_logits,
    random_tokens,
)
from tests.support.models.quantized import quantize_checkpoint
from tests.support.models.shapes import DEEPSEEK

TOKENS = random_tokens(30, VOCAB_SIZE)


def checkpoint():
    return tiny_checkpoint("deepseek_v3", **DEEPSEEK)


def resolved(folder, **options):
    return resolve_model(ModelConfig(str(folder), max_model_len=len(TOKENS), **options))


def test_a_page_holds_only_the_latent_and_the_rotated_key():
    decoder = Driver(resolved(checkpoint()), ReferenceKernels(), length=len(TOKENS)).decoder
    layers, width = 2, DEEPSEEK["kv_lora_rank"] + DEEPSEEK["qk_rope_head_dim"]
    assert decoder.kv_page_bytes(torch.float16) == layers * PAGE_SIZE * width * 2
    tensors = [t for cache in decoder.new_caches(1, torch.float16) for t in vars(cache).values()]
    held = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    assert sum(held.values()) == decoder.kv_page_bytes(torch.float16)


def test_an_adapter_matches_peft_on_one_rank_and_four(tmp_path):
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    theirs = make_adapter(checkpoint(), tmp_path, target_modules=targets, lora_alpha=4)
    # Asked for a shared expert's matrices, `peft` takes the routed experts' as well.
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for name, module in theirs.named_modules():
        if "shared_experts." in name and name.endswith("_proj"):
            down, up = 0.1 * randn(4, module.in_features), 0.1 * randn(module.out_features, 4)
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            module.weight.data += up @ down
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = resolved(checkpoint(), lora=LoraConfig())
    files = find_adapter(str(tmp_path), model)
    assert len(files.modules) == 2 * 4 + 3

    def work(exchange):
        driver = Driver(model, CpuKernels(1), exchange, length=len(TOKENS))
        driver.decoder.load_adapter(0, files.adapter)
        return driver.feed(TOKENS, logit_rows=[3, 29], adapter_slot=0)

    expected = oracle_logits(theirs, TOKENS)[[3, 29]]
    torch.testing.assert_close(work(None), expected, atol=5e-4, rtol=0)
    assert torch.equal(run_ranks(4, work)[0], work(None))


def test_an_adapter_of_the_matrix_that_is_absorbed_is_refused_by_name(tmp_path):
    make_adapter(checkpoint(), tmp_path, target_modules=["o_proj", "kv_b_proj"])
    with pytest.raises(ModelError, match="kv_b_proj cannot be adapted"):
        find_adapter(str(tmp_path), resolved(checkpoint(), lora=LoraConfig()))


@pytest.mark.parametrize("layout", ["awq", "gptq4-act-order"])
def test_a_quantized_checkpoint_matches_its_unpacked_weights(layout, tmp_path):
    """As in published ones, `kv_a_proj_with_mqa` stays in floats."""
    packed, plain = quantize_checkpoint(checkpoint(), layout, tmp_path)
    assert "model.layers.0.self_attn.kv_b_proj.qweight" in load_file(packed / "model.safetensors")
    model = resolved(packed)
    logits = decoder_logits(model, lambda: ReferenceKernels(fixed_order=False), TOKENS, ranks=2)
    torch.testing.assert_close(logits, oracle_logits(load_oracle(plain), TOKENS), atol=5e-4, rtol=0)
    alone, shared = (decoder_logits(model, lambda: CpuKernels(1), TOKENS, n) for n in (1, 2))
    assert torch.equal(alone, shared)


def test_only_the_layers_that_predict_further_tokens_go_unread(tmp_path):
    weights = shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors"
    tensors = load_file(checkpoint() / weights.name)
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(2)}, weights)
    assert Driver(resolved(weights.parent), CpuKernels(1), length=8).feed([5]).isfinite().all()
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.ones(2)}, weights)
    with pytest.raises(ModelError, match=r"layers\.3\.eh_proj\.weight has no place"):
        Driver(resolved(weights.parent), CpuKernels(1), length=8)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"kv_lora_rank": 1025}, "kv_lora_rank=1025"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim=7"),
        ({"q_lora_rank": 0}, "q_lora_rank=0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ({"num_nextn_predict_layers": 10**9}, "num_nextn_predict_layers="),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}, "mlp_layer_types="),
    ],
)
def test_an_unsupported_config_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        describe(json.loads((checkpoint() / "config.json").read_text()) | change)
