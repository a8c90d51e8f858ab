"""No text of the input is lost in silence: it is in a row, or the user is told of it."""

import itertools
from pathlib import Path

import pytest

from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.readers import json_array
from lockstep.cluster.batch.source import Source
from lockstep.protos.errors import ConfigError

REVIEW = Recipe(prompt_column="review").wanted


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()

    def read(*contents, suffix=".csv"):
        for number, content in enumerate(contents):
            Path(f"in/{number}{suffix}").write_text(content)
        return Source("in", REVIEW)

    return read


@pytest.mark.parametrize("row", ["{1}", "{0};{1}", "{1},r{0}", '"a\n{0}",{1}'])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("has_neighbour", [False, True])
def test_a_shard_with_no_header_and_a_cell_like_one(read, caplog, row, place, has_neighbour):
    cells = ["good", "bad", "fine"]
    cells[place] = "Review"
    shard = "".join(row.format(*each) + "\n" for each in enumerate(cells))
    neighbour = row.replace("a\n", "").format("zip", "review") + "\n" + row.format(9, "so-so")
    try:
        read(*[neighbour] * has_neighbour, shard)
    except ConfigError as error:
        assert f"{int(has_neighbour)}.csv" in str(error)
    else:
        # A file alone whose first line names the column has a header, for all that can be known.
        assert f"{int(has_neighbour)}.csv" in caplog.text or not (place or has_neighbour)


@pytest.mark.parametrize(
    "contents",
    [
        ["007,good\n010,review\n011,bad\n"],
        ["city,review\nRome,good\n", "Oslo,bad\nBern,review\nGraz,fine\n"],
        ["review\ngood\n", "bad\nreview\nfine\n"],
    ],
)
def test_a_row_that_would_be_the_header_is_refused(read, contents):
    with pytest.raises(ConfigError, match=rf"{len(contents) - 1}.csv, line 2: .* may have none"):
        read(*contents)


@pytest.mark.parametrize("title", ["March\n", "Reviews,March\n", "March,\n", "2024,1\n\n"])
@pytest.mark.parametrize("has_title", [(1,), (1, 1), (0, 1)])
def test_a_title_is_skipped_and_named(read, caplog, title, has_title):
    source = read(*(title * each + "city,review\nRome,good\n" for each in has_title))
    assert (source.num_rows, source.skipped_lines) == (len(has_title), sum(has_title))
    assert f"skipped line 1, which is above the header: {title.strip()!r}" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "content", "line"),
    [
        (".csv", "review\ngood\nreview\nbad\nreview\n", "3, which repeats the header: 'review'"),
        (".jsonl", '# 1 pick\n{"review": "a"}\n```json {"review": "b"}```\n', "1, which is a"),
        (".json", '[\n{"review": "a"}, // {"review": "b"},\n# {"review": "c"}\n]', "2, which is a"),
    ],
)
@pytest.mark.parametrize("chunk_chars", [3, 999])
def test_each_skipped_line_counts_once(
    read, caplog, monkeypatch, suffix, content, line, chunk_chars
):
    monkeypatch.setattr(json_array, "_CHUNK_CHARS", chunk_chars)
    source = read(content, suffix=suffix)
    assert len(list(source.rows)) == source.num_rows and source.skipped_lines == 2
    assert f"0{suffix}: skipped 2 lines, first line {line}" in caplog.text


def test_lines_with_no_text_bring_no_warning(read, caplog):
    source = read("```csv\nsep=;\n;\n\ncity;review\nRome;good\n;\n\n```\n", "review,city\na,b\n")
    assert (source.num_rows, source.skipped_lines, caplog.text) == (2, 0, "")


def test_titles_in_many_files_do_not_hide_the_file_that_lost_most(read, caplog):
    titled = itertools.repeat("March\nreview\ngood\n", 30)
    assert read(*titled, "good\nbad\nreview\nfine\n").skipped_lines == 32
    assert "30.csv: skipped 2 lines" in caplog.messages[0]
    assert caplog.messages[-1] == "Skipped 21 such lines in 21 more files"


def test_data_under_a_marker_s_name_is_named(read, caplog):
    Path("in/_old.csv").write_text("review\nbad\n")
    assert read("review\ngood\n").num_rows == 1 and "in/_old.csv" in caplog.text
