"""A model's version and fingerprint, and the proof that a host's files hold it. No torch."""

import contextlib
import hashlib
import json
import mmap
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from lockstep.kernels import arithmetic
from lockstep.protos.config import GroupConfig, RequestConfig
from lockstep.protos.errors import ModelError
from lockstep.protos.fingerprints import spell
from lockstep.protos.model import FileDigest, FileStamp, ModelBundle, ResolvedModel, TokenizerSpec
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.rope import Dynamic, LongRope
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.weight_files import fetch_weight_files

_PARALLEL_FILES = 8
# A thread waits for the GIL after each block, so small blocks would crawl beside an import.
_BLOCK_BYTES = 64 * 2**20
# The digests that this process has read. A batch job resolves its model twice.
_READ: dict[tuple[Path, FileStamp], str] = {}
_MOST_READ = 1024


def model_version(
    model: ResolvedModel, tokenizer: TokenizerSpec, weights: Sequence[FileDigest]
) -> str:
    """A digest of content alone, so that equal copies agree wherever they lie."""
    config = [model.hf_config, model.dtype, model.quantization]
    parts = [[file.sha256 for file in weights], config, asdict(tokenizer)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def fingerprint_of(
    bundle: ModelBundle, group: GroupConfig, requests: RequestConfig, card: str | None = None
) -> str:
    """A digest of all that decides a reply's bits, besides its request and its seed.

    `card` names the GPU. An option that only sizes, places or limits the work has no part here.
    """
    model, device = bundle.model, group.device
    parts: dict[str, object] = {
        "version": bundle.version,
        "arithmetic": arithmetic.ARITHMETIC_VERSION,
        "back end": [device.device, device.kernel_backend],
        "kv_cache_dtype": group.cache.dtype_on(device.device, model.dtype),
        "rope": _rope_stretch(model),
        "eos_token_ids": sorted(model.eos_token_ids),
        "default_sampling": {name: float(value) for name, value in model.default_sampling.items()},
        "prompts": [requests.chat_template, requests.sys_prompt, requests.sys_schema],
        # The parsers choose the grammar of a tool call, and where a grammar begins to apply.
        "parsers": [
            requests.tool_call_parser,
            requests.enable_auto_tool_choice,
            requests.reasoning_parser,
        ],
    }
    if requests.logprobs_mode != "raw_logprobs":
        parts["logprobs_mode"] = requests.logprobs_mode
    if requests.tiktoken_encoding is not None:
        parts["tiktoken_encoding"] = requests.tiktoken_encoding
    if model.vision:
        parts["pictures"] = model.vision.settings
    repeatable = device.kernel_backend != "reference"
    if device.device == "cuda":
        # `deterministic` allows only one attention back end, however it is named.
        attention = (device.attention_backend or "auto").lower().removesuffix("_attn")
        mode = "deterministic" if device.deterministic else attention
        # With room for adapters, an MLP rounds to 16 bits before its activation.
        parts["cuda"] = [card, mode, model.config.lora is not None]
        repeatable = repeatable and device.deterministic and card is not None
    return spell(parts, repeatable)


def digest_weights(
    model: ResolvedModel,
    source: ModelSource | None = None,
    meanwhile: Callable[[], object] | None = None,
    known: Sequence[FileDigest] = (),
) -> tuple[FileDigest, ...]:
    """Hash the weight files while `meanwhile` runs. A file that `known` vouches for is not read."""
    from_hub = model.config.revision is not None
    unwanted = threading.Event()

    def digest(path: Path, stamp: FileStamp) -> FileDigest:
        for file in known:
            if (file.name, file.stamp) == (path.name, stamp):
                return file
        if len(_READ) >= _MOST_READ:
            _READ.clear()
        sha256 = _READ[path, stamp] = _READ.get((path, stamp)) or _read_digest(path, unwanted)
        blob = path.resolve()
        # The hub's cache names a large file by the SHA-256 that it should have.
        if from_hub and re.fullmatch("[0-9a-f]{64}", blob.name) and sha256 != blob.name:
            raise ModelError(
                f"{path.name} of {model.config.model} is damaged in this host's cache: its SHA-256 "
                f"is not the hub's. Delete {blob}, and the next start downloads it again."
            )
        return FileDigest(path.name, sha256, stamp)

    paths = fetch_weight_files(model.config, describe(model.hf_config), source)
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        try:
            # Every stamp is taken here, so a file that changes under `meanwhile` loses its stamp.
            digests = pool.map(digest, paths, [*map(_stamp, paths)])
            if meanwhile is not None:
                meanwhile()
            return tuple(digests)
        finally:
            unwanted.set()  # an error or Ctrl-C does not wait for gigabytes to be read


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
    check_unchanged(replace(bundle, weights=before.result()))


def check_unchanged(bundle: ModelBundle) -> None:
    """Raise `ModelError` if a file of weights has changed since this host hashed it."""
    _compare(bundle, digest_weights(bundle.model, known=bundle.weights))


def _rope_stretch(model: ResolvedModel) -> list[int]:
    """What `max_model_len` changes in the rotary tables, which for most models is nothing."""
    length, stretch = model.max_model_len, set()
    for layer in filter(None, describe(model.hf_config).layers):
        scaling = layer.rope and layer.rope.scaling
        if isinstance(scaling, Dynamic | LongRope) and length > scaling.trained:
            stretch.add(length if isinstance(scaling, Dynamic) else scaling.trained)
    return sorted(stretch)


def _compare(bundle: ModelBundle, found: Sequence[FileDigest]) -> None:
    wanted, held = ({(f.name, f.sha256) for f in files} for files in (bundle.weights, found))
    if wanted != held:
        raise ModelError(
            f"the weights in {bundle.model.config.model} are not those that the model was started "
            f"with (version {bundle.version:.12}): {min(wanted ^ held)[0]} differs. Put the first "
            "files back, or start again to serve the new ones."
        )


def _stamp(path: Path) -> FileStamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_digest(path: Path, unwanted: threading.Event) -> str:
    """The file is mapped, as for the load, which saves a copy of every byte."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for start in range(0, size, _BLOCK_BYTES):
                if unwanted.is_set():
                    raise CancelledError
                length = min(_BLOCK_BYTES, size - start)
                with mmap.mmap(
                    file.fileno(), length, access=mmap.ACCESS_READ, offset=start
                ) as block:
                    digest.update(block)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    return digest.hexdigest()
