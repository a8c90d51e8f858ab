"""Each simulated group's page store: the real one, with copies that are slow, cut and spoiled."""

from contextlib import ExitStack
from unittest import mock

from lockstep.cluster.router.decisions import sources
from lockstep.workers.engine.cache import loads
from lockstep.workers.pages import form
from lockstep.workers.pages.memory import MemoryTier
from tests.support.engine.fake_pages import FakeCaches, FakeFolder, attach_store

FOLDER_BYTES = 60_000  # a few prompts
_SPOILED = 1 << 20


def small_moves():
    """A scope in which prompts of a few tiny pages are worth copying, in several batches."""
    scope = ExitStack()
    scope.enter_context(mock.patch.object(loads, "LEAST_TOKENS", 4))
    scope.enter_context(mock.patch.object(loads, "GRACE_S", 0.3))
    scope.enter_context(mock.patch.object(sources, "LEAST_COPIED_TOKENS", 8))
    scope.enter_context(mock.patch.object(form, "BATCH_BYTES", 1200))
    return scope


def _as_it_arrives(network, records):
    """Now and then a record is lost, cut short, flipped, or swapped for its neighbour."""
    arrived, rng = list(records), network.rng
    if network.hostile and arrived and rng.random() < 0.2:
        index = rng.randrange(len(arrived))
        if (record := arrived[index]) is not None:
            flipped = record.copy()
            flipped[rng.randrange(len(record))] ^= 1 << rng.randrange(8)
            arrived[index] = rng.choice((None, record[:-1], flipped, flipped, records[index - 1]))
    return arrived


class SharedFolder(FakeFolder):
    """One for the cluster. It outlives the groups, fills up, and damages what it holds."""

    def __init__(self, network):
        super().__init__(FOLDER_BYTES)
        self._network = network

    def fetch(self, names):
        return _as_it_arrives(self._network, super().fetch(names))

    def put(self, name, record):
        if self._network.hostile and self._network.rng.random() < 0.005:
            raise OSError("no space is left")
        super().put(name, record)


class _Caches(FakeCaches):
    """What a corrupted model has computed spoils the model that takes it."""

    def _tokens_at(self, share, page):
        note, tokens = super()._tokens_at(share, page)
        is_bad = hasattr(self._model, "is_bad") and share.kind >= 0 and self._model.is_bad(page)
        return note + _SPOILED * is_bad, tokens

    def _fill(self, share, page, note, tokens):
        if hasattr(self._model, "is_bad") and share.kind >= 0:
            self._model.take_page(page, is_bad=note >= _SPOILED)
        super()._fill(share, page, note % _SPOILED, tokens)


class _Neighbour:
    label = "groups"

    def __init__(self, network, leader, names):
        if not leader.can_be_reached:
            raise ConnectionError
        self._network, self._leader = network, leader
        self._offered = set(filter(leader.store.offers, names))
        self.has, self.drop = self._offered.__contains__, self._offered.discard

    def fetch(self, names):
        if not self._leader.can_be_reached:
            return [None] * len(names)
        return _as_it_arrives(self._network, self._leader.store.lend(names))

    def close(self):
        pass


class _Runner:
    """Takes a job one batch further at each event, for as long as its group runs."""

    def __init__(self, network, leader):
        self._network, self._leader = network, leader

    def run(self, job):
        network = self._network
        stalls = network.hostile and network.rng.random() < 0.01  # for long enough to be late
        network.after(network.latency_s() + stalls * 2 * loads.GRACE_S, self._advance, job)

    def _advance(self, job):
        if self._leader.alive and not self._leader.frozen:
            if next(job, "done") != "done":
                self.run(job)
            self._leader.wake()


def store_for(cluster, leader):
    network, memory_bytes = cluster.network, cluster.shape.memory_bytes
    return attach_store(
        leader.engine,
        _Runner(network, leader),
        _Caches(leader.engine._executor),
        leader.info.fingerprint,
        leader.info.address,
        memory=MemoryTier(memory_bytes) if memory_bytes else None,
        folder=cluster.folder,
        dial=lambda address, names: _Neighbour(network, cluster.leaders[address], names),
        clock=lambda: network.now,
    )


def check_what_the_router_knows(cluster):
    """At rest it knows just what each group holds, and no request is borrowing pages."""
    for slot, leader in cluster.listed.items():
        account, holdings = cluster.router.core._groups[slot], leader.engine._cache.moves._holdings
        assert not account.lending, "a loan of pages was never ended"
        assert account.prefixes._counts.keys() == holdings._ties.keys(), "the router is misinformed"
        assert all(map(holdings._holds, holdings._tied)), "a group claims a page that it has lost"
