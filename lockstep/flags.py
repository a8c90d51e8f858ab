"""Options as command-line flags, and as the keys of a `--config` file."""

import argparse
import dataclasses
import json
import re
import typing
from pathlib import Path
from typing import Any

from lockstep import vllm_args
from lockstep.args import EngineArgs, choices, option_types
from lockstep.protos.errors import ConfigError
from lockstep.text_files import read_text


def add_flags(parser: argparse.ArgumentParser, cls: type[EngineArgs]) -> None:
    """Add `--config` and a flag per option. A flag that is not given sets nothing."""
    group = _add_options(parser, cls)
    group.add_argument("--config", metavar="FILE", help="a YAML file of options; flags override it")


def add_script_flags(parser: argparse.ArgumentParser, cls: type[EngineArgs]) -> None:
    """As vLLM does for a user's script: every option has a value, and `--config` is left free."""
    defaults = {f.name: parser.get_default(f.name) or f.default for f in dataclasses.fields(cls)}
    _add_options(parser, cls)
    parser.set_defaults(**defaults)


def _add_options(parser: argparse.ArgumentParser, cls: type[EngineArgs]) -> Any:
    group = parser.add_argument_group("options of the engine", argument_default=argparse.SUPPRESS)
    for field in dataclasses.fields(cls):
        kind = option_types(cls)[field.name]
        origins = [typing.get_origin(part) for part in typing.get_args(kind)]
        text = field.metadata["help"]
        if field.default not in (None, "", False):
            text += f" (default: {field.default})"
        how: dict[str, Any] = {
            "metavar": "|".join(choices(kind)) or field.name.split("_")[-1].upper()
        }
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif dict in origins:
            how = {"type": _json, "metavar": "JSON"}
        elif list in origins:
            how |= {"nargs": "+", "action": _Strings}
        older = [_flag(old) for old, new in vllm_args.RENAMED.items() if new == field.name]
        group.add_argument(_flag(field.name), *field.metadata["flags"], *older, help=text, **how)
    for name in (name for name in vllm_args.NAMES if name not in vllm_args.RENAMED):
        group.add_argument(_flag(name), nargs="?", const=True, type=_scalar, help=argparse.SUPPRESS)
        if name.startswith("enable_"):
            group.add_argument(
                _flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS
            )
    return group


def options_of(namespace: argparse.Namespace, cls: type[EngineArgs]) -> dict[str, Any]:
    """The options that the flags and their config file set."""
    options = read_config(Path(namespace.config), cls) if "config" in namespace else {}
    return options | flags_of(namespace, cls)


def flags_of(namespace: argparse.Namespace, cls: type[EngineArgs]) -> dict[str, Any]:
    """The options that the flags alone set."""
    names = {*option_types(cls), *vllm_args.NAMES}
    return {k: v for k, v in vars(namespace).items() if k in names and v is not None}


def read_config(path: Path, cls: type[EngineArgs]) -> dict[str, Any]:
    """The options in a YAML file, whose keys take dashes or underscores."""
    import yaml

    text = read_text(path, "config")
    loader = yaml.SafeLoader(text)
    options: dict[str, Any] = {}
    try:
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path}: expected lines of `option: value`")
        for key, node in root.value if root else ():
            name = str(key.value).strip().lstrip("-").replace("-", "_")
            name = vllm_args.RENAMED.get(name, name)
            where = f"{path}, line {key.start_mark.line + 1}"
            if name in options:
                raise ConfigError(f"{where}: {name} is set twice")
            value = loader.construct_object(node, deep=True)
            kind = option_types(cls).get(name)
            if isinstance(node, yaml.ScalarNode) and value is not None and kind is not None:
                value = _from_yaml(value, node.value, kind)
            try:
                cls(**{name: value})
            except ConfigError as error:
                raise ConfigError(f"{where}: {error}") from None
            options[name] = value
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {error.problem}{_odd_space(text)}") from None
    except (yaml.YAMLError, RecursionError, argparse.ArgumentTypeError) as error:
        raise ConfigError(f"{path}: {error}") from None
    return options


def _odd_space(text: str) -> str:
    """Text pasted from a web page has spaces that YAML takes for letters, and nobody can see."""
    found = re.search(r"^[^#\n]*?[^\S \t\n]", text, re.MULTILINE)
    if found is None:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f"; line {line} has the special space U+{ord(found[0][-1]):04X}: type a plain one"


def _from_yaml(value: object, text: str, kind: Any) -> object:
    """Only a switch takes YAML's guess at a type, which reads `1.10` as 1.1 and `010` as 8."""
    if kind is bool:
        return value
    if any(typing.get_origin(part) is dict for part in typing.get_args(kind)):
        return _json(text)
    return text


class _Strings(argparse.Action):
    """Several words, or one JSON list as vLLM takes."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        listed = _scalar(values[0]) if len(values) == 1 else None
        setattr(namespace, self.dest, listed if isinstance(listed, list) else values)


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
        return {"True": True, "False": False}.get(text, text)
