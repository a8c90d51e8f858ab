"""Each instruction set computes what docs/kernels.md says, to the bit."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import from_numpy

from lockstep.kernels.extensions import ClampedSwiglu, IntegerMatrix, Routing, SharedOutput
from lockstep.kernels.interface import Attention, Norm, Rotary, Rows
from tests.support.cpu import specified
from tests.support.cpu.golden_models import draws
from tests.support.cpu.golden_models import values as tensor_of
from tests.support.cpu.specified import F, chain
from tests.support.cpu.steps import linear, loaded_step, nans, sampling_inputs, token_rows
from tests.support.models.minifloats import minifloat_matrix

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN and overflow

SPECIAL = F([0, -0.0, 1e-45, -1e-39, 1e-30, 1, -87, 88, 65520, -3e38, np.inf, -np.inf, np.nan])


def values(name, *shape):
    return tensor_of(name, shape).numpy()


def awkward_rows(name, width):
    """Ordinary rows, then one with each special value in it, then one full of each."""
    spoilt = values(f"{name} spoilt", len(SPECIAL), width)
    spoilt[:, width // 2] = SPECIAL
    return np.concatenate([8 * values(name, 9, width), spoilt, np.tile(SPECIAL, (width, 1)).T])


def assert_same_bits(got, expected):
    """The signs of zeros count. One NaN is as good as another."""
    assert expected.dtype == F
    got, expected = (np.where(np.isnan(x), F("nan"), x) for x in (np.asarray(got), expected))
    np.testing.assert_array_equal(got.view(np.int32), expected.view(np.int32))


def nearest_f32(exact):
    guess = F(float(exact))
    near = [guess, *np.nextafter(guess, F([np.inf, -np.inf]))]
    return min(near, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.int32) % 2))


@pytest.mark.parametrize("size", [1, 2.0**90, 2.0**-126, 2.0**-130])
def test_a_multiply_and_add_rounds_once(kernels, size):
    # Each product lies within a hair of half the gap between two floats near `c`. As doubles, the
    # sums are ties.
    a, b = 1 + np.arange(-6, 7) * 2.0**-23, np.tile(1 + np.arange(-6, 7) * 2.0**-23, 4)
    c = F(size * (1 + draws("addend", b.shape, 2**23) / 2**23)) * F([1, -1]).repeat(26)
    a, b = F(a * 2.0**-60), F(b * np.spacing(c).astype(float) * 2.0**59 * np.tile([1, -1], 26))
    exact = [
        [Fraction(x) * Fraction(y) + Fraction(z) for y, z in np.c_[b, c].tolist()]
        for x in a.tolist()
    ]
    expected = F([list(map(nearest_f32, row)) for row in exact])
    assert (expected != F(np.outer(a.astype(float), b) + c)).any(), "rounding twice would pass"
    assert_same_bits(specified.fma(a[:, None], b, c), expected)
    x, weight = np.c_[np.ones_like(a), a], np.c_[c, b]
    assert_same_bits(linear(kernels, from_numpy(x), from_numpy(weight)), expected)


def test_functions(kernels):
    any_bits = draws("bits", (3000,), 2**32).astype(np.uint32).view(F)
    x = np.concatenate([SPECIAL, any_bits, 200 * values("x", 2000), 8 * values("y", 2000)])[None]
    rows, out = token_rows(kernels, 1), nans(*x.shape)
    for name, function in specified.ACTIVATIONS.items():
        kernels.activate(rows, from_numpy(x), name, out)
        assert_same_bits(out, function(x))
    kernels.softcap(rows, out.copy_(from_numpy(x)), 3.3)
    assert_same_bits(out, specified.softcap(x, 3.3))
    kernels.scale(rows, out.copy_(from_numpy(x)), 0.22)
    assert_same_bits(out, x * F(0.22))


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("width", [3, 21, 64, 203])
def test_norms(kernels, kind, width):
    x, weight = awkward_rows("x", width), values("weight", width)
    bias = values("bias", width) if kind == "layer" else None
    norm = Norm(kind, from_numpy(weight), None if bias is None else from_numpy(bias), 1e-5)
    kernels.norm(token_rows(kernels, len(x)), from_numpy(x), norm, out := nans(*x.shape))
    assert_same_bits(out, specified.norm(x, weight, bias, 1e-5))


@pytest.mark.parametrize("width", ["float32", "float16", "bfloat16", "int8", "int4"])
def test_matrices(kernels, width):
    x, bias = awkward_rows("x", 75), values("bias", 37)
    weight = values("weight", 37, 75) * F([0, 1e-38, 1e-7, 1e4, *[1] * 33])[:, None]
    quantization = width if width.startswith("int") else None
    stored = from_numpy(weight).to(getattr(torch, "float32" if quantization else width))
    if quantization:
        plain = specified.integer_product(x, *getattr(specified, width)(weight), int(width[-1]))
    else:
        plain = chain(x[:, None], stored.float().numpy())
    x, options = from_numpy(x), {"quantization": quantization}
    assert_same_bits(linear(kernels, x, stored, **options), plain)
    got = linear(kernels, x, stored, from_numpy(bias), activation="relu", **options)
    assert_same_bits(got, specified.ACTIVATIONS["relu"](plain + bias))
    got = linear(kernels, x, stored, gate=stored.flip(0), activation="silu", **options)
    assert_same_bits(got, specified.ACTIVATIONS["silu"](plain[:, ::-1]) * plain)


def test_no_sum_of_8_bit_products_overflows(kernels):
    """A row times itself, or its opposite, is the greatest product that a row of its length has."""
    steps = np.arange(608)
    sparse = [steps % 32 < count for count in range(1, 33)] + [steps % 4 < 2, steps % 2 == 0]
    # Rounding lengthens some of these as far as it can: their values fall just above a half.
    tilted = 1 + np.outer(np.linspace(0, 0.1, 60), steps % 32 < 4)
    x = F(np.concatenate([sparse, tilted, 1 + values("x", 20, 608), values("y", 20, 608)]))
    x = np.concatenate([x, -x])
    expected = specified.integer_product(x, *specified.int8(x), 8)
    assert_same_bits(linear(kernels, from_numpy(x), from_numpy(x), quantization="int8"), expected)
    levels, ones = np.full((2, 608), 255, np.uint8), np.ones((2, 19), F)
    levels[1] = 0
    matrix = IntegerMatrix(*map(from_numpy, (levels, ones, ones)), 8, 32)
    rows, out = token_rows(kernels, len(x)), nans(len(x), 2)
    kernels.linear(rows, from_numpy(x), kernels.pack_integers(matrix), out)
    assert_same_bits(out, specified.checkpoint_product(x, levels, ones, ones, 32, 8))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_checkpoints_integers(kernels, bits):
    x, order = awkward_rows("x", 150), draws("order", (150,), 2**32).argsort().astype(np.int32)
    levels = draws("levels", (37, 150), 2**bits).astype(np.uint8)
    scales = values("scales", 37, 3) * F([1e-36, 1e9, *[1] * 35])[:, None]
    zeros = F(draws("zeros", (37, 3), 2**bits + 1))
    matrix = IntegerMatrix(*map(from_numpy, (levels, scales, zeros)), bits, 64, from_numpy(order))
    rows, out = token_rows(kernels, len(x)), nans(len(x), 37)
    kernels.linear(rows, from_numpy(x), kernels.pack_integers(matrix), out)
    assert_same_bits(
        out, specified.checkpoint_product(x[:, order], levels, scales, zeros, 64, bits)
    )
    zeros[5, 1] = 0.3
    with pytest.raises(ValueError, match="no fraction"):
        kernels.pack_integers(matrix)


@pytest.mark.parametrize(
    ("bits", "group_size", "inputs"), [(8, 75, 75), (8, 48, 151), (4, 16, 150), (4, 32, 150)]
)
def test_a_checkpoints_minifloats(kernels, bits, group_size, inputs):
    x, w = awkward_rows("x", inputs), minifloat_matrix(0, 117, inputs, bits, group_size)
    if bits == 4:
        w.scales.view(-1)[:240] = torch.arange(8, 248)
        # These give the greatest sums, of either sign.
        x[7], x[8], w.codes[-1], w.codes[-2] = 3, -3, 0x77, 0xFF
    product = specified.fp4_product if bits == 4 else specified.fp8_product
    plain = product(x, w.codes.numpy(), w.scales.numpy(), w.factors.numpy(), group_size)
    gate = replace(w, codes=w.codes.flip(0), scales=w.scales.flip(0), factors=w.factors.flip(0))
    for weight, expected in (
        (kernels.pack_minifloats(w, from_numpy(x[0, :1].repeat(117))), plain + x[0, 0]),
        (
            kernels.pack_minifloats(w, activation="silu", gate=gate),
            specified.ACTIVATIONS["silu"](plain[:, ::-1]) * plain,
        ),
    ):
        for count in (*range(1, 8), len(x)):  # Each has tiles of another shape.
            kernels.linear(
                token_rows(kernels, count), from_numpy(x), weight, out := nans(count, 117)
            )
            assert_same_bits(out, expected[:count])
    w.codes[5, 1], w.scales[5, 0] = 0xFF, 248
    with pytest.raises(ValueError, match="NaN" if bits == 8 else "scales must be"):
        kernels.pack_minifloats(w)


@pytest.mark.parametrize(
    ("dtype", "rounded", "window", "cap", "interleaved"),
    [
        (torch.float32, F, None, None, False),
        (torch.float16, specified.f16, 151, 2.5, True),
        (torch.bfloat16, specified.bf16, 37, None, False),
    ],
)
@pytest.mark.parametrize(("dim", "pairs"), [(22, 9), (86, 41)])  # 86 reaches the widest loops.
def test_attention(kernels, dtype, rounded, window, cap, interleaved, dim, pairs):
    length = 270
    qkv, (cos, sin) = 9 * values("qkv", length, 3, dim), 3 * values("turn", 2, length, pairs)
    qkv[:, 2, :2] *= F([1e-6, 1e5])  # An f16 cache holds these as subnormals, or clamps.
    rotary = Rotary(from_numpy(cos), from_numpy(sin), interleaved)
    attention = Attention(1, 1, dim, scale=0.3, window=window, softcap=cap, rotary=rotary)
    step, out = loaded_step(kernels, [(0, length, range(17))], page_size=16), nans(length, dim)
    cache = kernels.new_kv_cache(17, 16, 1, dim, dtype)
    kernels.attend(step, torch.tensor(qkv).flatten(1), attention, cache, out)
    turned = np.arange(2 * pairs)
    a, b = turned.reshape(-1, 2).T if interleaved else turned.reshape(2, -1)
    q, k, v = qkv.transpose(1, 0, 2)
    for head in (q, k):
        head[:, a], head[:, b] = specified.rotate(head[:, a], head[:, b], cos, sin)
    for p in (0, 6, 43, 127, 128, 165, 204, 269):
        seen = range(max(p + 1 - (window or length), 0), p + 1)
        assert_same_bits(out[p], specified.attend(q[p] * F(0.3), rounded(k), rounded(v), seen, cap))


def test_attention_with_a_clip_a_value_norm_a_gap_query_scales_and_sinks(kernels):
    length, dim, pairs, gap = 270, 38, 5, 14
    qkv, (cos, sin) = 9 * values("qkv", length, 4, dim), 3 * values("turn", 2, length, pairs)
    weight, scales, sinks = 1 + values("weight", dim), 1 + values("grown", length), F([-0.7, 6.1])
    attention = Attention(
        heads=2,
        kv_heads=1,
        head_dim=dim,
        scale=0.3,
        rotary=Rotary(from_numpy(cos), from_numpy(sin), gap=gap),
        v_norm=Norm("rms", from_numpy(weight), None, 1e-6),
        clip=2.1,
        query_scales=from_numpy(scales),
        sinks=from_numpy(sinks),
    )
    step, out = loaded_step(kernels, [(0, length, range(17))], page_size=16), nans(length, 2 * dim)
    cache = kernels.new_kv_cache(17, 16, 1, dim, torch.float32)
    kernels.attend(step, torch.tensor(qkv).flatten(1), attention, cache, out)
    *queries, k, v = qkv.clip(F(-2.1), F(2.1)).transpose(1, 0, 2)
    a, b = np.arange(pairs), pairs + gap + np.arange(pairs)
    for head in (*queries, k):
        head[:, a], head[:, b] = specified.rotate(head[:, a], head[:, b], cos, sin)
    v = specified.norm(v, weight, None, 1e-6)
    for p in (0, 43, 127, 128, 269):
        for got, q, sink in zip(out[p].view(2, dim), queries, sinks, strict=True):
            scaled = q[p] * (F(0.3) * scales[p])
            assert_same_bits(got, specified.attend(scaled, k, v, range(p + 1), None, sink))


def test_latent_attention_from_the_plain_queries_on(kernels):
    length, plain, turned, latent = 140, 11, 6, 37
    x, into = 9 * values("x", length, 2, plain + turned), values("into", 2, latent, plain)
    key, (cos, sin) = 9 * values("key", length, turned + latent), values("turn", 2, length, 3)
    rotary = Rotary(from_numpy(cos), from_numpy(sin), interleaved=True)
    attention = Attention(2, 1, turned + latent, 0.3, rotary=rotary, latent=latent)
    step, out = (
        loaded_step(kernels, [(0, length, range(9))], page_size=16),
        nans(length, 2 * latent),
    )
    qk = torch.cat([nans(length, 2 * attention.head_dim), from_numpy(key)], 1)
    heads = kernels.join_experts([kernels.pack(from_numpy(matrix)) for matrix in into])
    queries = qk[:, : 2 * attention.head_dim]
    kernels.linear_by_head(Rows(step, "tokens"), from_numpy(x).flatten(1), heads, queries, turned)
    cache = kernels.new_kv_cache(9, 16, 1, attention.head_dim, torch.float16, latent)
    kernels.attend(step, qk, attention, cache, out)
    q = np.concatenate([x[..., plain:], chain(x[:, :, None, :plain], into)], 2).transpose(1, 0, 2)
    a, b = np.arange(turned).reshape(-1, 2).T
    for head in (*q, key):
        head[:, a], head[:, b] = specified.rotate(head[:, a], head[:, b], cos, sin)
    key = specified.f16(key)
    for p in (0, 43, 127, 128, 139):
        for got, own in zip(out[p].view(2, latent), q[:, p] * F(0.3), strict=True):
            assert_same_bits(got, specified.attend(own, key, key[:, turned:], range(p + 1), None))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("groups", [None, (1, 1), (7, 2)], ids=["softmax", "sigmoid", "groups"])
def test_experts(kernels, renormalize, groups):
    scores, x, weights = 9 * values("scores", 8, 70), values("x", 8, 5), values("w", 70, 19, 5)
    scores[0] = scores[0].round()  # This makes ties.
    scores[1, 0] = scores[2, 1] = scores[3, 40] = np.nan
    scores[4] -= 60  # These sigmoids vanish beside the 1e-20 that is added to their sum.
    options = ((8 * values("bias", 70)).round() / 8, *groups, values("by", 70)) if groups else ()
    routing = Routing(renormalize, *(o if np.isscalar(o) else from_numpy(o) for o in options))
    rows, routes, out = token_rows(kernels, 8), kernels.new_routes(8, 70, 3), nans(8, 19)
    experts = kernels.join_experts([kernels.pack(from_numpy(weight)) for weight in weights])
    kernels.route(rows, from_numpy(scores), routes, routing)
    kernels.combine(rows, from_numpy(x.repeat(3, 0)), routes, experts, out)
    for r in range(8):
        expected = specified.mix_experts(scores[r], chain(x[r], weights), 3, renormalize, *options)
        assert_same_bits(out[r], expected)


@pytest.mark.parametrize("gated", [False, True])
def test_a_clamped_expert_with_biases_and_a_shared_one(kernels, gated):
    x, (up, gate), bias = awkward_rows("x", 21), values("w", 2, 37, 21), values("bias", 2, 37)
    shared, opening = values("shared", len(x), 37), 9 * values("opening", len(x), 1)
    weight = kernels.pack(from_numpy(up), from_numpy(bias.ravel()), gate=from_numpy(gate))
    expert = kernels.join_experts([weight], ClampedSwiglu(1.702, 0.7))
    rows, routes, out = token_rows(kernels, len(x)), kernels.new_routes(99, 1, 1), nans(len(x), 37)
    kernels.route(rows, torch.zeros(len(x), 1), routes, Routing(True))
    more = SharedOutput(from_numpy(shared), from_numpy(opening) if gated else None)
    kernels.combine(rows, from_numpy(x), routes, expert, out, more)
    sums = chain(x[:, None], gate) + bias[1], chain(x[:, None], up) + bias[0]
    share = specified.sig(F(1), opening) if gated else F(1)
    assert_same_bits(out, F(0) + specified.clamped_swiglu(*sums, 1.702, 0.7) + share * shared)


@pytest.mark.parametrize("vocab", [45, 700])
def test_sampling(kernels, vocab):
    choices = {
        "temperature": [0, 0.4, 1, 1.9],
        "top_k": [0, 0, 1, 30],
        "top_p": [1, 1 - 2**-24, 0.9, 0.5, 0],
        "min_p": [0, 0, 0.02],
        "uniform": [0, 1 - 2**-53, *(draws("point", (9,), 2**32) / 2**32)],
    }
    options = {name: np.array(of)[draws(name, (60,), len(of))] for name, of in choices.items()}
    logits = 20 * values("logits", 60, vocab)
    logits[::3] = logits[::3].round()  # This makes ties, and zeros of both signs.
    got = kernels.sample(from_numpy(logits), sampling_inputs(60, num_logprobs=40, **options))
    for r, x in enumerate(logits):
        assert got.token_ids[r] == specified.sample(x, **{k: v[r] for k, v in options.items()})
        assert_same_bits(got.top_logprobs[r], specified.logprobs(x)[got.top_ids[r]])
        assert got.top_ids[r].tolist() == np.argsort(-x, kind="stable")[:40].tolist()
        assert got.ranks[r] == 1 + (x > x[got.token_ids[r]]).sum()
