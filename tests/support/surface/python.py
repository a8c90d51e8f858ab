"""The public modules' names, with their members and signatures."""

import dataclasses
import enum
import importlib
import inspect
import re
import typing
from pathlib import Path

from tests.support.surface.pins import REQUIRED
from tests.support.surface.traits import alternatives

PAGE = Path(__file__).parents[3] / "docs" / "compatibility.md"

_PROTOCOLS = {"__aenter__", "__aexit__", "__aiter__", "__anext__", "__call__", "__enter__"}
_PROTOCOLS |= {"__exit__", "__getitem__", "__iter__", "__len__"}


def public_modules():
    """Those that the manual calls public."""
    table = PAGE.read_text().partition("### Modules")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    return [importlib.import_module(name) for name in re.findall(r"`([\w.]+)`", first_cells)]


def listing():
    found, homes = {}, {}
    for module in public_modules():
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if (home := homes.setdefault(id(value), path)) != path:
                found[path] = [f"is {home}"]
            elif inspect.isclass(value):
                found |= _class(path, value)
            elif inspect.isfunction(value):
                found |= _function(path, value)
            else:
                found[path] = alternatives(value)
    return found


def _class(path, cls):
    bases = [base for base in cls.__mro__[1:] if base.__module__ not in ("typing", "builtins")]
    bases += [base for base in cls.__mro__[1:] if issubclass(base, Exception) and base not in bases]
    found = {path: [f"subclass of {base.__name__}" for base in bases if not _is_enum_part(base)]}
    if issubclass(cls, enum.Enum):
        return found | {f"{path} {member.name}": [f"value {member.value}"] for member in cls}
    hints = typing.get_type_hints(cls, include_extras=True)
    if typing.is_typeddict(cls):
        for key, kind in hints.items():
            found[f"{path} {key}"] = [REQUIRED] * (key in cls.__required_keys__) + alternatives(
                kind
            )
        return found
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if fields and not cls.__dataclass_params__.frozen:
        found[path].append("mutable")
    # What a class inherits from another of ours is listed there.
    own = vars(cls).keys() | inspect.get_annotations(cls).keys()
    in_order = sorted(fields, key=lambda field: field.kw_only)  # as the constructor takes them
    places = {field.name: place for place, field in enumerate(in_order)}
    for field in (x for x in fields if x.name in own and not x.metadata.get("internal")):
        made = field.default_factory is not dataclasses.MISSING
        default = field.default_factory() if made else field.default
        traits = [REQUIRED if default is dataclasses.MISSING else f"default {default!r}"]
        if cls.__dataclass_params__.init and not field.kw_only:
            traits.append(f"position {places[field.name]}")
        found[f"{path} {field.name}"] = traits + alternatives(hints[field.name])
    has_own_init = not (
        (fields and cls.__dataclass_params__.init) or typing.Protocol in cls.__bases__
    )
    for name in own - places.keys():
        if name[0] != "_" or name in _PROTOCOLS or (name == "__init__" and has_own_init):
            found |= _member(f"{path} {name}", vars(cls).get(name))
    if "__init__" in own and has_own_init:
        for name in re.findall(r"\bself\.([a-z]\w*)(?::[^=\n]*)? = ", inspect.getsource(cls)):
            found[f"{path} {name}"] = ["attribute"]
    return found


def _is_enum_part(base):
    return base.__module__ == "enum" and base is not enum.Enum


def _member(path, member):
    if isinstance(member, classmethod):
        found = _function(path, member.__func__, skip=1)
        return found | {path: ["class method", *found[path]]}
    if inspect.isfunction(member):
        return _function(path, member, skip=1)
    return {path: ["attribute"]}


def _function(path, function, skip=0):
    hints = typing.get_type_hints(function)
    is_async = inspect.iscoroutinefunction(function)
    found = {path: ["coroutine" if is_async else "function"]}
    if "return" in hints:
        found[path].append(f"returns {' or '.join(sorted(alternatives(hints['return'])))}")
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found[f"{path} {'*' if each.kind is each.VAR_POSITIONAL else '**'}"] = []
            continue
        traits = [REQUIRED if each.default is each.empty else f"default {each.default!r}"]
        traits += [f"position {place}"] * (each.kind is not each.KEYWORD_ONLY)
        traits += ["keyword"] * (each.kind is not each.POSITIONAL_ONLY)
        found[f"{path} {each.name}"] = traits + alternatives(hints.get(each.name, typing.Any))
    return found
