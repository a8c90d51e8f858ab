"""The commands and their flags, the keys of a config file, and the environment."""

import argparse
import dataclasses
import re
from pathlib import Path

from lockstep.cli import main
from lockstep.cluster.requests.prompts import options
from lockstep.options import configure, vllm_args
from lockstep.options.args import EngineArgs, ServerArgs
from lockstep.options.kinds import option_types, takes
from tests.support.surface.pins import REQUIRED
from tests.support.surface.traits import alternatives, struct_fields

ROOT = Path(__file__).parents[3]
SOURCES = [ROOT / name for name in ("lockstep", "cluster", "kernels", "protos", "workers")]

_VALUES = {0: ["no value"], None: ["a value"], "?": ["no value", "a value"]}
_VARIABLE = re.compile(r'(?:environ\.get\(|environ\[|VARIABLE = )"(LOCKSTEP_\w+|RAY_ADDRESS)"')


def commands():
    return _parser("lockstep", main.build_parser(), {})


def _parser(path, parser, found):
    found[path] = []
    shared = {*option_types(ServerArgs), *vllm_args.NAMES}
    engine = [g for g in parser._action_groups if any(a.dest == "model" for a in g._group_actions)]
    place = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                _parser(f"{path} {name}", command, found)
            continue
        traits = [*_VALUES.get(action.nargs, ["a value", "several values"])]
        traits += [REQUIRED] * action.required
        traits += ["repeatable"] * isinstance(action, argparse._AppendAction)
        traits += [repr(choice) for choice in action.choices or ()]
        if action.default not in (None, False, argparse.SUPPRESS):
            traits.append(f"default {action.default!r}")
        if not action.option_strings:
            found[f"{path} argument{(place := place + 1)}"] = traits
        for flag in action.option_strings:
            if engine and action in engine[0]._group_actions and action.dest in shared:
                # Five commands take these, so each is listed once.
                entry = found.setdefault(f"option {flag}", [*traits, f"sets {action.dest}"])
                entry.append(f"in {path.split()[-1]}")
            else:
                found[f"{path} {flag}"] = traits
    return found


def config():
    found = {"key": []}
    for field in dataclasses.fields(ServerArgs):
        kinds = alternatives(option_types(ServerArgs)[field.name])
        kinds += ["{}"] * takes(option_types(ServerArgs)[field.name], dict)
        in_python = ["in LLM"] * (field.name in option_types(EngineArgs))
        found[f"key {field.name}"] = [f"default {field.default!r}", *kinds, *in_python]
    found["key tool_call_parser"] += map(repr, options.TOOL_CALL_PARSERS)
    found["key reasoning_parser"] += map(repr, options.REASONING_PARSERS)
    found |= struct_fields("key speculative_config", configure._Speculation)
    for name in vllm_args.NAMES:
        accepted, _ = vllm_args.FIXED.get(name, ((), ""))
        found.setdefault(f"key {name}", []).extend(map(repr, accepted))
    return found


def environment():
    # `rglob` does not enter the links to the other folders.
    texts = (path.read_text() for folder in SOURCES for path in folder.rglob("*.py"))
    return {name: [] for text in texts for name in _VARIABLE.findall(text)}
