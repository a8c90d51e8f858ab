"""What the ranks exchange where sums need no fixed order, as on CUDA."""

from collections import Counter

import pytest
import torch

from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.resolve import resolve_model
from tests.support.engine.exchange import run_ranks
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import Driver, load_oracle, oracle_logits, random_tokens
from tests.support.models.quantized import CONFIGS, quantize_checkpoint

TOKENS = random_tokens(9, VOCAB_SIZE)
MIXTRAL = {"family": "mixtral", "sliding_window": 20, "num_local_experts": 4}
# The embedding and each half of two layers sum one hidden vector for each token.
DENSE = {("all_reduce", 192, 4): 5, ("all_gather", VOCAB_SIZE, 4): 1}


class CountedExchange:
    """Counts calls by their name, their values for each row, and the bytes of a value."""

    def __init__(self, link):
        self.rank, self.size, self._link, self.calls = link.rank, link.size, link, Counter()

    def all_gather(self, buffer, bounds):
        self.calls["all_gather", buffer.numel() // len(TOKENS), buffer.itemsize] += 1
        self._link.all_gather(buffer, bounds)

    def all_reduce(self, buffer):
        self.calls["all_reduce", buffer.numel() // len(TOKENS), buffer.itemsize] += 1
        self._link.all_reduce(buffer)


def run(folder, ranks, adapter=None, fixed_order=False, **config):
    """The logits and the calls, which are the same on every rank."""
    model = resolve_model(ModelConfig(str(folder), **config))

    def work(link):
        exchange = link and CountedExchange(link)
        driver = Driver(model, ReferenceKernels(fixed_order=fixed_order), exchange, length=16)
        if adapter:
            driver.decoder.load_adapter(0, find_adapter(str(adapter), model).adapter)
        return driver.feed(TOKENS, adapter_slot=adapter and 0), exchange and exchange.calls

    (logits, calls), *others = run_ranks(ranks, work)
    assert all(logits.equal(theirs) and calls == counted for theirs, counted in others)
    return logits, calls


def assert_like_dense(folder, expected, sizes=(2, 3), **options):
    for ranks in sizes:
        logits, calls = run(folder, ranks, **options)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        assert ranks == 1 or calls == DENSE


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(({"family": "qwen2"}, layout) for layout in CONFIGS),
        *((MIXTRAL, layout) for layout in ("awq", "gptq4", "gptq4-act-order", "w8a8")),
        ({"family": "phi3"}, "gptq4-act-order"),  # Its gate and up are one module.
    ],
)
def test_integers_of_every_layout_are_summed_like_floats(shape, layout, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(**shape), layout, tmp_path)
    assert_like_dense(packed, oracle_logits(load_oracle(plain), TOKENS), (1, 2, 3))


@pytest.mark.parametrize(("family", "modules"), [("llama", ".*down_proj"), ("opt", ".*fc[12]")])
def test_floats_and_biases_follow_the_act_order_of_the_down_matrix(family, modules, tmp_path):
    model = tiny_checkpoint(family)
    packed, plain = quantize_checkpoint(model, "gptq4-act-order", tmp_path, modules)
    assert_like_dense(packed, oracle_logits(load_oracle(plain), TOKENS))


def test_experts_of_floats_are_summed_once():
    model = tiny_checkpoint(**MIXTRAL)
    assert_like_dense(model, oracle_logits(load_oracle(model), TOKENS))


@pytest.mark.parametrize(
    ("shape", "layout", "targets"),
    [
        ({}, "awq", "all-linear"),
        ({}, "gptq4-act-order", "all-linear"),
        ({"family": "phi3"}, "gptq4-act-order", "all-linear"),
        (MIXTRAL, "gptq4-act-order", ["q_proj", "o_proj"]),
    ],
)
def test_an_adapter_adds_no_exchange(shape, layout, targets, tmp_path):
    packed, plain = quantize_checkpoint(tiny_checkpoint(**shape), layout, tmp_path)
    oracle = make_adapter(plain, tmp_path / "lora", target_modules=targets)
    options = {"adapter": tmp_path / "lora", "lora": LoraConfig(1, 4)}
    assert_like_dense(packed, oracle_logits(oracle, TOKENS), (1, 2, 3), **options)


@pytest.mark.parametrize("quantization", ["int4", "int8"])
@pytest.mark.parametrize(
    "shape",
    [
        MIXTRAL,
        {"family": "gpt2"},
        # Two ranks divide these heads inside a group, and the MLP's last group is short.
        {"num_key_value_heads": 6, "head_dim": 48, "intermediate_size": 250},
    ],
)
def test_quantization_at_load_has_the_levels_of_one_rank(shape, quantization):
    model = tiny_checkpoint(**shape)
    alone, _ = run(model, 1, fixed_order=True, quantization=quantization)
    assert_like_dense(model, alone, quantization=quantization)


def test_a_matrix_that_needs_too_much_padding_is_gathered(tmp_path):
    """Each of six ranks would hold about 11 inputs of each group of 64, padded to 32."""
    packed, plain = quantize_checkpoint(tiny_checkpoint(), "gptq4-act-order", tmp_path)
    logits, calls = run(packed, 6)
    torch.testing.assert_close(logits, oracle_logits(load_oracle(plain), TOKENS), atol=2e-4, rtol=0)
    assert calls == DENSE | {("all_reduce", 192, 4): 3, ("all_gather", 192, 4): 4}


def test_experts_that_are_too_narrow_to_divide_are_gathered():
    model = tiny_checkpoint(**MIXTRAL, intermediate_size=40)
    logits, calls = run(model, 3, quantization="int4")
    alone, _ = run(model, 1, fixed_order=True, quantization="int4")
    torch.testing.assert_close(logits, alone, atol=2e-4, rtol=0)
    assert calls["all_gather", 2 * 40, 4] == 2


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_16_bit_model_gathers_its_logits_in_16_bits(family):
    model = tiny_checkpoint(family, dtype="bfloat16")
    expected = oracle_logits(load_oracle(model), TOKENS)
    logits, calls = run(model, 3)
    assert calls == {("all_reduce", 192, 4): 5, ("all_gather", VOCAB_SIZE + 3 * 8, 2): 1}
    below = expected.amax(1, keepdim=True) - expected
    assert ((logits - expected).abs() <= 2e-4 + below * 2**-10).all()
    assert run(model, 3, fixed_order=True)[1]["all_gather", VOCAB_SIZE, 4] == 1
