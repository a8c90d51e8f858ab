"""What a job's state says of how to ask its rows again."""

import contextlib
import sqlite3
from collections.abc import Iterator

from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.storage.destination import Destination, JobState
from lockstep.cluster.batch.writers.records import OUTPUT_VERSION
from lockstep.protos.errors import ConfigError


@contextlib.contextmanager
def state_beside(output: Destination) -> Iterator[JobState | None]:
    """The job's state, opened only to read, if it is still there."""
    kind = "folder" if output.is_folder else "file"
    try:
        if (status := output.location.status()) is None or status.kind != kind:
            raise ConfigError(f"{output} is not a {kind}; -o names the output of a finished job")
        state = output.state.status() and output.open_state(read_only=True)
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"cannot read {output.state}: {error}") from None
    if not state:
        yield None
        return
    with contextlib.closing(state):
        yield state if state.get("settings") else None


def as_the_job_ran(
    output: Destination, state: JobState | None, recipe: Recipe, others: dict[str, object]
) -> tuple[Recipe, int]:
    """The job's recipe and seed. Flags that its state has may be left out, but must not differ.

    `others` are the values of the flags that are no part of a recipe, the seed's among them.
    """
    if state is None:
        if not isinstance(seed := others["seed"], int):
            raise ConfigError(
                f"the job's seed is unknown: there is no {output.state}. Put the job's state "
                "there, or give the --seed that its summary printed, with its other flags"
            )
        return recipe, seed
    saved = state.get("settings")
    if saved.get("output_version", 1) > OUTPUT_VERSION:
        raise ConfigError(f"{output} has format {saved['output_version']}; upgrade Lockstep")
    switches = {"chat": recipe.chat or None, "embed": recipe.embed or None}
    given = {**recipe.describe(), **switches, **others, "parameters": None}
    pairs = [(name, saved.get(name), value) for name, value in given.items()]
    pairs += [(name, saved["parameters"].get(name), v) for name, v in recipe.defaults.items()]
    for name, before, now in pairs:
        if now is not None and now != before:
            raise ConfigError(
                f"the job ran with {name}={before!r:.200}, not {now!r:.200}. Leave the flag out, "
                f"and it is read from {state.path}"
            )
    return recipe.as_described(saved), saved["seed"]
