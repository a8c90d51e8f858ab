"""`lockstep batch`."""

import argparse
import contextlib
import dataclasses
import logging
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.options.args import EngineArgs, Seconds, api_key_or_default
from lockstep.options.flags import MAIN_OPTIONS, add_flags, options_of
from lockstep.options.kinds import convert
from lockstep.protos.checks import check_text
from lockstep.protos.errors import ConfigError, InvalidRequestError, LockstepError

if TYPE_CHECKING:
    from lockstep.cluster.batch.answers import Pace
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.job import BatchJob
    from lockstep.cluster.batch.source import Source
    from lockstep.protos.requests import RequestService
    from lockstep.runtime.loop_thread import LoopThread

logger = logging.getLogger(__name__)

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


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer every row of a file",
        description="Answer every row of a file. Run the same command again to resume.",
        usage="lockstep batch -i IN -o OUT (--model MODEL | --grpc HOST:PORT) [options]",
    )
    add = parser.add_argument
    inputs = {"type": Path, "required": True, "nargs": "+", "action": "extend", "metavar": "IN"}
    add("-i", "--input-file", **inputs, help="JSONL, CSV or Parquet; several are read in turn")
    add("-o", "--output-file", type=Path, metavar="OUT", help="a .jsonl, .csv or .parquet file")
    add("--prompt-column", metavar="NAME", help="(default: prompt or messages)")
    add("--encoding", metavar="NAME", help="of the input, if it is not UTF-8 or UTF-16")
    add("--dry-run", action="store_true", help="print each row as it is read, and load no model")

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
    parser.set_defaults(run=batch)


def batch(given: argparse.Namespace) -> None:
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.job import BatchJob
    from lockstep.cluster.batch.source import Source

    options = options_of(given, EngineArgs)
    args = EngineArgs(**{"disable_log_stats": True, **options})
    defaults, pace = _defaults(given), _pace(given)
    if not given.dry_run:
        _check_target(given, options)
    output = given.output_file and given.output_file.expanduser()
    paths = [path.expanduser() for path in given.input_file]
    source = Source(paths, given.prompt_column, given.encoding, output)
    if source.is_openai and given.chat:
        raise ConfigError("--chat is for plain rows; in OpenAI's requests, `url` decides")
    recipe = Recipe(
        source.is_openai, given.prompt_column, given.chat, given.system_prompt, defaults
    )
    if given.dry_run:
        _show(source, recipe)
        return
    with contextlib.closing(BatchJob(source, output, recipe, args.seed)) as job:
        try:
            if given.grpc:
                _run_on_cluster(job, given, pace)
            else:
                _run_here(job, args, pace, given.max_in_flight)
            job.finish()
        except BaseException:
            if job.totals.rows:
                saved = f"{job.totals.rows} of {source.num_rows} rows are saved"
                logger.info("%s; run the same command to resume", saved)
            raise
    print(_summary(job, output))
    if job.totals.errors == job.totals.rows:
        raise LockstepError(f"every row failed; {output} gives each one's error")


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


def _run_here(job: "BatchJob", args: EngineArgs, pace: "Pace", max_in_flight: int | None) -> None:
    from lockstep.cluster.batch.identity import loaded_identity
    from lockstep.options.configure import cluster_config
    from lockstep.runtime.service import Runtime, import_engine, is_embedded
    from lockstep.workers.loading.resolve import resolve_bundle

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


def _run_on_cluster(job: "BatchJob", given: argparse.Namespace, pace: "Pace") -> None:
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


def _run(job: "BatchJob", loop: "LoopThread", service: "RequestService", pace: "Pace") -> None:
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


def _summary(job: "BatchJob", output: Path) -> str:
    now, before = job.totals, job.resumed
    lines = [f"{output}: {now.rows} rows, {now.errors} errors, {now.empty} empty replies"]
    lines[0] += f", {now.cut_short} cut short"
    if job.unchecked_rows:
        lines[0] += f" (not counting {job.unchecked_rows} rows that an earlier release saved)"
    if now.cut_short:
        lines.append('Rows that met --max-tokens or the context have the finish_reason "length"')
    if before.rows:
        lines.append(f"{before.rows} rows were saved by an earlier run")
    if now.rows > before.rows:
        prompt = (now.prompt_tokens - before.prompt_tokens) / job.elapsed_s
        generated = (now.completion_tokens - before.completion_tokens) / job.elapsed_s
        lines.append(
            f"{now.rows - before.rows} rows in {job.elapsed_s:.2f} s: "
            f"{prompt:.1f} prompt tokens/s, {generated:.1f} generated tokens/s"
        )
    return "\n".join(lines)


def _show(source: "Source", recipe: "Recipe") -> None:
    """Print a line of JSON for each row, after every check that needs no model."""
    from lockstep.cluster.batch.bodies import parse_body
    from lockstep.cluster.batch.readers.rows import custom_id, to_json

    errors = 0
    for row in source.rows:
        shown: dict[str, Any] = {"custom_id": custom_id(row.values)}
        try:
            body = recipe.with_defaults(recipe.own_fields(row))
            parse_body(body, {})  # raises if the API would refuse the body
            shown["body"] = body
        except InvalidRequestError as error:
            shown["error"] = f"{source.place(row)}: {error}"
            errors += 1
        if not source.is_openai:
            shown["columns"] = row.values
        sys.stdout.buffer.write(to_json(shown) + b"\n")  # JSON is UTF-8 in any locale
    if errors:
        raise LockstepError(f"{errors} of {source.num_rows} rows would fail")
    formats = dict.fromkeys(reader.format for reader in source.readers)
    logger.info("Read %d rows of %s", source.num_rows, " and ".join(formats))
