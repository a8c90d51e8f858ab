"""The CUDA back end's integer weights, experts and adapters beside the reference."""

from dataclasses import replace

import numpy as np
import torch

from lockstep.kernels.extensions import ClampedSwiglu, IntegerMatrix, Routing, SharedOutput
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import Rows
from tests.support.cuda.parity import Side, compare, step_inputs


def integer_matrix(seed, outputs, inputs, bits, group_size, shuffled=False):
    rng, groups = np.random.default_rng(seed), (outputs, -(-inputs // group_size))
    return IntegerMatrix(
        levels=torch.tensor(rng.integers(0, 2**bits, (outputs, inputs)), dtype=torch.uint8),
        scales=torch.tensor(rng.normal(0, 2 * inputs**-0.5 / 2**bits, groups), dtype=torch.float32),
        zeros=torch.tensor(rng.integers(0, 2**bits + 1, groups), dtype=torch.float32),
        bits=bits,
        group_size=group_size,
        order=torch.tensor(rng.permutation(inputs), dtype=torch.int32) if shuffled else None,
    )


def check_integers(kernels):
    def work(side):
        k = side.kernels
        side.step.load(step_inputs([(3, 3, [0])]))
        for inputs, bits, group_size, shuffled in (
            (101, 4, 32, True),
            (192, 4, 128, False),
            (100, 8, 100, False),
        ):
            w, gate = (integer_matrix(i, 70, inputs, bits, group_size, shuffled) for i in (0, 1))
            if shuffled:
                weight = k.pack_integers(w, activation="silu", gate=replace(gate, order=w.order))
            else:
                weight = k.pack_integers(w, side.random(70))
            k.linear(side.tokens, side.buffer(4, inputs), weight, out := side.buffer(4, 70))
            yield out

    compare(kernels, StepLimits(4, 1, 1, 1, 16), work)


def check_quantization(kernels, width=70):
    """Matrices rounded as they are packed, as tables and in products."""

    def work(side):
        k = side.kernels
        side.step.load(step_inputs([(3, 3, [0])], token_ids=[12, 3, 24]))
        for quantization in ("int8", "int4"):
            matrix, gate = (side.random(width, 20, scale=width**-0.5).T for _ in range(2))
            x, out = side.buffer(4, width), side.buffer(4, 20)
            k.embed_tokens(side.step, k.pack(matrix, quantization=quantization), x, 5, 9.0)
            weight = k.pack(matrix, activation="silu", gate=gate, quantization=quantization)
            k.linear(side.tokens, x, weight, out)
            yield from (x, out)

    compare(kernels, StepLimits(4, 1, 1, 1, 16), work)


def check_experts(kernels, integers, rows=67, experts=5, picks=2):
    def matrix(side, seed, outputs, inputs):
        if integers:
            return integer_matrix(seed, outputs, inputs, 4, 32, shuffled=seed % 2)
        return side.random(outputs, inputs, scale=inputs**-0.5)

    def work(side):
        k = side.kernels
        pack = k.pack_integers if integers else k.pack
        ups = [matrix(side, seed, 40, 48) for seed in range(experts)]
        up = k.join_experts([pack(w, activation="silu", gate=_flipped(w)) for w in ups])
        down = k.join_experts([pack(matrix(side, seed, 48, 40)) for seed in range(experts)])
        routes, x = k.new_routes(rows, experts, picks), side.buffer(rows, 48)
        inner, out = side.buffer(rows * picks, 40), side.buffer(rows, 48)
        scores = side.buffer(rows, experts, torch.float32).round_()  # with ties
        scores[:, 1] += 3  # more than a tile of rows
        scores[:, 2] -= 30  # none
        side.step.load(step_inputs([(rows, rows, [0])]))
        # All rows where the weights are plain, and only a few for the other cases.
        for kind, renormalize in (("logits" if integers else "tokens", True), ("logits", False)):
            count = Rows(side.step, kind)
            k.route(count, scores, routes, Routing(renormalize))
            k.expand(count, x, routes, up, inner)
            k.combine(count, inner, routes, down, out)
            yield from (inner, out)

    compare(kernels, StepLimits(rows, 1, 1, 1, rows), work)


def check_sigmoid_experts(kernels, rows=3, experts=12, picks=3, groups=3):
    """Routing in groups, and experts with biases, a clamp and a shared output."""

    def work(side):
        k = side.kernels

        def pack(outputs, inputs, gated):
            weight, gate = side.random(2, outputs, inputs, scale=inputs**-0.5)
            return k.pack(weight, side.random(outputs * (1 + gated)), gate=gate if gated else None)

        up = k.join_experts([pack(40, 48, True) for _ in range(experts)], ClampedSwiglu(1.7, 0.9))
        down = k.join_experts([pack(48, 40, False) for _ in range(experts)])
        routes, x = k.new_routes(rows, experts, picks), side.buffer(rows, 48)
        inner, out = side.buffer(rows * picks, 40), side.buffer(rows, 48)
        scores, gate = (side.buffer(rows, width, torch.float32) for width in (experts, 1))
        bias, scales = (side.random(experts, scale=0.3).float().to(k.device) for _ in range(2))
        side.step.load(step_inputs([(rows, rows, [0])]))
        for routing, shared in (
            (Routing(True, bias, groups, 2, scales), SharedOutput(x, gate)),
            (Routing(False, bias), SharedOutput(x)),
            (Routing(True, scales=scales), None),
        ):
            k.route(side.tokens, scores, routes, routing)
            k.expand(side.tokens, x, routes, up, inner)
            k.combine(side.tokens, inner, routes, down, out, shared)
            yield from (inner, out)

    compare(kernels, StepLimits(rows, 1, 1, 1, rows), work)


def check_linear_by_head(kernels, rows=67, heads=2, inputs=72, outputs=70):
    def work(side):
        k = side.kernels
        side.step.load(step_inputs([(rows, rows, [0])]))
        matrices = side.random(heads, inputs, outputs, scale=inputs**-0.5).mT
        joined = k.join_experts([k.pack(matrix) for matrix in matrices])
        for kept in (0, 6):
            x, out = (side.buffer(rows + 1, heads * (n + kept)) for n in (inputs, outputs))
            k.linear_by_head(side.tokens, x, joined, out, kept)
            yield out

    compare(kernels, StepLimits(rows, 1, 1, 1, rows), work)


def _flipped(w):
    return replace(w, levels=w.levels.flip(0)) if isinstance(w, IntegerMatrix) else w.flip(0)


def check_adapters(kernels):
    """Through a recording, which must follow both the rows' slots and what the slots hold."""

    def work(side):
        k, step = side.kernels, side.step
        adapters, x = k.new_adapters(3, 8, 70, 40), side.buffer(4, 40)
        out, gated, wanted = (side.buffer(4, 70) for _ in range(3))
        start, last = out.clone(), Rows(step, "logits")

        def update(rank):
            return side.random(rank, 40, scale=0.2).float(), side.random(
                70, rank, scale=0.3
            ).float()

        def forward():
            k.adapt(side.tokens, x, adapters, out)
            k.adapt(last, x, adapters, wanted)
            k.activate(side.tokens, out, "silu", gated, gate=wanted)

        replay = k.record(step, forward)
        adapters.load(0, update(8))
        for slots, change in (
            ([2, 0], update(8)),
            ([-1, 2], update(3)),
            ([2, 0], None),
            (None, None),
        ):
            adapters.load(2, change)
            out.copy_(start)
            inputs = step_inputs([(2, 2, [0]), (1, 1, [1])])
            step.load(replace(inputs, adapter_slots=slots and np.array(slots, np.int32)))
            replay()
            gated[3:] = 0  # a padding row
            yield from (out, wanted, gated)

    compare(kernels, StepLimits(4, 4, 4, 1, 16), work)


def _products(side, counts, inputs, outputs, bits, share=slice(None)):
    """A gated matrix, or a `share` of its outputs, times the first rows of one input."""
    k, x = side.kernels, side.buffer(max(counts), inputs)
    if bits:
        w, gate = (integer_matrix(seed, outputs, inputs, bits, 96) for seed in (0, 1))
        w, gate = (
            replace(m, levels=m.levels[share], scales=m.scales[share], zeros=m.zeros[share])
            for m in (w, gate)
        )
        weight = k.pack_integers(w, activation="silu", gate=gate)
    else:
        w, gate = (side.random(outputs, inputs, scale=inputs**-0.5)[share] for _ in range(2))
        weight = k.pack(w, activation="silu", gate=gate)
    for rows in counts:
        side.step.load(step_inputs([(rows, rows, [0])]))
        out = side.buffer(rows, len(range(outputs)[share]))
        k.linear(side.tokens, x, weight, out)
        yield out


def check_bands(kernels, bits, counts=(1, 17, 64, 300, 2200), inputs=4200, outputs=300):
    """Integer weights at row counts that each choose another tile."""
    limits = StepLimits(max(counts), 1, 1, 1, max(counts))
    compare(kernels, limits, lambda side: _products(side, counts, inputs, outputs, bits))


def check_fixed_products(kernels, bits, counts=(1, 17, 64, 300, 2200), inputs=4200, outputs=300):
    """Under --deterministic, a row has the same bits among any rows and in any share of outputs."""
    limits, share = StepLimits(max(counts), 1, 1, 1, max(counts)), slice(outputs // 3, None)
    sides = [Side(kernels, kernels.dtype, limits) for _ in range(2)]
    *fewer, whole = _products(sides[0], counts, inputs, outputs, bits)
    assert whole.isfinite().all() and all(out.equal(whole[: len(out)]) for out in fewer)
    part = next(_products(sides[1], counts, inputs, outputs, bits, share))
    assert part.equal(whole[: len(part), share])
