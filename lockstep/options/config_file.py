"""The YAML file that `--config` names."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from lockstep.options import vllm_args
from lockstep.options.cluster_wide import refuse_cluster_wide
from lockstep.options.kinds import option_types, takes
from lockstep.options.text_files import read_text
from lockstep.protos.errors import ConfigError

VERSION = 1
MAX_VALUES = 100_000
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Bounds the document, in which a few lines of aliases can stand for billions of values."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._depth = 0
        self._sizes: dict[int, int] = {}  # of each finished node, with its aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, before = self.get_mark(), self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _error_at(mark, f"values are nested over {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values = before + self._sizes.setdefault(id(node), self._values - before + 1)
        if self._values > MAX_VALUES:
            raise _error_at(mark, f"the file holds over {MAX_VALUES} values")
        return node


# YAML 1.1 reads 1e6, which is how a rope_theta is written, as text. No option is a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.yaml_constructors = _Loader.yaml_constructors | {
    "tag:yaml.org,2002:timestamp": _Loader.construct_yaml_str
}


def read_config(path: Path, cls: type[Any]) -> dict[str, Any]:
    """The options in a file, whose keys take dashes or underscores."""
    root = parse_yaml(path, "config")
    if root is None or _is_null(root):
        return {}
    entries = _entries(path, root, str(path))
    if "version" in entries:  # first, since a later format has keys that this one lacks
        _check_version(*entries.pop("version"))
    listed = entries.pop("models", None) if "models" in option_types(cls) else None
    options = _options(entries, cls, lambda option: cls(**option))
    if listed is not None and not _is_null(listed[1]):
        options["models"] = _models(path, *listed, cls)
    return options


def _models(path: Path, where: str, node: yaml.Node, cls: type[Any]) -> list[dict[str, Any]]:
    def check(option: dict[str, Any]) -> None:
        refuse_cluster_wide(option)
        cls(**option)

    if not (isinstance(node, yaml.SequenceNode) and node.value):
        raise ConfigError(f"{where}: models is a list, whose entries begin `- model: NAME`")
    models = []
    for entry in node.value:
        where = f"{path}, line {entry.start_mark.line + 1}"
        models.append(_options(_entries(path, entry, where), cls, check))
        if not models[-1].get("model"):
            raise ConfigError(f"{where}: this entry of models has no `model`")
    return models


def _options(
    entries: dict[str, tuple[str, yaml.Node]],
    cls: type[Any],
    check: Callable[[dict[str, Any]], object],
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, (where, node) in entries.items():
        try:
            options[name] = _value(node, option_types(cls).get(name))
        except yaml.MarkedYAMLError as error:
            raise ConfigError(f"{where}: {name}: {error.problem}") from None
        except (ValueError, LookupError, RecursionError) as error:  # such as `!!bool maybe`
            raise ConfigError(f"{where}: {name} cannot be read: {error!s:.200}") from None
        try:
            check({name: options[name]})
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
    return options


def _entries(path: Path, mapping: yaml.Node, where: str) -> dict[str, tuple[str, yaml.Node]]:
    """Each key's place in the file, and its value."""
    if not isinstance(mapping, yaml.MappingNode):
        raise ConfigError(f"{where}: expected lines of `option: value`")
    entries: dict[str, tuple[str, yaml.Node]] = {}
    for key, node in mapping.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{where}: expected `option: value`")
        name = key.value.strip().lstrip("-").replace("-", "_")
        name = vllm_args.RENAMED.get(name, name)
        if name in entries:
            raise ConfigError(f"{where}: {name} is set twice")
        entries[name] = where, node
    return entries


def parse_yaml(path: Path, option: str) -> yaml.Node | None:
    """The bounded document in the file that this option names."""
    text = read_text(path, option)
    try:
        loader = _Loader(text)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"YAML does not allow the character U+{error.character:04X}"
        raise ConfigError(f"{path}, line {line}: {problem}") from None
    try:
        return loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {error.problem}{_odd_space(text)}") from None
    except (ValueError, OverflowError):
        raise ConfigError(f"{path}, line {loader.line + 1}: a bad escape or number") from None


def _check_version(where: str, node: yaml.Node) -> None:
    if not (isinstance(node, yaml.ScalarNode) and re.fullmatch(r"[1-9][0-9]{0,8}", node.value)):
        raise ConfigError(f"{where}: version is that of the file's format, such as {VERSION}")
    if int(node.value) > VERSION:
        raise ConfigError(
            f"{where}: the file has format {node.value} and this release reads {VERSION}; "
            "upgrade Lockstep to use it"
        )


def _value(node: yaml.Node, kind: Any) -> object:
    """Text stays text for its option to read: YAML's guess makes 1.1 of `1.10`, and 8 of `010`."""
    if isinstance(node, yaml.ScalarNode) and not (_is_null(node) or kind in (bool, None)):
        return json.loads(node.value) if takes(kind, dict) else node.value
    if isinstance(node, yaml.SequenceNode) and takes(kind, list):
        return [_value(item, str) for item in node.value]
    return _Loader("").construct_object(node, deep=True)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _error_at(mark: yaml.Mark, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _odd_space(text: str) -> str:
    """Text pasted from a web page has spaces that YAML takes for letters, and nobody can see."""
    found = re.search(r"^[^#\n]*?[^\S \t\n]", text, re.MULTILINE)
    if found is None:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f"; line {line} has the special space U+{ord(found[0][-1]):04X}: type a plain one"
