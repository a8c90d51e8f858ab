"""Every instruction set gives the recorded bits. scripts/check/isas runs this under emulators.

If a change is meant to alter them, see "Changing the arithmetic" in docs/kernels.md.
"""

from functools import cache

import pytest

from lockstep.workers.architectures.families import FAMILIES
from lockstep.workers.architectures.rope import _SCALINGS
from tests.support.cpu import golden, golden_models
from tests.support.cpu.golden_models import CASES, write_model
from tests.support.engine.exchange import run_ranks, shared_memory_exchanges
from tests.support.models.published import TOWERED

RECORDED = golden.recorded()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def written(name):
        write_model(CASES[name], folder := tmp_path_factory.mktemp("golden"))
        return folder

    return written


def test_every_family_and_rope_has_hashes_of_this_version():
    assert {*golden_models.FAMILIES, *TOWERED} == set(FAMILIES)
    assert {*golden_models.ROPES, "default", "su"} == set(_SCALINGS)
    assert set(RECORDED) == {*CASES, "engine", "long rope"}
    grid = [f"{f} {width}" for f in golden_models.FAMILIES for width in golden_models.WIDTHS]
    assert len({RECORDED[name]["logits"] for name in grid}) == len(grid)


@pytest.mark.parametrize("name", CASES)
def test_logits_and_samples(isa, name, files):
    assert golden.model_hashes(name, files(name)) == RECORDED[name]


@pytest.mark.parametrize("name", ["gemma2 bfloat16", "qwen3_moe int8", "lora int4"])
def test_other_threads_pages_and_chunks(isa, name, files):
    hashes = golden.model_hashes(name, files(name), threads=3, page_size=5, chunk=11)
    assert hashes == RECORDED[name]


@pytest.mark.parametrize("name", [name for name in CASES if "float16" not in name])
def test_three_ranks_that_share_memory_and_so_divide_attention_by_span(name, files):
    folder = files(name)

    def work(link):
        return golden.model_hashes(name, folder, exchange=link)

    assert run_ranks(3, work, shared_memory_exchanges) == [RECORDED[name]] * 3


def test_whole_replies(isa, tmp_path):
    assert golden.reply_hashes(tmp_path) == RECORDED["engine"]


def test_rotary_tables_of_a_long_context():
    assert golden.long_rope_hashes() == RECORDED["long rope"]
