"""The files that a name stands for, be it a file's, a folder's or a glob, in a stable order."""

import fnmatch
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from lockstep.cluster.batch.storage.locations import Location, Status, is_hidden
from lockstep.cluster.batch.storage.stores import Stores
from lockstep.protos.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_FILES = 100_000
MAX_DEPTH = 32  # of folders, which a link can make endless

_MAGIC = re.compile(r"[*?\[]")
_OPTIONS = re.compile(r"\?\w+=.*")  # of a store's URI
# Besides hidden files: notes, checksums, Excel's locks, Hadoop's folders, and other jobs' states.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(txt|rst|html?|pdf))?|thumbs\.db|desktop\.ini|~\$.*"
    r"|dataset_(dict|infos?)\.json"
    r"|.*(\.md|\.crc|\.md5|\.sha256|\.state|\.state-journal|_\$folder\$)",
    re.IGNORECASE,
)
_HIDDEN_DATA = re.compile(
    r"_.*\.(csv|tsv|jsonl|ndjson|parquet|arrow)(\.gz|\.zstd?)?", re.IGNORECASE
)
_MAX_STATE_BYTES = 16 * 2**20

Found = tuple[Location, Status]


class _DataFile(msgspec.Struct):
    filename: str


class _DatasetState(msgspec.Struct):
    """The state.json that `save_to_disk` writes."""

    files: list[_DataFile] = msgspec.field(name="_data_files")


class Listing:
    """The input's files. Folders and globs leave out what `passed_over` is true of."""

    def __init__(
        self, stores: Stores, passed_over: Callable[[Location], bool] = lambda _: False
    ) -> None:
        self._stores = stores
        self._passed_over = passed_over
        self._warnings: set[str] = set()
        self.is_one_name = True  # whether the user named a single file

    def files(self, names: Sequence[str | Path]) -> list[Found]:
        found: dict[str, Found] = {}
        self.is_one_name = len(names) == 1
        for name in names:
            for location, status in self._named(name):
                if found.setdefault(location.identity, (location, status))[0] is not location:
                    raise ConfigError(
                        f"{location} is given twice, so each of its rows would be answered twice"
                    )
                if len(found) > MAX_FILES:
                    raise ConfigError(f"the input has over {MAX_FILES} files, which is the limit")
        return list(found.values())

    def in_folder(self, folder: Location, depth: int = 0) -> Iterator[Found]:
        """Every file of data, in this folder and below it."""
        children = self._children(folder, depth)
        if "_delta_log" in children:
            raise ConfigError(f"{folder} is a Delta table, whose files hold deleted rows too")
        is_dataset = {"state.json", "dataset_info.json"} <= children.keys()
        for name in _saved_files(folder, children) if is_dataset else _data_among(children):
            yield from self._below(folder / name, children[name], depth)

    def _named(self, name: str | Path) -> Iterator[Found]:
        location = self._stores.locate(name)
        status = location.status()
        if status is not None and status.kind != "folder":
            yield location, status
            return
        self.is_one_name = False
        if status is not None:
            found, problem = self.in_folder(location), "the folder has no file of data"
        else:
            found, problem = self._glob(str(name)), "there is no such file"
        if (first := next(found, None)) is None:
            raise ConfigError(f"cannot read {location}: {problem}")
        yield first
        yield from found

    def _glob(self, name: str) -> Iterator[Found]:
        options = _OPTIONS.search(name) if "://" in name else None
        pattern = name[: options.start()] if options else name
        if magic := _MAGIC.search(pattern):
            cut = pattern.rfind("/", 0, magic.start()) + 1
            base = self._stores.locate(pattern[:cut] + (options[0] if options else ""))
            yield from self._matches(base, [part for part in pattern[cut:].split("/") if part], 0)

    def _matches(self, folder: Location, parts: list[str], depth: int) -> Iterator[Found]:
        if parts == ["**"]:
            yield from self.in_folder(folder, depth)
            return
        children, is_deep = self._children(folder, depth), parts[0] == "**"
        part, *rest = parts[is_deep:]
        for name in _data_among(children):
            child, is_folder = folder / name, children[name].kind == "folder"
            is_match = fnmatch.fnmatchcase(name, part)
            if is_match and not rest:
                yield from self._below(child, children[name], depth)
            elif is_folder and not self._passed_over(child):
                if is_match:
                    yield from self._matches(child, rest, depth + 1)
                if is_deep:
                    yield from self._matches(child, parts, depth + 1)

    def _below(self, child: Location, status: Status, depth: int) -> Iterator[Found]:
        if self._passed_over(child):
            return
        if status.kind != "folder":
            yield child, status
            return
        if "=" in child.name:
            self._warn_once("A folder's name, such as %r, does not become a column", child.name)
        yield from self.in_folder(child, depth + 1)

    def _children(self, folder: Location, depth: int) -> dict[str, Status]:
        if depth > MAX_DEPTH:
            raise ConfigError(f"{folder} is over {MAX_DEPTH} folders deep; does a link loop?")
        children = folder.children()
        for name in filter(_HIDDEN_DATA.fullmatch, children):
            words = "Files that begin with _, such as %s, are read only if -i names them"
            self._warn_once(words, folder / name)
        return children

    def _warn_once(self, words: str, example: object) -> None:
        if words not in self._warnings:
            self._warnings.add(words)
            logger.warning(words, example)


def _data_among(children: dict[str, Status]) -> list[str]:
    """In the order of their names, in which part-2 comes before part-10."""
    names = [name for name, status in children.items() if _may_be_data(name, status)]
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", _padded, name), name))


def _may_be_data(name: str, status: Status) -> bool:
    if status.kind == "folder":
        is_partition = name.startswith("_") and "=" in name  # by a column such as `_day`
        return is_partition or not (is_hidden(name) or name.endswith(".state"))
    return not (is_hidden(name) or _NOT_DATA.fullmatch(name))


def _padded(digits: re.Match[str]) -> str:
    return digits[0].zfill(32)


def _saved_files(folder: Location, children: dict[str, Status]) -> list[str]:
    """A saved data set lists its files. The others in its folder are caches of its rows."""
    with (folder / "state.json").open() as file:
        content = file.read(_MAX_STATE_BYTES)
    try:
        names = [each.filename for each in msgspec.json.decode(content, type=_DatasetState).files]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{folder / 'state.json'} is not a data set's state: {error}") from None
    if lost := [name for name in names if name not in children]:
        raise ConfigError(f"the data set in {folder} lacks its file {lost[0]!r:.200}")
    return names
