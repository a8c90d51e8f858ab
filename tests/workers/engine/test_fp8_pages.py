"""FP8 pages through the engine, for each kind of paged cache."""

import pytest

from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.reference import ReferenceKernels
from lockstep.options.args import EngineArgs
from lockstep.options.configure import cluster_config
from lockstep.protos.config import SpeculativeConfig
from lockstep.workers.models.decoder import load_decoder
from lockstep.workers.rank.backends import kv_dtype_of
from tests.support.cpu.golden_models import CASES, write_model, write_tokenizer
from tests.support.engine.groups import bundle_of
from tests.support.engine.runs import run
from tests.workers.engine.test_same_tokens_by_family import SUBMISSIONS, started

KINDS = {
    "whole": ("llama", "fp8_e5m2"),
    "windows, shared and narrowed": ("gemma4_text", "fp8_e4m3"),
    "latent": ("deepseek_v3", "fp8_e4m3"),
    "beside recurrent state": ("qwen3_next", "fp8_e4m3"),
}


@pytest.mark.parametrize(("family", "dtype"), KINDS.values(), ids=KINDS)
def test_half_the_bytes_and_the_same_tokens_within_the_setting(tmp_path, family, dtype):
    write_model(CASES[f"{family} float32"], tmp_path)
    write_tokenizer(tmp_path)
    with started(tmp_path, kv_cache_dtype=dtype, max_num_batched_tokens=256) as engine:
        alone = [run(engine, [submission])[0] for submission in SUBMISSIONS]
    speculation = SpeculativeConfig(prompt_lookup_min=1)
    with started(tmp_path, 2, speculation, kv_cache_dtype=dtype, block_size=8) as engine:
        assert run(engine, SUBMISSIONS) == run(engine, SUBMISSIONS) == alone
    with started(tmp_path) as engine:
        assert run(engine, SUBMISSIONS) != alone

    kernels = ReferenceKernels()
    step = kernels.new_step(StepLimits(1, 1, 1, 1, 16))
    decoder = load_decoder(bundle_of(tmp_path).model, kernels, step)
    sizes = []
    for name in ("fp8", "fp8_e5m2", "half"):
        group = cluster_config(EngineArgs(tmp_path, device="cpu", kv_cache_dtype=name)).group
        sizes.append(decoder.kv_page_bytes(kv_dtype_of(group.cache, group.device, "float32")))
    assert 2 * sizes[0] == 2 * sizes[1] == sizes[2] > 0
