"""Recurrent layers and batches for the tests of `recur`, on any back end."""

from dataclasses import replace

import numpy as np
import torch

from lockstep.kernels.inputs import StepInputs, StepLimits
from lockstep.kernels.interface import Norm
from lockstep.kernels.recurrence import Recurrence, StateShape
from lockstep.kernels.reference import ReferenceKernels

SLOTS = 64


def _randn(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


def random_layer(rule, shape, device="cpu"):
    """Some of its heads forget at once, and some hardly at all. Mamba2's steps meet both limits."""
    shape, is_mamba = StateShape(*shape), rule == "mamba2"
    return Recurrence(
        rule=rule,
        shape=shape,
        filters=0.6 * _randn(1, shape.taps, shape.channels).to(device),
        filter_bias=_randn(2, shape.channels).to(device) if is_mamba else None,
        log_rate=torch.linspace(-4, 3.5, shape.heads, device=device),
        step_bias=_randn(3, shape.heads).to(device),
        step_limits=(0.05, 2.5) if is_mamba else (0.0, np.inf),
        skip=_randn(4, shape.heads).to(device) if is_mamba else None,
        norm=Norm("rms", _randn(5, shape.heads * shape.value_dim).to(device), None, 1e-5),
    )


def random_rows(layer, count, seed=0):
    return 1.5 * _randn(10 + seed, count, sum(layer.widths))


class Recurring:
    """One layer on one back end, with slots."""

    def __init__(self, kernels, layer, slots=SLOTS):
        self.kernels, self.layer = kernels, layer
        self.step = kernels.new_step(StepLimits(256, 32, 1, 1, 256))
        self.states = kernels.new_states(slots, layer.shape)

    def __call__(self, *sequences):
        """Run one step of sequences, each (rows, source, {row: target}), and give their outputs."""
        counts = [len(rows) for rows, _, _ in sequences]
        targets = [saves.get(i, -1) for rows, _, saves in sequences for i in range(len(rows))]
        fields = [0] * sum(counts), np.cumsum([0, *counts]), counts, [[0]] * len(counts), []
        inputs = StepInputs(*(np.array(field, np.int32) for field in fields))
        sources = np.array([source for _, source, _ in sequences], np.int32)
        self.step.load(replace(inputs, state_sources=sources, state_targets=np.int32(targets)))
        x = self.kernels.buffer(sum(counts), sum(self.layer.widths))
        x.copy_(torch.cat([rows for rows, _, _ in sequences]))
        frame = self.kernels.buffer(len(x) + 1, self.layer.widths[1] + 32).fill_(torch.nan)
        self.kernels.recur(self.step, x, self.layer, self.states, frame[:, 16:-16])
        assert (
            frame[-1].isnan().all() and frame[:, :16].isnan().all() and frame[:, -16:].isnan().all()
        )
        return frame[:-1, 16:-16].float().cpu().split(counts)


def check_against_the_reference(kernels, rule, shape, tolerance):
    """Two steps, of which the second resumes from states that the first saved."""
    layer = random_layer(rule, shape, kernels.device)
    x, results = random_rows(layer, 5).bfloat16().float(), []
    for back_end in (kernels, ReferenceKernels(kernels.device)):
        run = Recurring(back_end, layer, slots=2)
        first = run((x[:3], -1, {0: 0, 2: 1}))
        results.append([*first, *run((x[1:2], 0, {}), (x[:1], -1, {}), (x[3:], 1, {0: 1}))])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def check_any_cut_gives_the_same_bits(run, length, steps, seed=0):
    """Take three texts through random steps, with saves, forks and returns to earlier states."""
    random = np.random.default_rng(seed)
    texts = [random_rows(run.layer, length, seed=i) for i in range(3)]
    texts[2][length // 2] = torch.nan  # which must reach no other text
    whole = [run((text, -1, {}))[0] for text in texts]
    held, resumed = {}, 0  # what each slot holds, as (text, position)
    for _ in range(steps):
        known = [slot for slot, (_, position) in held.items() if position < length]
        sources = random.choice([-1, *known], random.integers(1, 5)).tolist()
        free = [slot for slot in random.permutation(SLOTS).tolist() if slot not in sources]
        batch, spans, written = [], [], {}
        for source in sources:
            text, first = held[source] if source >= 0 else (random.integers(3), 0)
            end = min(length, first + random.choice([1, 1, 2, 3, 6]))
            rows = random.permutation(end - first)[:3].tolist()
            slots = [free.pop() for _ in rows]
            if source >= 0 and sources.count(source) == 1 and random.random() < 0.7:
                slots[0] = source
            written |= {
                slot: (text, first + row + 1) for row, slot in zip(rows, slots, strict=True)
            }
            batch.append((texts[text][first:end], source, dict(zip(rows, slots, strict=True))))
            spans.append(whole[text][first:end])
            resumed += source >= 0
        torch.testing.assert_close(list(run(*batch)), spans, rtol=0, atol=0, equal_nan=True)
        held |= written
    assert resumed >= steps and whole[0].isfinite().all()
