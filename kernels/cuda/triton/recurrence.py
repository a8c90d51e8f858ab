"""The gated delta net and Mamba2, a token at a time, with a part of the state in registers.

Only the sizes of a head shape these kernels, and nothing is fused unasked. So a token's bits follow
neither the batch, nor the chunks, nor a rank's share of the heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.step import CudaStep
from lockstep.kernels.recurrence import UNIT_EPS, Recurrence
from lockstep.kernels.reference.recurrence import TensorStates

# A program of the scan holds this much of a state. It is one warp, so its sums need no barrier.
_STATE_VALUES = 1024
# A graph's launches cannot follow the number of sequences, so programs take them in turns.
_SEQUENCES_AT_ONCE = 16


@triton.jit
def _softplus(x):
    e = tl.exp(-tl.abs(x))
    # Near 0, `1 + e` would round away most of `e`.
    rest = tl.where(e < 0.01, e * (1.0 - e * (0.5 - e / 3.0)), tl.log(1.0 + e))
    return tl.where(x < 0.0, 0.0, x) + rest


@triton.jit
def _input(x, tails, x_stride, row, first, source, channel, inside, CHANNELS, TAPS: tl.constexpr):
    """The convolution's input at a row, which before `first` is in the slot `source`."""
    own = tl.load(x + row * x_stride + channel, inside & (row >= first), 0.0).to(tl.float32)
    kept = tails + ((source + 1) * (TAPS - 1) + row - first) * CHANNELS + channel
    return tl.where(row >= first, own, tl.load(kept, inside & (row < first) & (source >= 0), 0.0))


