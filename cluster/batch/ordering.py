"""The order of work: rows that begin alike run together, while their pages are in the cache."""

from collections.abc import Iterable, Iterator

from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.readers.rows import Row, chunks, to_json
from lockstep.protos.errors import InvalidRequestError

WINDOW_ROWS = 4096
WINDOW_BYTES = 16 * 2**20

_BLOCK_BYTES = 128  # a few pages' worth; less in common is not worth a change of order
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


def windows(rows: Iterable[Row], recipe: Recipe) -> Iterator[list[Row]]:
    """The rows, a bounded window at a time, each with its shared prefixes together."""
    return (_grouped(window, recipe) for window in chunks(rows, WINDOW_ROWS, WINDOW_BYTES))


def _grouped(window: list[Row], recipe: Recipe) -> list[Row]:
    """Walk the trie of the prompts, taking its branches in the order that they first appear.

    A plain sort would group them too, but could put the first row last, and the output waits for
    that one. Here, rows that share nothing keep their order.
    """
    nodes: dict[tuple[int, int], int] = {}

    def path(row: Row) -> list[int]:
        text, steps = _opening(row, recipe), [-1]
        for end in range(_BLOCK_BYTES, len(text) + _BLOCK_BYTES + 1, _BLOCK_BYTES):
            # The last step is the row's own, and orders it among its equals.
            block = hash(text[end - _BLOCK_BYTES : end]) if end <= len(text) else row.number
            steps.append(nodes.setdefault((steps[-1], block), len(nodes)))
        return steps

    return sorted(window, key=path)


def _opening(row: Row, recipe: Recipe) -> bytes:
    """The prompt's parts, in the order that a chat template puts them."""
    try:
        body = recipe.own_fields(row, pictures=False)
    except InvalidRequestError:
        return b""
    return to_json([body[name] for name in _PROMPT_FIELDS if name in body])
