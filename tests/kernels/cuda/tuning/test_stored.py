"""The file of tuned tiles. `format_1.json` is an example of the format, and holds no timings."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

triton = pytest.importorskip("triton", reason="Triton runs only on Linux")

from lockstep.kernels.cuda.layout.products import BANDS, DEQUANTIZE, Tile  # noqa: E402
from lockstep.kernels.cuda.tuning import stored, table  # noqa: E402

A100 = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", capability=(8, 0), processors=108)
FORMAT_1 = Path(__file__).with_name("format_1.json").read_text()


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(triton, "__version__", "3.9.1")
    path = tmp_path / "lockstep/tiles/nvidia-a100-sxm4-80gb-108.json"
    path.parent.mkdir(parents=True)
    return path


def test_version_1_is_read(path):
    path.write_text(FORMAT_1)
    [(kind, ladder)] = stored.load_tiles(A100).items()
    assert kind == (4, "single")
    assert (ladder[0], ladder[3]) == (Tile(16, 128, 128, 4, 4, 4), DEQUANTIZE)


def test_what_is_saved_is_read_by_that_card_alone(path, caplog):
    last = {
        kind: tuple(table.candidates((8, 0), kind, band)[-1] for band in range(len(BANDS)))
        for kind in table.KINDS
    }
    assert stored.save_tiles(A100, last) == path and list(path.parent.iterdir()) == [path]
    assert stored.load_tiles(A100) == last
    assert stored.load_tiles(SimpleNamespace(**vars(A100) | {"processors": 42})) == {}
    assert "not used" not in caplog.text


def changed(**keys):
    return json.dumps(json.loads(FORMAT_1) | keys)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "Expecting value"),
        (FORMAT_1[:150], "line 1 column"),
        ("[" * 100_000, "recursion"),
        (" " * stored.MAX_BYTES + FORMAT_1, "Expecting value"),
        ("[]", "not a JSON object"),
        (changed(version=2), "its version is 2"),
        (changed(triton="3.6"), "tuned with triton '3.6', and this is '3.9'"),
        (changed(capability=[9, 0]), "capability [9, 0]"),
        (changed(tiles=None), "no tiles"),
        (changed(tiles={"int4 single": [[]]}), "int4 single does not have 5 tiles"),
        (FORMAT_1.replace("[16, 128,", "[16, 96,"), "the tile [16, 96,"),
        # Split tiles and cuBLAS would change the order of summation.
        (FORMAT_1.replace("single", "fixed"), "int4 fixed has the tile"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_or_stale_file_is_named_and_left_unused(path, caplog, text, reason):
    path.write_text(text)
    assert stored.load_tiles(A100) == {}
    assert f"{path} are not used" in caplog.text and reason in caplog.text
    assert "gpu-check --tune" in caplog.text and path.read_text() == text


def test_a_file_that_cannot_be_read_is_named(path, caplog):
    path.mkdir()
    assert stored.load_tiles(A100) == {} and f"{path} are not used" in caplog.text
