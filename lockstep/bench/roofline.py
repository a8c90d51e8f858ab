"""The most that a CPU's memory bandwidth and FMA peak allow on a workload."""

from dataclasses import dataclass

from lockstep.bench.workloads import Workload
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.families import describe

_BYTES_PER_WEIGHT = {"float32": 4.0, "bfloat16": 2.0, "float16": 2.0}


@dataclass(frozen=True)
class ModelCost:
    """What a model reads and computes, norms and biases aside."""

    layer_weights: int
    head_weights: int
    bytes_per_weight: float
    attention_flops_per_position: int  # one query against one cached position, in all layers

    @classmethod
    def of(cls, model: ResolvedModel) -> "ModelCost":
        shape = describe(model.hf_config)
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        mlp = (3 if shape.gated_mlp else 2) * shape.mlp_size
        return cls(
            layer_weights=len(shape.layers) * shape.hidden_size * (attention + mlp),
            head_weights=shape.vocab_size * shape.embedding_size,
            bytes_per_weight=_BYTES_PER_WEIGHT[model.dtype],
            attention_flops_per_position=len(shape.layers) * 4 * shape.heads * shape.head_dim,
        )


def limit_tokens_per_s(
    workload: Workload, cost: ModelCost, read_bytes_per_s: float, fma_flops_per_s: float
) -> float:
    """Each step takes the longer of reading the weights once and doing its sums.

    Attention is counted only over a shared prefix, so elsewhere the limit is a little too high.
    """
    weights = cost.layer_weights + cost.head_weights
    read_s = weights * cost.bytes_per_weight / read_bytes_per_s

    def step_s(flops_per_sequence: int) -> float:
        return max(read_s, workload.sequences * flops_per_sequence / fma_flops_per_s)

    attention = cost.attention_flops_per_position * workload.prefix_tokens
    total_s = (workload.output_tokens - 1) * step_s(2 * weights + attention)
    if not workload.decode_only:
        per_token = 2 * cost.layer_weights + attention
        total_s += step_s(per_token * workload.input_tokens + 2 * cost.head_weights)
    return workload.counted_tokens / total_s
