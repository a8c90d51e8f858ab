"""Pictures as people send them, and files that are damaged or too large."""

import base64
import random

import numpy as np
import pytest
from PIL import Image, ImageFile

from lockstep.cluster.requests.media import files, limits
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import PicturePrompt
from tests.support.pictures import QWEN, declaring, file_of, noise, picture_bundle

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
RED, WHITE = (200, 30, 40), (255, 255, 255)
SIDE = 56  # which the scripted model does not resize


def pixels(tile):
    return np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3).astype(int)


def filled(mode, colour):
    return Image.new(mode, (SIDE, SIDE), colour)


def with_palette():
    image = filled("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def animation(form):
    later = {"save_all": True, "append_images": [filled("RGB", "blue")], "lossless": True}
    return file_of(filled("RGB", RED), form, **later)


KINDS = {
    **{form: (file_of(filled("RGB", RED), form, quality=100), RED) for form in FORMATS},
    **{f"animated {form}": (animation(form), RED) for form in ("PNG", "WEBP", "GIF", "MPO")},
    "progressive": (file_of(filled("RGB", RED), "JPEG", progressive=True), RED),
    "CMYK": (file_of(filled("CMYK", (55, 225, 215, 0)), "JPEG"), RED),
    "grey": (file_of(filled("L", 90), "JPEG"), (90, 90, 90)),
    "one bit": (file_of(filled("1", 1)), WHITE),
    "16-bit": (file_of(filled("I;16", 0x5A80)), (90, 90, 90)),
    "clear 16-bit": (file_of(filled("I;16", 0x5A80), transparency=0x5A80), WHITE),
    "palette": (file_of(with_palette()), RED),
    "clear palette": (file_of(with_palette(), transparency=1), WHITE),
    "clear GIF": (file_of(with_palette(), "GIF", transparency=1), WHITE),
    "clear colour": (file_of(filled("RGB", RED), transparency=RED), WHITE),
    "clear grey": (file_of(filled("LA", (0, 0))), WHITE),
    "clear WebP": (file_of(filled("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "half clear": (file_of(filled("RGBA", (0, 0, 0, 128))), (127, 127, 127)),
    "damaged EXIF": (file_of(filled("RGB", RED), "WEBP", exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_file_is_read_as_a_person_sees_it(model, kind):
    data, colour = KINDS[kind]
    [tile] = await model().tiles(data)
    assert np.abs(pixels(tile) - colour).max() <= 3


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
async def test_every_exif_orientation_comes_out_upright(model, form):
    upright = np.zeros((SIDE, 2 * SIDE, 3), np.uint8)
    upright[:24, :24] = 255
    # For each value of the tag, how a camera stores the upright picture.
    turned = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    served = model()
    for orientation, array in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        [tile] = await served.tiles(file_of(Image.fromarray(array), form, exif=exif, quality=100))
        assert np.abs(pixels(tile) - upright).mean() < 2, orientation


async def test_every_form_in_python_gives_the_same_picture(model, tmp_path):
    image, path = noise(), tmp_path / "a b.png"
    image.save(path)
    array = np.asarray(image)
    given = [image, Image.open(path), array, array.transpose(2, 0, 1), path.read_bytes(), path]
    served = model(allowed_local_media_path=str(tmp_path))
    prompt = await served.prompt(PicturePrompt(QWEN * len(given), given))
    assert [span.picture.pixels for span in prompt.pictures] == [image.tobytes()] * len(given)
    for bad in (array / 255, np.zeros((2, 2, 2), np.uint8), 7, None, Image.new("RGB", (0, 4))):
        with pytest.raises(InvalidRequestError, match=r"^multi_modal_data\.image\[1\] "):
            await served.prompt(PicturePrompt(QWEN * 2, [image, bad]))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "is not a JPEG, PNG, WebP or GIF"),
        (file_of(noise(), "BMP"), "is not a JPEG, PNG, WebP or GIF"),
        (file_of(noise(), "TIFF"), "is not a JPEG, PNG, WebP or GIF"),
        *((file_of(noise(), form)[:-900], "is a broken picture") for form in FORMATS),
        (file_of(noise(), "JPEG") + b"\xff\xda" * 1000, "over 1000 scans"),
        (file_of(noise(402, 2)), "over 200 times as long"),
        ("data:image/png;base64,abcde", "is not valid base64"),
        ("data:image/png;base64,éééé", "is not valid base64"),
        ("data:image/png,abcd", "must be a data URL"),
        (base64.b64encode(file_of(noise(), "JPEG")).decode(), "must be data:image/png;base64,"),
        ("gopher://127.0.0.1/a.png", "must be data:image/png;base64,"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else "",
)
async def test_a_bad_picture_is_refused_by_its_part(model, source, words):
    message = await model().refusal(file_of(noise()), source)
    assert message.startswith("messages[0].content[1] ") and words in message


@pytest.mark.filterwarnings("ignore")  # Pillow warns of some kinds of damage
@pytest.mark.parametrize("form", FORMATS)
async def test_a_damaged_file_is_served_or_refused_and_nothing_else(model, form):
    served, draw, refused = model(), random.Random(0), 0
    exif = Image.Exif()
    exif[0x0112] = 6
    whole = file_of(noise(24, 16), form, exif=exif)
    for _ in range(60):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 4)):
            data[int(len(data) * draw.random() ** 3)] = draw.randrange(256)
        try:
            assert len(await served.tiles(bytes(data))) == 1
        except InvalidRequestError as error:
            assert str(error).startswith("messages[0].content[0] ")
            refused += 1
    assert refused


@pytest.fixture
def no_decoding(monkeypatch):
    """Fails the test if any pixels are read, once it is called."""
    loads = []
    yield lambda: monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    assert not loads


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("form", FORMATS)
async def test_a_small_file_that_declares_a_huge_picture_is_not_decoded(model, no_decoding, form):
    good, huge = file_of(noise()), [declaring(form, n, n) for n in (8193, 12_000, 60_000)]
    no_decoding()
    for data in huge:
        assert len(data) < 2000
        message = await model().refusal(good, data)
        assert message.startswith("messages[0].content[1] ") and "limit is 67108864" in message


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"exif": b"II"}], ids=str)
async def test_a_large_webp_is_refused_before_pillow_opens_it(model, monkeypatch, options):
    data = file_of(noise(301, 77), "WEBP", **options)
    monkeypatch.setattr(limits, "MAX_PIXELS", 301 * 77 - 1)
    monkeypatch.delattr(Image, "open")
    assert "has 301 x 77 pixels" in await model().refusal(data)


async def test_the_limits_on_a_request_apply_before_any_decoding(model, no_decoding, monkeypatch):
    good, large, thin = file_of(noise()), declaring("PNG", 8192, 8192), declaring("PNG", 1, 65_536)
    no_decoding()
    served = model(picture_bundle(max_pictures=20))
    assert "65535 a side" in await served.refusal(thin)
    message = await served.refusal(*["data:;base64,"] * 21)
    assert message.startswith("messages[0].content[20] is one picture too many; the limit is 20")
    assert "content[16] brings the request's pictures to" in await served.refusal(*[large] * 17)
    short = model(picture_bundle(max_model_len=10))
    assert "content[2] brings the request's pictures to 12" in await short.refusal(*[good] * 4)
    monkeypatch.setattr(files, "MAX_REQUEST_BYTES", 2 * len(good))
    assert "content[2] brings the request's pictures past" in await served.refusal(*[good] * 3)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", len(good))
    assert f"content[1] has over {len(good)} bytes" in await served.refusal(good, good + b" ")


@pytest.mark.parametrize("limit", ["MAX_HEADER_CPU_S", "MAX_DECODE_CPU_S"])
async def test_a_file_that_takes_too_long_is_refused(model, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, -1)
    assert "takes over -1 s to read" in await model().refusal(file_of(noise()))
