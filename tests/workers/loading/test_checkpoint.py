"""Every layout of weight files gives the same model, and a broken one is named."""

import json
import math
import os
import shutil
import struct
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.loading.checkpoint import FileCheckpoint
from lockstep.workers.loading.formats import open_weight_file
from lockstep.workers.loading.resolve import resolve_model
from tests.support.engine.exchange import thread_exchanges
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import Driver, decoder_logits, random_tokens

WEIGHTS = "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"


def logits(folder, ranks=1, **config):
    model = resolve_model(ModelConfig(str(folder), **config))
    return decoder_logits(model, ReferenceKernels, random_tokens(12, VOCAB_SIZE), ranks)


def load(folder, exchange=None):
    model = resolve_model(ModelConfig(str(folder)))
    return Driver(model, ReferenceKernels(), exchange, length=8).decoder


def take_apart(source, folder):
    """Copy all but the weights, and return those."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS), dirs_exist_ok=True)
    return load_file(source / WEIGHTS)


def save_shards(tensors, folder, filename, save):
    weight_map = {name: f"part{i % 3}-{filename}" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def save_unaligned(tensors, folder):
    save_file(tensors, folder / WEIGHTS)
    data = (folder / WEIGHTS).read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header, body = data[8 : 8 + length], data[8 + length :]
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", length + 1) + header + b" " + body)


LAYOUTS = {
    "safetensors": lambda t, folder: save_file(t, folder / WEIGHTS),
    "sharded": lambda t, folder: save_shards(t, folder, WEIGHTS, save_file),
    "unaligned": save_unaligned,
    "bin": lambda t, folder: torch.save(t, folder / "pytorch_model.bin"),
    "sharded-bin": lambda t, folder: save_shards(t, folder, "pytorch_model.bin", torch.save),
    "old-bin": lambda t, folder: torch.save(
        t, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    ),
}


def refusal(folder, **config):
    with pytest.raises(ModelError) as raised:
        logits(folder, **config)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_model_and_is_not_left_mapped(layout, tmp_path):
    LAYOUTS[layout](take_apart(tiny_checkpoint(), tmp_path), tmp_path)
    assert torch.equal(logits(tmp_path, ranks=2), logits(tiny_checkpoint(), ranks=2))
    if hasattr(psutil.Process, "memory_maps"):
        decoder = load(tmp_path)
        assert not [m for m in psutil.Process().memory_maps() if str(tmp_path) in m.path], decoder


def test_what_publishers_leave_beside_the_weights_is_passed_over(tmp_path):
    tensors = take_apart(tiny_checkpoint(), tmp_path)
    for table in ("inv_freq", "cos_cached", "sin_cached"):
        tensors[f"model.layers.0.self_attn.rotary_emb.{table}"] = torch.ones(16)
    LAYOUTS["sharded"](tensors, tmp_path)
    save_file({"tok_embeddings.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert torch.equal(logits(tmp_path), logits(tiny_checkpoint()))


def test_load_format_picks_the_files(tmp_path):
    other = tiny_checkpoint(seed=1)
    LAYOUTS["bin"](take_apart(other, tmp_path), tmp_path)
    assert "has no model.safetensors" in refusal(tmp_path, load_format="safetensors")
    shutil.copy(tiny_checkpoint() / WEIGHTS, tmp_path)
    assert torch.equal(logits(tmp_path), logits(tiny_checkpoint()))
    assert torch.equal(logits(tmp_path, load_format="pt"), logits(other))


def test_dtype_rounds_the_weights():
    rounded = logits(tiny_checkpoint(), dtype="bfloat16")
    assert not torch.equal(rounded, logits(tiny_checkpoint()))
    torch.testing.assert_close(rounded, logits(tiny_checkpoint()), atol=0.3, rtol=0)


def test_dummy_weights_need_only_a_config(tmp_path):
    shutil.copy(tiny_checkpoint() / "config.json", tmp_path)
    assert "has no model.safetensors or pytorch_model.bin" in refusal(tmp_path)
    assert logits(tmp_path, load_format="dummy").isfinite().all()


@pytest.mark.parametrize("saved", [["wte"], ["lm_head"], ["wte", "lm_head"]])
def test_a_tied_weight_may_be_saved_under_either_name_and_without_a_prefix(saved, tmp_path):
    source = tiny_checkpoint("gpt2")
    tensors = {k.removeprefix("transformer."): v for k, v in take_apart(source, tmp_path).items()}
    table = tensors.pop("wte.weight")
    tensors |= {f"{name}.weight": table.clone() for name in saved}
    save_file(tensors | {"h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}, tmp_path / WEIGHTS)
    assert torch.equal(logits(tmp_path), logits(source))
    assert load(tmp_path).weight_bytes == load(source).weight_bytes


def spoil(value):
    def change(tensors):
        tensors[UP] = tensors[UP].clone()
        tensors[UP][-1, -1] = value

    return change


@pytest.mark.parametrize("layout", ["safetensors", "sharded-bin"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), "layers.1.mlp.up_proj.weight is missing"),
        (lambda t: t.update({UP: t[UP][1:].clone()}), f"{UP} has shape [319, 192]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), "has the unsupported type"),
        (lambda t: t.update({"model.extra.bias": torch.ones(1)}), "model.extra.bias has no place"),
        (lambda t: t.update({"norm.weight": torch.ones(192)}), "norm.weight is stored twice"),
        (spoil(torch.nan), f"{UP} holds NaN or infinity"),
        (spoil(-torch.inf), f"{UP} holds NaN or infinity"),
        (spoil(1e6), f"{UP} overflows torch.float16"),
    ],
)
def test_a_bad_tensor_is_named(change, message, layout, tmp_path):
    tensors = take_apart(tiny_checkpoint(), tmp_path)
    change(tensors)
    LAYOUTS[layout](tensors, tmp_path)
    assert message in refusal(tmp_path, ranks=2, dtype="float16")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_only_values_that_are_not_finite_are_refused(dtype, sign, tmp_path):
    def read(value):
        matrix = torch.tensor([[0.0, 1.0], [-0.0, math.copysign(value, sign)]], dtype=dtype)
        save_file({"w": matrix}, tmp_path / WEIGHTS)
        checkpoint = FileCheckpoint("m", [open_weight_file(tmp_path / WEIGHTS)], ())
        assert torch.equal(checkpoint.read("w", (2, 2), (), dtype), matrix)

    for value in (0.0, torch.finfo(dtype).tiny, torch.finfo(dtype).max):
        read(value)
    for value in (math.inf, math.nan):
        with pytest.raises(ModelError, match="NaN or infinity"):
            read(value)


@pytest.mark.parametrize("layout", ["safetensors", "unaligned"])
@pytest.mark.parametrize("rows", [slice(None), slice(2, 5), slice(6, 7)])
@pytest.mark.parametrize("columns", [slice(None), slice(0, 1), slice(3, 8), slice(4, 99)])
def test_any_part_of_a_matrix_is_read(layout, rows, columns, tmp_path):
    matrix = torch.arange(7 * 11, dtype=torch.float32).view(7, 11)
    LAYOUTS[layout]({"a": torch.ones(3), "w": matrix}, tmp_path)
    part = open_weight_file(tmp_path / WEIGHTS).view("w", (rows, columns))
    assert torch.equal(part, matrix[rows, columns])


@pytest.mark.parametrize("columns", [slice(None), slice(3, 11)])
def test_a_short_read_is_continued_and_a_file_cut_meanwhile_is_named(
    columns, tmp_path, monkeypatch
):
    matrix = torch.arange(7 * 11, dtype=torch.float32).view(7, 11)
    save_unaligned({"w": matrix}, tmp_path)
    file, preadv = open_weight_file(tmp_path / WEIGHTS), os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, spans, at: preadv(fd, [spans[0][:5]], at))
    assert torch.equal(file.view("w", (slice(2, 7), columns)), matrix[2:, columns])
    os.truncate(tmp_path / WEIGHTS, (tmp_path / WEIGHTS).stat().st_size - 1)
    with pytest.raises(ModelError, match="truncated while it was being read"):
        file.view("w", (slice(2, 7), columns))


def test_a_rank_reads_only_its_share(tmp_path):
    tensors = take_apart(tiny_checkpoint(), tmp_path)
    spoil(torch.nan)(tensors)
    save_file(tensors, tmp_path / WEIGHTS)
    first, second = thread_exchanges(2)
    load(tmp_path, first)
    with pytest.raises(ModelError, match="NaN"):
        load(tmp_path, second)


@pytest.mark.parametrize("layout", ["safetensors", "bin", "old-bin"])
@pytest.mark.parametrize("kept", [0, 5, 100, -1000, -1])
def test_a_truncated_file_is_named(layout, kept, tmp_path):
    LAYOUTS[layout](take_apart(tiny_checkpoint(), tmp_path), tmp_path)
    path = tmp_path / (WEIGHTS if layout == "safetensors" else "pytorch_model.bin")
    path.write_bytes(path.read_bytes()[:kept])
    message = refusal(tmp_path)
    assert str(path) in message and "truncated" in message
    if layout == "safetensors" and kept < 0:
        assert "tensor model." in message


@pytest.mark.parametrize(
    "header", [b"[]", b"{", b'{"a": 1}', b'{"a": {"data_offsets": [4, 0]}}', b"\xff\xfe\xfd"]
)
def test_a_damaged_header_is_named(header, tmp_path):
    take_apart(tiny_checkpoint(), tmp_path)
    (tmp_path / WEIGHTS).write_bytes(struct.pack("<Q", len(header)) + header)
    assert f"{WEIGHTS} is not a safetensors file" in refusal(tmp_path)


def test_a_missing_or_outside_shard_is_named(tmp_path):
    LAYOUTS["sharded"](take_apart(tiny_checkpoint(), tmp_path), tmp_path)
    (tmp_path / f"part1-{WEIGHTS}").unlink()
    assert f"has no part1-{WEIGHTS}" in refusal(tmp_path)
    index = {"weight_map": {UP: f"../{WEIGHTS}"}}
    (tmp_path / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    assert "outside" in refusal(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    LAYOUTS["bin"](take_apart(tiny_checkpoint(), tmp_path) | {"extra": Touch()}, tmp_path)
    assert "holds more than tensors" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()
