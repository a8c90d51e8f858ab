"""The real `PageStore` over the pages of a `FakeModel`, with no threads."""

import numpy as np

from lockstep.workers.pages.form import STATE, WHOLE, Form, Records, Share
from lockstep.workers.pages.memory import MemoryTier
from lockstep.workers.pages.ranks import GroupCaches
from lockstep.workers.pages.store import PageStore


class FakeCaches:
    """`RankCaches` with a layer for each table, and one each for any states and draft head.

    A row is a number that `_tokens_at` chooses, the count of the tokens, and the tokens.
    """

    def __init__(self, model, head=None):
        self._model, self._head, self._size = model, head, model.limits.page_size
        width = 4 * (model.limits.max_pages_per_seq * self._size + 3)
        layers = [(0, t, window or WHOLE, t) for t, window in enumerate(model.windows)]
        layers += [(0, len(layers), STATE, 0)] * bool(model.states)
        layers += [(1, 0, WHOLE, 0)] * bool(head)
        self.shares = [Share(*layer, 0, 1, width) for layer in layers]

    def forwards(self):
        return []

    def read(self, pieces):
        for share, pages, rows in pieces:
            for page, row in zip(pages.tolist(), rows, strict=True):
                note, tokens = self._tokens_at(self.shares[share], page)
                row[:] = 0
                row.view(np.int32)[: 2 + len(tokens)] = (note, len(tokens), *tokens)

    def write(self, pieces):
        for share, pages, rows in pieces:
            for page, row in zip(pages.tolist(), rows, strict=True):
                note, length, *tokens = row.view(np.int32).tolist()
                self._fill(self.shares[share], page, note, tuple(tokens[:length]))

    def _tokens_at(self, share, page):
        if share.kind == STATE:
            return 0, self._model.states[page] or ()
        if share.model:
            return 0, self._head.pages.get((page, self._size - 1), ())
        table, before, own = self._model.pages.get(page, (0, (), ()))
        return table, (*before, *own)

    def _fill(self, share, page, note, tokens):
        size = self._size
        if share.kind == STATE:
            self._model.states[page] = tokens
        elif share.model:
            for slot in range(size):
                self._head.pages[page, slot] = tokens[: len(tokens) - (size - 1 - slot)]
        else:
            self._model.pages[page] = (note, tokens[:-size], list(tokens[-size:]))


class FakeFolder(MemoryTier):
    """A tier that several stores may share."""

    label = "folder"


class ByHand:
    """A `Runner` whose jobs go on only when a test says so."""

    def __init__(self):
        self.jobs = []

    def run(self, job):
        self.jobs.append(job)

    def close(self):
        self.jobs.clear()

    def advance(self, job):
        if next(job, "done") == "done":
            self.jobs.remove(job)

    def finish(self):
        while self.jobs:
            self.advance(self.jobs[0])


def attach_store(engine, runner, caches=None, fingerprint="fp", address="", **options):
    """Give a `fake_engine` a store. `folder` may be a function of the store's `Records`."""
    caches = caches or FakeCaches(engine._executor)
    form = Form([caches.shares], engine.capacity.page_size)
    records = Records(form, fingerprint)
    if callable(options.get("folder")):
        options["folder"] = options["folder"](records)
    options = {"new_runner": lambda *_: runner, "clock": lambda: 0.0} | options
    group = GroupCaches(form, caches, 0, {})
    store = PageStore(records, group, engine.capacity.num_pages, **options)
    store.address, store.ready_timeout_s = address, 0.0
    engine._cache.attach(store)
    return store
