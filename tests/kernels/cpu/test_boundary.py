"""What the native code refuses, and in which words. test_fuzz.py looks for what it misses."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.cpu.exchange import SharedMemoryExchange
from lockstep.kernels.cpu.isa import ISA_VARIABLE, supported_isas
from lockstep.kernels.inputs import LogitEdits, StepLimits, TokenMasks
from lockstep.kernels.interface import Attention, Norm, Rotary, Rows
from tests.support.cpu.native_fuzz import misaligned
from tests.support.cpu.steps import (
    floats,
    ints,
    linear,
    loaded_step,
    nans,
    randn,
    sampling_inputs,
    step_inputs,
    token_rows,
)

LAYER = Attention(2, 1, 8, 1.0)


def at_odd_address(tensor):
    return torch.from_numpy(misaligned(tensor.numpy()))


@pytest.fixture
def kernels():
    return CpuKernels(2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": [0] * 9}, "number of tokens"),
        ({"token_ids": [0] * 6}, "last of seq_starts"),
        ({"seq_lens": [3, 6, 1]}, "number of sequences"),
        ({"seq_starts": [0, 5]}, "length of seq_starts"),
        ({"seq_starts": [1, 3, 5]}, "first of seq_starts"),
        ({"seq_starts": [0, -1, 5]}, "entry of seq_starts"),
        ({"seq_starts": [0, 3, 6]}, "entry of seq_starts"),
        ({"seq_lens": [2, 6]}, "entry of seq_lens"),
        ({"seq_lens": [3, 9]}, "entry of seq_lens"),
        ({"page_table": [[0, 0]]}, "size of page_table"),
        ({"page_table": [[0, 0], [1, -2]]}, "negative page"),
        ({"logit_rows": [5]}, "a logit row"),
        ({"logit_rows": [-1]}, "a logit row"),
        ({"logit_rows": [0, 1, 2]}, "number of logit rows"),
    ],
)
def test_a_bad_step_is_refused_and_the_last_one_stays(kernels, change, message):
    step = kernels.new_step(StepLimits(8, 2, 2, 2, 4))
    good = step_inputs([(0, 3, [0]), (4, 6, [1, 2])])
    step.load(good)
    with pytest.raises(ValueError, match=message):
        step.load(replace(good, **{name: ints(value) for name, value in change.items()}))
    out = nans(8, 1)
    kernels.norm(Rows(step, "tokens"), torch.ones(8, 1), None, out)
    assert out.nansum() == 5


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (nans(3, 8), nans(4, 5), "3 rows cannot hold"),
        (nans(4, 8), nans(3, 5), "3 rows cannot hold"),
        (nans(4, 7), nans(4, 5), "width of x"),
        (nans(4, 8), nans(4, 4), "width of out"),
        (nans(8, 4).T, nans(4, 5), "x must have contiguous rows"),
        (nans(4, 8), nans(1, 5).expand(4, 5), "out must have contiguous rows"),
        (nans(4, 8), nans(4, 5).half(), "out must be a writable f32 matrix"),
        (nans(4, 8), at_odd_address(nans(4, 5)), "out is not aligned"),
        (nans(32), nans(4, 5), "x must be a writable f32 matrix"),
    ],
)
def test_bad_buffers(kernels, x, out, message):
    with pytest.raises(ValueError, match=message):
        kernels.linear(token_rows(kernels, 4), x, kernels.pack(randn(5, 8)), out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": randn(5, 8).double()}, "float32, bfloat16 or float16"),
        ({"weight": randn(5, 0)}, "inputs"),
        ({"bias": randn(4)}, "bias"),
        ({"gate": randn(4, 8)}, "shape"),
        ({"gate": randn(5, 8), "bias": randn(5)}, "length of the bias must be 10"),
        ({"quantization": "fp8"}, "fp8"),
    ],
)
def test_bad_weights(kernels, options, message):
    with pytest.raises(ValueError, match=message):
        kernels.pack(**{"weight": randn(5, 8), **options})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": [0, 3]}, "a page must be from"),
        ({"page_size": 8}, "page size"),
        ({"qkv": nans(6, 31)}, "width of qkv"),
        ({"qkv": nans(5, 32)}, "5 rows cannot hold"),
        ({"out": nans(6, 8)}, "width of out"),
        ({"layer": replace(LAYER, kv_heads=2)}, "kv_heads"),
        ({"layer": replace(LAYER, head_dim=4)}, "head_dim"),
        ({"layer": replace(LAYER, window=0)}, "window"),
        ({"layer": replace(LAYER, scale=np.nan)}, "scale must be finite"),
        ({"layer": replace(LAYER, softcap=np.inf)}, "softcap must be finite"),
        ({"layer": replace(LAYER, rotary=Rotary(nans(5, 4), nans(5, 4)))}, "sequence's length"),
        ({"layer": replace(LAYER, rotary=Rotary(nans(6, 5), nans(6, 5)))}, "rotary pairs"),
        ({"layer": replace(LAYER, rotary=Rotary(nans(6, 4), nans(5, 4)))}, "same shape"),
        ({"layer": replace(LAYER, k_norm=Norm("rms", nans(7), None, 0))}, "norm's weight"),
    ],
)
def test_bad_attention(kernels, change, message):
    qkv, out = nans(6, 32), nans(6, 16)

    def attend(pages=(0, 2), page_size=4, qkv=qkv, out=out, layer=LAYER):
        step = loaded_step(kernels, [(0, 6, pages)], page_size)
        kernels.attend(step, qkv, layer, kernels.new_kv_cache(3, 4, 1, 8, torch.float16), out)

    attend()
    with pytest.raises(ValueError, match=message):
        attend(**change)


def test_an_empty_array_may_lie_anywhere(kernels):
    """That of an empty `array.array` is a static string."""
    nowhere = np.frombuffer(bytes(8), np.int32, count=0, offset=1)
    assert nowhere.ctypes.data % 4
    step = loaded_step(kernels, [(0, 4, [0])])
    step.load(replace(step_inputs([(0, 4, [0])]), logit_rows=nowhere, adapter_slots=nowhere))
    assert step.count(Rows(step, "logits")) == 0


def test_bad_row_kernels(kernels):
    step = loaded_step(kernels, [(0, 4, [0])], logit_rows=[0, 3])
    rows, x, table = Rows(step, "tokens"), nans(4, 8), kernels.pack(randn(5, 8))
    calls = {
        "sequence's length": lambda: kernels.add_positions(step, kernels.pack(randn(3, 8)), x),
        "width of out": lambda: kernels.embed_tokens(step, table, nans(4, 7)),
        "not a table": lambda: kernels.embed_tokens(step, kernels.pack(x, gate=x), x),
        "norm's bias": lambda: kernels.norm(rows, x, Norm("layer", nans(8), nans(7), 0), x),
        "norm's weight": lambda: kernels.norm(rows, x, Norm("rms", nans(0), None, 0), x),
        "width of residual": lambda: kernels.norm(rows, x, None, x, nans(4, 7)),
        "2 rows cannot hold": lambda: kernels.norm(rows, x, None, x, nans(2, 8)),
        "3 rows cannot hold": lambda: kernels.select_logit_rows(step, nans(3, 8), x),
        "1 rows cannot hold": lambda: kernels.select_logit_rows(step, x, nans(1, 8)),
        "positive": lambda: kernels.softcap(rows, x, 0),
        "finite": lambda: kernels.softcap(rows, x, np.inf),
        "eps": lambda: kernels.norm(rows, x, Norm("rms", nans(8), None, np.nan), x),
        "another CpuKernels": lambda: CpuKernels(1).softcap(rows, x, 1),
        "64 TiB": lambda: kernels.new_kv_cache(2**31 - 1, 2**20, 2**12, 2**12, torch.float32),
        "num_threads": lambda: CpuKernels(0),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def edits(starts, token_ids, count=1):
    return LogitEdits(ints(starts), ints(token_ids), *[floats([1] * count)] * 3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (sampling_inputs(3), "rows to sample"),
        (replace(sampling_inputs(2), top_k=ints([0])), "each sampling parameter"),
        (sampling_inputs(2, temperature=np.nan), "temperature"),
        (sampling_inputs(2, top_p=np.nan), "top_p"),
        (sampling_inputs(2, min_p=2), "min_p"),
        (sampling_inputs(2, uniform=1), "uniform"),
        (sampling_inputs(2, forced_ids=40), "forced token"),
        (sampling_inputs(2, num_logprobs=2**31 - 1), "num_logprobs"),
        (sampling_inputs(2, edits([0, 1], [3])), "length of the edits' starts"),
        (sampling_inputs(2, edits([], [3])), "length of the edits' starts"),
        (sampling_inputs(2, edits([0, 1, 2], [3])), "must rise"),
        (sampling_inputs(2, edits([0, 1, 0], [3])), "must rise"),
        (sampling_inputs(2, edits([0, 1, 1], [40])), "edited token"),
        (sampling_inputs(2, edits([0, 1, 1], [3], count=0)), "each column"),
        (sampling_inputs(2, masks=TokenMasks(ints([0]), ints([[1, 1]]))), "masks' index"),
        (sampling_inputs(2, masks=TokenMasks(ints([0, 1]), ints([[1, 1]]))), "mask's index"),
        (sampling_inputs(2, masks=TokenMasks(ints([0, 0]), ints([[1]]))), "words of a mask"),
        (sampling_inputs(2, masks=TokenMasks(ints([0, 0]), None)), "is None"),
    ],
)
def test_bad_sampling(kernels, inputs, message):
    with pytest.raises(ValueError, match=message):
        kernels.sample(randn(2, 40), inputs)


def test_bad_exchange():
    name = SharedMemoryExchange.create(2)
    try:
        link = SharedMemoryExchange(name, 0, 2)
        for bounds in ([0, 4], [-1, 2, 4], [0, 3, 2], [0, 2, 5]):
            with pytest.raises(ValueError, match="bounds"):
                link.all_gather(nans(1, 4), bounds)
        with pytest.raises(ValueError, match="source"):
            link.broadcast(None, 2)
        with pytest.raises(ValueError, match="not made for 3 ranks"):
            SharedMemoryExchange(name, 0, 3)
        with pytest.raises(ValueError, match="rank must be"):
            SharedMemoryExchange(name, 2, 2)
    finally:
        SharedMemoryExchange.unlink(name)


def test_a_checkpoint_s_tensors_may_lie_at_any_address(kernels):
    x, weight, bias = randn(3, 8), randn(5, 8, seed=1), randn(5, seed=2)

    def run(place):
        normed, norm = nans(3, 8), Norm("layer", place(weight[0]), place(weight[1]), 1e-5)
        kernels.norm(token_rows(kernels, 3), x, norm, normed)
        return linear(kernels, normed, place(weight), place(bias))

    assert torch.equal(run(at_odd_address), run(torch.clone))


@pytest.mark.parametrize("isa", supported_isas())
def test_the_read_probe_stays_within_its_buffer(isa):
    device, smallest = _native.Device(2, isa), 64 * 12 * 5001
    assert device.measure_read_bytes_per_s(smallest) > 0
    for size in (-1, smallest - 1, 2**40 + 1):
        with pytest.raises(ValueError, match="buffer_bytes"):
            device.measure_read_bytes_per_s(size)


def test_a_recording_keeps_alive_what_it_uses():
    out, expected = nans(300, 400), nans(300, 400)

    def record(out):
        kernels = CpuKernels(2)
        rows, hidden = token_rows(kernels, 300), nans(300, 500)

        def forward():
            kernels.norm(rows, randn(300, 500), Norm("rms", randn(500), None, 0), hidden)
            kernels.linear(rows, hidden, kernels.pack(randn(400, 500)), out)

        forward()
        expected.copy_(out)
        return kernels.record(rows.step, forward)

    replay = record(out)
    gc.collect()
    litter = [nans(300, 500) for _ in range(4)] + [nans(500) for _ in range(50)]
    out.zero_()
    replay()
    assert torch.equal(out, expected) and all(tensor.isnan().all() for tensor in litter)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "mmx")
    with pytest.raises(ValueError, match=f"{ISA_VARIABLE} is 'mmx'.*portable"):
        CpuKernels(1)


@pytest.mark.skipif(len(supported_isas()) < 2, reason="this CPU has one instruction set")
def test_layouts_do_not_cross_instruction_sets(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    weight = CpuKernels(1).pack(randn(5, 8))
    cache = CpuKernels(1).new_kv_cache(1, 4096, 1, 8, torch.float16)
    monkeypatch.delenv(ISA_VARIABLE)
    kernels = CpuKernels(1)
    rows = token_rows(kernels, 1)
    with pytest.raises(ValueError, match="packed for portable"):
        kernels.linear(rows, nans(1, 8), weight, nans(1, 5))
    with pytest.raises(ValueError, match="laid out for portable"):
        kernels.attend(rows.step, nans(1, 32), LAYER, cache, nans(1, 16))
