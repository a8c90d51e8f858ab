"""The decoder across ranks, and its side of the kernel contract."""

from unittest.mock import create_autospec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.decoder import load_decoder
from tests.support.cpu.golden_models import CASES, write_model
from tests.support.engine.exchange import run_ranks, thread_exchanges
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import PAGE_SIZE, Driver, decoder_logits, random_tokens

TOKENS = random_tokens(40, VOCAB_SIZE)
UNEVEN = {
    "hidden_size": 144,
    "num_attention_heads": 9,
    "head_dim": 16,
    "intermediate_size": 250,
    "tie_word_embeddings": True,
}
MODELS = {
    "uneven": ("llama", UNEVEN | {"dtype": "bfloat16"}),
    # The middle one of 3 ranks has the end of a group, a whole one and the start of a third.
    "three-runs": ("qwen2", {"num_attention_heads": 45, "num_key_value_heads": 5, "head_dim": 16}),
    "gpt2": ("gpt2", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 96}),
    "glm4": ("glm4", {}),
    "olmo2": ("olmo2", {}),
}


def resolved(name, **config):
    family, overrides = MODELS[name]
    return resolve_model(ModelConfig(str(tiny_checkpoint(family, **overrides)), **config))


def native():
    return CpuKernels(1)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in MODELS),
        ("glm4", {"quantization": "int8"}),
        ("glm4", {"quantization": "int4"}),
        ("gpt2", {"quantization": "int4"}),
        ("gpt2", {"load_format": "dummy"}),
    ],
)
def test_bits_do_not_depend_on_the_number_of_ranks(name, config):
    model = resolved(name, **config)
    alone = decoder_logits(model, native, TOKENS)
    assert alone.isfinite().all() and alone.std() > 0.1
    for ranks in (2, 3, 4):
        assert torch.equal(decoder_logits(model, native, TOKENS, ranks), alone), f"{ranks} ranks"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("fixed_order", [True, False])
def test_both_splits_give_the_same_values(name, fixed_order):
    model = resolved(name, dtype="float32")  # A 16-bit model's logits may be rounded.
    alone = decoder_logits(model, native, TOKENS)
    for ranks in (1, 2, 3, 4):
        split = decoder_logits(
            model, lambda: ReferenceKernels(fixed_order=fixed_order), TOKENS, ranks
        )
        torch.testing.assert_close(split, alone, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["uneven", "opt-350m"])
def test_logits_do_not_depend_on_which_rows_are_wanted(name):
    model = resolved(name)

    def work(exchange):
        driver = Driver(model, native(), exchange, length=len(TOKENS))
        driver.feed(TOKENS[:20], logit_rows=[])
        return driver.feed(TOKENS[20:], logit_rows=[3, 19])

    for logits in run_ranks(2, work):
        assert torch.equal(logits, decoder_logits(model, native, TOKENS)[[23, 39]])


class OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.is_view, f"{func} would be missing from a replay"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("fixed_order", [True, False])
def test_forward_computes_only_through_kernels(name, fixed_order):
    reference = ReferenceKernels(fixed_order=fixed_order)
    kernels = create_autospec(reference)
    kernels.configure_mock(device=reference.device, fixed_order=fixed_order)
    kernels.buffer.side_effect, kernels.pack.side_effect = reference.buffer, reference.pack
    step = reference.new_step(StepLimits(8, 1, 1, 1, PAGE_SIZE))
    decoder = load_decoder(resolved(name), kernels, step, thread_exchanges(2)[0])
    caches = decoder.new_caches(1, torch.float32)
    with OnlyViews():
        decoder.forward(caches)
    # After the last attention, nothing runs on rows whose logits nobody wants.
    names = [call[0] for call in kernels.method_calls]
    last_attend = len(names) - names[::-1].index("attend")
    tail = [call.args[0].kind for call in kernels.method_calls[last_attend:] if call[0] == "linear"]
    assert len(tail) >= 4 and set(tail) == {"logits"}
    assert kernels.all_reduce.call_count == (1 if fixed_order else 5)


def test_a_rank_holds_only_its_share_and_a_tied_head_once():
    model = resolved("uneven")
    on_disk = (tiny_checkpoint("llama", **MODELS["uneven"][1]) / "model.safetensors").stat().st_size

    def weight_bytes(exchange):
        return Driver(model, ReferenceKernels(), exchange, length=8).decoder.weight_bytes

    assert weight_bytes(None) == pytest.approx(on_disk, rel=0.01)
    assert run_ranks(3, weight_bytes) == pytest.approx([on_disk / 3] * 3, rel=0.02)


def test_page_bytes_add_up_to_the_caches():
    for exchange in thread_exchanges(2):
        decoder = Driver(resolved("uneven"), ReferenceKernels(), exchange, length=8).decoder
        caches = decoder.new_caches(5, torch.float16)
        held_bytes = sum(cache.keys.nbytes + cache.values.nbytes for cache in caches)
        assert held_bytes == 5 * decoder.kv_page_bytes(torch.float16)


def test_layers_that_share_a_cache_or_take_turns_in_its_pages_add_no_memory(tmp_path):
    """Layers 0 and 2 have 48 values a token, and 1 and 3 have 40. The last two only read."""
    write_model(CASES["gemma4_text float32"], tmp_path)
    model, kernels = resolve_model(ModelConfig(str(tmp_path))), ReferenceKernels()
    step = kernels.new_step(StepLimits(8, 1, 1, 1, PAGE_SIZE, page_tables=2))
    decoder, value_bytes = load_decoder(model, kernels, step), 2 * PAGE_SIZE * 2
    assert decoder.kv_page_bytes(torch.float16) == (48 + 40) * value_bytes
    assert decoder.kv_page_bytes(torch.float16, of_one_table=True) == 48 * value_bytes
    caches = decoder.new_caches(5, torch.float16)
    pools = {half.untyped_storage() for cache in caches for half in (cache.keys, cache.values)}
    assert sum(pool.nbytes() for pool in pools) == 5 * 48 * value_bytes
