"""Batch jobs over a scripted model, whose reply shows the seed that it was given."""

import contextlib
import csv
import json

import pyarrow.parquet as pq

from lockstep.cluster.batch.answers import Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.identity import served_identity
from lockstep.cluster.batch.job import BatchJob
from lockstep.cluster.batch.source import Source
from tests.support.backends import scripted_layer


def seed_teller():
    return scripted_layer(lambda submission: f"s{submission.task.seed}", tokens_per_update=32)


def write_jsonl(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def prompts(count):
    return [{"prompt": f"Row {number}", "number": number} for number in range(count)]


def read_output(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return [json.loads(line) for line in file.read().splitlines()]


async def run_job(served, source, output, *, seed=None, pace=Pace(), **recipe):  # noqa: B008
    """Run a job to its end, and return it."""
    source = Source(source)
    job = BatchJob(source, output, Recipe(source.is_openai, **recipe), seed)
    with contextlib.closing(job):
        job.begin(served_identity(await served.layer.model_info()))
        await job.run(served.layer, pace)
        job.finish()
    return job
