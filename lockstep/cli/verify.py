"""`lockstep verify`."""

import argparse
import contextlib
import itertools
from typing import TYPE_CHECKING, Any

from lockstep.cli import jobs
from lockstep.protos.errors import LockstepError

if TYPE_CHECKING:
    from lockstep.cluster.batch.verify.check import Verification


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="check a finished batch job's output",
        description="Answer a batch job's rows again, and name each row of its output that does "
        "not hold. It needs the job's state, or else its --seed and flags, and writes nothing.",
        usage="lockstep verify -i IN -o OUT (--model MODEL | --grpc HOST:PORT) [options]",
    )
    jobs.add_job_flags(parser)
    parser.set_defaults(run=verify, dry_run=False)


def verify(given: argparse.Namespace) -> None:
    from lockstep.cluster.batch.storage.stores import Stores
    from lockstep.cluster.batch.verify.check import Verdict, Verification
    from lockstep.cluster.batch.verify.saved import as_the_job_ran, state_beside

    jobs.use_the_system_allocator()
    args, recipe, pace = jobs.settings_of(given)
    stores = Stores(pace.outage_timeout_s)
    output = jobs.open_output(given, stores)
    others = {"seed": args.seed, **{name: getattr(given, name) for name in output.describe()}}
    with state_beside(output) as state:
        recipe, seed = as_the_job_ran(output, state, recipe, others)
        source, recipe = jobs.open_source(given, recipe, output, stores)
        with contextlib.closing(Verification(source, output, recipe, seed, state)) as check:
            jobs.run(check, given, args, pace)
            _print_findings(check)
    counts, rows = check.counts, source.num_rows
    rest = [f"{counts[v]} {v.value}" for v in Verdict if v is not Verdict.HOLDS and counts[v]]
    print(f"{output}: {', '.join([f'{counts[Verdict.HOLDS]} of {rows} rows hold', *rest])}")
    for note in check.notes:
        print(note)
    if counts.keys() - {Verdict.HOLDS, Verdict.UNCHECKED, Verdict.UNEXPLAINED}:
        raise LockstepError(f"{output} does not hold")
    if differing := counts[Verdict.UNEXPLAINED]:
        raise LockstepError(f"{differing} of {rows} rows differ from this model's replies")
    if counts[Verdict.UNCHECKED]:
        unchecked = f"{counts[Verdict.UNCHECKED]} of {rows} rows cannot be checked"
        raise LockstepError(f"no fault was found, but {unchecked}")


def _print_findings(check: "Verification") -> None:
    """Rows that follow each other and cannot be checked for one reason take a single line."""
    from lockstep.cluster.batch.verify.check import Verdict

    def alike(finding: Any) -> object:
        # The count of rows that hold tells whether any lie between two findings.
        return finding.verdict, finding.reason, check.counts[Verdict.HOLDS]

    for _, group in itertools.groupby(check.findings(), alike):
        first = last = next(group)
        print_each = first.verdict is not Verdict.UNCHECKED
        for last in itertools.chain([first], group):
            if print_each:
                print(f"{last.row}: {last.verdict.label}: {last.reason}")
        if not print_each:
            rows = first.row if last is first else f"{first.row} to {last.row}"
            print(f"{rows}: {first.verdict.label}: {first.reason}")
