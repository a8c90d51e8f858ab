"""The YAML file that `--tenants` names.

Any word in it may be a key that was put in the wrong place, so no error repeats one.
"""

import difflib
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from lockstep.cluster.doors.access.keys import check_key_text, digest_of
from lockstep.options.config_file import parse_yaml
from lockstep.protos.errors import ConfigError
from lockstep.protos.tenants import DEFAULT_TENANT, Tenant, TenantTable

VERSION = 1
MAX_TENANTS = 1024
MAX_NAME_CHARS = 64

_NUMBERS: dict[str, tuple[Any, str]] = {
    "weight": (Annotated[float, Meta(ge=0.001, le=1e6)], "a number from 0.001 to 1000000"),
    "max-concurrent-requests": (Annotated[int, Meta(ge=1, le=2**31)], "a whole number above 0"),
    "tokens-per-minute": (Annotated[int, Meta(ge=1, le=2**53)], "a whole number above 0"),
    "best-priority": (Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)], "a whole number"),
}
_FIELDS = ("name", "key", "key-sha256", *_NUMBERS, "models")


class _Fault(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


@dataclass(frozen=True)
class TenantsFile:
    """A `TenantSource`. `reserved` has the digests of the server's own keys."""

    path: Path
    reserved: frozenset[bytes] = field(default=frozenset(), repr=False)

    @classmethod
    def beside(cls, path: str, *own_keys: str | None) -> "TenantsFile":
        """The file at this path, for a server that has these keys."""
        reserved = frozenset(digest_of(key) for key in own_keys if key is not None)
        return cls(Path(path).expanduser().absolute(), reserved)

    def stamp(self) -> Hashable:
        try:
            status = self.path.stat()  # through links, which is how Kubernetes swaps a secret
        except OSError as error:
            return error.errno
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self) -> TenantTable:
        if self.path.is_fifo():
            raise ConfigError(f"tenants: {self.path} is a pipe, which cannot be read again")
        try:
            root = parse_yaml(self.path, "tenants")
        except ConfigError as error:  # YAML quotes an alias or a tag, which a key may look like
            place, path, problem = str(error).partition(str(self.path))
            raise ConfigError(
                place + path + re.sub(r"(['\"])[^<].{2,}\1", "a word", problem)
            ) from None
        if root is None:
            raise ConfigError(f"{self.path} is empty; write `tenants: []` to admit no tenant")
        try:
            return self._table(root)
        except _Fault as fault:
            raise ConfigError(f"{self.path}, {fault}") from None

    def _table(self, root: yaml.Node) -> TenantTable:
        _check_version(root)
        entries = _fields(root, ("tenants", "version")).get("tenants", root)
        if not isinstance(entries, yaml.SequenceNode):
            raise _Fault(entries, "expected `tenants:` and then a list, which may be `[]`")
        if len(entries.value) > MAX_TENANTS:
            raise _Fault(entries, f"there are over {MAX_TENANTS} tenants")
        names: set[str] = set()
        by_digest: dict[bytes, Tenant] = {}
        for entry in entries.value:
            fields = _fields(entry, _FIELDS)
            tenant, digests = _tenant(entry, fields), list(_digests(fields))
            if tenant.name in names:
                raise _Fault(fields["name"], "an earlier tenant has this name")
            names.add(tenant.name)
            if not digests:
                raise _Fault(entry, "a tenant needs a key or a key-sha256")
            for node, digest in digests:
                if digest in self.reserved:
                    raise _Fault(node, "this key is the server's --api-key or --admin-key")
                if by_digest.setdefault(digest, tenant) is not tenant:
                    raise _Fault(node, "an earlier tenant has this key")
        return TenantTable(by_digest)


def _check_version(root: yaml.Node) -> None:
    """First, since a later format has fields that this one lacks."""
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "version" and node.value != str(VERSION):
            raise _Fault(node, f"this release reads only version {VERSION} of the file's format")


def _fields(node: yaml.Node, known: Iterable[str]) -> dict[str, yaml.Node]:
    """A mapping's values. Its keys take dashes or underscores."""
    if not isinstance(node, yaml.MappingNode):
        raise _Fault(node, f"expected `field: value`, for the fields {', '.join(known)}")
    fields: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = key.value.strip().replace("_", "-") if isinstance(key, yaml.ScalarNode) else ""
        if name not in known:
            close = difflib.get_close_matches(name[:100], list(known), n=1)
            advice = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise _Fault(key, f"an unknown field; {advice}")
        if name in fields:
            raise _Fault(key, f"{name} is set twice")
        fields[name] = value
    return fields


def _tenant(entry: yaml.Node, fields: dict[str, yaml.Node]) -> Tenant:
    if "name" not in fields:
        raise _Fault(entry, "a tenant needs a name")
    name = _text(fields["name"], "name")
    if len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise _Fault(fields["name"], f"name must be at most {MAX_NAME_CHARS} printable characters")
    if name == DEFAULT_TENANT.name:
        raise _Fault(fields["name"], f"{name!r} is the name of whoever has the server's own keys")
    options: dict[str, Any] = {"best_priority": 0}
    for option in _NUMBERS.keys() & fields.keys():
        kind, expected = _NUMBERS[option]
        digits = _text(fields[option], option).replace("_", "")
        try:
            options[option.replace("-", "_")] = msgspec.convert(digits, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            raise _Fault(fields[option], f"{option} must be {expected}") from None
    if "models" in fields:
        options["models"] = tuple(_text(node, "models") for node in _listed(fields["models"]))
    return Tenant(name, **options)


def _digests(fields: dict[str, yaml.Node]) -> Iterator[tuple[yaml.Node, bytes]]:
    """A tenant may have several keys, so that it can move from one to the next."""
    for node in _listed(fields.get("key")):
        try:
            yield node, digest_of(check_key_text(_text(node, "key"), "key"))
        except ConfigError as error:
            raise _Fault(node, str(error)) from None
    for node in _listed(fields.get("key-sha256")):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text := _text(node, "key-sha256")):
            raise _Fault(node, "key-sha256 must be 64 hexadecimal digits")
        # A shell makes this one of an unset variable, and a request with no key would match it.
        if (digest := bytes.fromhex(text)) == digest_of(""):
            raise _Fault(node, "key-sha256 is the digest of an empty key")
        yield node, digest


def _listed(node: yaml.Node | None) -> list[yaml.Node]:
    if node is None:
        return []
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _text(node: yaml.Node, name: str) -> str:
    """As it was written, since YAML's own guess would make 8 of a key `010`."""
    if not isinstance(node, yaml.ScalarNode) or not node.value or node.tag.endswith(":null"):
        raise _Fault(node, f"{name} needs a value, in quotes if it has punctuation")
    return str(node.value)
