"""What `lockstep batch` and `lockstep verify` share: their flags, and a model to run rows on."""

import argparse
import contextlib
import dataclasses
import gc
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lockstep.cli.progress import progress
from lockstep.options.args import EngineArgs, Seconds, api_key_or_default, picked_model
from lockstep.options.flags import MAIN_OPTIONS, add_flags, options_of
from lockstep.options.kinds import convert
from lockstep.protos.errors import ConfigError, InvalidRequestError
from lockstep.protos.reading.checks import check_text

if TYPE_CHECKING:
    from lockstep.cluster.batch.answers import Pace
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.source import Source
    from lockstep.cluster.batch.storage.destination import Destination
    from lockstep.cluster.batch.storage.state import Totals
    from lockstep.cluster.batch.storage.stores import Stores
    from lockstep.protos.text.requests import RequestService
    from lockstep.runtime.loop_thread import LoopThread

MAX_IN_FLIGHT = 65_536

_LAST_SAVE_S = 30
_SAMPLING_FLAGS = {
    "max_tokens": int,
    "min_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
}
_CONNECTION_FLAGS = ("api_key", "ssl_ca_certs", "priority")


class Work(Protocol):
    """A `BatchJob` or a `Verification`."""

    totals: "Totals"

    @property
    def pending(self) -> int: ...

    @property
    def settings(self) -> dict[str, Any]: ...

    def begin(self, model: dict[str, Any], /) -> None: ...

    async def run(
        self, service: "RequestService", pace: "Pace", report: Callable[["Totals"], object], /
    ) -> None: ...


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs: dict[str, Any] = {"required": True, "nargs": "+", "action": "extend", "metavar": "IN"}
    kinds = (
        "files, folders or globs of JSONL, JSON, CSV, Parquet or Arrow, here or at s3:// or gs://"
    )
    add("-i", "--input-file", **inputs, help=kinds)
    kinds = "a .jsonl, .csv or .parquet file, or a folder/ for shards"
    add("-o", "--output-file", metavar="OUT", help=kinds)
    add("--output-format", choices=("parquet", "jsonl", "csv"), help="of shards (default: parquet)")
    add("--shard-rows", type=int, metavar="N", help="(default: 100000)")
    add("--prompt-column", metavar="NAME", help="(default: prompt or messages)")
    add("--prompt-template", metavar="TEXT", help="a prompt in which {name} is a column's cell")
    add("--image-column", metavar="NAME", help="pictures, as bytes or paths; implies --chat")
    add("--encoding", metavar="NAME", help="of the input, if it is not UTF-8 or UTF-16")

    add = parser.add_argument_group("requests").add_argument
    add("--chat", action="store_true", help="send each prompt as a user's message")
    add("--system-prompt", metavar="TEXT", help="for each chat that has none; implies --chat")
    add("--schema", type=Path, metavar="FILE", help="a JSON schema, whose fields become columns")
    add("--embed", action="store_true", help="write each prompt's vector, and not a reply")
    for name, kind in _SAMPLING_FLAGS.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    others = "any other fields of an OpenAI request, for every row"
    add("--body", action="append", metavar="JSON", help=others)
    add("--max-in-flight", type=int, metavar="N", help="rows that are sent at once")
    add(
        "--outage-timeout-s",
        metavar="S",
        help="wait so long for a cluster or a store (default: 600)",
    )

    add = parser.add_argument_group("against a running cluster").add_argument
    add("--grpc", metavar="HOST:PORT", help="its gRPC door")
    add("--api-key", metavar="KEY", help="else LOCKSTEP_API_KEY")
    add("--ssl-ca-certs", metavar="FILE", help="who signed its certificate")
    add("--priority", type=int, metavar="N", help="lower goes first (default: 1000)")
    add_flags(parser, EngineArgs, MAIN_OPTIONS)


