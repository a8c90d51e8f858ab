"""The section "The arithmetic" of docs/kernels.md in NumPy. It uses no code of the kernels."""

import math
from functools import reduce

import numpy as np

F = np.float32


def fma(a, b, c):
    a, b, c = (np.asarray(x, F).astype(np.float64) for x in (a, b, c))
    product = a * b  # This is exact.
    total = product + c
    lost = np.where(abs(product) > abs(c), c - (total - product), product - (total - c))
    # The exact sum rounds as one of its neighbours does. The even one could be a tie.
    beyond = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where((abs(lost) > 0) & (total.view(np.int64) % 2 == 0), beyond, total).astype(F)


def f16(x):
    return np.clip(x, -65504, 65504).astype(np.float16).astype(F)


def bf16(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * F(256)), exponent - 8).astype(F)


def chain(a, b):
    """Along the last axis."""
    a, b = np.broadcast_arrays(a, b)
    return reduce(lambda s, k: fma(a[..., k], b[..., k], s), range(a.shape[-1]), F(0))


def sum16(terms, first=0, step=np.add):
    """Along the last axis, whose first term has the index `first`."""
    sums = np.zeros((16, *terms.shape[:-1]), F)
    for i, term in enumerate(np.moveaxis(terms, -1, 0), first):
        sums[i % 16] = step(sums[i % 16], term)
    for half in (8, 4, 2, 1):
        sums = sums[:half] + sums[half:]
    return sums[0]


def poly(x, *coefficients):
    return reduce(lambda p, c: fma(p, x, c), coefficients)


def exp(x):
    n = fma(x, 1.44269504, 12583039) - F(12583039)
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))
    p = poly(r, 1.38146e-3, 8.36871e-3, 4.166839e-2, 0.16666521, 0.49999994, 1, 1)
    return np.where(x < -87, F(0), np.ldexp(p, n.astype(np.int32)))


def sig(x, y):
    return x / (F(1) + exp(np.minimum(-y, F(80))))


def tanh(x):
    s = x * x
    series = fma(poly(s, -17 / 315, 2 / 15, -1 / 3), s * x, x)
    return np.where(s < F(0.04), series, sig(F(2), x + x) - F(1))


def softcap(x, cap):
    return F(cap) * tanh(x / F(cap))


def gelu(x):
    z = abs(x) * F(0.70710678)
    t = F(1) / fma(z, 0.3275911, 1)
    p = poly(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    tail = F(0.5) * p * t * exp(-z * z)
    return x * np.where(x < 0, tail, F(1) - tail)


ACTIVATIONS = {
    "relu": lambda x: np.where(x < 0, F(0), x),
    "relu2": lambda x: np.where(x < 0, F(0), x * x),
    "silu": lambda x: sig(x, x),
    "gelu_tanh": lambda x: sig(x, x * fma(x * x, 0.0713548163, 1.59576912)),
    "gelu": gelu,
    "sigmoid": lambda x: sig(F(1), x),
}


def norm(x, weight, bias, eps):
    """A layer norm if there is a bias."""
    width = F(x.shape[-1])
    d = x if bias is None else x - (sum16(x) / width)[..., None]
    squares = sum16(d, step=lambda s, t: fma(t, t, s))
    y = d * (F(1) / np.sqrt(squares / width + F(eps)))[..., None] * weight
    return y if bias is None else y + bias


def in_groups(rows):
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32))).reshape(len(rows), -1, 32)


def strand_excess(t):
    """Of groups along the last axis."""
    strands = np.moveaxis(t.reshape(*t.shape[:-1], 8, 2, 2), -2, 0).reshape(2, *t.shape[:-1], 16)
    return np.sqrt(chain(strands, strands).max(0)) / F(179)


def int8(weight):
    """Levels [outputs, groups, 32], and scales and zeros [outputs, groups]."""
    w = in_groups(weight)
    least = np.maximum(abs(w).max(-1) / F(127), F(1e-30))
    least = least * np.maximum(F(1), strand_excess(w * (F(1) / least)[..., None]))
    fraction, exponent = np.frexp(least)
    scale = np.ldexp(np.ceil(fraction * F(256)), exponent - 8)
    return np.rint(w * (F(1) / scale)[..., None]), scale, np.zeros_like(scale)


