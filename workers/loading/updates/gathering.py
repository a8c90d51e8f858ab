"""Gathers an update's weights into a private copy, which is then a whole checkpoint."""

import contextlib
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path

from lockstep.protos.errors import ModelError
from lockstep.protos.model import ModelBundle
from lockstep.protos.training import TensorPiece
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.matrices.mlp import (
    expert_projections,
    mixture_projections,
    stacked_experts_name,
)
from lockstep.workers.loading.resolve import resolve_config
from lockstep.workers.loading.source import Folder
from lockstep.workers.loading.updates.copies import Copy
from lockstep.workers.loading.updates.shards import ShardWriter
from lockstep.workers.loading.version import check_unchanged, digest_weights, model_version
from lockstep.workers.loading.weight_files import fetch_weight_files, own_name, read_header


class Gathering:
    """One folder, or any number of tensors. Its methods block, and one thread at a time may call.

    The config and the tokenizer stay those that are served.
    """

    def __init__(self) -> None:
        self.copy = Copy.new()
        self._writer = ShardWriter(self.copy.path)
        self._has_folder = False

    def add_folder(self, folder: str, served: ModelBundle) -> None:
        self._check_alone(bool(self._writer.names))
        path = Path(folder)
        if not (path.is_absolute() and path.is_dir()):
            raise ModelError(f"{folder} is not the absolute path of a folder on the server's host")
        model, source = served.model, Folder(path)
        config = replace(
            model.config, model=folder, revision=None, load_format="auto", weights_dir=None
        )
        architecture = describe(model.hf_config)
        if source.find("config.json"):
            _check_alike(describe(resolve_config(config)[0].hf_config), architecture, folder)
        self._has_folder = True
        for file in fetch_weight_files(config, architecture, source):
            self.copy.add(file)

    def add_pieces(self, pieces: Iterable[TensorPiece]) -> None:
        self._check_alone(False)
        for piece in pieces:
            self._writer.add(piece)

    def finish(self, served: ModelBundle) -> ModelBundle:
        """The bundle that names the new weights. `with_version` has yet to hash them."""
        if (pooling := describe(served.model.hf_config).pooling) and pooling.pooler.folders:
            raise ModelError(
                f"{served.model.name} has weights in {pooling.pooler.folders[0]}, which an update "
                "cannot change; `lockstep deploy` can"
            )
        if not self._has_folder:
            if not self._writer.names:
                raise ModelError("the update has no tensors")
            self._writer.finish()
            self._carry_over(served)
            self._writer.finish()
        config = replace(served.model.config, load_format="auto", weights_dir=str(self.copy.path))
        return replace(served, model=replace(served.model, config=config), version="", weights=())

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # a full disk refuses what is still buffered
            self._writer.close()
        self.copy.release()

    def _check_alone(self, has_tensors: bool) -> None:
        if self._has_folder or has_tensors:
            raise ModelError("an update has either one folder or tensors")

    def _carry_over(self, served: ModelBundle) -> None:
        """Add the served tensors that were not sent, if they are still in safetensors files."""
        arch = describe(served.model.hf_config)
        names = arch.names
        sent = {own_name(name, names.prefixes, names.renamed) for name in self._writer.names}
        replaced = _replaced_modules(arch, sent)
        try:
            check_unchanged(served)
        except ModelError:
            return  # The trainer has saved over them, so it must send every tensor.
        for path in fetch_weight_files(served.model.config, arch):
            for name, stored in read_header(path).items() if path.suffix == ".safetensors" else ():
                own = own_name(name, names.prefixes, names.renamed)
                if own not in sent and own.rpartition(".")[0] not in replaced:
                    self._writer.carry_over(path, name, stored)


def with_version(bundle: ModelBundle) -> ModelBundle:
    """The bundle with the digests of its weights."""
    weights = digest_weights(bundle.model)
    version = model_version(bundle.model, bundle.tokenizer, weights)
    return replace(bundle, version=version, weights=weights)


def _check_alike(new: Architecture, served: Architecture, folder: str) -> None:
    for field in fields(Architecture):
        if getattr(new, field.name) != getattr(served, field.name):
            raise ModelError(
                f"config.json in {folder} describes another model: it differs in {field.name}. "
                "An update changes only weights; `lockstep deploy` changes the model."
            )


def _replaced_modules(arch: Architecture, sent: set[str]) -> set[str]:
    """The modules that a sent tensor stands for, though it has another name."""
    replaced = set()
    # A model in training lists a tied table once, and its checkpoint may hold it twice.
    tables = {arch.names.embedding, arch.names.head}
    if arch.tied_head and any(f"{table}.weight" in sent for table in tables):
        replaced |= tables
    # It also holds a layer's experts in one tensor, where most checkpoints have one for each.
    for layer in filter(arch.has_experts, range(len(arch.layers))):
        if stacked_experts_name(arch, layer) in sent:
            experts = expert_projections(arch, layer, stacked=False)
            replaced |= {matrix.name for expert in experts for matrix in expert.matrices}
            apart, stacked = (
                mixture_projections(arch, layer, s).router.name for s in (False, True)
            )
            replaced |= {apart} - {stacked}
    return replaced