def use_the_system_allocator() -> None:
    """Arrow's own allocator makes a job that writes shards hold 15 to 20 MiB more.

    Arrow makes its choice as it is loaded, so call this before anything imports pyarrow.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def settings_of(given: argparse.Namespace) -> tuple[EngineArgs, "Recipe", "Pace"]:
    """Check the flags. The recipe is whole only once `open_source` has seen the rows."""
    options = options_of(given, EngineArgs)
    args = EngineArgs(**{"disable_log_stats": True, **options})
    recipe, pace = _recipe(given, args), _pace(given)
    if not given.dry_run:
        _check_target(given, options)
    return args, recipe, pace


def open_output(given: argparse.Namespace, stores: "Stores") -> "Destination":
    from lockstep.cluster.batch.storage.destination import destination

    return destination(given.output_file, given.output_format, given.shard_rows, stores)


def open_source(
    given: argparse.Namespace, recipe: "Recipe", output: "Destination | None", stores: "Stores"
) -> tuple["Source", "Recipe"]:
    """The checked input, and the recipe for its kind of rows."""
    from lockstep.cluster.batch.source import Source

    source = Source(given.input_file, recipe.wanted, given.encoding, output, stores)
    return source, recipe.for_requests() if source.is_openai else recipe


def run(job: Work, given: argparse.Namespace, args: EngineArgs, pace: "Pace") -> None:
    """Do the pending rows, on the cluster that the flags name or on a model of our own."""
    if given.grpc:
        _run_on_cluster(job, given, pace, picked_model(args))
    else:
        _run_here(job, args, pace, given.max_in_flight)


def _check_target(given: argparse.Namespace, options: dict[str, Any]) -> None:
    if not given.output_file:
        raise ConfigError("-o is required: a .jsonl, .csv or .parquet file, or a folder")
    if given.grpc:
        if stray := sorted(options.keys() - {"seed", "served_model_name"}):
            raise ConfigError(f"--{stray[0].replace('_', '-')} does not go with --grpc")
    elif not options.get("model"):
        raise ConfigError("give --model, or --grpc for a running cluster")
    elif stray := [name for name in _CONNECTION_FLAGS if getattr(given, name) is not None]:
        raise ConfigError(f"--{stray[0].replace('_', '-')} needs --grpc")


def _recipe(given: argparse.Namespace, args: EngineArgs) -> "Recipe":
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.schema import ReplySchema
    from lockstep.cluster.batch.template import PromptTemplate
    from lockstep.options.text_files import read_text
    from lockstep.protos.reading.bounded_json import JsonGauge

    names, template, schema = (*_SAMPLING_FLAGS, "stop"), given.prompt_template, given.schema
    flags = {name: value for name in names if (value := getattr(given, name)) is not None}
    if given.embed and flags:
        raise ConfigError(f"--{next(iter(flags)).replace('_', '-')} does not go with --embed")
    try:
        for name in ("system_prompt", "prompt_template", "image_column"):
            check_text("--" + name.replace("_", "-"), getattr(given, name) or "")
        body: dict[str, Any] = {}
        for text in given.body or ():
            body |= JsonGauge().load_object(check_text("--body", text or "{}"), "--body")
        return Recipe(
            prompt_column=given.prompt_column,
            chat=given.chat,
            system_prompt=given.system_prompt,
            defaults=body | flags,
            template=None if template is None else PromptTemplate(template),
            schema=schema and ReplySchema(read_text(schema, "--schema"), str(schema)),
            embed=given.embed,
            image_column=given.image_column,
            image_folder=Path(args.allowed_local_media_path or "").expanduser(),
        ).checked()
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None


def _pace(given: argparse.Namespace) -> "Pace":
    from lockstep.cluster.batch.answers import LOW_PRIORITY, Pace

    if given.max_in_flight is not None and not 1 <= given.max_in_flight <= MAX_IN_FLIGHT:
        raise ConfigError(f"--max-in-flight must be from 1 to {MAX_IN_FLIGHT}")
    if given.priority is not None and abs(given.priority) > 2**30:
        raise ConfigError(f"--priority must be from {-(2**30)} to {2**30}")
    pace = Pace(given.max_in_flight or Pace().max_in_flight)
    if given.outage_timeout_s is not None:
        patience_s = convert("outage_timeout_s", given.outage_timeout_s, Seconds)
        pace = dataclasses.replace(pace, outage_timeout_s=patience_s)
    if given.grpc:
        priority = LOW_PRIORITY if given.priority is None else given.priority
        pace = dataclasses.replace(pace, priority=priority)
    return pace


def _run_here(job: Work, args: EngineArgs, pace: "Pace", max_in_flight: int | None) -> None:
    from lockstep.cluster.batch.identity import loaded_identity, parsers_of
    from lockstep.options.configure import cluster_config
    from lockstep.runtime.service import Runtime, import_engine, is_embedded
    from lockstep.workers.loading.resolve import resolve_bundle

    for name, stored in parsers_of(job.settings).items():
        setattr(args, name, getattr(args, name) or stored)
    config = cluster_config(args, log_hints=False)
    bundle = resolve_bundle(config.model, meanwhile=import_engine if is_embedded(args) else None)
    job.begin(loaded_identity(bundle, config))
    if not job.pending:
        return
    with contextlib.closing(Runtime(args)) as runtime:
        pace = dataclasses.replace(pace, max_in_flight=max_in_flight or runtime.window)
        if is_embedded(args):
            pace = dataclasses.replace(pace, outage_timeout_s=0)  # nothing restarts this engine
        _run(job, runtime, runtime.service, pace)


def _run_on_cluster(job: Work, given: argparse.Namespace, pace: "Pace", model: str | None) -> None:
    from lockstep.client import AsyncClient
    from lockstep.cluster.batch.identity import served_identity
    from lockstep.runtime.loop_thread import LoopThread

    key = api_key_or_default(given.api_key)
    client = AsyncClient(given.grpc, key, ca_certs=given.ssl_ca_certs, model=model)
    loop = LoopThread(on_stop=client.close)
    try:
        job.begin(served_identity(loop.run(client.model_info())))
        if job.pending:
            _run(job, loop, client, pace)
    finally:
        loop.stop()


def _run(job: Work, loop: "LoopThread", service: "RequestService", pace: "Pace") -> None:
    from lockstep.cluster.router.collector import tune_collector

    ended, thresholds = threading.Event(), gc.get_threshold()
    with progress(job.totals, job.pending) as show:

        async def work() -> None:
            tune_collector()  # at Python's settings, it takes a third of the job's own time
            try:
                await job.run(service, pace, show)
            finally:
                gc.unfreeze()
                gc.set_threshold(*thresholds)
                ended.set()

        try:
            loop.run(work())
        except KeyboardInterrupt:
            ended.wait(_LAST_SAVE_S)  # the service must outlive the job's last save
            raise