def int4(weight):
    w = in_groups(weight)

    def levels(inverse, zero):
        return np.rint(np.clip(fma(w, inverse[..., None], zero[..., None]), 0, 15))

    low = np.minimum(0, w.min(-1))
    spread, mean = np.maximum(np.maximum(0, w.max(-1)) - low, F(1e-6)), chain(w, 1) / F(32)
    scale, zero, best = spread / F(15), -low * F(15) / spread, np.zeros_like(low)
    counts, clips = (
        (15, 14.6, 15.4, 15.4, 15.8, 16, 16, 16.6),
        (0, -0.2, 0, 0.4, 0.4, 0.2, 0.8, 0.8),
    )
    for n, c in zip(F(counts), F(clips), strict=True):
        q = levels(n / spread, -low * (n / spread) - c)
        total = q.sum(-1)
        cov, var = chain(q, w) - total * mean, (q * q).sum(-1) - total * (total / F(32))
        fit = cov / var
        found = fit, total / F(32) - mean / fit, fit * cov
        scale, zero, best = np.where((var > 0.5) & (fit * cov > best), found, (scale, zero, best))
    scale, zero = f16(np.maximum(scale, F(2**-24))), f16(zero)
    return levels(F(1) / scale, zero), scale, zero


def integer_product(x, levels, scales, zeros, bits):
    s = F(0)
    for g, group in enumerate(np.moveaxis(in_groups(x), 1, 0)):
        a = np.maximum(abs(group).max(1, keepdims=True) / F(127), F(1e-30))
        if bits == 8:
            t = group * (F(1) / a)
            pair = np.maximum(abs(t[:, ::2] + t[:, 1::2]).max(1), F(127))
            a = a * np.maximum(pair / F(127), strand_excess(t))[:, None]
        q = np.rint(group * (F(1) / a)).astype(np.int64)
        a = np.where(np.isfinite(a), a, F("nan"))
        d = fma(-zeros[:, g], q.sum(1, keepdims=True), q @ levels[:, g].astype(np.int64).T)
        s = fma(d, scales[:, g] * a, s)
    return s


def checkpoint_product(x, levels, scales, zeros, group_size, bits):
    factor = np.ldexp(F(1), np.maximum(np.frexp(abs(scales).max(1))[1] - 1, -112) - 14)
    own = np.arange(0, levels.shape[1], 32) // group_size
    scales = f16(scales / factor[:, None])
    return integer_product(x, in_groups(levels), scales[:, own], zeros[:, own], bits) * factor


def small_floats(codes, exponent_bits, mantissa_bits):
    """The values of bytes, whose next bit above the exponent is any sign."""
    codes = codes.astype(np.int32)
    mantissa, exponent = codes % 2**mantissa_bits, (codes >> mantissa_bits) % 2**exponent_bits
    whole = F(mantissa + (exponent > 0) * 2**mantissa_bits)
    size = np.ldexp(whole, np.maximum(exponent, 1) - 2 ** (exponent_bits - 1) + 1 - mantissa_bits)
    return np.where(codes >> exponent_bits + mantissa_bits, -size, size)


def fp8_product(x, codes, scales, factors, group_size):
    s, v = F(0), small_floats(codes, 4, 3)
    for g, first in enumerate(range(0, x.shape[1], group_size)):
        own = slice(first, first + group_size)
        s = fma(chain(x[:, None, own], v[:, own] / F(256)), scales[:, g], s)
    return s * (factors * F(256))


