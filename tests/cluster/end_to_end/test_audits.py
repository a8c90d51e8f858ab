"""One bit is flipped in the memory of one of two real groups, and an audit finds which."""

from itertools import count

import pytest

from lockstep import Client, SamplingParams
from lockstep.cluster.launch.launcher import launch
from lockstep.protos.config import RouterConfig
from tests.support.cluster.bit_flips import bit_flipper
from tests.support.cluster.clusters import all_ready, billed, cluster_config, listen, scrape, until
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.cluster

PROMPT = "A private question, which is long enough to fill a page."
# It asks for no logprobs, as most clients do.
PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)


class Audited:
    """Two groups that serve in turn, so each audits the other's replies."""

    def __init__(self, cluster, client, flip):
        self.cluster, self._client, self._flip = cluster, client, flip
        self._turns = count()
        self.expected = self._ask()

    def ask(self, slot):
        """A reply from this group, once it has been audited and any mismatch is settled."""
        if (self._turn + 1) % 2 != slot:
            self._ask()
        return self._ask()

    def give_the_turn_to(self, slot):
        self.ask(1 - slot)

    def flip(self, what, slot):
        self._flip(what, f"audits/g{slot}/rank0#{self.epochs()[slot]}")

    def epochs(self):
        return [group["epoch"] for group in self.cluster.status()["groups"]]

    def counts(self):
        counters = scrape(self.cluster.http_url)[0]
        return counters["audits_total"], counters["audit_mismatches_total"]

    def expect_rebuilt(self, slot, before, why):
        status = all_ready(self.cluster, 2, newer_than=max(before))
        assert self.epochs()[1 - slot] == before[1 - slot]
        assert why in status["groups"][slot]["last_error"]
        assert status["audits"]["verdicts"][-1].startswith(f"g{slot} (epoch {before[slot]}) ")
        assert "private" not in str(status)
        self._turns = count(slot)  # a new group has gone longest without a request
        mismatches = self.counts()[1]
        assert self._ask() == self._ask() == self.expected
        assert self.counts()[1] == mismatches

    def _ask(self):
        self._turn, audits = next(self._turns), self.counts()[0]
        heard = listen(self._client, PROMPT, PARAMS)
        until(lambda: self.counts()[0] > audits, "the reply is audited")
        until(lambda: not self.cluster.status()["audits"]["open_cases"], "the case is closed")
        return heard


@pytest.fixture(scope="module")
def audited(ray_address):
    config = cluster_config(
        tiny_checkpoint(),
        RouterConfig(routing_policy="round_robin"),
        address=ray_address,
        name="audits",
        replicas=2,
        audit_fraction=1.0,
        num_gpu_blocks_override=64,
    )
    with (
        bit_flipper(ray_address) as flip,
        launch(config) as cluster,
        Client(cluster.grpc_address) as client,
    ):
        yield Audited(cluster, client, flip)


def test_audits_are_work_and_no_client_s_usage(audited):
    usage, counters = audited.expected.usage, scrape(audited.cluster.http_url)[0]
    assert audited.counts() == (1, 0) and not audited.expected.logprobs
    assert billed(audited.cluster.http_url) == (usage.prompt_tokens, usage.completion_tokens)
    assert counters["computed_tokens_total"] == 2 * counters["audit_tokens_total"]


@pytest.mark.parametrize("server", [0, 1], ids=["serving", "auditing"])
def test_a_flipped_weight_is_caught_by_the_first_audit(audited, server):
    audited.give_the_turn_to(server)
    before, (audits, mismatches) = audited.epochs(), audited.counts()
    audited.flip("weight", 0)
    assert audited.ask(server).token_ids == audited.expected.token_ids, "only logprobs changed"
    assert audited.counts() == (audits + 1, mismatches + 1)
    audited.expect_rebuilt(0, before, "the weights of rank 0 have changed")


def test_a_flipped_value_in_a_cached_page_is_caught_once_it_changes_a_reply(audited):
    audited.ask(1)
    before, (audits, mismatches) = audited.epochs(), audited.counts()
    audited.flip("page", 1)
    audited.ask(0)  # the group that audits this reply reads no cached page
    assert audited.counts() == (audits + 1, mismatches)
    assert audited.ask(1).usage.cached_tokens
    assert audited.counts() == (audits + 2, mismatches + 1)
    audited.expect_rebuilt(1, before, "two results for one request")
