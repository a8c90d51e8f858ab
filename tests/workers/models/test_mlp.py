"""Each kind of mixture against its module in `transformers`, however it is stored and divided."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
from safetensors.torch import save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.interface import Rows
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.mixture import (
    BesideDense,
    Mixture,
    MixtureNames,
    read_sigmoid_mixture,
)
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.checkpoint import FileCheckpoint
from lockstep.workers.loading.formats import open_weight_file
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.blocks.layers import Rank
from lockstep.workers.models.blocks.maker import PartMaker
from lockstep.workers.models.blocks.packer import Packer
from lockstep.workers.models.mlp import new_mlp_buffers
from lockstep.workers.models.mlp_builder import build_mlp
from tests.support.cpu.steps import loaded_step
from tests.support.engine.exchange import run_ranks
from tests.support.models.checkpoints import tiny_checkpoint

ROWS, HIDDEN, SIZE = 20, 192, 40
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": SIZE, "num_experts_per_tok": 3}
SIGMOID = SIZES | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "norm_topk_prob": True}
SIGMOID |= {"routed_scaling_factor": 2.5}
NEMOTRON = SIGMOID | {"moe_shared_expert_intermediate_size": 56, "mlp_bias": True}
UNGATED = {"gated_mlp": False, "activation": "relu2", "mlp_bias": True}
PLAIN, GROUPED = Mixture(12, 3, SIZE, True), read_sigmoid_mixture(Settings(SIGMOID))
QWEN_NAMES = MixtureNames(shared="shared_expert", shared_gate="shared_expert_gate")
GPT_OSS_NAMES = MixtureNames(router="router", transposed=True, interleaved=True)
GEMMA_NAMES = MixtureNames("", router="router.proj", expert_scales="router.per_expert_scale")

# By name: the model type, its module and config, then our mixture and other options.
CASES = {
    "qwen": (
        "qwen3_next.Qwen3NextSparseMoeBlock",
        SIZES | {"num_experts": 12, "shared_expert_intermediate_size": 56},
        replace(PLAIN, shared_size=56, names=QWEN_NAMES),
        {},
    ),
    "deepseek": ("deepseek_v3.DeepseekV3MoE", SIGMOID, replace(GROUPED, shared_size=SIZE), {}),
    "nemotron": ("nemotron_h.NemotronHMoE", NEMOTRON, replace(GROUPED, shared_size=56), UNGATED),
    "nemotron-latent": (
        "nemotron_h.NemotronHMoE",
        NEMOTRON | {"moe_latent_size": 50},
        replace(GROUPED, shared_size=56, latent_size=50),
        UNGATED,
    ),
    "gpt-oss": (
        "gpt_oss.GptOssMLP",
        SIZES | {"num_local_experts": 12, "intermediate_size": SIZE, "swiglu_limit": 1.5},
        replace(PLAIN, bias=True, clamp=(1.702, 1.5), names=GPT_OSS_NAMES),
        {},
    ),
    "gemma": (
        "gemma4.Gemma4TextDecoderLayer",
        SIZES
        | {"num_experts": 12, "top_k_experts": 3, "enable_moe_block": True, "intermediate_size": 56}
        | {"hidden_size_per_layer_input": 0},
        replace(PLAIN, beside_dense=BesideDense(), names=GEMMA_NAMES),
        {"activation": "gelu_tanh", "mlp_sizes": (56, 112)},
    ),
}


def their_module(path, settings):
    from transformers import AutoConfig

    family, name = path.split(".")
    kind = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)
    if family == "gemma4":
        module = kind(AutoConfig.for_model("gemma4_text", **settings), 0)
    else:
        module = kind(AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        tensor.copy_(0.1 * torch.randn(tensor.shape, generator=generator))
        tensor += "norm" in name or name.endswith("scale")
    return module.eval()


def their_output(module, x, residual):
    if not hasattr(module, "self_attn"):
        output = module(x[None])
        return (output[0] if isinstance(output, tuple) else output)[0]
    _, shares, ids = module.router(residual)
    routed = module.experts(module.pre_feedforward_layernorm_2(residual), ids, shares)
    dense = module.post_feedforward_layernorm_1(module.mlp(x))
    return dense + module.post_feedforward_layernorm_2(routed)


def one_by_one(tensors, names):
    """The same weights with a module for each matrix of each expert."""
    for name, tensor in tensors.items():
        block, stacked, kind = name.partition("experts.")
        if not stacked or block.endswith("shared_"):
            yield name, tensor
            continue
        suffix = "bias" if kind.endswith("_bias") else "weight"
        parts = kind.removesuffix("_bias").removesuffix("_proj").split("_")
        for index, own in enumerate(
            tensor.mT if names.transposed and tensor.dim() == 3 else tensor
        ):
            for side, part in enumerate(parts):
                rows = own[side :: len(parts)] if names.interleaved else own.chunk(len(parts))[side]
                yield f"{block}experts.{index}.{part}_proj.{suffix}", rows


@pytest.mark.parametrize("case", CASES)
@torch.inference_mode()
def test_a_mixture_matches_transformers(case, tmp_path):
    path, settings, mixture, options = CASES[case]
    module = their_module(path, settings)
    x, residual = torch.randn(2, ROWS, HIDDEN, generator=torch.Generator().manual_seed(1))
    model = resolve_model(ModelConfig(str(tiny_checkpoint())))
    arch = replace(describe(model.hf_config), mixture=mixture, **options)
    stacked = {f"layers.0.{mixture.names.block}{k}": t for k, t in module.state_dict().items()}
    for name, tensors in {"a": stacked.items(), "b": one_by_one(stacked, mixture.names)}.items():
        copies = {key: tensor.contiguous().clone() for key, tensor in tensors}
        save_file(copies, tmp_path / f"{name}.safetensors")

    def ours(file, new_kernels, ranks):
        def work(exchange):
            kernels, weights = new_kernels(), open_weight_file(tmp_path / f"{file}.safetensors")
            checkpoint = FileCheckpoint("model", [weights], ())
            packer = Packer(checkpoint, kernels, torch.float32, arch)
            rank = Rank(kernels, exchange if ranks > 1 else None)
            mlp = build_mlp(PartMaker(model, arch, packer, rank), checkpoint, 0)
            rows = Rows(loaded_step(kernels, [(0, ROWS, [0, 1])]), "tokens")
            mlp(rows, x, new_mlp_buffers([mlp], residual), out := torch.full_like(x, torch.nan))
            return out

        return run_ranks(ranks, work)[-1]

    alone, expected = ours("a", lambda: CpuKernels(1), 1), their_output(module, x, residual)
    torch.testing.assert_close(alone, expected, atol=3e-5, rtol=1e-5)
    for file in "ab":
        assert torch.equal(ours(file, lambda: CpuKernels(1), 3), alone)
    by_inputs = ours("a", lambda: ReferenceKernels(fixed_order=False), 2)
    torch.testing.assert_close(by_inputs, expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"n_group": 5},
        {"n_group": 12},
        {"n_group": 65, "n_routed_experts": 130},
        {"topk_group": 4},
        {"topk_group": 1, "n_group": 6},
        {"n_routed_experts": 1025},
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
    ],
)
def test_a_routing_that_cannot_work_is_refused_by_name(change):
    with pytest.raises(ModelError, match=f"{next(iter(change))}="):
        read_sigmoid_mixture(Settings(SIGMOID | change))
