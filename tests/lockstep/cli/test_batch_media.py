"""`lockstep batch` for vectors and on pictures, with `lockstep verify` and Ray Data's stage."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep import LLM
from lockstep.cli.main import main
from lockstep.protos.config import RequestConfig
from lockstep.ray_data import Generate
from tests.support.backends import scripted_layer
from tests.support.batches import read_output, write_jsonl
from tests.support.doors import serving
from tests.support.models.poolers import WIDTH, random_pooler
from tests.support.pictures import file_of, noise, picture_bundle

TEXTS = ["", "A kettle", "word " * 999, "Another {text}"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("in.jsonl"), [{"text": text} for text in TEXTS])


@pytest.fixture(scope="module")
def embedder():
    """The model's flags, and the vectors of the two texts that it can take."""
    folder = str(random_pooler("bert")[0])
    with LLM(folder, device="cpu") as llm:
        outputs = llm.embed(TEXTS[1::2], use_tqdm=False)
    return ["--model", folder, "--device", "cpu"], [each.outputs.embedding for each in outputs]


@pytest.mark.parametrize("out", ["out.parquet", "out --shard-rows 1", "out.jsonl", "out.csv"])
def test_vectors_are_those_of_llm_embed(embedder, capsys, out):
    (model, vectors), path = embedder, Path(out.split()[0])
    job = ["-i", "in.jsonl", "-o", *out.split(), *model]
    assert main(["batch", *job, "--embed", "--prompt-column", "text"]) == 0
    rows = read_output(path)
    found = [row["embedding"] for row in rows[1::2]]
    assert (list(map(json.loads, found)) if out == "out.csv" else found) == vectors
    assert list(rows[0]) == ["text", "embedding", "prompt_tokens", "error"]
    assert (
        rows[2]["error"].startswith("line 3: input")
        and "4 rows, 2 errors" in capsys.readouterr().out
    )
    if path.suffix in ("", ".parquet"):
        assert pq.read_table(path).schema.field("embedding").type == pa.list_(pa.float32(), WIDTH)
        assert np.stack(pd.read_parquet(path)["embedding"]).shape == (4, WIDTH)
        assert all(map(math.isnan, rows[0]["embedding"]))
    assert main(["verify", *job]) == 0, capsys.readouterr().out
    if out == "out.jsonl":
        rows[1]["embedding"][5] += 1
        write_jsonl(path, rows)
        assert main(["verify", *job]) == 1 and "embedding[5]" in capsys.readouterr().out


def test_the_stage_gives_the_job_s_vectors(embedder):
    model, body = embedder[0], {"dimensions": 8, "truncate_prompt_tokens": -1}
    flags = ["--embed", "--prompt-template", "{text}", "--body", json.dumps(body)]
    assert main(["batch", "-i", "in.jsonl", "-o", "out.parquet", *model, *flags]) == 0
    stage = Generate(model[1], device="cpu", embed=True, prompt_template="{text}", body=body)
    staged, written = stage(pa.table({"text": TEXTS})), pq.read_table("out.parquet")
    assert staged[1:].to_pylist() == written[1:].to_pylist() and written["error"].null_count == 3
    assert staged.schema.field("embedding").type == pa.list_(pa.float32(), 8)


def test_requests_for_vectors_and_a_job_that_forgot_embed(embedder, capsys, caplog):
    model, vectors = embedder
    body = {"input": TEXTS[1::2], "mood": 1}
    rows = [{"url": "/v1/embeddings", "body": body}, {"body": {"prompt": "a"}}]
    write_jsonl(Path("requests.jsonl"), rows)
    job = ["-i", "requests.jsonl", "-o", "out.jsonl", *model, "--max-tokens", "5"]
    assert main(["batch", *job]) == 0 and main(["verify", *job]) == 0
    assert "mood is not" in caplog.text + capsys.readouterr().err
    first, second = read_output(Path("out.jsonl"))
    assert [each["embedding"] for each in first["response"]["body"]["data"]] == vectors
    assert second["error"]["code"] == "invalid_request"
    assert main(["batch", "-i", "in.jsonl", "-o", "o.csv", *model, "--prompt-column", "text"]) == 2
    assert "give --embed" in capsys.readouterr().err


def test_a_picture_is_the_same_as_bytes_and_as_a_path(tmp_path, capsys):
    def describe(submission):
        return " ".join(span.picture.digest.hex()[:6] for span in submission.prompt.pictures)

    one, other = (file_of(noise(seed=seed)) for seed in (1, 2))
    Path("allowed").mkdir()
    for name in ("allowed/a #1.png", "outside.png"):
        Path(name).write_bytes(one)
    cells = {
        "0": [one, other, b"not a picture", None],
        "1": [{"bytes": one, "path": "lost.png"}, {"bytes": None, "path": "allowed/a #1.png"}],
        "2": [["allowed/a #1.png"] * 2, [str(tmp_path / "allowed/../outside.png")]],
    }
    Path("in").mkdir()
    for name, column in cells.items():
        pq.write_table(pa.table({"Photo": column, "prompt": ["What?"] * len(column)}), f"in/{name}")
    config = RequestConfig(allowed_local_media_path=str(tmp_path / "allowed"))
    with serving(scripted_layer(describe, config, picture_bundle()).layer) as site:
        job = ["-i", "in", "-o", "out.jsonl", "--grpc", site.address]
        assert main(["batch", *job, "--image-column", "photo"]) == 0
        assert main(["verify", *job]) == 0, capsys.readouterr().out
        staged = Generate(grpc=site.address, image_column="photo")(pq.read_table("in/0"))
    rows = read_output(Path("out.jsonl"))
    first, second, *rest = texts = [row["generated_text"] for row in rows]
    assert first != second and rest == [None, None, first, first, f"{first} {first}", None]
    assert "the row has no photo" in rows[3]["error"] and rows[7]["error"].startswith(
        "in/2, row 2: "
    )
    assert staged["generated_text"].to_pylist() == texts[:4]
