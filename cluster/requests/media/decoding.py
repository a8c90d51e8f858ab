"""Pillow's work on one picture. All of it may be slow, and none of it belongs on an event loop."""

import contextlib
import io
import time
from collections.abc import Iterator

from PIL import Image, UnidentifiedImageError, WebPImagePlugin

from lockstep.cluster.requests.media import limits
from lockstep.cluster.requests.media.layouts import Layout, Processor, Size, UnfitError
from lockstep.cluster.requests.media.shown import Shown
from lockstep.protos.media.parts import invalid_picture
from lockstep.protos.media.rgb import own_copy, upright_rgb
from lockstep.protos.pictures import Picture

# Pillow has dozens of other readers, some of which start programs. No client's bytes reach those.
_FORMATS = ("JPEG", "PNG", "GIF", WebPImagePlugin.WebPImageFile.format)
_START_OF_SCAN = b"\xff\xda"
_SIZE_LIMITS = f"the limit is {limits.MAX_PIXELS} pixels, and {limits.MAX_SIDE} a side"


def measure(path: str, picture: bytes | Image.Image, processor: Processor) -> tuple[Size, Layout]:
    """Its size by its header alone, checked, and the layout for that. EXIF may yet turn both."""
    with _blaming(path):
        if isinstance(picture, bytes) and (canvas := _webp_canvas(picture)):
            _check_size(canvas)
        image = _open(picture, limits.MAX_HEADER_CPU_S) if isinstance(picture, bytes) else picture
        _check_size(size := Size(*image.size))
        if not min(size):
            raise UnfitError("has no pixels")
        data = picture if isinstance(picture, bytes) and image.format in ("JPEG", "MPO") else b""
        if data.count(_START_OF_SCAN) > limits.MAX_JPEG_SCANS:
            raise UnfitError(f"is a JPEG of over {limits.MAX_JPEG_SCANS} scans, which is the limit")
        return size, processor.layout(size)


def decode(path: str, picture: bytes | Image.Image, processor: Processor) -> Shown:
    """The tiles of a picture that `measure` has passed."""
    with _blaming(path):
        if isinstance(picture, bytes):
            image = upright_rgb(_open(picture, limits.MAX_DECODE_CPU_S))
        else:
            image = upright_rgb(own_copy(picture))
        layout, resample = processor.layout(Size(*image.size)), Image.Resampling(processor.filter)
        for size in layout.resizes:
            image = image.resize(size, resample)
        tiles = []
        for size, box in layout.tiles:
            # A box that `resize` cut itself would take in pixels from beyond its edges.
            tile = (image.crop(box) if box else image).resize(size, resample)
            tiles.append(Picture.of(size.height, size.width, tile.tobytes()))
        return Shown(tuple(tiles), layout.text)


def _check_size(size: Size) -> None:
    if size.width * size.height > limits.MAX_PIXELS or max(size) > limits.MAX_SIDE:
        raise UnfitError(f"has {size.width} x {size.height} pixels; {_SIZE_LIMITS}")


def _webp_canvas(data: bytes) -> Size | None:
    """The size that a WebP file declares. Pillow allocates two such canvases merely to open it."""

    def bits(start: int, count: int) -> int:
        return (int.from_bytes(data[:30], "little") >> start) % (1 << count)

    match data[8:16]:
        case b"WEBPVP8X":
            return Size(bits(192, 24) + 1, bits(216, 24) + 1)
        case b"WEBPVP8L":
            return Size(bits(168, 14) + 1, bits(182, 14) + 1)
        case b"WEBPVP8 ":
            return Size(bits(208, 14), bits(224, 14))
    return None


def _open(data: bytes, cpu_s: float) -> Image.Image:
    return Image.open(_TimedFile(data, cpu_s), formats=_FORMATS)


class _TimedFile(io.BytesIO):
    """Pillow reads a file's chunks in Python, and some files hold millions that say nothing."""

    def __init__(self, data: bytes, cpu_s: float) -> None:
        super().__init__(data)
        self._cpu_s = cpu_s
        self._began_s = time.thread_time()

    def read(self, size: int | None = -1, /) -> bytes:
        if time.thread_time() - self._began_s > self._cpu_s:
            raise UnfitError(f"takes over {self._cpu_s:g} s to read, which is the limit")
        return super().read(size)


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except UnfitError as error:
        raise invalid_picture(path, str(error)) from None
    except UnidentifiedImageError:
        raise invalid_picture(path, "is not a JPEG, PNG, WebP or GIF picture") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise invalid_picture(path, f"declares too many pixels; {_SIZE_LIMITS}") from None
    except Exception as error:  # Pillow's readers raise nearly every class for a damaged file
        reason = str(error) or type(error).__name__
        raise invalid_picture(path, f"is a broken picture: {reason:.200}") from None
