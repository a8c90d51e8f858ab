"""Inputs as people save them: the clean file's rows, or a message that names the cause."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.ordering import windows
from lockstep.cluster.batch.readers import columnar, delimited, json_array, text
from lockstep.cluster.batch.readers.rows import Row
from lockstep.cluster.batch.source import Source
from lockstep.protos.errors import ConfigError

ROWS = [
    {"custom_id": "007", "prompt": 'Café, "noir"'},
    {"custom_id": "b", "prompt": "two\nlines\u2028and a half"},
]
CLEAN = {
    "in.csv": 'custom_id,prompt\n007,"Café, ""noir"""\nb,"two\nlines\u2028and a half"\n',
    "in.jsonl": '{"custom_id": "007", "prompt": "Café, \\"noir\\""}\n'
    '{"custom_id": "b", "prompt": "two\\nlines\u2028and a half"}\n',
    "in.json": json.dumps(ROWS, indent=1, ensure_ascii=False) + "\n",
    "flat.json": json.dumps(ROWS) + "\n",
    "jq.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda t: t.encode("utf-8-sig"),
    "crlf": lambda t: t.replace("\n", "\r\n").encode(),
    "cr": lambda t: t.replace("\n", "\r").encode(),
    "blank lines": lambda t: ("\n" + t.replace('"\nb', '"\n\n \nb') + "\n\n").encode(),
    "no final newline": lambda t: t[:-1].encode(),
    "utf-16": lambda t: t.encode("utf-16"),
    "utf-16 without a mark": lambda t: t.encode("utf-16-be"),
    "utf-32": lambda t: t.encode("utf-32"),
    "remarks": lambda t: f"```\n# March\n{t}```\n".encode(),
    "ctrl-z": lambda t: t.encode() + b"\x1a",
}
PACKINGS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),  # as `cat` joins them
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    " ": gzip.compress,  # with no suffix to show it
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Source(tmp_path / name, **options).rows)

    return read


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("packing", PACKINGS)
def test_however_it_was_saved(read, name, how, packing):
    rows = read(name + packing.strip(), PACKINGS[packing](SAVED[how](CLEAN[name])))
    assert [(row.number, row.values, row.problem) for row in rows] == [
        (number, values, None) for number, values in enumerate(ROWS)
    ]


@pytest.mark.parametrize(
    "content",
    [
        "id;prompt\n1;Hi, é\n",
        "id\tprompt\n1\tHi, é\n",
        "id|prompt\n1|Hi, é\n",
        "sep=;\nid;prompt\n1;Hi, é\n",
        'Prompts, for March\n,\nid,prompt\n1,"Hi, é"\n,\n',
        'id, prompt\n1, "Hi, é"\n',
        'id,prompt,,\n1,"Hi, é",,\n',
        'id,prompt\n1,"Hi, é"\n\ufeffid,prompt\n',
        'id,prompt\n1,"Hi, é"\n'.encode("cp1252"),
    ],
)
def test_spreadsheet_dialects(read, content):
    assert [row.values for row in read("in.csv", content)] == [{"id": "1", "prompt": "Hi, é"}]


def test_one_column_needs_no_quotes(read):
    rows = read("in.csv", 'Prompt\nHi, you; there\n"a, b"\n')
    assert [row.values["Prompt"] for row in rows] == ["Hi, you; there", "a, b"]


def test_unnamed_and_repeated_columns_are_kept(read):
    (row,) = read("in.csv", ",a,a,prompt\n0,1,2,Hi\n")
    assert row.values == {"column_1": "0", "a": "1", "a_3": "2", "prompt": "Hi"}


