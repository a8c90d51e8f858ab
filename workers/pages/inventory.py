"""Which of a pool's pages other threads may copy.

A copy holds no page, so the engine never waits for one, and may evict a page in the middle of it.
Afterwards the copy checks that the page's stay in the cache has not ended, or it is thrown away.
"""

from dataclasses import dataclass

from lockstep.workers.pages.form import STATE, Form, Name

KEY_BYTES = 32


def table_key(key: bytes, table: int) -> bytes:
    """The pool's key for one table's page."""
    return key + bytes([table]) if table else key


@dataclass(slots=True, eq=False)
class Stay:
    """One stay of one page in the prefix cache."""

    key: bytes
    page: int
    is_ready: bool = False  # the steps that fill it are computed
    is_gone: bool = False


class Stays:
    """Watches one `PagePool`. Only the engine's thread changes it."""

    def __init__(self) -> None:
        self.by_key: dict[bytes, Stay] = {}
        self.new: list[Stay] = []  # The engine empties this list and the next.
        self.gone: list[bytes] = []

    def add(self, key: bytes, page: int) -> None:
        self.by_key[key] = stay = Stay(key, page)
        self.new.append(stay)

    def remove(self, key: bytes) -> None:
        self.by_key.pop(key).is_gone = True
        self.gone.append(key)


class Inventory:
    """The stays of a group's pages and of its saved states."""

    def __init__(self, form: Form) -> None:
        self.pages, self.states = Stays(), Stays()
        self._tables = form.tables

    def locate(self, name: Name) -> dict[int, Stay] | None:
        """The stay in each table that a record is made from, if all of them are there."""
        stays = (self.states if name.kind == STATE else self.pages).by_key
        try:
            return {t: stays[table_key(name.key, t)] for t in self._tables[name.kind]}
        except KeyError:
            return None
