from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.inputs import LogitEdits, RowStatus, TokenMasks
from lockstep.kernels.reference.sampling import sample_rows
from tests.support.cpu.steps import floats, ints, randn, sampling_inputs


def random_inputs(rows, vocab, seed):
    rng = np.random.default_rng(seed)
    edited = [rng.permutation(vocab)[: rng.choice([0, 1, 20])] for _ in range(rows)]
    count = sum(map(len, edited))
    bits = rng.integers(-(2**31), 2**31, (3, -(-vocab // 32))).astype(np.int32)
    bits[1, 1:] = bits[2] = 0
    return sampling_inputs(
        rows,
        temperature=floats(rng.choice([0, 0.3, 1, 2], rows)),
        top_k=ints(rng.choice([0, 0, 1, 5, 50, 700, vocab, 2**31 - 1], rows)),
        top_p=floats(rng.choice([1, 1, 0.97, 0.53, 1e-6, 0], rows)),
        min_p=floats(rng.choice([0, 0, 0.05, 1], rows)),
        uniform=rng.random(rows),
        forced_ids=ints(rng.choice([-1] * 7 + [vocab - 1], rows)),
        num_logprobs=ints(rng.choice([-1, 0, 1, 20], rows)),
        edits=LogitEdits(
            ints(np.cumsum([0, *map(len, edited)])),
            ints(np.concatenate(edited)),
            floats(rng.choice([0, 5, -np.inf], count)),
            floats(rng.choice([1, 1.3], count)),
            floats(rng.choice([0, 0.7], count)),
        ),
        masks=TokenMasks(ints(rng.choice([-1, -1, -1, -1, 0, 0, 1, 2], rows)), bits),
    )


@pytest.mark.parametrize("vocab", [1, 7, 128, 301, 5003])
@pytest.mark.parametrize("ties", [False, True])
def test_matches_the_reference(kernels, vocab, ties):
    logits = randn(150, vocab, seed=vocab) * 3
    logits = logits.round() if ties else logits
    logits[3, -1], logits[4, 0], logits[5, vocab // 2] = torch.nan, torch.inf, -torch.inf
    inputs = random_inputs(140, vocab, seed=vocab)
    expected, got = sample_rows(logits, inputs), kernels.sample(logits.clone(), inputs).result()
    assert set(expected.status) == set(RowStatus)
    for field in ("status", "token_ids", "ranks", "top_ids"):
        np.testing.assert_array_equal(getattr(got, field), getattr(expected, field), field)
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-5)
    np.testing.assert_allclose(got.top_logprobs, expected.top_logprobs, atol=1e-5)


@pytest.mark.parametrize("vocab", [1, 301, 2003])
def test_each_mode_matches_the_reference_and_changes_no_token(kernels, vocab):
    logits, plain = randn(140, vocab, seed=vocab) * 3, random_inputs(140, vocab, seed=vocab)
    inputs = replace(plain, modes=ints([0, 1, 2, 3] * 35))
    ours, theirs = logits.clone(), logits.clone()
    expected, got = sample_rows(theirs, inputs), kernels.sample(ours, inputs)
    assert np.array_equal(got.token_ids, kernels.sample(logits, plain).token_ids)
    for field in ("status", "token_ids", "ranks", "top_ids", "logprobs", "top_logprobs"):
        np.testing.assert_allclose(
            getattr(got, field), getattr(expected, field), 0, 2e-5, True, field
        )
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(ours[::4], logits[::4]) and not torch.equal(ours[2::4], logits[2::4])


def test_no_bit_depends_on_the_batch(kernels):
    logits, uniform = randn(16, 3000) * 2, np.linspace(0, 0.99, 16)
    options = {"temperature": 0.8, "top_p": 0.9, "num_logprobs": 3}
    batch = kernels.sample(logits, sampling_inputs(16, uniform=uniform, **options))
    for row in range(16):
        inputs = sampling_inputs(1, uniform=uniform[row], **options)
        alone = CpuKernels(1).sample(logits[row:], inputs)
        for field in ("token_ids", "logprobs", "top_logprobs"):
            assert np.array_equal(getattr(alone, field)[0], getattr(batch, field)[row])


@pytest.mark.parametrize(("uniform", "position"), [(0, 0), (np.nextafter(1, 0), -1)])
def test_the_ends_of_the_range_pick_kept_tokens(kernels, uniform, position):
    logits = randn(50, 1000)
    inputs = sampling_inputs(50, temperature=1, top_k=9, uniform=uniform)
    expected = logits.topk(9).indices.sort().values[:, position]
    assert kernels.sample(logits, inputs).token_ids.tolist() == expected.tolist()


@pytest.mark.parametrize("temperature", [1e-44, 1e-20, 1])
def test_extreme_logits_and_temperatures(kernels, temperature):
    logits = torch.tensor([[-3e38, 3e38, 0, 1e38]])
    inputs = sampling_inputs(1, temperature=temperature, top_p=0.99, num_logprobs=0)
    samples = kernels.sample(logits, inputs)
    assert (samples.token_ids[0], samples.logprobs[0], samples.ranks[0]) == (1, 0, 1)


def test_an_edit_that_overflows_still_picks_its_token(kernels):
    edits = LogitEdits(ints([0, 1]), ints([2]), floats([100]), floats([1e-40]), floats([0]))
    samples = kernels.sample(randn(1, 9), sampling_inputs(1, temperature=1, edits=edits))
    assert (samples.token_ids[0], samples.status[0]) == (2, RowStatus.OK)


def test_no_rows(kernels):
    samples = kernels.sample(randn(2, 9), sampling_inputs(0))
    assert samples.token_ids.shape == (0,) and samples.top_ids.shape == (0, 0)