def fp4_product(x, codes, scales, factors, group_size):
    s, v = F(0), small_floats(np.stack([codes % 16, codes // 16], 2).reshape(len(codes), -1), 2, 1)
    for first in range(0, x.shape[1], 16):
        own = slice(first, first + 16)
        a = np.maximum(abs(x[:, own]).max(1, keepdims=True) / F(127), F(1e-30))
        q = np.rint(x[:, own] * (F(1) / a)).astype(np.int64)
        a = np.where(np.isfinite(a), a, F("nan"))
        scale = small_floats(scales[:, first // group_size], 5, 3)
        s = fma(q @ (2 * v[:, own]).astype(np.int64).T, scale / F(2) * a, s)
    return s * factors


def rotate(a, b, cos, sin):
    return a * cos - b * sin, b * cos + a * sin


def attend(q, keys, values, seen, cap, sink=None):
    """One query, already scaled, over the positions in the range `seen`."""
    state = *((F("-inf"), F(0)) if sink is None else (sink, F(1))), np.zeros_like(values[0])
    for start in range(seen.start // 128 * 128, seen.stop, 128):
        own = slice(max(start, seen.start), min(start + 128, seen.stop))
        scores = softcap(chain(q, keys[own]), cap) if cap else chain(q, keys[own])
        w = exp(scores - scores.max())
        span = scores.max(), sum16(w, own.start), chain(w, values[own].T)
        high, low = (span, state) if span[0] > state[0] else (state, span)
        decay = exp(-abs(state[0] - span[0]))
        state = high[0], low[1] * decay + high[1], fma(low[2], decay, high[2])
    return state[2] * (F(1) / state[1])


def _f64_sum(values):
    return reduce(lambda total, value: total + float(value), values, 0.0)


def clamped_swiglu(gate, y, alpha, limit):
    gate = np.minimum(gate, F(limit))
    return sig(gate, gate * F(alpha)) * (np.clip(y, -F(limit), F(limit)) + F(1))


def _best(values, count):
    best = []
    for index, value in enumerate(values):
        at = len(best)
        while at and value > values[best[at - 1]]:
            at -= 1
        best.insert(at, index)
        del best[count:]
    return best


def mix_experts(scores, outputs, picks, renormalize, bias=None, groups=1, kept=1, scales=None):
    """One row, given each expert's output for it."""
    if bias is None:
        best = _best(scores, picks)
        ids, w = sorted(best), exp(scores - scores[best[0]])
        total = _f64_sum(w[ids] if renormalize else w)
    else:
        w = sig(F(1), scores)
        runs = (w + bias).reshape(groups, -1)
        worth = [np.add(*run[_best(run, 2)]) for run in runs]
        runs[[group not in _best(worth, kept) for group in range(groups)]] = -np.inf
        ids = sorted(_best(runs.ravel(), picks))
        total = _f64_sum(w[ids]) + 1e-20 if renormalize else 1.0
    shares = (w.astype(np.float64) / total).astype(F) * (F(1) if scales is None else scales)
    return reduce(lambda out, i: out + shares[i] * outputs[i], ids, F(0))


def _block_sums(w):
    return sum16(np.pad(w, (0, -len(w) % 128)).reshape(-1, 128))


def _walk(weights, point):
    for i, weight in enumerate(weights.tolist()):
        if weight > point:
            return i, point
        point -= weight
    return np.flatnonzero(weights)[-1], math.inf


def sample(x, temperature, top_k, top_p, min_p, uniform):
    if temperature == 0:
        return x.argmax()
    w, vocab, top_p = exp((x - x.max()) / F(temperature)), len(x), float(F(top_p))
    w[(x < np.sort(x)[-top_k]) | (w < F(min_p))] = 0
    if top_p < 1:
        total, unit = _f64_sum(_block_sums(w)), 2 ** (62 - vocab.bit_length())
        wanted = math.floor(total * top_p * unit)
        for last in sorted(w[w > F(total * (1 - top_p) / (2 * vocab))], reverse=True):
            if (wanted := wanted - math.floor(float(last) * unit)) <= 0:
                break
        w[w < last] = 0
    block, point = _walk(_block_sums(w), _f64_sum(_block_sums(w)) * uniform)
    return 128 * block + _walk(w[128 * block : 128 * block + 128], point)[0]


def logprobs(x):
    total, n = _f64_sum(_block_sums(exp(x - x.max()))), 0
    while total > 1.5:
        total, n = total / 2, n + 1
    s = (total - 1) / (total + 1)
    p = reduce(lambda p, k: p * (s * s) + 1 / k, range(21, 0, -2), 0.0)
    return (x.astype(np.float64) - float(x.max()) - (n * 0.6931471805599453 + 2 * s * p)).astype(F)
