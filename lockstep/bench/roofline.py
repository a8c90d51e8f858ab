"""The most that a CPU's memory bandwidth and FMA peak allow on a workload."""

from dataclasses import dataclass

from lockstep.bench.workloads import Workload
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.matrices.layers import layer_matrices
from lockstep.workers.architectures.recurrent import LayerDeltaNet, LayerRecurrence

# These do four multiply-adds of bytes in the time of one f32 FMA. The others do at most two.
_MULTIPLY_BYTES = ("avx512", "avx2", "neon_dotprod")
_PACKED_BITS = 12


@dataclass(frozen=True)
class Matrices:
    """Some of a model's weights, all of one format."""

    weights: int
    bits: float  # for each weight, with its share of the scales
    speedup: int = 1  # over the f32 FMA peak

    @property
    def nbytes(self) -> float:
        return self.weights * self.bits / 8

    @property
    def flops(self) -> float:
        """What one row costs, in the f32 operations that would take as long."""
        return 2 * self.weights / self.speedup


@dataclass(frozen=True)
class ModelCost:
    """What a model reads and computes, norms and biases aside."""

    layers: Matrices
    head: Matrices
    attention_flops_per_position: int  # one query against one position, in layers with no window
    state_bytes: int  # of one sequence's matrices in all recurrent layers
    state_flops: int  # to take one token through those

    @classmethod
    def of(cls, model: ResolvedModel, isa: str, pack_weights: bool = True) -> "ModelCost":
        """With `pack_weights` every 16-bit matrix counts as packed, which no model can better."""
        shape = describe(model.hf_config)
        layer_weights = sum(m.outputs * m.inputs for m in layer_matrices(shape).values())
        head_weights = shape.vocab_size * shape.embedding_size
        speedup = 4 if isa in _MULTIPLY_BYTES else 2
        float_bits = 32 if model.dtype == "float32" else _PACKED_BITS if pack_weights else 16
        layers, head = Matrices(layer_weights, float_bits), Matrices(head_weights, float_bits)
        if stored := shape.integers:
            scale_bits = 32 / stored.group_size if stored.group_size else 0
            layers = Matrices(layer_weights, stored.bits + scale_bits, speedup)
        elif model.quantization == "int4":
            layers = Matrices(layer_weights, 5, speedup)
        elif model.quantization == "int8":
            layers = Matrices(layer_weights, 8.5, speedup)
        if model.quantization:
            head = Matrices(head_weights, 8.5, speedup)
        whole = (layer for layer in shape.attention_layers if layer.window is None)
        head_dims = sum(layer.head_dim or shape.head_dim for layer in whole)
        state_bytes = state_flops = 0
        for layer in shape.layers:
            if isinstance(layer, LayerRecurrence):
                values = layer.heads * layer.key_dim * layer.value_dim
                state_bytes += 4 * values
                # Each value decays, is updated and is read. The delta rule reads it once more.
                state_flops += values * (7 if isinstance(layer, LayerDeltaNet) else 5)
        return cls(layers, head, 4 * shape.heads * head_dims, state_bytes, state_flops)


def limit_tokens_per_s(
    workload: Workload, cost: ModelCost, read_bytes_per_s: float, fma_flops_per_s: float
) -> float:
    """Each step takes the longer of reading the weights and states once and doing its sums.

    Windowed attention, reads of the KV cache and all writes are left out, so the limit is a little
    too high.
    """
    read_bytes = cost.layers.nbytes + cost.head.nbytes + workload.sequences * cost.state_bytes
    read_s = read_bytes / read_bytes_per_s

    def step_s(flops_per_sequence: float) -> float:
        return max(read_s, workload.sequences * flops_per_sequence / fma_flops_per_s)

    def token_flops(mean_positions: float) -> float:
        seen = workload.prefix_tokens + mean_positions
        return cost.layers.flops + cost.state_flops + cost.attention_flops_per_position * seen

    inputs, outputs = workload.input_tokens, workload.output_tokens
    total_s = (outputs - 1) * step_s(token_flops(inputs + outputs / 2) + cost.head.flops)
    if not workload.decode_only:
        total_s += step_s(inputs * token_flops((inputs + 1) / 2) + cost.head.flops)
    return workload.counted_tokens / total_s
