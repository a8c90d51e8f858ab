"""`recur` in plain PyTorch, for the reference back end and CUDA's fall-back."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.inputs import StepInputs
from lockstep.kernels.recurrence import UNIT_EPS, Recurrence, StateShape


@dataclass(frozen=True)
class TensorStates:
    """State slots as two f32 tensors."""

    tails: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs, oldest first
    matrices: Tensor  # [slots, heads * value_dim, key_dim]

    @classmethod
    def empty(cls, slots: int, shape: StateShape, device: torch.device) -> "TensorStates":
        tails = torch.empty(slots, shape.taps - 1, shape.channels, device=device)
        return cls(tails, tails.new_empty(slots, shape.heads * shape.value_dim, shape.key_dim))


def recur(
    inputs: StepInputs, x: Tensor, layer: Recurrence, states: TensorStates, out: Tensor
) -> None:
    """`RecurrentKernels.recur`, a sequence at a time."""
    starts, sources, targets = inputs.seq_starts, inputs.state_sources, inputs.state_targets
    for seq in range(len(inputs.seq_lens)):
        rows = slice(int(starts[seq]), int(starts[seq + 1]))
        source = -1 if sources is None else int(sources[seq])
        saves = [-1] * (rows.stop - rows.start) if targets is None else targets[rows].tolist()
        if saves:
            out[rows] = _sequence(x[rows].float(), layer, states, source, saves)


def _sequence(
    x: Tensor, layer: Recurrence, states: TensorStates, source: int, targets: list[int]
) -> Tensor:
    (groups, heads, key_dim, value_dim, taps), tokens = layer.shape, len(x)
    tail, matrix = (
        slots[source] if source >= 0 else slots.new_zeros(slots.shape[1:])
        for slots in (states.tails, states.matrices)
    )
    raw, z, a, b = torch.split(x, list(layer.widths), 1)
    history = torch.cat([tail, raw])
    mixed = torch.stack([history[i : i + tokens] * layer.filters[i] for i in range(taps)]).sum(0)
    mixed = functional.silu(mixed if layer.filter_bias is None else mixed + layer.filter_bias)
    q, k, v = torch.split(mixed, [groups * key_dim, groups * key_dim, heads * value_dim], 1)
    q, k = (t.reshape(tokens, groups, -1).repeat_interleave(heads // groups, 1) for t in (q, k))
    v = v.reshape(tokens, heads, -1)
    step = functional.softplus(a + layer.step_bias).clamp(*layer.step_limits)
    decay, is_delta = torch.exp(-layer.log_rate.exp() * step), layer.rule == "delta"
    gain = torch.sigmoid(b) if is_delta else step
    if is_delta:
        q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + UNIT_EPS) for t in (q, k))
        q = q * key_dim**-0.5

    matrix, outputs = matrix.view(heads, value_dim, key_dim), []
    for t, target in enumerate(targets):
        matrix = matrix * decay[t, :, None, None]
        news = v[t] - (matrix * k[t, :, None]).sum(-1) if is_delta else v[t]
        matrix = matrix + (gain[t, :, None] * news)[..., None] * k[t, :, None]
        outputs.append((matrix * q[t, :, None]).sum(-1))
        if target >= 0:
            states.tails[target] = history[t + 1 : t + taps]
            states.matrices[target] = matrix.flatten(0, 1)

    y, gate = torch.stack(outputs), functional.silu(z)
    y = (y if layer.skip is None else y + layer.skip[:, None] * v).flatten(1)
    parts = (y if is_delta else y * gate).view(tokens, -1, layer.norm_width)
    parts = parts * torch.rsqrt(parts.square().mean(-1, keepdim=True) + layer.norm.eps)
    y = parts.flatten(1) * layer.norm.weight
    return y * gate if is_delta else y
