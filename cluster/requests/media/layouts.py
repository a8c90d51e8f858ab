"""How each family's processor sizes and cuts a picture, and what it writes into the prompt for it.

Only sizes are worked out here, so a picture's cost is known from its header. The order of the
floating-point operations is that of `transformers`, since another could round to another size.
"""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lockstep.protos.errors import ConfigError, ModelError
from lockstep.protos.model import ModelBundle
from lockstep.protos.pictures import TowerFamily, VisionSpec
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.vision import go_without_tower

_LANCZOS, _BILINEAR, _BICUBIC, _LAST_FILTER = 1, 2, 3, 5  # Pillow's numbers for its filters
# Every family reads these. The group applies all but the first.
_COMMON_KEYS = (
    *("resample", "do_rescale", "rescale_factor"),
    *("do_normalize", "image_mean", "image_std"),
)


class Size(NamedTuple):
    width: int
    height: int


class Tile(NamedTuple):
    """One input of the tower: the part `box` of the picture, or all of it, resized to `size`."""

    size: Size
    box: tuple[int, int, int, int] | None = None  # left, top, right, bottom


@dataclass(frozen=True, slots=True)
class Layout:
    """The picture is resized to each of `resizes` in turn, and the `tiles` are cut from that."""

    tiles: tuple[Tile, ...]
    text: str  # replaces the placeholder, and spells the picture token once for each tile
    resizes: tuple[Size, ...] = ()


class UnfitError(ValueError):
    """The processor takes no picture of this size. The message goes on from the picture's name."""


class Processor(abc.ABC):
    """One checkpoint's way with pictures."""

    keys: ClassVar[tuple[str, ...]]  # the further settings that `mm_processor_kwargs` may replace
    default_filter: ClassVar[int]

    def __init__(self, bundle: ModelBundle, spec: VisionSpec, token: str) -> None:
        self.spec = spec
        self.token = token  # the spelling of `spec.token_id`
        self.placeholder = token  # what a chat template or a prompt writes for a picture
        self.around = ("", "")  # what a chat template writes on its two sides
        self._given = bundle.model.config.mm_processor_kwargs or {}
        if unread := sorted(set(self._given).difference(self.keys, _COMMON_KEYS)):
            raise ConfigError(
                f"mm_processor_kwargs: {unread[0]!r:.80} is not a setting of this model; "
                f"it takes {', '.join((*self.keys, *_COMMON_KEYS))}"
            )
        settings = Settings(spec.settings, "the image processor's settings")
        self.filter = settings.count("resample", self.default_filter, least=0)
        if self.filter > _LAST_FILTER:
            settings.refuse("resample", "is none of Pillow's filters")
        self._read(settings, bundle.tokenizer.special_tokens)

    @abc.abstractmethod
    def _read(self, settings: Settings, tokens: Mapping[str, str]) -> None:
        """Take the family's own settings, and its tokens by the names that templates use."""

    @abc.abstractmethod
    def _lay_out(self, size: Size) -> Layout:
        """The layout, however many tokens it makes."""

    def layout(self, size: Size) -> Layout:
        """That of an upright picture of this size. Raises `UnfitError`."""
        layout = self._lay_out(size)
        if (most := max(map(self.tokens, layout.tiles))) > self.spec.max_tokens:
            advice = "send a smaller one, or start with less in --mm-processor-kwargs"
            raise UnfitError(f"makes {most} tokens; the limit is {self.spec.max_tokens}: {advice}")
        return layout

    def tokens(self, tile: Tile) -> int:
        return self.spec.tokens(tile.size.height, tile.size.width)


