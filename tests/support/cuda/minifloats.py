"""The CUDA back end's FP8 and FP4 weights beside the reference."""

from lockstep.kernels.inputs import StepLimits
from tests.support.cuda.parity import Side, compare, step_inputs
from tests.support.models.minifloats import minifloat_matrix

# Each has the bits, the inputs that share a scale, and all the inputs.
SHAPES = [(8, 101, 101), (8, 48, 200), (4, 16, 200), (4, 32, 200)]
LARGE_SHAPES = [(8, 4200, 4200), (8, 128, 4200), (4, 16, 4096), (4, 32, 2880)]


def _products(side, counts, shape, outputs):
    k, (bits, group_size, inputs) = side.kernels, shape
    w, gate = (minifloat_matrix(seed, outputs, inputs, bits, group_size) for seed in (0, 1))
    x = side.buffer(max(counts), inputs)
    if bits == 8:
        weight = k.pack_minifloats(w, side.random(outputs))
    else:
        weight = k.pack_minifloats(w, activation="silu", gate=gate)
    for rows in counts:
        side.step.load(step_inputs([(rows, rows, [0])]))
        k.linear(side.tokens, x, weight, out := side.buffer(rows, outputs))
        yield out


def check_products(kernels, counts=(1, 17, 64, 300, 2200), shapes=SHAPES, outputs=20):
    def work(side):
        for shape in shapes:
            yield from _products(side, counts, shape, outputs)

    compare(kernels, StepLimits(max(counts), 1, 1, 1, max(counts)), work)


def check_fixed_order(kernels, counts, shape, outputs=20):
    """Under --deterministic, a row has the same bits among any rows."""
    side = Side(kernels, kernels.dtype, StepLimits(max(counts), 1, 1, 1, max(counts)))
    *fewer, whole = _products(side, counts, shape, outputs)
    assert whole.isfinite().all() and all(out.equal(whole[: len(out)]) for out in fewer)
