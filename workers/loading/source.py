"""Where a model's files come from: a folder, or one commit on the hub."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from lockstep.protos.errors import ConfigError, ModelError

logger = logging.getLogger(__name__)


class ModelSource(ABC):
    """The files of one model. `location` and `revision` name them again on any host."""

    location: str
    revision: str | None = None

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """A local path to the file, or None if the model has no such file."""

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def lacks(self, what: str) -> ModelError:
        """The error for something that `find` did not find."""
        return ModelError(f"{self.location} has no {what}")

    def read_text(self, filename: str) -> str | None:
        path = self.find(filename)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error

    def read_json(self, filename: str) -> dict[str, Any]:
        """The object in a file, which is empty if the model has no such file."""
        text = self.read_text(filename)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.find(filename)} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise ModelError(f"{self.find(filename)} must hold a JSON object")
        return value


class Folder(ModelSource):
    """Files that are already here."""

    def __init__(self, path: Path) -> None:
        self.location = str(path.absolute())

    def find(self, filename: str) -> Path | None:
        path = Path(self.location, filename)
        return path if path.is_file() else None


class HubCommit(ModelSource):
    """Files fetched one by one into the hub's cache, and read from there when offline."""

    def __init__(
        self, repo: str, revision: str | None, cache_dir: str | None, anchors: Sequence[str]
    ) -> None:
        self.location = repo
        self.revision = revision
        self._cache_dir = cache_dir
        self._found: dict[str, Path | None] = {}
        self._outage: str | None = None  # why the hub is no longer asked
        anchor = next(filter(None, map(self.find, anchors)), None)
        if anchor is None and self._outage is None:
            raise ModelError(f"{repo} is neither a folder nor a hub model with a {anchors[0]}")
        if anchor is None:
            raise self.lacks(anchors[0])
        self.revision = anchor.parent.name  # the cache files a snapshot under its commit

    def lacks(self, what: str) -> ModelError:
        if self._outage is None:
            return super().lacks(what)
        return ModelError(
            f"{self.location}: the cache has no {what}, and the hub gave none ({self._outage})"
        )

    def find(self, filename: str) -> Path | None:
        if filename not in self._found:
            self._found[filename] = self._fetch(filename)
        return self._found[filename]

    def _fetch(self, filename: str) -> Path | None:
        from huggingface_hub import errors

        repo = self.location
        try:
            return self._download(filename)
        except errors.LocalEntryNotFoundError as error:
            self._note_failure(error.__cause__ or error)
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{repo} is gated: ask for access on its hub page, and set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{repo} is neither a folder nor a hub model (a private one needs HF_TOKEN)"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{repo} has no revision {self.revision!r}") from error
        except Exception as error:  # the HTTP client's errors differ between hub versions
            raise ModelError(f"cannot fetch {filename} of {repo}: {one_line(error)}") from error

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        repo, revision, cache_dir = self.location, self.revision, self._cache_dir
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            # A commit never changes, so what the cache knows, absences too, needs no request.
            known = try_to_load_from_cache(repo, filename, cache_dir, revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
        offline = self._outage is not None
        return Path(
            hf_hub_download(
                repo, filename, revision=revision, cache_dir=cache_dir, local_files_only=offline
            )
        )

    def _note_failure(self, cause: BaseException) -> None:
        from huggingface_hub import constants

        status = getattr(getattr(cause, "response", None), "status_code", None)
        # A mirror's bare 404 lacks the header by which the client knows an absent file.
        if status == HTTPStatus.NOT_FOUND or self._outage is not None:
            return
        if constants.HF_HUB_OFFLINE:
            self._outage = "HF_HUB_OFFLINE is set"
            return
        self._outage = f"HTTP {status}" if status else one_line(cause)
        if self._found:
            logger.warning("Using only the cached files of %s: %s", self.location, self._outage)


def open_source(
    name: str,
    revision: str | None,
    download_dir: str | None,
    anchors: Sequence[str] = ("config.json",),
) -> ModelSource:
    """A folder or a hub model. On the hub, fetching one of `anchors` pins the commit."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision is not None:
            raise ConfigError(f"revision {revision!r} applies to the hub, but {name} is a folder")
        return Folder(path)
    if path.is_file():
        raise ModelError(f"{name} is a file; give the folder that holds config.json")
    if path.is_absolute() or name.startswith("."):
        raise ModelError(f"the folder {name} does not exist on this host")
    return HubCommit(name, revision, download_dir, anchors)


def one_line(error: BaseException) -> str:
    """A library's message, fit to end one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
