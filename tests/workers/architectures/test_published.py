"""Published configs at their real widths, and the tensors that `transformers` saves for them."""

import json
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels, ReferenceWeight
from lockstep.protos.config import ModelConfig
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading import checkpoint as checkpoints
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.blocks.layers import Rank
from lockstep.workers.models.builder import Builder
from tests.support.models.decoding import Driver
from tests.support.models.published import PUBLISHED

each_checkpoint = pytest.mark.parametrize("name", PUBLISHED)


def with_fewer_layers(name, folder):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name].config))
    overrides = PUBLISHED[name].fewer
    return resolve_model(
        ModelConfig(str(folder), load_format="dummy", max_model_len=16, hf_overrides=overrides)
    )


def their_config(config):
    from transformers import AutoConfig

    return AutoConfig.for_model(**deepcopy(config))


def saved_shapes(config):
    """The tensors that `save_pretrained` would write, by the names that it would give them."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    untied = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    return {k: tuple(v.shape) for k, v in revert_weight_conversion(model, untied).items()}


class KeepingNothing(ReferenceKernels):
    def pack(self, weight, *args, **options):
        return ReferenceWeight(weight, None, None, None)


@each_checkpoint
def test_the_config_means_what_transformers_takes_it_to_mean(name):
    config = PUBLISHED[name].config
    spelt_out = json.loads(their_config(config).to_json_string(use_diff=False))
    assert describe(config) == describe(spelt_out)


@each_checkpoint
def test_every_saved_tensor_is_read_in_its_shape_or_known_to_be_unused(name, tmp_path, monkeypatch):
    model, published = with_fewer_layers(name, tmp_path), PUBLISHED[name]
    assert model.dtype == published.dtype
    model = replace(model, dtype="bfloat16")
    config = {key: value for key, value in model.hf_config.items() if key in published.config}
    shapes = saved_shapes(their_config(config))
    # Each tensor is one value, repeated without a copy.
    one = torch.ones(1, dtype=torch.bfloat16)
    file = SimpleNamespace(shapes=shapes, view=lambda name, part: one.expand(shapes[name])[part])
    file.dtype_of = lambda name: one.dtype
    monkeypatch.setattr(checkpoints, "_is_finite", lambda tensor: True)
    arch = describe(model.hf_config)
    checkpoint = checkpoints.FileCheckpoint(name, [file], arch.names.prefixes)
    builder = Builder(model, arch, checkpoint, Rank(KeepingNothing(), None))
    assert len(builder.build(range(len(arch.layers)), 1).layers) == len(arch.layers)


@pytest.mark.slow
@each_checkpoint
def test_it_runs_on_dummy_weights(name, tmp_path):
    logits = Driver(with_fewer_layers(name, tmp_path), CpuKernels(2), length=16).feed([5, 6, 7])
    assert logits.isfinite().all() and logits.std() > 0