@triton.jit
def _prepare(
    x, tails, filters, filter_bias, log_rate, step_bias, mixed, gates, row_seqs, seq_starts,
    sources, x_stride, min_step, max_step, DELTA: tl.constexpr, GROUPS: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)  # among the heads of Q, K and V
    seq = tl.load(row_seqs + row)
    if seq >= 0:  # A padding row has no sequence.
        first, source = tl.load(seq_starts + seq), tl.load(sources + seq).to(tl.int64)
        head, d = part - 2 * GROUPS, tl.arange(0, BLOCK)
        channel = d + tl.where(head < 0, part * KEY_DIM, 2 * GROUPS * KEY_DIM + head * VALUE_DIM)
        inside = d < tl.where(head < 0, KEY_DIM, VALUE_DIM)
        y = tl.zeros([BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            at = row + tap + 1 - TAPS
            value = _input(x, tails, x_stride, at, first, source, channel, inside, CHANNELS, TAPS)
            y = tl.fma(value, tl.load(filters + tap * CHANNELS + channel, inside, 0.0), y)
        if filter_bias is not None:
            y += tl.load(filter_bias + channel, inside, 0.0)
        y *= tl.sigmoid(y)
        if DELTA:
            length = tl.where(part < GROUPS, KEY_DIM**-0.5, 1.0)
            y = tl.where(head < 0, y * (length * tl.rsqrt(tl.sum(y * y) + EPS)), y)
        tl.store(mixed + row * CHANNELS + channel, y, inside)
        if head >= 0:
            a = x + row * x_stride + CHANNELS + HEADS * VALUE_DIM + head
            step = _softplus(tl.load(a).to(tl.float32) + tl.load(step_bias + head))
            step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
            gate = gates + (row * HEADS + head) * 2
            tl.store(gate, tl.exp(-tl.exp(tl.load(log_rate + head)) * step))
            if DELTA:
                tl.store(gate + 1, tl.sigmoid(tl.load(a + HEADS).to(tl.float32)))
            else:
                tl.store(gate + 1, step)


@triton.jit
def _token(q_at, k_at, v_at, gate_at, targets, row, has_d, has_column, real, CHANNELS, HEADS):
    """A row's q, k, v, decay, gain and target slot. Nothing is read unless the row is `real`."""
    q = tl.load(q_at + row * CHANNELS, has_d & real, 0.0)
    k = tl.load(k_at + row * CHANNELS, has_d & real, 0.0)
    v = tl.load(v_at + row * CHANNELS, has_column & real, 0.0)
    gate = gate_at + row * HEADS * 2
    decay, gain = tl.load(gate, real, 0.0), tl.load(gate + 1, real, 0.0)
    return q, k, v, decay, gain, tl.load(targets + row, real, -1)


@triton.jit
def _scan(
    x, mixed, gates, tails, matrices, skip, y, seq_starts, sources, targets, seq_count, x_stride,
    DELTA: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    head, d = tl.program_id(1), tl.arange(0, BLOCK_K)[None, :]
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    has_d, has_column = d < KEY_DIM, column < VALUE_DIM
    column += head * VALUE_DIM
    q_at = mixed + head // (HEADS // GROUPS) * KEY_DIM + d
    k_at, v_at = q_at + GROUPS * KEY_DIM, mixed + 2 * GROUPS * KEY_DIM + column
    gate_at = gates + 2 * head
    for seq in range(tl.program_id(2), tl.load(seq_count), tl.num_programs(2)):
        first = tl.load(seq_starts + seq).to(tl.int64)
        end = tl.load(seq_starts + seq + 1).to(tl.int64)
        source = tl.load(sources + seq).to(tl.int64)
        place = column * KEY_DIM + d
        state = tl.load(matrices + source * SLOT + place, has_column & has_d & (source >= 0), 0.0)
        q, k, v, decay, gain, target = _token(
            q_at, k_at, v_at, gate_at, targets, first, has_d, has_column, first < end,
            CHANNELS, HEADS,
        )  # fmt: skip
        saved_end = first  # `source` holds the state as it was before this row.
        for row in range(first, end):
            # The next token's loads are in flight while this one is computed.
            coming = _token(
                q_at, k_at, v_at, gate_at, targets, row + 1, has_d, has_column, row + 1 < end,
                CHANNELS, HEADS,
            )  # fmt: skip
            state *= decay
            news = v - tl.sum(state * k, 1, keep_dims=True) if DELTA else v
            state = tl.fma(gain * news, k, state)
            read = tl.sum(state * q, 1, keep_dims=True)
            if skip is not None:
                read += tl.load(skip + head) * v
            tl.store(y + row * HEADS * VALUE_DIM + column, read, has_column)
            if target >= 0:
                # Each program also saves a share of the convolution's last inputs.
                share = head * tl.num_programs(0) + tl.program_id(0)
                channel = share * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
                age = tl.arange(0, BLOCK_TAPS)[:, None]
                inside, at = (channel < CHANNELS) & (age < TAPS - 1), row + age + 2 - TAPS
                tail = _input(
                    x, tails, x_stride, at, saved_end, source, channel, inside, CHANNELS, TAPS
                )
                source, saved_end = target.to(tl.int64), row + 1
                tl.debug_barrier()  # The target may be the slot that was just read.
                tl.store(tails + (source * (TAPS - 1) + age) * CHANNELS + channel, tail, inside)
                tl.store(matrices + source * SLOT + place, state, has_column & has_d)
                tl.debug_barrier()
            q, k, v, decay, gain, target = coming


@triton.jit
def _gate_and_norm(
    y, z, weight, out, row_seqs, y_stride, z_stride, out_stride, eps, DELTA: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column, inside = tl.program_id(1) * WIDTH + d, d < WIDTH
    real = inside & (tl.load(row_seqs + row) >= 0)
    value = tl.load(y + row * y_stride + column, real, 0.0)
    gate = tl.load(z + row * z_stride + column, real, 0.0).to(tl.float32)
    gate *= tl.sigmoid(gate)
    if not DELTA:
        value *= gate
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    value *= tl.load(weight + column, inside, 0.0)
    tl.store(out + row * out_stride + column, value * gate if DELTA else value, inside)


def recur(step: CudaStep, x: Tensor, layer: Recurrence, states: TensorStates, out: Tensor) -> None:
    """`RecurrentKernels.recur` in three launches."""
    (groups, heads, key_dim, value_dim, taps), channels = layer.shape, layer.shape.channels
    rows, delta, power_of_2 = len(x), layer.rule == "delta", triton.next_power_of_2
    sizes = {"GROUPS": groups, "HEADS": heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}
    sizes |= {"TAPS": taps, "DELTA": delta}
    # Q, K and V after the convolution, each head's decay and gain, and what the scan reads out.
    mixed = x.new_empty(rows, channels, dtype=torch.float32)
    gates, y = mixed.new_empty(rows, heads, 2), mixed.new_empty(out.shape)
    _prepare[rows, 2 * groups + heads](
        x, states.tails, layer.filters, layer.filter_bias, layer.log_rate, layer.step_bias, mixed,
        gates, step.row_seqs, step.seq_starts, step.state_sources, x.stride(0), *layer.step_limits,
        **sizes, EPS=UNIT_EPS, BLOCK=power_of_2(max(key_dim, value_dim)),
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    block_k = power_of_2(key_dim)
    block_v = min(power_of_2(value_dim), _STATE_VALUES // block_k)
    blocks = triton.cdiv(value_dim, block_v)
    _scan[blocks, heads, min(rows, step.limits.max_seqs, _SEQUENCES_AT_ONCE)](
        x, mixed, gates, states.tails, states.matrices, layer.skip, y, step.seq_starts,
        step.state_sources, step.state_targets, step.seq_count, x.stride(0), **sizes,
        BLOCK_V=block_v, BLOCK_K=block_k, BLOCK_TAPS=power_of_2(taps),
        BLOCK_C=power_of_2(triton.cdiv(channels, blocks * heads)),
        num_warps=1, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    width = layer.norm_width
    _gate_and_norm[rows, out.shape[1] // width](
        y, x[:, channels:], layer.norm.weight, out, step.row_seqs, y.stride(0), x.stride(0),
        out.stride(0), layer.norm.eps, DELTA=delta, WIDTH=width, BLOCK=power_of_2(width),
        num_warps=min(max(power_of_2(width) // 512, 1), 16), enable_fp_fusion=False,
    )  # fmt: skip
