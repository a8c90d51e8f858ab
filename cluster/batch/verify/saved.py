"""What a job's state says of how to ask its rows again."""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.outputs import output_class
from lockstep.cluster.batch.records import OUTPUT_VERSION
from lockstep.cluster.batch.state import State, state_path
from lockstep.protos.errors import ConfigError


@contextlib.contextmanager
def state_beside(output: Path) -> Iterator[State | None]:
    """The job's state, opened only to read, if it is still there."""
    output_class(output)  # which refuses an unknown suffix
    if not output.is_file():
        raise ConfigError(f"{output} is not a file; -o names the output of a finished job")
    if not (path := state_path(output)).exists():
        yield None
        return
    try:
        state = State(path, read_only=True)
    except sqlite3.Error as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    with contextlib.closing(state):
        yield state if state.get("settings") else None


def as_the_job_ran(
    output: Path, state: State | None, recipe: Recipe, seed: int | None
) -> tuple[Recipe, int]:
    """The job's recipe and seed. Flags that its state has may be left out, but must not differ."""
    if state is None:
        if seed is None:
            raise ConfigError(
                f"the job's seed is unknown: there is no {state_path(output)}. Put the job's state "
                "there, or give the --seed that its summary printed, with its other flags"
            )
        return recipe, seed
    saved = state.get("settings")
    if saved.get("output_version", 1) > OUTPUT_VERSION:
        raise ConfigError(f"{output} has format {saved['output_version']}; upgrade Lockstep")
    given = {**recipe.describe(), "chat": recipe.chat or None, "seed": seed}
    pairs = [(name, saved[name], value) for name, value in given.items() if name != "parameters"]
    pairs += [(name, saved["parameters"].get(name), v) for name, v in recipe.defaults.items()]
    for name, before, now in pairs:
        if now is not None and now != before:
            raise ConfigError(
                f"the job ran with {name}={before!r:.200}, not {now!r:.200}. Leave the flag out, "
                f"and it is read from {state.path}"
            )
    own = {name: saved[name] for name in ("prompt_column", "chat", "system_prompt")}
    return replace(recipe, **own, defaults=saved["parameters"]), saved["seed"]
