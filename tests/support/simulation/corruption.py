"""A model whose memory or card can go bad. That shows in its logprobs, which no client asks for."""

import numpy as np

from tests.support.engine.fake_engine import FakeModel

# A weight fails its checksum, a page spoils the rows that read it, and a card spoils every row.
CORRUPTIONS = ("bad weight", "bad pages", "bad card")


class CorruptibleModel(FakeModel):
    """No two have the same `error`. A sound one's logprobs depend only on its `kind_of_card`."""

    def __init__(self, limits, windows, error, kind_of_card):
        super().__init__(limits, windows)
        self.was_corrupted = False
        self._error, self._kind_of_card = error, kind_of_card
        self._spoiled = []  # for each logit row
        self.heal()

    def corrupt(self, corruption):
        self.was_corrupted = True
        self._corruptions.add(corruption)
        if corruption == "bad pages":
            self._bad_pages.update(self.pages)

    def heal(self):
        self._corruptions, self._bad_pages = set(), set()

    def is_bad(self, page):
        return page in self._bad_pages or bool(self._corruptions - {"bad pages"})

    def take_page(self, page, is_bad):
        """It is filled with what another model has computed."""
        self.was_corrupted |= is_bad
        (self._bad_pages.add if is_bad else self._bad_pages.discard)(page)

    def check_weights(self, part):
        is_bad = part == 1 and "bad weight" in self._corruptions
        return "a weight has changed" if is_bad else None, part < 2

    def forward(self, inputs):
        super().forward(inputs)
        everywhere = bool(self._corruptions - {"bad pages"})
        self._spoiled = [everywhere] * len(inputs.logit_rows)
        if self._bad_pages and not everywhere:
            owners = np.searchsorted(inputs.seq_starts, inputs.logit_rows, "right") - 1
            self._spoiled = [
                self._reads_a_bad_page(inputs.page_table[owner].tolist(), len(context))
                for owner, context in zip(owners, self._contexts, strict=True)
            ]

    def sample(self, inputs):
        samples = super().sample(inputs)
        samples.logprobs[:] -= self._kind_of_card / 2 + self._error * np.array(self._spoiled)
        return samples

    def _reads_a_bad_page(self, pages, length):
        size, first = self.limits.page_size, max(0, length - (self.windows[0] or length))
        return not self._bad_pages.isdisjoint(pages[first // size : -(-length // size)])

    def _write(self, table, pages, position, token):
        if position % self.limits.page_size == 0:
            self._bad_pages.discard(pages[position // self.limits.page_size])
        super()._write(table, pages, position, token)
