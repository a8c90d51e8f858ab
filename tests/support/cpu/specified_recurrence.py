"""The section "Recurrent layers" of docs/kernels.md in NumPy. It uses no code of the kernels."""

import numpy as np

from tests.support.cpu.specified import F, chain, exp, fma, norm, poly, sig, sum16


def softplus(x):
    e = exp(-abs(x))
    s = e / (F(2) + e)
    return fma(s + s, poly(s * s, *(1 / k for k in range(13, 0, -2))), np.maximum(x, F(0)))


def _scaled_to(length, x):
    squares = sum16(x, step=lambda s, t: fma(t, t, s))
    return x * (length / np.sqrt(squares + F(1e-6)))[..., None]


def recur(x, layer):
    """The outputs for the rows `x` of one whole sequence, given a `Recurrence`."""
    (groups, heads, key_dim, value_dim, taps), tokens = layer.shape, len(x)
    raw, z, a, b = np.split(x, np.cumsum(layer.widths[:-1]), 1)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(raw, ((taps - 1, 0), (0, 0))), taps, 0
    )
    mixed = chain(windows, layer.filters.numpy().T)
    mixed = mixed if layer.filter_bias is None else mixed + layer.filter_bias.numpy()
    q, k, v = np.split(sig(mixed, mixed), [groups * key_dim, 2 * groups * key_dim], 1)
    q, k = (t.reshape(tokens, groups, 1, key_dim).repeat(heads // groups, 1) for t in (q, k))
    v, is_delta = v.reshape(tokens, heads, value_dim), layer.rule == "delta"
    if is_delta:
        q, k = _scaled_to(F(1) / np.sqrt(F(key_dim)), q), _scaled_to(F(1), k)
    step = np.clip(softplus(a + layer.step_bias.numpy()), *F(layer.step_limits))
    power = -exp(np.minimum(layer.log_rate.numpy(), F(80))) * step
    decays = np.where(power < -40, F(0), exp(power))[..., None]
    gains = (sig(F(1), b) if is_delta else step)[..., None]

    state, y = np.zeros((heads, value_dim, key_dim), F), np.empty_like(v)
    for t, (decay, gain) in enumerate(zip(decays, gains, strict=True)):
        news = gain * (fma(-decay, chain(k[t], state), v[t]) if is_delta else v[t])
        state = fma(k[t], news[..., None], decay[..., None] * state)
        y[t] = chain(q[t], state)

    def normed(values):
        weight = layer.norm.weight.numpy().reshape(-1, layer.norm_width)
        parts = values.reshape(tokens, *weight.shape)
        return norm(parts, weight, None, layer.norm.eps).reshape(tokens, -1)

    if is_delta:
        return sig(z, z) * normed(y)
    return normed(sig(z, z) * fma(layer.skip.numpy()[:, None], v, y).reshape(tokens, -1))
