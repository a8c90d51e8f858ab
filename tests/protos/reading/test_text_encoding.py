import io

import pytest

from lockstep.protos.reading import text_encoding
from lockstep.protos.reading.text_encoding import detect_encoding

WESTERN = ["é", "©", "Älä", "Não há ação", "Übermäßig große Äpfel", "« Cœur » à 5 €"]
WESTERN += ["“Et voilà…”", "«\xa0aquí\xa0»"]  # these bytes come near to characters of UTF-8
OTHERS = {"Шпиц": "cp1251", "法国的首都": "gbk", "こんにちは": "shift_jis", "Ποια είναι": "cp1253"}
TEXTS = [*WESTERN, *OTHERS, "Hi", "x² ≤ ½ → ∞", "😀🎉", "# coding: cp1252"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def detected(data):
    return detect_encoding(io.BytesIO(data), unmarked=True, western=True)


def tables(text):
    """The text alone, often, and after many rows of ASCII."""
    return [f"prompt\n{rows}{text}\n" for rows in ("", f"{text}\n" * 200, "Tell me more.\n" * 200)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text_encoding, "_BLOCK_BYTES", 1024)


@pytest.mark.parametrize("text", TEXTS)
def test_each_documented_encoding_is_found_under_the_name_that_jobs_store(text):
    for encoding in UNICODE + ["cp1252"] * (text in WESTERN):
        for table in tables(text):
            assert detected(table.encode(encoding)) == encoding.removesuffix("-sig")


@pytest.mark.parametrize("text", OTHERS)
def test_no_other_is_taken_for_windows_1252(text):
    assert {detected(table.encode(OTHERS[text])) for table in tables(text)} == {"utf-8"}


def test_nor_is_utf_8_with_a_stray_byte():
    assert detected("prompt\nété\n".encode() + b"caf\xe9\n") == "utf-8"
    assert detected(b"prompt\ncaf\xe9\n" + b"Hello\n" * 500 + "été\n".encode()) == "utf-8"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_stray_nul_bytes_do_not_make_a_file_utf_16(encoding):
    for rows in ("café\0\n", "café\0 \n", "é,a\0b\n" * 20, "é\0\0\0\0\0\0\n"):
        assert detected(f"prompt\n{rows}".encode(encoding)) == encoding


@pytest.mark.parametrize("encoding", UNICODE)
def test_wherever_the_sample_ends(encoding):
    for shift in range(16):
        table = "prompt\n" + "x" * shift + "so 😀é法\n" * 300
        assert detected(table.encode(encoding)) == encoding.removesuffix("-sig")


def test_only_what_is_allowed():
    for encoding in ("utf-16-le", "cp1252"):
        assert detect_encoding(io.BytesIO("name: café\n".encode(encoding))) == "utf-8"
