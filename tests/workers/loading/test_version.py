import hashlib
import json
import mmap
import os
import shutil
import threading
from dataclasses import replace

import pytest

from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.protos.model import FileDigest, ResolvedModel, TokenizerSpec
from lockstep.workers.loading import version
from lockstep.workers.loading.resolve import resolve_bundle
from lockstep.workers.loading.version import check_unchanged, proving_version
from tests.support.models.checkpoints import tiny_checkpoint

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "model")


def resolve(folder, **config):
    return resolve_bundle(ModelConfig(str(folder), **config))


def flip_a_bit(folder):
    """As a copy that keeps the times would: the size and the time of writing stay."""
    path = folder / WEIGHTS
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "new").write_bytes(data)
    os.utime(folder / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "new").replace(path)


def edit(name, **values):
    def change(folder):
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | values))

    return change


def test_the_version_that_stored_jobs_hold_does_not_move():
    """A new field of `TokenizerSpec` would join the digest, and no begun job would resume."""
    config = ModelConfig("m", quantization="int8")
    model = ResolvedModel(config, "m", {"model_type": "llama"}, "float32", 8, 8, ())
    tokenizer = TokenizerSpec("{}", {"default": "t"}, {"eos_token": "e"}, 1)
    weights = [FileDigest("w", "0" * 64, (0, 0, 0, 0))]
    assert version.model_version(model, tokenizer, weights).startswith("68b5fad4f14993e1")


def test_equal_copies_have_one_version(folder):
    assert resolve(folder, max_model_len=64).version == resolve(tiny_checkpoint()).version


@pytest.mark.parametrize(
    "change",
    [
        flip_a_bit,
        edit("config.json", rms_norm_eps=0.5),
        edit("tokenizer.json", normalizer={"type": "Lowercase"}),
    ],
    ids=["weights", "config", "tokenizer"],
)
def test_any_other_content_is_another_version(folder, change):
    before = resolve(folder).version
    change(folder)
    assert resolve(folder).version != before


def test_so_are_weights_that_are_converted_at_load(folder):
    options = [{}, {"dtype": "float16"}, {"quantization": "int8"}, {"load_format": "dummy"}]
    assert len({resolve(folder, **each).version for each in options}) == len(options)


def test_files_that_were_not_touched_are_not_read_again(folder, monkeypatch):
    bundle = resolve(folder)
    monkeypatch.setattr(version, "_read_digest", lambda *_: pytest.fail("a file was hashed"))
    with proving_version(bundle):
        pass


def test_another_host_s_copy_passes_only_if_it_is_equal(folder):
    bundle = resolve(tiny_checkpoint())
    model = replace(bundle.model, config=replace(bundle.model.config, model=str(folder)))
    with proving_version(replace(bundle, model=model)):
        pass
    flip_a_bit(folder)
    with (
        pytest.raises(ModelError, match=f"{folder} are not those.*{WEIGHTS} differs"),
        proving_version(replace(bundle, model=model)),
    ):
        pass


def test_a_change_during_the_load_is_found(folder):
    with pytest.raises(ModelError, match="differs"), proving_version(resolve(folder)):
        flip_a_bit(folder)


def test_so_is_one_during_a_load_that_runs_beside_the_hashing(folder, monkeypatch):
    read, hashed = version._read_digest, threading.Event()
    monkeypatch.setattr(version, "_read_digest", lambda *given: (read(*given), hashed.set())[0])
    bundle = resolve_bundle(
        ModelConfig(str(folder)), None, lambda _: hashed.wait() and flip_a_bit(folder)
    )
    with pytest.raises(ModelError, match="differs"):
        check_unchanged(bundle)


def test_a_file_is_hashed_whole_block_by_block(folder, monkeypatch):
    monkeypatch.setattr(version, "_BLOCK_BYTES", mmap.ALLOCATIONGRANULARITY)
    (file,) = resolve(folder).weights
    assert file.sha256 == hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()


def test_a_load_that_fails_does_not_wait_for_the_hashing(folder, monkeypatch):
    read, finished = version._read_digest, []

    def read_late(path, unwanted):
        unwanted.wait()
        finished.append(read(path, unwanted))

    monkeypatch.setattr(version, "_read_digest", read_late)
    with pytest.raises(ZeroDivisionError):
        resolve_bundle(ModelConfig(str(folder)), None, lambda _: 1 / 0)
    assert not finished


@pytest.mark.parametrize(("changed", "cause"), [(True, "differs"), (False, "has shape")])
def test_a_load_that_fails_names_other_weights_as_its_cause(folder, changed, cause):
    bundle = resolve(folder)
    if changed:
        flip_a_bit(folder)
    with pytest.raises(ModelError, match=cause), proving_version(bundle):
        raise ModelError("tensor x has shape [1]")
