"""Each stored format has the version that the manual states, and files of every version so far.

Those files stand for the ones that users keep, so never change them. Batch jobs, pages, tiles and
reports are read beside their own code's tests.
"""

import importlib
import re

import pytest

from lockstep.cluster.doors.access.keys import digest_of
from lockstep.options.args import ServerArgs
from lockstep.options.config_file import read_config
from lockstep.options.models import plan
from lockstep.options.tenants_file import TenantsFile
from lockstep.protos.tenants import Tenant
from tests.support.manual import CHECKOUT

TESTS = CHECKOUT / "tests"
# By the first words of its row in the manual: the constant with its version, and its files.
FORMATS = {
    "Config file": ("options.config_file.VERSION", "lockstep/formats/serve_{}.yaml"),
    "Tenants file": ("options.tenants_file.VERSION", "lockstep/formats/tenants_{}.yaml"),
    "Batch output": ("cluster.batch.writers.records.OUTPUT_VERSION", "cluster/batch/format_{}"),
    "Batch state": ("cluster.batch.storage.state.VERSION", "cluster/batch/format_{}"),
    "Batch state in a folder": (
        "cluster.batch.storage.folder_state.VERSION",
        "cluster/batch/folder_format_{}",
    ),
    "KV pages in a folder": ("workers.pages.form.VERSION", "workers/pages/format_{}"),
    "lockstep bench --json": (
        "bench.report.JSON_VERSION",
        "lockstep/formats/bench_serving_{}.json",
    ),
    "Tuned GPU tiles": ("kernels.cuda.tuning.stored.VERSION", "kernels/cuda/tuning/format_{}.json"),
}


def stated_versions():
    table = (CHECKOUT / "docs/compatibility.md").read_text().partition("## Stored formats")[2]
    return dict(re.findall(r"^\| [\[`]([^\]`]+)[^|]*\| (\d+) \|", table, re.MULTILINE))


def test_the_manual_has_these_formats_and_no_other():
    assert stated_versions().keys() == FORMATS.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_its_stated_version_and_a_fixture_for_each(name):
    constant, fixture = FORMATS[name]
    module, _, attribute = constant.rpartition(".")
    if "cuda" in module:
        pytest.importorskip("triton", reason="Triton runs only on Linux")
    version = getattr(importlib.import_module(f"lockstep.{module}"), attribute)
    assert str(version) == stated_versions()[name]
    assert all((TESTS / fixture.format(number + 1)).exists() for number in range(version))


def test_a_tenants_file_of_version_1():
    search = Tenant("search", 3.0, 64, 200_000, -1, ("chat",))
    other = Tenant("007", best_priority=0, models=("embed",))
    expected = {"sk-made-up": search, "010": other, "*next": other, "third": other}
    table = TenantsFile(TESTS / "lockstep/formats/tenants_1.yaml").read()
    assert table.by_digest == {digest_of(key): tenant for key, tenant in expected.items()}


def test_a_config_file_of_version_1_with_several_models():
    options = read_config(TESTS / "lockstep/formats/team_1.yaml", ServerArgs)
    (chat, embed), _ = plan(ServerArgs(**options, device="cpu"))
    assert (chat.deployment.name, chat.doors.api_server_count) == ("team", 2)
    assert (chat.model_name, chat.model.model, chat.model.max_model_len) == (
        "chat",
        "org/chat",
        8192,
    )
    assert (chat.group.tensor_parallel_size, chat.group.cache.kv_offloading_size) == (2, 0.5)
    assert (embed.model_name, embed.model.max_model_len) == ("embed", 4096)
    assert (embed.deployment.min_replicas, embed.deployment.idle_timeout_s) == (0, 60)
