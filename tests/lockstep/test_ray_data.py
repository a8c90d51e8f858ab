"""The stage in real Ray Data, and on batches of each format."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lockstep.cli.main import main
from lockstep.protos.errors import ConfigError
from lockstep.ray_data import Generate
from tests.support.batches import read_output, seed_teller, write_jsonl
from tests.support.cluster.shared_ray import run_as_driver, shared_ray
from tests.support.doors import serving
from tests.support.models.checkpoints import tiny_checkpoint

COLUMNS = {"custom_id": ["a", "b", "c"], "prompt": ["Hi", None, "Hi"], "n": [1, 2, 3]}
FORMATS = {
    "numpy": lambda columns: {name: np.array(values) for name, values in columns.items()},
    "pandas": pd.DataFrame,
    "pyarrow": pa.table,
}


@pytest.mark.cluster
def test_ray_data_gives_the_replies_of_a_batch_job(tmp_path, monkeypatch):
    rows = [{"custom_id": f"r{n:02}", "prompt": f"Row {n}" if n != 5 else ""} for n in range(24)]
    model, source = str(tiny_checkpoint()), write_jsonl(tmp_path / "in.jsonl", rows)
    flags = ["--model", model, "--device", "cpu", "--seed", "3", "--max-tokens", "8"]
    assert main(["batch", "-i", str(source), "-o", str(tmp_path / "out.jsonl"), *flags]) == 0
    options = {"model": model, "device": "cpu", "seed": 3, "body": {"max_tokens": 8}}
    with shared_ray() as (address, environment):
        monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
        for name, value in {**environment, "RAY_USAGE_STATS_ENABLED": "0"}.items():
            monkeypatch.setenv(name, value)
        answered = run_as_driver(
            address,
            f"""
            from lockstep.ray_data import Generate
            dataset = ray.data.from_items({rows!r}, override_num_blocks=3).map_batches(
                Generate,
                fn_constructor_kwargs={options!r},
                batch_size=8,
                num_cpus=1,
                compute=ray.data.ActorPoolStrategy(size=1),
            )
            print(json.dumps(dataset.take_all()))
            """,
        )
    expected = read_output(tmp_path / "out.jsonl")
    expected[5]["error"] = expected[5]["error"].removeprefix("line 6: ")
    assert sorted(answered, key=lambda row: row["custom_id"]) == expected


@pytest.fixture(scope="module")
def address():
    with serving(seed_teller().layer) as site:
        yield site.address


@pytest.mark.parametrize("name", FORMATS)
def test_each_batch_format(address, name):
    stage, batch = Generate(grpc=address, seed=1), FORMATS[name](COLUMNS)
    answered = stage(batch)
    assert type(answered) is type(batch)
    table = pa.table(answered).to_pydict()
    assert table["n"] == [1, 2, 3]
    assert [error is None for error in table["error"]] == [True, False, True]
    assert len(set(table["generated_text"])) == 3
    assert pa.table(stage(batch)).to_pydict() == table


def test_without_a_seed_batches_do_not_repeat_each_other(address):
    stage, batch = Generate(grpc=address), pa.table({"prompt": ["Hi"]})
    assert stage(batch)["generated_text"] != stage(batch)["generated_text"]


def test_refusals(address):
    with pytest.raises(ConfigError, match="custom_id"):
        Generate(grpc=address, seed=1)(pa.table({"prompt": ["Hi"]}))
    with pytest.raises(ConfigError, match="prompt_column"):
        Generate(grpc=address)(pa.table({"question": ["Hi"]}))
    with pytest.raises(ConfigError, match="one rank"):
        Generate("model", replicas=2)
    with pytest.raises(ConfigError, match="audit_fraction"):
        Generate("model", audit_fraction=0.1)
