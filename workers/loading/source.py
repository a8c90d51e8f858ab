"""Where a model's files come from: a folder, or one commit on the hub."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.protos.errors import ConfigError, ModelError

logger = logging.getLogger(__name__)


class Source(ABC):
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


class Folder(Source):
    """Files that are already here."""

    def __init__(self, path: Path) -> None:
        self.location = str(path.absolute())

    def find(self, filename: str) -> Path | None:
        path = Path(self.location, filename)
        return path if path.is_file() else None


class HubCommit(Source):
    """Files fetched one by one into the hub's cache, and read from there when offline."""

    def __init__(
        self, repo: str, revision: str | None, cache_dir: str | None, anchors: Sequence[str]
    ) -> None:
        self.location = repo
        self.revision = revision
        self._cache_dir = cache_dir
        self._unreachable = False
        anchor = next(filter(None, map(self.find, anchors)), None)
        if anchor is None:
            raise self.lacks(" or ".join(anchors))
        self.revision = anchor.parent.name  # the cache files a snapshot under its commit

    def lacks(self, what: str) -> ModelError:
        if self._unreachable:
            return ModelError(
                f"the hub is unreachable, and the cache lacks {self.location}: {what}"
            )
        return super().lacks(what)

    def find(self, filename: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.file_download import REGEX_COMMIT_HASH

        repo, revision, cache_dir = self.location, self.revision, self._cache_dir
        try:
            if revision and REGEX_COMMIT_HASH.match(revision):
                # A commit never changes, so what the cache knows, absences too, needs no request.
                known = try_to_load_from_cache(repo, filename, cache_dir, revision)
                if known is not None:
                    return Path(known) if isinstance(known, str) else None
            return Path(
                hf_hub_download(
                    repo,
                    filename,
                    revision=revision,
                    cache_dir=cache_dir,
                    local_files_only=self._unreachable,
                )
            )
        except errors.LocalEntryNotFoundError:
            if not self._unreachable and not constants.HF_HUB_OFFLINE:
                logger.warning("The hub is unreachable: using only the cached files of %s", repo)
            self._unreachable = True
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{repo} is gated: ask for access on its hub page, and set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{repo} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{repo} has no revision {revision!r}") from error
        except Exception as error:  # the HTTP client's errors differ between hub versions
            raise ModelError(f"cannot fetch {filename} of {repo}: {one_line(error)}") from error


def open_source(
    name: str,
    revision: str | None,
    download_dir: str | None,
    anchors: Sequence[str] = ("config.json",),
) -> Source:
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
