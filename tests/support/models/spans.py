"""Layers that between them take every path of `attend_spans`, with up to 512 rows."""

from lockstep.kernels.interface import Attention, Norm, Rotary
from lockstep.kernels.spans import SpanAttention
from tests.support.cpu.steps import randn


def _rotary(pairs, interleaved=False):
    angles = randn(512, pairs, seed=1)
    return Rotary(angles.cos(), angles.sin(), interleaved)


def _normed(dim):
    names = ("q_norm", "k_norm", "v_norm")
    return {name: Norm("rms", randn(dim, seed=i), None, 1e-6) for i, name in enumerate(names)}


LAYERS = {
    "plain": SpanAttention(Attention(2, 2, 32, 0.2)),
    "windowed": SpanAttention(Attention(2, 2, 64, 0.1, window=9, rotary=_rotary(32))),
    "biased": SpanAttention(Attention(3, 3, 13, 0.3), distance_bias=randn(3, 41)),
    "by row": SpanAttention(Attention(1, 1, 72, 0.1, rotary=_rotary(36)), rotates_by_row=True),
    "grouped": SpanAttention(
        Attention(4, 2, 80, 0.1, 140, 3.0, _rotary(10, interleaved=True), **_normed(80))
    ),
    "wide": SpanAttention(Attention(1, 1, 128, 0.1, clip=1.0)),
}
