"""From a prompt with a mark or a placeholder for each picture, to ids with a span for each tile."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lockstep.cluster.requests.bounds.limits import MAX_PROMPT_CHARS
from lockstep.cluster.requests.media.layouts import Processor
from lockstep.cluster.requests.media.shown import MARK, Shown, mark
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.media.parts import GIVEN_FIELD
from lockstep.protos.pictures import Picture, PictureSpan
from lockstep.protos.reading.checks import invalid

Tokenize = Callable[[str], list[int]]


class Filled(NamedTuple):
    """A prompt with its pictures. Its text has one placeholder for each, as its sender wrote it."""

    token_ids: list[int]
    spans: tuple[PictureSpan, ...] = ()
    text: str | None = None


class Placeholders:
    """A picture token that no picture accounts for stays a token like any other."""

    def __init__(self, processor: Processor, tokenize_part: Tokenize) -> None:
        self._processor = processor
        self._token_id = processor.spec.token_id
        self._tokenize_part = tokenize_part  # adds no special token

    def in_marked(self, name: str, text: str, shown: Sequence[Shown], tokenize: Tokenize) -> Filled:
        """For a text that has the pictures' marks."""
        pieces = MARK.split(text)
        texts, indices = pieces[::2], [int(piece) for piece in pieces[1::2]]
        if len(set(indices)) < len(indices) or max(indices, default=0) >= len(shown):
            raise invalid(name, "cannot be shown: the chat template repeats a picture")
        token = self._processor.token
        # These are the tiles that the text's picture tokens stand for, in order.
        tiles: list[Picture | None] = [None] * texts[0].count(token)
        for index, after in zip(indices, texts[1:], strict=True):
            tiles += [*shown[index].tiles, *[None] * after.count(token)]
        pieces[1::2] = [shown[index].text for index in indices]
        ids, spans = self._widened(name, tokenize("".join(pieces)), tiles)
        return Filled(ids, spans, self._processor.placeholder.join(texts))

    def in_text(self, text: str, shown: Sequence[Shown], tokenize: Tokenize) -> Filled:
        """For a text that spells a placeholder for each picture, or all of their tokens."""
        if text.count(self._processor.token) == self._length(shown):
            return self._as_it_is(tokenize(text), shown)
        first, *others = text.split(self._processor.placeholder)
        if len(others) != len(shown):
            raise self._miscounted(len(others), shown)
        marked = first + "".join(mark(index) + after for index, after in enumerate(others))
        return self.in_marked("prompt", marked, shown, tokenize)

    def in_ids(self, ids: list[int], shown: Sequence[Shown]) -> Filled:
        """Likewise for ids. Those that `tokenize` gave for these pictures have all the tokens."""
        if ids.count(self._token_id) == self._length(shown):
            return self._as_it_is(ids, shown)
        placeholder = self._tokenize_part(self._processor.placeholder)
        count = ids.count(placeholder[0]) if len(placeholder) == 1 else 0
        if count != len(shown):
            raise self._miscounted(count, shown)
        pictures, written, tiles = iter(shown), list[int](), list[Picture | None]()
        for token_id in ids:
            if token_id == placeholder[0]:
                picture = next(pictures)
                written += self._tokenize_part(picture.text)
                tiles += picture.tiles
            else:
                written.append(token_id)
                tiles += [None] * (token_id == self._token_id)
        return Filled(*self._widened("prompt", written, tiles))

    def _widened(
        self, name: str, ids: list[int], tiles: Sequence[Picture | None]
    ) -> tuple[list[int], tuple[PictureSpan, ...]]:
        """The ids with each tile's one token repeated to the length of its span."""
        places = [place for place, token_id in enumerate(ids) if token_id == self._token_id]
        if len(places) != len(tiles):
            problem = f"the tokenizer does not read {self._processor.token} as one token"
            raise invalid(name, f"cannot hold a picture: {problem}")
        wide, spans, done = list[int](), [], 0
        for place, tile in zip(places, tiles, strict=True):
            if tile is not None:
                wide += ids[done:place]
                spans.append(PictureSpan(len(wide), self._tokens(tile), tile))
                wide += [self._token_id] * spans[-1].length
                done = place + 1
            if len(wide) > MAX_PROMPT_CHARS:
                raise invalid(name, f"makes more than the limit of {MAX_PROMPT_CHARS} tokens")
        return wide + ids[done:], tuple(spans)

    def _as_it_is(self, ids: list[int], shown: Sequence[Shown]) -> Filled:
        spans, end = [], 0
        for tile in (tile for picture in shown for tile in picture.tiles):
            run = [self._token_id] * self._tokens(tile)
            start = next((i for i in range(end, len(ids)) if ids[i] == self._token_id), end)
            if ids[start : (end := start + len(run))] != run:
                problem = f"needs a run of {len(run)} picture tokens at position {start}"
                raise invalid("prompt", problem)
            spans.append(PictureSpan(start, len(run), tile))
        return Filled(ids, tuple(spans))

    def _tokens(self, tile: Picture) -> int:
        return self._processor.spec.tokens(tile.height, tile.width)

    def _length(self, shown: Sequence[Shown]) -> int:
        return sum(self._tokens(tile) for picture in shown for tile in picture.tiles)

    def _miscounted(self, count: int, shown: Sequence[Shown]) -> InvalidRequestError:
        before, after = self._processor.around
        written = before + self._processor.placeholder + after
        return invalid(
            GIVEN_FIELD,
            f"has {len(shown)} images, and the prompt has places for {count}: "
            f"write {written} once for each",
        )


def cut(
    spans: Sequence[PictureSpan], start: int, end: int, first: int
) -> tuple[int, int, list[PictureSpan]]:
    """The most of these positions that splits no span, and its spans if it is moved to `first`."""
    for span in spans:
        start = span.end if span.start < start < span.end else start
        end = span.start if span.start < end < span.end else end
    kept = (span for span in spans if start <= span.start and span.end <= end)
    return start, end, [PictureSpan(s.start - start + first, s.length, s.picture) for s in kept]
