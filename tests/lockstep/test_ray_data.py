"""The stage in real Ray Data, and on batches of each format."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lockstep import ray_data
from lockstep.cli.main import main
from lockstep.options.args import EngineArgs
from lockstep.protos.errors import ConfigError
from lockstep.ray_data import Generate
from tests.support.backends import scripted_layer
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
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    flags = ["--model", model, "--device", "cpu", "--seed", "3", "--max-tokens", "24"]
    flags += ["--prompt-template", "Judge {prompt}", "--schema", str(tmp_path / "schema.json")]
    assert main(["batch", "-i", str(source), "-o", str(tmp_path / "out.jsonl"), *flags]) == 0
    options = {"model": model, "device": "cpu", "seed": 3, "body": {"max_tokens": 24}}
    options |= {"prompt_template": "Judge {prompt}", "schema": schema}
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
    for row in expected:
        row["error"] = row["error"] and row["error"].partition(": ")[2]
    assert {row["ok"] for row in expected} >= {True, False}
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


@pytest.mark.parametrize("name", FORMATS)
def test_a_retry_runs_only_the_rows_that_failed(name):
    served = scripted_layer(lambda submission: "[1," + " " * len(submission.prompt.ids) + "2]")
    schema = {"type": "array", "items": {"type": "integer"}}
    with serving(served.layer) as site:
        options = {"grpc": site.address, "prompt_template": "{Word}", "schema": schema}
        batch = FORMATS[name]({"word": ["a", "x" * 40, "b"]})
        first = Generate(**options, body={"max_tokens": 20})(batch)
        assert pa.table(first)["value"].to_pylist() == [[1, 2], None, [1, 2]]
        second = pa.table(Generate(**options, retry_errors=True)(first))
        with pytest.raises(ConfigError, match="retry_errors needs"):
            Generate(**options, retry_errors=True)(batch)
    assert second["value"].to_pylist() == [[1, 2]] * 3 and len(served.backend.submissions) == 4
    assert second.column_names == pa.table(first).column_names and second["error"].null_count == 3


def test_an_actor_keeps_to_the_gpu_that_it_was_given():
    ray_data._keep_to_share(args := EngineArgs("m"), {"CPU": 2, "GPU": 0.5})
    whole = EngineArgs("m").gpu_memory_utilization
    assert (args.device, args.num_threads, args.gpu_memory_utilization) == ("cuda", 2, whole / 2)
    ray_data._keep_to_share(args := EngineArgs("m"), {"CPU": 1})
    assert (args.device, args.gpu_memory_utilization) == ("auto", whole)
    with pytest.raises(ConfigError, match="uses one GPU"):
        ray_data._keep_to_share(args, {"GPU": 2})


def test_refusals(address):
    with pytest.raises(ConfigError, match="did you mean 'question'"):
        Generate(grpc=address, prompt_template="{qestion}")(pa.table({"question": ["Hi"]}))
    with pytest.raises(ConfigError, match="custom_id"):
        Generate(grpc=address, seed=1)(pa.table({"prompt": ["Hi"]}))
    with pytest.raises(ConfigError, match="prompt_column"):
        Generate(grpc=address)(pa.table({"question": ["Hi"]}))
    with pytest.raises(ConfigError, match="one rank"):
        Generate("model", replicas=2)
    with pytest.raises(ConfigError, match="audit_fraction"):
        Generate("model", audit_fraction=0.1)
