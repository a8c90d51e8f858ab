"""Each kind of mixture against its module in `transformers`, however it is stored and divided."""

from dataclasses import replace
from importlib import import_module
from unittest.mock import Mock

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


def inputs():
    """The MLP's input, and the residual stream."""
    return torch.randn(2, ROWS, HIDDEN, generator=torch.Generator().manual_seed(1))


def save(case, tensors, file, *, stacked=True):
    names = CASES[case][2].names
    named = {f"layers.0.{names.block}{key}": tensor for key, tensor in tensors.items()}
    pairs = named.items() if stacked else one_by_one(named, names)
    save_file({key: tensor.contiguous().clone() for key, tensor in pairs}, file)
    return file


def our_output(case, file, kernels, exchange=None, dtype=torch.float32):
    *_, mixture, options = CASES[case]
    model = resolve_model(ModelConfig(str(tiny_checkpoint())))
    arch = replace(describe(model.hf_config), mixture=mixture, **options)
    checkpoint = FileCheckpoint("model", [open_weight_file(file)], ())
    make = PartMaker(model, arch, Packer(checkpoint, kernels, dtype, arch), Rank(kernels, exchange))
    mlp, (x, residual) = build_mlp(make, checkpoint, 0), inputs()
    rows = Rows(loaded_step(kernels, [(0, ROWS, [0, 1])]), "tokens")
    mlp(rows, x, new_mlp_buffers([mlp], residual), out := torch.full_like(x, torch.nan))
    return out


@pytest.mark.parametrize("case", CASES)
@torch.inference_mode()
def test_a_mixture_matches_transformers(case, tmp_path):
    module = their_module(*CASES[case][:2])
    stacked = save(case, module.state_dict(), tmp_path / "a.safetensors")
    apart = save(case, module.state_dict(), tmp_path / "b.safetensors", stacked=False)
    alone, expected = our_output(case, stacked, CpuKernels(1)), their_output(module, *inputs())
    torch.testing.assert_close(alone, expected, atol=3e-5, rtol=1e-5)
    for file in (stacked, apart):
        outputs = run_ranks(3, lambda link, file=file: our_output(case, file, CpuKernels(1), link))
        assert all(torch.equal(output, alone) for output in outputs)

    def by_inputs(exchange):
        spy = Mock(wraps=exchange, rank=exchange.rank, size=exchange.size)
        output = our_output(case, stacked, ReferenceKernels(fixed_order=False), spy)
        return output, [(name, args[0].shape[1]) for name, args, _ in spy.method_calls]

    widths = {"gemma": [2 * HIDDEN], "nemotron-latent": [50, HIDDEN]}.get(case, [HIDDEN])
    for output, exchanges in run_ranks(2, by_inputs):
        torch.testing.assert_close(output, expected, atol=3e-5, rtol=1e-5)
        assert exchanges == [("all_reduce", width) for width in widths]


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][2].sigmoid])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.inference_mode()
def test_a_sigmoid_router_in_f32_is_not_rounded_with_the_other_weights(case, dtype, tmp_path):
    module = their_module(*CASES[case][:2])
    tensors = {
        name: tensor if name.startswith("gate.") else tensor.to(dtype)
        for name, tensor in module.state_dict().items()
    }
    module.load_state_dict(tensors)
    file = save(case, tensors, tmp_path / "a.safetensors")
    output = our_output(case, file, CpuKernels(1), dtype=dtype)
    torch.testing.assert_close(output, their_output(module, *inputs()), atol=3e-5, rtol=1e-5)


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
