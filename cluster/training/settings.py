"""A served model's options, laid out as vLLM's config for the trainers that read it."""

import json

from lockstep.protos.config import ClusterConfig
from lockstep.protos.model import ModelBundle


def settings_json(config: ClusterConfig, bundle: ModelBundle) -> str:
    """The keys of vLLM's config that TRL reads, and a few more."""
    model, group, lora = bundle.model, config.group, bundle.model.config.lora
    # Weights that we round at load may be sent whole, so only a checkpoint's own packing counts.
    packing = model.hf_config.get("quantization_config")
    settings = {
        "model_config": {
            "model": model.name,
            "dtype": f"torch.{model.dtype}",
            "max_model_len": model.max_model_len,
            "max_logprobs": config.requests.max_logprobs,
            "logprobs_mode": config.requests.logprobs_mode,
            "quantization": packing.get("quant_method") if isinstance(packing, dict) else None,
            "return_sampling_mask": False,
        },
        "parallel_config": {
            "tensor_parallel_size": group.tensor_parallel_size,
            "pipeline_parallel_size": group.pipeline_parallel_size,
            "data_parallel_size": 1,  # Every call reaches all the groups, as if they were one.
        },
        "weight_transfer_config": {"backend": "nccl"},
        "lora_config": lora and {"max_loras": lora.max_loras, "max_lora_rank": lora.max_rank},
    }
    return json.dumps(settings)
