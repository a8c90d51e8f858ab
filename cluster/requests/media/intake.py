"""Takes the pictures out of a prompt, and has each read, checked and decoded off the event loop."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from lockstep.cluster.requests.bounds.lanes import Lane, Lanes
from lockstep.cluster.requests.bounds.limits import MAX_MESSAGES
from lockstep.cluster.requests.bounds.portions import Portions, Stock
from lockstep.cluster.requests.media import decoding, files, limits
from lockstep.cluster.requests.media.layouts import Layout, Processor, Size
from lockstep.cluster.requests.media.memory import ROOM_FLAG, Recent, Room
from lockstep.cluster.requests.media.options import DOMAINS_FLAG
from lockstep.cluster.requests.media.shown import NO_PICTURES, Pictures, Shown, mark
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import PAST_MAX_PICTURES
from lockstep.protos.media.parts import (
    GIVEN_FIELD,
    Source,
    field_of,
    given_path,
    invalid_picture,
    picture_parts,
    source_of,
    with_parts,
)
from lockstep.protos.reading.checks import context_overflow, invalid
from lockstep.protos.text.requests import ChatPrompt, PicturePrompt, Prompt

if TYPE_CHECKING:
    from PIL.Image import Image

    from lockstep.cluster.requests.media.fetching import Fetcher

_LEAST_BYTES = 65_536  # A request counts for at least this much, so that small ones are bounded.
_PIXEL_BYTES_PER_CHAR = 32_768  # about ten ids, which cost as much as a character of text
_FULL_DETAILS = (None, "auto", "high", "original")
_DETAIL_NOTICE = "a picture's detail has no effect: the model's processor decides its size"


class _Named(NamedTuple):
    path: str
    source: Source

    @property
    def scheme(self) -> str | None:
        """That of its URL, if it is one."""
        if not isinstance(self.source, str):
            return None
        scheme, colon, _ = self.source[:8].lower().partition(":")
        return scheme if colon else ""


class _Measured(NamedTuple):
    path: str
    picture: "bytes | Image"
    digest: bytes | None  # of a file
    size: Size
    layout: Layout


class PictureIntake:
    """The `PictureTaker` of a model that has a tower."""

    def __init__(
        self, processor: Processor, max_pictures: int, config: RequestConfig, lanes: Lanes
    ) -> None:
        self._room = Room(int(config.max_picture_memory_mib * 2**20))
        self._processor = processor
        self._max_pictures = max_pictures
        self._folder = config.allowed_local_media_path
        self._fetcher: Fetcher | None = None
        if config.allowed_media_domains:
            from lockstep.cluster.requests.media import fetching  # imports aiohttp

            self._fetcher = fetching.Fetcher(config.allowed_media_domains)
        self._lanes = lanes
        self._headers = Lane("pictures' headers", threads=2)
        self._small = Lane("pictures", threads=limits.SMALL_DECODERS)
        self._large = Lane("large pictures", threads=1)
        self._reading = Portions(limits.MAX_READING_REQUESTS, keeps_some_free=True)
        self._recent = Recent()
        self._preparing_bytes = Stock(limits.MAX_PREPARING_BYTES)

    async def take(
        self, prompt: Prompt, holder: Hashable, context: int | None, scope: Hashable | None
    ) -> tuple[Prompt, Pictures]:
        prompt, named, notices = await self._lanes.run(partial(self._split, prompt), _parts(prompt))
        if not named:
            return prompt, NO_PICTURES
        for each in named:
            self._check_url(each)
        reads = any(each.scheme not in (None, "data") for each in named)
        with self._preparing(named):
            async with self._reading.holding() if reads else contextlib.nullcontext():
                allowance = files.Allowance()
                fetched = await self._fetched(named, allowance)
                measured = await self._headers.run(
                    partial(self._measure, named, fetched, allowance), 0
                )
                await self._room.hold(holder, self._checked_bytes(measured, context))
                # One at a time, so that a request with many takes turns with the others.
                shown = [await self._decoded(each, scope) for each in measured]
        cost = sum(len(each.text) + each.size_bytes // _PIXEL_BYTES_PER_CHAR for each in shown)
        return prompt, Pictures(tuple(shown), notices, cost)

    def release(self, holder: Hashable) -> None:
        self._room.release(holder)

    def close(self) -> None:
        self._room.close()
        for lane in (self._headers, self._small, self._large):
            lane.close()

    def _split(self, prompt: Prompt) -> tuple[Prompt, list[_Named], tuple[str, ...]]:
        enough = self._max_pictures + 1
        given: list[tuple[str, object]] = []
        notices: tuple[str, ...] = ()
        if isinstance(prompt, PicturePrompt):
            if not isinstance(prompt.images, list | tuple):
                raise invalid(GIVEN_FIELD, "must hold a list of images")
            given = [(given_path(i), image) for i, image in enumerate(prompt.images[:enough])]
            prompt = prompt.prompt
        elif isinstance(prompt, ChatPrompt) and (
            parts := list(islice(picture_parts(prompt.messages), enough))
        ):
            given = [(part.path, part.given) for part in parts]
            prompt = with_parts(prompt, parts, lambda i, _: {"type": "text", "text": mark(i)})
            notices = (_DETAIL_NOTICE,) * any(part.detail not in _FULL_DETAILS for part in parts)
        if len(given) == enough:
            problem = f"is one picture too many; the limit is {enough - 1} {PAST_MAX_PICTURES}"
            raise invalid_picture(given[-1][0], problem)
        return prompt, [_Named(path, source_of(path, each)) for path, each in given], notices

    def _check_url(self, named: _Named) -> None:
        """Refuse one that may not be opened, before any other of the request's is."""
        (path, url), scheme = named, named.scheme
        if not isinstance(url, str) or scheme == "data":
            return
        if scheme not in ("file", "http", "https"):
            wanted = "data:image/png;base64,DATA, or a file, http or https URL"
            raise invalid_picture(path, f"must be {wanted}")
        if len(url) > limits.MAX_URL_CHARS:
            raise invalid_picture(path, f"is a URL of over {limits.MAX_URL_CHARS} characters")
        if scheme != "file" and self._fetcher is not None:
            self._fetcher.checked(path, url)
        elif scheme != "file" or self._folder is None:
            flag = files.PATH_FLAG if scheme == "file" else DOMAINS_FLAG
            problem = f"is a URL, and the server opens no {scheme} URL without {flag}"
            raise invalid_picture(path, f"{problem}: send the picture as a data URL")

    def _preparing(self, named: Sequence[_Named]) -> contextlib.AbstractContextManager[None]:
        sizes = (len(each.source) for each in named if isinstance(each.source, str | bytes))
        refusal = "too many pictures are waiting to be prepared"
        return self._preparing_bytes.holding(max(sum(sizes), _LEAST_BYTES), refusal)

    async def _fetched(
        self, named: Sequence[_Named], allowance: files.Allowance
    ) -> dict[str, bytes]:
        """By path, the files that are on the web."""
        remote = [each for each in named if each.scheme in ("http", "https")]
        if not remote or (fetcher := self._fetcher) is None:
            return {}
        urls = [(path, fetcher.checked(path, str(url))) for path, url in remote]
        found = await fetcher.fetch(urls, allowance)
        return {each.path: data for each, data in zip(remote, found, strict=True)}

    def _measure(
        self, named: Sequence[_Named], fetched: dict[str, bytes], allowance: files.Allowance
    ) -> list[_Measured]:
        measured = []
        for each in named:
            path, picture = each.path, fetched.get(each.path, each.source)
            if isinstance(picture, str) and each.scheme == "data":
                picture = files.read_data_url(path, picture, allowance)
            elif isinstance(picture, str):
                assert self._folder is not None
                picture = files.read_file_url(path, picture, self._folder, allowance)
            elif isinstance(each.source, bytes):
                allowance.spend(path, len(each.source))
            size, layout = decoding.measure(path, picture, self._processor)
            digest = sha256(picture).digest() if isinstance(picture, bytes) else None
            measured.append(_Measured(path, picture, digest, size, layout))
        return measured

    def _checked_bytes(self, measured: Sequence[_Measured], context: int | None) -> int:
        """What the resized pictures will take, if they are within the limits on a request."""
        pixels = tokens = size_bytes = 0
        for path, _, _, size, layout in measured:
            pixels += math.prod(size)
            tokens += sum(map(self._processor.tokens, layout.tiles))
            size_bytes += 3 * sum(math.prod(tile.size) for tile in layout.tiles)
            brings = "brings the request's pictures to"
            if context is not None and tokens > context:
                problem = f"{path} {brings} {tokens} tokens"
                raise context_overflow(field_of(path), problem, tokens, context)
            if pixels > limits.MAX_REQUEST_PIXELS:
                limit = limits.MAX_REQUEST_PIXELS
                raise invalid_picture(path, f"{brings} {pixels} pixels; the limit is {limit}")
            if size_bytes > self._room.size_bytes:
                resized = f"{size_bytes / 2**20:.1f} MiB when resized"
                raise invalid_picture(path, f"{brings} {resized}, which is past {ROOM_FLAG}")
        return size_bytes

    async def _decoded(self, measured: _Measured, scope: Hashable | None) -> Shown:
        path, picture, digest, size, _ = measured
        key = None if digest is None or scope is None else (scope, digest)
        if key is not None and (shown := self._recent.get(key)) is not None:
            return shown
        is_small = math.prod(size) <= limits.SMALL_PIXELS and max(size) <= limits.SMALL_SIDE
        work = partial(decoding.decode, path, picture, self._processor)
        shown = await (self._small if is_small else self._large).run(work, 0)
        if key is not None:
            self._recent.put(key, shown)
        return shown


def _parts(prompt: Prompt) -> int:
    """About how many parts must be looked at to find a prompt's pictures."""
    messages = prompt.messages if isinstance(prompt, ChatPrompt) else None
    if not isinstance(messages, list | tuple):
        return 0
    contents = (each.get("content") for each in messages[:MAX_MESSAGES] if isinstance(each, dict))
    return len(messages) + sum(len(content) for content in contents if isinstance(content, list))
