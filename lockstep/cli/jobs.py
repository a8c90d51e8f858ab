"""What `lockstep batch` and `lockstep verify` share: their flags, and a model to run rows on."""

import argparse
import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lockstep.options.args import EngineArgs, Seconds, api_key_or_default
from lockstep.options.flags import MAIN_OPTIONS, add_flags, options_of
from lockstep.options.kinds import convert
from lockstep.protos.checks import check_text
from lockstep.protos.errors import ConfigError, InvalidRequestError

if TYPE_CHECKING:
    from lockstep.cluster.batch.answers import Pace
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.source import Source
    from lockstep.cluster.batch.state import Totals
    from lockstep.protos.requests import RequestService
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
    inputs: dict[str, Any] = {
        "type": Path,
        "required": True,
        "nargs": "+",
        "action": "extend",
        "metavar": "IN",
    }
    add("-i", "--input-file", **inputs, help="JSONL, CSV or Parquet; several are read in turn")
    add("-o", "--output-file", type=Path, metavar="OUT", help="a .jsonl, .csv or .parquet file")
    add("--prompt-column", metavar="NAME", help="(default: prompt or messages)")
    add("--encoding", metavar="NAME", help="of the input, if it is not UTF-8 or UTF-16")

    add = parser.add_argument_group("requests").add_argument
    add("--chat", action="store_true", help="send each prompt as a user's message")
    add("--system-prompt", metavar="TEXT", help="for each chat that has none; implies --chat")
    for name, kind in _SAMPLING_FLAGS.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    others = "any other fields of an OpenAI request, for every row"
    add("--body", action="append", metavar="JSON", help=others)
    add("--max-in-flight", type=int, metavar="N", help="rows that are sent at once")
    add("--outage-timeout-s", metavar="S", help="wait this long for a cluster (default: 600)")

    add = parser.add_argument_group("against a running cluster").add_argument
    add("--grpc", metavar="HOST:PORT", help="its gRPC door")
    add("--api-key", metavar="KEY", help="else LOCKSTEP_API_KEY")
    add("--ssl-ca-certs", metavar="FILE", help="who signed its certificate")
    add("--priority", type=int, metavar="N", help="lower goes first (default: 1000)")
    add_flags(parser, EngineArgs, MAIN_OPTIONS)


def settings_of(given: argparse.Namespace) -> tuple[EngineArgs, "Recipe", "Pace"]:
    """Check the flags. The recipe is whole only once `open_source` has seen the rows."""
    from lockstep.cluster.batch.bodies import Recipe

    options = options_of(given, EngineArgs)
    args = EngineArgs(**{"disable_log_stats": True, **options})
    defaults, pace = _defaults(given), _pace(given)
    if not given.dry_run:
        _check_target(given, options)
    return args, Recipe(False, given.prompt_column, given.chat, given.system_prompt, defaults), pace


def open_source(given: argparse.Namespace, recipe: "Recipe") -> tuple["Source", "Recipe"]:
    """The checked input, and the recipe for its kind of rows."""
    from lockstep.cluster.batch.source import Source

    output = given.output_file and given.output_file.expanduser()
    paths = [path.expanduser() for path in given.input_file]
    source = Source(paths, recipe.prompt_column, given.encoding, output)
    if source.is_openai and recipe.chat:
        raise ConfigError("--chat is for plain rows; in OpenAI's requests, `url` decides")
    return source, dataclasses.replace(recipe, is_openai=source.is_openai)


def run(job: Work, given: argparse.Namespace, args: EngineArgs, pace: "Pace") -> None:
    """Do the pending rows, on the cluster that the flags name or on a model of our own."""
    if given.grpc:
        _run_on_cluster(job, given, pace)
    else:
        _run_here(job, args, pace, given.max_in_flight)


def _check_target(given: argparse.Namespace, options: dict[str, Any]) -> None:
    if given.output_file is None:
        raise ConfigError("-o is required: a .jsonl, .csv or .parquet file")
    if given.grpc:
        if stray := sorted(options.keys() - {"seed"}):
            raise ConfigError(f"--{stray[0].replace('_', '-')} does not go with --grpc")
    elif not options.get("model"):
        raise ConfigError("give --model, or --grpc for a running cluster")
    elif stray := [name for name in _CONNECTION_FLAGS if getattr(given, name) is not None]:
        raise ConfigError(f"--{stray[0].replace('_', '-')} needs --grpc")


def _defaults(given: argparse.Namespace) -> dict[str, Any]:
    from lockstep.cluster.batch.bodies import check_defaults
    from lockstep.protos.bounded_json import JsonGauge

    names = (*_SAMPLING_FLAGS, "stop")
    flags = {name: value for name in names if (value := getattr(given, name)) is not None}
    try:
        check_text("--system-prompt", given.system_prompt or "")
        body: dict[str, Any] = {}
        for text in given.body or ():
            body |= JsonGauge().load_object(check_text("--body", text or "{}"), "--body")
        return check_defaults(body | flags)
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


def _run_on_cluster(job: Work, given: argparse.Namespace, pace: "Pace") -> None:
    from lockstep.client import AsyncClient
    from lockstep.cluster.batch.identity import served_identity
    from lockstep.runtime.loop_thread import LoopThread

    key = api_key_or_default(given.api_key)
    client = AsyncClient(given.grpc, key, ca_certs=given.ssl_ca_certs)
    loop = LoopThread(on_stop=client.close)
    try:
        job.begin(served_identity(loop.run(client.model_info())))
        if job.pending:
            _run(job, loop, client, pace)
    finally:
        loop.stop()


def _run(job: Work, loop: "LoopThread", service: "RequestService", pace: "Pace") -> None:
    from tqdm import tqdm

    done, ended = job.totals.rows, threading.Event()
    interval_s = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every redraw
    with tqdm(
        total=done + job.pending, initial=done, unit="row", mininterval=interval_s, miniters=1
    ) as bar:

        def show(totals: Any) -> None:
            bar.set_postfix_str(f"{totals.errors} errors", refresh=False)
            bar.update(totals.rows - bar.n)

        async def work() -> None:
            try:
                await job.run(service, pace, show)
            finally:
                ended.set()

        try:
            loop.run(work())
        except KeyboardInterrupt:
            ended.wait(_LAST_SAVE_S)  # the service must outlive the job's last save
            raise
