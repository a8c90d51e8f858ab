"""LoRA adapters for the tiny checkpoints, made and saved by `peft`."""

import torch

from tests.support.models.decoding import load_oracle


def make_adapter(model, folder, seed=0, **config):
    """Save a random adapter in `folder`, and return `peft`'s own model with it."""
    import peft

    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    adapted = peft.get_peft_model(load_oracle(model), peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(folder)
    return adapted.eval()
