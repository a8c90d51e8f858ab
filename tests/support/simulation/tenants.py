"""Tenants for the seeds, and the measure of their shares when all of them saturate a cluster."""

from collections import Counter

from lockstep.protos.tenants import DEFAULT_TENANT, Sender, Tenant
from lockstep.protos.tokens.sequences import TokenSampling
from tests.support.engine.fake_engine import VOCAB_SIZE
from tests.support.simulation.clients import Client

HEAVY, LIGHT = Tenant("heavy", weight=3), Tenant("light")
TEAM = (
    DEFAULT_TENANT,
    HEAVY,
    Tenant("few", max_concurrent_requests=3),
    Tenant("thrifty", weight=0.5, tokens_per_minute=60),
)


class Load:
    """A tenant that keeps `streams` requests in flight. `sizes` gives each one's lengths."""

    def __init__(self, cluster, tenant, streams, sizes, **fields):
        self.clients, self.stopped = [], False
        self._cluster, self._sizes = cluster, sizes
        self._fields = {"sender": Sender(tenant), **fields}
        for _ in range(streams):
            self._send()

    @property
    def tokens(self):
        """What it has been served: the prompts that have been answered, and the replies so far."""
        counts = sum((c.counts for c in self.clients if c.counts["generation_tokens"]), Counter())
        return counts["prompt_tokens"] + counts["generation_tokens"]

    def _send(self):
        if not self.stopped:
            rng = self._cluster.network.rng
            prompt_len, reply_len = self._sizes(rng)
            prompt_ids = tuple(rng.choices(range(8, VOCAB_SIZE), k=prompt_len))
            sampling = TokenSampling(reply_len, temperature=1.0, ignore_eos=True)
            self.clients.append(
                client := Client(self._cluster, prompt_ids, sampling, **self._fields)
            )
            client.on_end = lambda: self._cluster.network.after(0.001, self._send)
            client.send()


def served_during(cluster, loads, seconds):
    """Each load's tokens in so many more seconds."""
    before = [load.tokens for load in loads]
    cluster.network.run(cluster.network.now + seconds)
    return [load.tokens - tokens for load, tokens in zip(loads, before, strict=True)]
