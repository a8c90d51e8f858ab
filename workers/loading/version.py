"""A model's version, and the proof that a host's files still hold it. No torch."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from lockstep.protos.errors import ModelError
from lockstep.protos.model import FileDigest, FileStamp, ModelBundle, ResolvedModel, TokenizerSpec
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.weight_files import fetch_weight_files

_PARALLEL_FILES = 8
# A thread waits for the GIL after each block, so small blocks would crawl beside an import.
_BLOCK_BYTES = 32 * 2**20


def model_version(
    model: ResolvedModel, tokenizer: TokenizerSpec, weights: Sequence[FileDigest]
) -> str:
    """A digest of content alone, so that equal copies agree wherever they lie."""
    config = [model.hf_config, model.dtype, model.quantization]
    parts = [[file.sha256 for file in weights], config, asdict(tokenizer)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def digest_weights(
    model: ResolvedModel,
    source: ModelSource | None = None,
    meanwhile: Callable[[], object] | None = None,
    known: Sequence[FileDigest] = (),
) -> tuple[FileDigest, ...]:
    """Hash the weight files while `meanwhile` runs. A file that `known` vouches for is not read."""
    from_hub = model.config.revision is not None

    def digest(path: Path) -> FileDigest:
        status = path.stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        for file in known:
            if (file.name, file.stamp) == (path.name, stamp):
                return file
        blob = path.resolve().name  # the hub's cache names a large file by its SHA-256
        if from_hub and re.fullmatch("[0-9a-f]{64}", blob):
            return FileDigest(path.name, blob, stamp)
        return _read_digest(path, stamp)

    paths = fetch_weight_files(model.config, describe(model.hf_config), source)
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        digests = pool.map(digest, paths)
        if meanwhile is not None:
            meanwhile()
        return tuple(digests)


@contextlib.contextmanager
def proving_version(bundle: ModelBundle) -> Iterator[None]:
    """Raise `ModelError` unless the weights that the block loads are those of `bundle.version`.

    The config and the tokenizer travel in the bundle, so only the weights can differ.
    """
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(digest_weights, bundle.model, known=bundle.weights)
        try:
            yield
        except ModelError:
            _compare(bundle, before.result())  # other weights are the likelier cause
            raise
    _compare(bundle, before.result())
    _compare(bundle, digest_weights(bundle.model, known=before.result()))


def sha256_of(*paths: Path) -> str:
    """The digest of these files, one after the other."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def _compare(bundle: ModelBundle, found: Sequence[FileDigest]) -> None:
    wanted, held = ({(f.name, f.sha256) for f in files} for files in (bundle.weights, found))
    if wanted != held:
        raise ModelError(
            f"the weights in {bundle.model.config.model} are not those that the model was started "
            f"with (version {bundle.version:.12}): {min(wanted ^ held)[0]} differs. Put the first "
            "files back, or start again to serve the new ones."
        )


@functools.lru_cache(maxsize=1024)  # a batch job resolves its model twice
def _read_digest(path: Path, stamp: FileStamp) -> FileDigest:
    try:
        return FileDigest(path.name, sha256_of(path), stamp)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error
