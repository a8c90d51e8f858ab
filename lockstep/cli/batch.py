"""`lockstep batch`."""

import argparse
import contextlib
import logging
import sys
from typing import TYPE_CHECKING, Any

from lockstep.cli import jobs
from lockstep.protos.errors import InvalidRequestError, LockstepError

if TYPE_CHECKING:
    from lockstep.cluster.batch.bodies import Recipe
    from lockstep.cluster.batch.job import BatchJob
    from lockstep.cluster.batch.source import Source

logger = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer every row of a file or a folder",
        description="Answer every row of the input. Run the same command again to resume.",
        usage="lockstep batch -i IN -o OUT (--model MODEL | --grpc HOST:PORT) [options]",
    )
    jobs.add_job_flags(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="print each row as it is read, and load no model"
    )
    again = "run the output's error rows again, perhaps with a higher --max-tokens"
    parser.add_argument("--retry-errors", action="store_true", help=again)
    parser.set_defaults(run=batch)


def batch(given: argparse.Namespace) -> None:
    from lockstep.cluster.batch.job import BatchJob
    from lockstep.cluster.batch.storage.stores import Stores

    jobs.use_the_system_allocator()
    args, recipe, pace = jobs.settings_of(given)
    stores = Stores(pace.outage_timeout_s)
    output = jobs.open_output(given, stores) if given.output_file else None
    source, recipe = jobs.open_source(given, recipe, output, stores)
    if given.dry_run or output is None:
        _show(source, recipe)
        return
    job = BatchJob(source, output, recipe, args.seed, retry_errors=given.retry_errors)
    with contextlib.closing(job):
        try:
            jobs.run(job, given, args, pace)
            job.finish()
        except BaseException:
            if job.totals.rows:
                saved = f"{job.totals.rows} of {source.num_rows} rows are saved"
                logger.info("%s; run the same command to resume", saved)
            raise
    print(_summary(job, str(output), source.skipped_lines, has_schema=recipe.schema is not None))
    if job.totals.errors == job.totals.rows:
        raise LockstepError(f"every row failed; {output} gives each one's error")


def _summary(job: "BatchJob", output: str, skipped_lines: int, *, has_schema: bool) -> str:
    now, before = job.totals, job.resumed
    lines = [f"{output}: {now.rows} rows, {now.errors} errors, {now.empty} empty replies"]
    lines[0] += f", {now.cut_short} cut short"
    if job.unchecked_rows:
        lines[0] += f" (not counting {job.unchecked_rows} rows that an earlier release saved)"
    if now.cut_short:
        lines.append('Rows that met --max-tokens or the context have the finish_reason "length"')
    if now.cut_short and has_schema:
        lines[-1] += ", and are errors. --retry-errors with a higher --max-tokens runs them again"
    if skipped_lines:
        kinds = "titles, repeated headers or comments"
        lines.append(f"{skipped_lines} lines of the input were skipped as {kinds}")
    if job.retried:
        lines.append(f"{job.retried} error rows were tried again")
    if before.rows:
        lines.append(f"{before.rows} rows were saved by an earlier run")
    if now.rows > before.rows:
        prompt = (now.prompt_tokens - before.prompt_tokens) / job.elapsed_s
        generated = (now.completion_tokens - before.completion_tokens) / job.elapsed_s
        lines.append(
            f"{now.rows - before.rows} rows in {job.elapsed_s:.2f} s: "
            f"{prompt:.1f} prompt tokens/s, {generated:.1f} generated tokens/s"
        )
    made_under = ", ".join(each or "none on record" for each in job.fingerprints)
    lines.append(f"Seed {job.seed}, fingerprint {made_under}")
    return "\n".join(lines)


def _show(source: "Source", recipe: "Recipe") -> None:
    """Print a line of JSON for each row, after every check that needs no model."""
    from lockstep.cluster.apis.formats import ApiFormat
    from lockstep.cluster.batch.bodies import parse_body
    from lockstep.cluster.batch.readers.rows import custom_id, to_json

    errors = 0
    for row in source.rows:
        shown: dict[str, Any] = {"custom_id": custom_id(row.values)}
        try:
            # Each parse raises if the API would refuse the body.
            if isinstance(api := recipe.api(row, own := recipe.own_fields(row)), ApiFormat):
                parse_body(api, body := recipe.with_defaults(own), {})
            else:
                api.parse(body := recipe.pooling_body(own))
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
