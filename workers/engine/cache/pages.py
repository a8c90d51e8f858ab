"""A pool of KV pages or of state slots, and the prefix cache that lives in the free ones."""

from collections import OrderedDict
from collections.abc import Iterable

from lockstep.workers.pages.inventory import Stays


class PagePool:
    """Counts references to pages, and finds full pages by key.

    A page that no sequence holds is blank, cached or pinned. Blank pages are handed out first,
    so that memory is touched only as it is needed; then untouched ones; then cached ones, least
    recently used first.
    """

    def __init__(self, num_pages: int, contents: str = "KV pages", pin_share: int = 2) -> None:
        self.num_pages = num_pages
        self._contents = contents
        self._most_pins = num_pages // pin_share
        self.used = 0
        self.watcher: Stays | None = None  # is told what enters and leaves the cache
        self._references: list[int] = []  # of the pages touched so far
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._pinned: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes | None) -> bool:
        return key in self._page_of

    @property
    def available(self) -> int:
        """How many pages `allocate` can give."""
        untouched = self.num_pages - len(self._references)
        return len(self._blank) + untouched + len(self._evictable)

    def allocate(self) -> int:
        """A page for one sequence to fill."""
        if self._blank:
            page = self._blank.pop()
        elif len(self._references) < self.num_pages:
            page = len(self._references)
            self._references.append(0)
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[key := self._key_of.pop(page)]
            if self.watcher:
                self.watcher.remove(key)
        self._references[page] = 1
        self.used += 1
        return page

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of leading keys that is cached."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def available_beside(self, pages: Iterable[int]) -> int:
        """What `available` would be once these cached pages were shared."""
        return self.available - sum(page in self._evictable for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Take a reference to pages that `match` found."""
        for page in pages:
            if self._references[page] == 0:
                self._evictable.pop(page, None)
                self.used += 1
            self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """Drop a reference to each page. The first given is the first evicted."""
        for page in pages:
            self._references[page] -= 1
            if self._references[page] == 0:
                self.used -= 1
                self._shelve(page)

    def publish(self, page: int, key: bytes) -> None:
        """Make a held page findable, unless another with the same contents is held or pinned."""
        if self._page_of.get(key) in self._evictable:  # it would be evicted before later pages
            self.forget([key])
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key
            if self.watcher:
                self.watcher.add(key, page)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Take pages out of the cache. Their holders keep them."""
        for key in keys:
            if (page := self._page_of.pop(key, None)) is not None:
                del self._key_of[page]
                if self.watcher:
                    self.watcher.remove(key)
                self._pinned.discard(page)
                if self._references[page] == 0:
                    self._evictable.pop(page, None)
                    self._blank.append(page)

    def forget_all(self) -> None:
        """Empty the cache."""
        self.forget(list(self._page_of))

    def refresh(self, key: bytes) -> None:
        """Make a cached page the last to be evicted."""
        if (page := self._page_of.get(key, -1)) in self._evictable:
            self._evictable.move_to_end(page)

    def pin(self, key: bytes) -> None:
        """Keep a cached page from eviction. Pins past their share of the pool are not taken."""
        if (page := self._page_of.get(key)) is not None and len(self._pinned) < self._most_pins:
            self._pinned.add(page)
            self._evictable.pop(page, None)

    def unpin_all(self) -> None:
        """Make pinned pages ordinary cached ones."""
        pinned, self._pinned = self._pinned, set()
        for page in sorted(pinned, reverse=True):
            if self._references[page] == 0:
                self._shelve(page)

    def check_idle(self) -> None:
        """Raise unless every page is accounted for, given that no sequence holds any."""
        free = self.available + len(self._pinned)
        if self.used or free != self.num_pages:
            raise AssertionError(
                f"the engine is idle, yet {self.used} of {self.num_pages} {self._contents} are in "
                f"use and {free} are free"
            )

    def _shelve(self, page: int) -> None:
        if page not in self._key_of:
            self._blank.append(page)
        elif page not in self._pinned:
            self._evictable[page] = None