class _SmolVlm(Processor):
    """A grid of square tiles, and then the whole picture as one more."""

    keys = ("size", "do_resize", "do_image_splitting")
    default_filter = _LANCZOS
    _LONGEST_EVER = 4096
    _FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"

    def _read(self, settings: Settings, tokens: Mapping[str, str]) -> None:
        assert self.spec.side is not None
        self._side = self.spec.side
        self._longest = settings.section("size").count("longest_edge", 4 * 364)
        self._resizes = settings.flag("do_resize", True)
        self._splits = settings.flag("do_image_splitting", True)

    def _lay_out(self, size: Size) -> Layout:
        side, whole = self._side, Tile(Size(self._side, self._side))
        resizes = (self._fitted(size),) if self._resizes else ()
        text = f"{self._FENCE}{self._WHOLE}{self.token}{self._FENCE}"
        grid = self._on_grid(resizes[0] if resizes else size)
        if not self._splits or grid == whole.size:
            return Layout((whole,), text, resizes)
        rows, columns = range(grid.height // side), range(grid.width // side)
        tiles = [
            Tile(whole.size, (x * side, y * side, (x + 1) * side, (y + 1) * side))
            for y in rows
            for x in columns
        ]
        lines = [
            "".join(f"{self._FENCE}<row_{y + 1}_col_{x + 1}>{self.token}" for x in columns)
            for y in rows
        ]
        return Layout((*tiles, whole), "\n".join([*lines, "", text]), (*resizes, grid))

    def _fitted(self, size: Size) -> Size:
        """With its longer side at the checkpoint's length, and its other side even."""
        width, height = _with_longest(size, self._longest)
        if size.width >= size.height:
            size = Size(width, max(height + height % 2, 1))
        else:
            size = Size(max(width + width % 2, 1), height)
        if max(size) > self._LONGEST_EVER:
            size = Size(*(max(n, 1) for n in _with_longest(size, self._LONGEST_EVER)))
        return size

    def _on_grid(self, size: Size) -> Size:
        scaled = _with_longest(size, math.ceil(max(size) / self._side) * self._side)
        return Size(*(max(1, math.ceil(n / self._side)) * self._side for n in scaled))


def _with_longest(size: Size, longest: int) -> Size:
    aspect = size.width / size.height
    if size.width >= size.height:
        return Size(longest, int(longest / aspect))
    return Size(int(longest * aspect), longest)


class _Qwen(Processor):
    """Near its own size, in whole tokens, between a least and a greatest number of pixels."""

    keys = ("min_pixels", "max_pixels", "size")
    default_filter = _BICUBIC
    _MAX_ASPECT = 200

    def _read(self, settings: Settings, tokens: Mapping[str, str]) -> None:
        self.around = ("<|vision_start|>", "<|vision_end|>")
        size = settings.section("size")
        if "size" in self._given:  # the checkpoint's older keys would otherwise outrank it
            settings = Settings(self._given, "mm_processor_kwargs")
        self._most = settings.count("max_pixels", size.count("longest_edge", 1280 * 28**2))
        least = settings.count("min_pixels", size.count("shortest_edge", 56**2))
        self._least = min(least, self._most)

    def _lay_out(self, size: Size) -> Layout:
        if max(size) / min(size) > self._MAX_ASPECT:
            raise UnfitError(f"is over {self._MAX_ASPECT} times as long as it is broad")
        unit, area = self.spec.token_side, math.prod(size)
        units = [round(n / unit) for n in size]
        if math.prod(units) * unit**2 < self._least:
            grow = math.sqrt(self._least / area)
            units = [math.ceil(n * grow / unit) for n in size]
        if math.prod(units) * unit**2 > self._most:  # even by growing, where the two are close
            shrink = math.sqrt(area / self._most)
            units = [max(1, math.floor(n / shrink / unit)) for n in size]
        return Layout((Tile(Size(units[0] * unit, units[1] * unit)),), self.token)


class _Gemma3(Processor):
    """One square, and under pan and scan a few more along a long picture."""

    keys = (
        *("do_pan_and_scan", "pan_and_scan_min_crop_size"),
        *("pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"),
    )
    default_filter = _BILINEAR

    def _read(self, settings: Settings, tokens: Mapping[str, str]) -> None:
        assert self.spec.side is not None
        self._square = Size(self.spec.side, self.spec.side)
        self.placeholder = tokens.get("boi_token", "<start_of_image>")
        end = tokens.get("eoi_token", "<end_of_image>")
        self._text = f"\n\n{self.placeholder}{self.token}{end}\n\n"
        self._scans = settings.flag("do_pan_and_scan", False)
        self._least_crop = settings.count("pan_and_scan_min_crop_size", 256)
        self._most_crops = settings.count("pan_and_scan_max_num_crops", 4)
        self._least_aspect = settings.real("pan_and_scan_min_ratio_to_activate", 1.2)

    def _lay_out(self, size: Size) -> Layout:
        whole, (short, long) = Tile(self._square), sorted(size)
        count = min(math.floor(long / short + 0.5), long // self._least_crop)
        count = min(max(count, 2), self._most_crops)
        step = math.ceil(long / count)
        is_long = long / short >= self._least_aspect
        if not (self._scans and is_long and min(step, short) >= self._least_crop):
            return Layout((whole,), self._text)
        ends = [(start, min(start + step, long)) for start in range(0, long, step)]
        is_wide = size.width >= size.height
        crops = [
            Tile(self._square, (start, 0, end, short) if is_wide else (0, start, short, end))
            for start, end in ends
        ]
        # The model was trained on these words.
        text = f"Here is the original image {self._text} and here are some crops to help you see"
        return Layout((whole, *crops), " ".join([text, "better", *[self._text] * len(crops)]))


class _Gemma4(Processor):
    """As large as a budget of tokens allows, in its own proportions."""

    keys = ("max_soft_tokens",)
    default_filter = _BICUBIC

    def _read(self, settings: Settings, tokens: Mapping[str, str]) -> None:
        self._budget = settings.count("max_soft_tokens", 280)
        start, end = tokens.get("boi_token", "<|image>"), tokens.get("eoi_token", "<image|>")
        self._text = f"{start}{self.token}{end}"

    def _lay_out(self, size: Size) -> Layout:
        unit = self.spec.token_side
        scale = math.sqrt(self._budget * unit**2 / math.prod(size))
        units = [math.floor(scale * n / unit) for n in size]
        if 0 in units:  # a strip becomes one row or column of tokens
            length = min(max(size) // min(size), self._budget)
            units = [length, 1] if size.width > size.height else [1, length]
        return Layout((Tile(Size(units[0] * unit, units[1] * unit)),), self._text)


_PROCESSORS: dict[TowerFamily, type[Processor]] = {
    "smolvlm": _SmolVlm,
    "qwen2_5_vl": _Qwen,
    "qwen3_vl": _Qwen,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
}


def processor_of(bundle: ModelBundle, added_tokens: Mapping[int, str]) -> Processor | None:
    """The model's, or None if it takes no pictures."""
    if (spec := bundle.model.vision) is None:
        return None
    # With a tokenizer that lacks the token, no text holds it, but a prompt of ids still can.
    token = added_tokens.get(spec.token_id, f"<token {spec.token_id}>")
    try:
        return _PROCESSORS[spec.family](bundle, spec, token)
    except ModelError as error:
        go_without_tower(bundle.model.config, bundle.model.name, str(error))
        return None
