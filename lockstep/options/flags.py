"""Options as command-line flags. `cls` is `EngineArgs` or a subclass, which imports this."""

import argparse
import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lockstep.options import vllm_args
from lockstep.options.kinds import choices, option_types, takes

MAIN_OPTIONS = ("model", "tensor_parallel_size", "replicas", "quantization", "seed")


def add_flags(
    parser: argparse.ArgumentParser, cls: type[Any], shown: Collection[str] | None = None
) -> None:
    """Add `--config` and a flag per option. A flag that is not given sets nothing.

    With `shown`, the help lists only those options, so that a command's own stay on the screen.
    """
    group = _add_options(parser, cls, shown)
    if shown is not None:
        group.description = "With --model, also the others in `lockstep serve --help`"
        group.description += "." if "host" in option_types(cls) else ", up to --host."
    group.add_argument("--config", metavar="FILE", help="a YAML file of options; flags override it")


def add_script_flags(parser: argparse.ArgumentParser, cls: type[Any]) -> None:
    """As vLLM does for a user's script: every option has a value, and `--config` is left free."""
    defaults = {
        field.name: field.default if (own := parser.get_default(field.name)) is None else own
        for field in dataclasses.fields(cls)
    }
    _add_options(parser, cls)
    parser.set_defaults(**defaults)


def _add_options(
    parser: argparse.ArgumentParser, cls: type[Any], shown: Collection[str] | None = None
) -> Any:
    group = parser.add_argument_group("options of the engine", argument_default=argparse.SUPPRESS)
    for field in dataclasses.fields(cls):
        kind = option_types(cls)[field.name]
        text = field.metadata["help"]
        if field.default not in (None, "", False):
            text += f" (default: {field.default})"
        if shown is not None and field.name not in shown:
            text = argparse.SUPPRESS
        how: dict[str, Any] = {
            "metavar": "|".join(choices(kind)) or field.name.split("_")[-1].upper()
        }
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif takes(kind, dict):
            how = {"type": _json, "metavar": "JSON", "action": _Keys}
        elif takes(kind, list):
            how |= {"nargs": "+", "action": _Strings}
        older = [_flag(old) for old, new in vllm_args.RENAMED.items() if new == field.name]
        group.add_argument(_flag(field.name), *field.metadata["flags"], *older, help=text, **how)
    added = {*option_types(cls), *vllm_args.RENAMED}
    for name in (name for name in vllm_args.NAMES if name not in added):
        is_switch = name in vllm_args.SWITCHES
        how = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": _scalar}
        how |= {"action": _Keys} if name.endswith("_config") else {}
        group.add_argument(_flag(name), help=argparse.SUPPRESS, **how)
    return group


def options_of(namespace: argparse.Namespace, cls: type[Any]) -> dict[str, Any]:
    """The options that the flags and their config file set."""
    if "config" not in namespace:
        return flags_of(namespace, cls)
    from lockstep.options.config_file import read_config  # imports YAML

    return read_config(Path(namespace.config), cls) | flags_of(namespace, cls)


def flags_of(namespace: argparse.Namespace, cls: type[Any]) -> dict[str, Any]:
    """The options that the flags alone set."""
    names = {*option_types(cls), *vllm_args.NAMES}
    return {k: v for k, v in vars(namespace).items() if k in names and v is not None}


def takes_keys(action: argparse.Action | None) -> bool:
    """Whether this is the flag of an option that is a JSON object."""
    return isinstance(action, _Keys)


def nested_json(keys: str, text: str) -> str:
    """The value of `--option` that vLLM's `--option.KEY.KEY TEXT` stands for."""
    value = _scalar(text)
    for key in reversed(keys.split(".")):
        value = {key: value}
    return json.dumps(value)


class _Keys(argparse.Action):
    """A JSON object. A repeated flag adds its keys to those before."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        before = getattr(namespace, self.dest, self.default)
        setattr(namespace, self.dest, values if before is self.default else _over(before, values))


def _over(old: object, new: object) -> object:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _over(old.get(key), value) for key, value in new.items()}


class _Strings(argparse.Action):
    """Several words, or one JSON list as vLLM takes. A repeated flag adds to those before."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        listed = _scalar(values[0]) if len(values) == 1 else None
        before = getattr(namespace, self.dest, self.default)
        kept = before if before is not self.default and isinstance(before, list) else []
        setattr(namespace, self.dest, kept + (listed if isinstance(listed, list) else values))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None


def _scalar(text: str) -> object:
    try:
        return _json(text)
    except argparse.ArgumentTypeError:
        return text