def test_a_bad_csv_row_takes_no_other_with_it(read):
    rows = read("in.csv", 'id,prompt\n1,"open\n2,fine\n3,a,b\n4,"fine, too"\n5,"open\n6,last\n')
    assert [row.line for row in rows] == [2, 3, 4, 5, 6, 7]
    assert [row.values["id"] for row in rows if not row.problem] == ["2", "4", "6"]
    assert "quote" in rows[0].problem and "3 cells" in rows[2].problem


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'"Hi"', "JSON object"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "caf\xe9"}', "--encoding"),
        (b'{"prompt": ' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b'{"prompt": "' + b"x" * 5000 + b'"}', "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_json_line_takes_no_other_with_it(read, monkeypatch, line, cause):
    monkeypatch.setattr(text, "MAX_ROW_CHARS", 1000)
    rows = read("in.jsonl", b'{"prompt": "a"}\n\n' + line + b'\n{"prompt": "b", "x": NaN}\n')
    assert rows[1].line == 3 and cause in rows[1].problem
    assert [row.values for row in rows[::2]] == [{"prompt": "a"}, {"prompt": "b", "x": None}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "custom_id,prompt\na,1\nb,2\n\na,3\n", "line 2 and line 5 .* 'a'"),
        ("in.jsonl", '{"custom_id": 1, "body": {}}\n' * 2, "line 1 and line 2"),
        ("in.csv", "question\nWhy?\n", "--prompt-column"),
        ("in.jsonl", '{"question": "Why?"}\n', "'question'.*--prompt-column"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("in.csv", "prompt\nШпиц\n".encode("cp1251"), "line 2.*--encoding"),
        ("in.csv", "prompt\n", "no rows"),
        ("in.jsonl", "", "no rows"),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]\n', "in.json, line 3: .*not valid JSON"),
        ("in.json", '[\n{"prompt": "a"},\n', "line 3: the array is not closed"),
        ("in.json", '[{"prompt": "a", "x": ' + "[" * 9999, "line 1: .*nested"),
        ("in.csv", "promt\nWhy?\n", "did you mean 'promt'"),
        ("in.csv.gz", gzip.compress(b"prompt\na\n", mtime=0)[:-6], "in.csv.gz.* cut short"),
        ("in.csv.gz", gzip.compress(gzip.compress(b"a", mtime=0), mtime=0), "compressed twice"),
        ("in.csv.xz", b"\xfd7zXZ\0\0", "not with gzip or zstd"),
        ("in.tgz", gzip.compress(bytes(257) + b"ustar\00000", mtime=0), "tar archive"),
        ("in.parquet.gz", gzip.compress(b"PAR1\x15", mtime=0), "unpack it"),
        ("in.arrow", b"ARROW1\0\0 cut short", "cannot be read as Arrow"),
        ("in.xlsx", b"PK\x03\x04", "CSV UTF-8"),
        ("in.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
    ],
)
def test_refusals_name_the_cause(read, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(name, content)


@pytest.mark.parametrize("chunk_chars", [1, 2, 3, 7, 50])
def test_an_array_is_the_same_wherever_its_chunks_end(read, monkeypatch, chunk_chars):
    monkeypatch.setattr(json_array, "_CHUNK_CHARS", chunk_chars)
    items = [
        '{"prompt": "a]\\u00e9,\\"#", "n": -1.5e3}',
        "12345",
        '{"prompt": "b",\n"x": NaN}',
        "[{}]",
    ]
    rows = read("in.json", "```json\n[\n" + ", // one ] more\n".join(items) + ",\n]\n```")
    assert [(row.line, row.values) for row in rows] == [
        (3, {"prompt": 'a]é,"#', "n": -1500.0}),
        (4, {}),
        (5, {"prompt": "b", "x": None}),
        (7, {}),
    ]
    assert all("must be a JSON object" in row.problem for row in rows[1::2])


def test_an_array_s_item_has_a_row_s_limit(read, monkeypatch):
    monkeypatch.setattr(json_array, "MAX_ROW_CHARS", len('{"prompt":"123456"}'))
    assert len(read("in.json", '[{"prompt":"123456"},\n{"prompt":"123456"}]')) == 2
    with pytest.raises(ConfigError, match=r"line 2: .* over the limit"):
        read("in.json", '[{"prompt":"123456"},\n{"prompt":"1234567"}]')


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "row"), [("in.csv", "%s"), ("in.jsonl", '{"prompt":"%s"}')])
def test_a_row_s_limit_leaves_out_its_line_end(read, monkeypatch, name, row, line_end):
    for module in (text, delimited):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", len(row % "123456"))
    lines = ["prompt"] * (name == "in.csv") + [row % "123456", row % "1234567", row % "123456"]
    rows = read(name, line_end.join(lines))
    assert [bool(row.problem) for row in rows] == [False, True, False]


def test_an_open_quote_holds_a_bounded_number_of_lines(read, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_LINES", 3)
    rows = read("in.csv", 'prompt\n"a\n\nb"\n"open\n\n\n\nlast\n')
    assert [row.values["prompt"] for row in rows] == ["a\n\nb", "", "last"]
    assert "3 lines" in rows[1].problem


def test_an_encoding_that_spells_half_a_character(read):
    rows = read("in.jsonl", b'{"prompt": "a"}\n{"prompt": "+2AA-"}\n', encoding="utf-7")
    assert "not utf-7" in rows[1].problem


def test_large_parquet_rows_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 2500)
    pq.write_table(pa.table({"prompt": [str(n) * 1000 for n in range(6)]}), tmp_path / "in.parquet")
    sizes = [len(batch) for batch in Source(tmp_path / "in.parquet").readers[0].batches()]
    assert sum(sizes) == 6 and max(sizes) <= 2


def test_named_column_and_encoding(read):
    content = "question\nШпиц\n".encode("cp1251")
    recipe = Recipe(prompt_column="Question")
    (row,) = read("in.csv", content, wanted=recipe.wanted, encoding="cp1251")
    assert recipe.own_fields(row) == {"prompt": "Шпиц"}


def test_shared_prefixes_run_together_and_other_rows_keep_their_order():
    z, a = "z" * 300, "a" * 300
    texts = [z + "2", "y", a + "1", z + "1", "b", a + "0", z + "0"]
    rows = [Row(number, 0, 1, {"prompt": text}) for number, text in enumerate(texts)]
    (window,) = windows(rows, Recipe())
    assert [row.number for row in window] == [0, 3, 6, 1, 2, 5, 4]
