"""Any two features work together, beside any others: each reply is what the plainest way gives.

`scripts/fuzz tests/cluster/together` draws again, from other seeds.
"""

import logging
import os
import sys

import pytest

from tests.support.fuzzing import FACTOR
from tests.support.together.draws import all_pairs, name_of
from tests.support.together.play import play
from tests.support.together.rig import Killed, rigs

pytestmark = [
    pytest.mark.fuzz,
    pytest.mark.skipif(sys.platform != "linux", reason="shares ports"),
    pytest.mark.filterwarnings("ignore:the chat template has no place for tools"),
]

SEED = os.environ.get("LOCKSTEP_FUZZ_SEED", "0")
# A draw costs as much as hundreds of a parser's examples.
DRAWS = [draw for n in range(-(-FACTOR // 10)) for draw in all_pairs(f"{SEED}/{n}", FACTOR == 1)]


@pytest.fixture(scope="module")
def clusters():
    with rigs() as by_doors:
        yield by_doors


@pytest.mark.parametrize("draw", DRAWS, ids=name_of)
def test_a_draw(draw, clusters, tmp_path, caplog, no_load_is_late):
    rose = play(draw, clusters[draw["doors"]], tmp_path, apis=3 if FACTOR == 1 else None)
    assert rose["group_failures_total"] == (draw["fault"] == "kill")
    assert bool(rose["spec_decode_num_draft_tokens_total"]) == bool(draw["speculation"])
    assert bool(rose["audits_total"]) == draw["audits"]
    ours = [each for each in caplog.records if each.name.startswith("lockstep")]
    errors = [each for each in ours if each.levelno >= logging.ERROR]
    assert all(each.exc_info and each.exc_info[0] is Killed for each in errors)
