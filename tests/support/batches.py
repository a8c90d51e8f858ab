"""Batch jobs over a scripted model, whose reply shows the seed that it was given."""

import asyncio
import contextlib
import csv
import json

from lockstep.cluster.batch.answers import Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.identity import served_identity
from lockstep.cluster.batch.job import BatchJob
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.destination import Destination, destination
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos.config import RequestConfig
from lockstep.protos.text.requests import ChoiceDelta, ModelInfo, PromptEcho, RequestDelta, Usage
from lockstep.protos.tokens.sequences import SequenceUpdate
from tests.support.backends import (
    FINGERPRINT,
    RecordingObserver,
    Served,
    byte_level_tokenizer,
    scripted_bundle,
    scripted_layer,
)


def seed_teller():
    return scripted_layer(lambda submission: f"s{submission.task.seed}", tokens_per_update=32)


class _FreeModel(RecordingObserver):
    """A `TokenBackend` that gives one reply at once, and an observer that keeps nothing."""

    def __init__(self, bundle, reply):
        super().__init__()
        self.max_sequence_tokens = bundle.model.max_model_len
        self._tokens = (*byte_level_tokenizer().encode(reply).ids, *bundle.model.eos_token_ids)

    def submit(self, submissions, sink, *, admitted=False):
        for each in submissions:
            update = SequenceUpdate(each.sequence_id, each.attempt, self._tokens, finish="stop")
            asyncio.get_running_loop().call_soon(sink, update)

    def abort(self, sequence_ids):
        pass

    def count_generated(self, tokens, gap_s):
        pass

    def finish(self, record):
        pass


def free_layer(reply="Hello"):
    """A real request layer over a model that costs neither time nor memory."""
    model = _FreeModel(bundle := scripted_bundle(), reply)
    layer = RequestLayer(bundle, RequestConfig(), model, model, fingerprint=lambda: FINGERPRINT)
    return Served(layer, model, model, bundle)


class _FreeService:
    """A `RequestService` that gives one reply at once, and tokenizes nothing."""

    detokenize = None  # which a completion's writer looks up

    async def model_info(self):
        return ModelInfo(("free",), 1, 2048, (0,), {}, fingerprint=FINGERPRINT)

    async def start(self, request):
        choices, prompt = (
            [ChoiceDelta(0, "Hello", [0], finish_reason="stop")],
            PromptEcho(None, [0], None, 0),
        )
        return _OneDelta(
            RequestDelta(request.request_id, choices, prompt, Usage(1, 1, 0), None, FINGERPRINT)
        )


class _OneDelta:
    notices = ()

    def __init__(self, delta):
        self._delta = delta

    async def __aiter__(self):
        await asyncio.sleep(0)  # so that rows are in flight together
        yield self._delta

    def close(self):
        pass


def free_service():
    """As `free_layer`, with no request layer either."""
    return Served(_FreeService(), None, None, None)


def write_jsonl(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def prompts(count):
    return [{"prompt": f"Row {number}", "number": number} for number in range(count)]


def read_output(path):
    if path.is_dir():
        return [row for shard in sorted(path.glob("part-*")) for row in read_output(shard)]
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq  # late, as a measured command chooses Arrow's allocator first

        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return [json.loads(line) for line in file.read().splitlines()]


async def run_job(served, source, output, *, seed=None, pace=Pace(), retry=False, **recipe):  # noqa: B008
    """Run a job to its end, and return it."""
    output, recipe = (
        output if isinstance(output, Destination) else destination(output),
        Recipe(**recipe),
    )
    source = Source(source, recipe.wanted, output=output)
    recipe = recipe.for_requests() if source.is_openai else recipe
    job = BatchJob(source, output, recipe, seed, retry_errors=retry)
    with contextlib.closing(job):
        job.begin(served_identity(await served.layer.model_info()))
        await job.run(served.layer, pace)
        job.finish()
    return job
