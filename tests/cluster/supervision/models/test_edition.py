"""The fingerprint that an edition's replies carry."""

from dataclasses import replace

import pytest

from lockstep.cluster.supervision.models.edition import MAIN_ROLE, Edition
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.views import GroupInfo
from lockstep.protos.config import ClusterConfig, ModelConfig

GROUP = GroupInfo(0, 1, "", None)


@pytest.fixture
async def edition():
    config = ClusterConfig(ModelConfig("m"))
    return Edition(1, config, {}, Site(config, None, "", None, False, ""), None, lambda: None)


def serve_on(edition, *fingerprints):
    edition._publish(MAIN_ROLE, [replace(GROUP, fingerprint=each) for each in fingerprints])
    return edition.groups(patient=False).fingerprint


async def test_a_router_that_starts_while_no_group_is_ready_is_told_the_last(edition):
    assert [serve_on(edition, "fp_proved"), serve_on(edition)] == ["fp_proved"] * 2


async def test_groups_on_different_cards_serve_under_one_that_says_so(edition, caplog):
    assert serve_on(edition, "fp_a", "fp_a") == "fp_a"
    assert "different fingerprints" not in caplog.text
    mixed = serve_on(edition, "fp_a", "fp_b")
    assert mixed.endswith("_varies") and "different fingerprints" in caplog.text
    assert serve_on(edition, "fp_a") == mixed  # a running reply may hold the other's tokens
    edition.is_quiet = True
    assert serve_on(edition, "fp_c") == "fp_c"
