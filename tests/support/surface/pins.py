"""Listings of the public surface, their pinned copies, and what counts as a break.

A listing maps each name to its traits. A name is a path of words, such as `lockstep.LLM generate
prompts`. Losing a name or a trait is a break, and gaining one is an addition. `required` goes the
other way: users' calls lack whatever becomes required. A range may give way to a wider one.
"""

import operator
import re
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parents[2] / "surface" / "pins"
RELEASED = FOLDER.with_name("released")  # the pins of the last release
REQUIRED = "required"

_HEADER = "# NAME :: TRAIT | TRAIT. scripts/pin-surface adds to this. See docs/compatibility.md.\n"
_IS_AS_WIDE = {
    **dict.fromkeys(("gt", "ge", "min_length"), operator.le),
    **dict.fromkeys(("lt", "le", "max_length"), operator.ge),
}


class Changes(NamedTuple):
    breaks: list[str]
    additions: list[str]


def compare(pinned, current):
    breaks, additions = [], []
    for name, traits in pinned.items():
        if name not in current:
            breaks.append(f"{name}: gone")
            continue
        for trait in traits:
            if trait == REQUIRED and trait not in current[name]:
                additions.append(f"{name}: no longer required")
            elif not any(_covers(each, trait) for each in current[name]):
                breaks.append(f"{name}: was {trait}, and is {' | '.join(current[name])}")
    for name, traits in current.items():
        new = [trait for trait in traits if trait not in pinned.get(name, ())]
        if REQUIRED in new and name.rpartition(" ")[0] in pinned:
            breaks.append(f"{name}: now required")
        elif new or name not in pinned:
            additions.append(f"{name}: new {' | '.join(new)}".rstrip())
    return Changes(breaks, additions)


def _covers(new, old):
    """Whether a trait is the old one, or the same type with limits that admit all that it did."""
    (kind, limits), (old_kind, old_limits) = _range(new), _range(old)
    return kind == old_kind and all(
        bound in old_limits and _IS_AS_WIDE[bound](limit, old_limits[bound])
        for bound, limit in limits.items()
    )


def _range(trait):
    """`int(ge=0, le=9)` as its type and its limits. Any other trait is a type with none."""
    limit = rf"({'|'.join(_IS_AS_WIDE)})=([-+.\de]+)"
    if not re.fullmatch(rf"\w+\({limit}(, {limit})*\)", trait):
        return trait, {}
    return trait.partition("(")[0], {name: float(x) for name, x in re.findall(limit, trait)}


def read(part, folder=FOLDER):
    lines = (folder / f"{part}.txt").read_text().splitlines()
    pairs = (line.partition(" :: ") for line in lines if line and not line.startswith("#"))
    return {name: traits.split(" | ") if traits else [] for name, _, traits in pairs}


def record(part, current, folder=FOLDER):
    """Pin the additions. While there is a break, nothing is written."""
    path = folder / f"{part}.txt"
    changes = compare(read(part, folder) if path.exists() else {}, current)
    if changes.additions and not changes.breaks:
        lines = (
            f"{name} :: {' | '.join(traits)}\n" if traits else f"{name}\n"
            for name, traits in sorted(current.items(), key=lambda item: item[0].split())
        )
        path.write_text(_HEADER + "".join(lines))
    return changes


def check(part, current):
    """Fail on a break, and on an addition that is not pinned yet and so is not guarded."""
    breaks, additions = compare(read(part), current)
    assert not breaks, "These changes would break users:\n" + "\n".join(breaks)
    advice = f"Hide these, or make them public for good with `scripts/pin-surface {part}`:\n"
    assert not additions, advice + "\n".join(additions)
