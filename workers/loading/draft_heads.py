"""Finds the draft head that `speculative_config` asks for, and checks that it fits the model."""

from dataclasses import replace

from lockstep.protos.config import DraftHeadKind, ModelConfig, SpeculativeConfig
from lockstep.protos.errors import ModelError
from lockstep.protos.model import ResolvedModel
from lockstep.workers.architectures.families import describe, describe_head
from lockstep.workers.architectures.families.eagle3 import is_eagle3
from lockstep.workers.loading.source import open_source
from lockstep.workers.loading.weight_files import fetch_weight_files


def resolve_head(
    served: ResolvedModel, speculative: SpeculativeConfig
) -> tuple[DraftHeadKind, ResolvedModel] | None:
    """The head's kind and its checkpoint, or None if it asks for n-grams or a whole draft model."""
    own, name, source = served.config, speculative.model, None
    if speculative.method == "ngram":
        return None
    # A head has no adapters, and follows the served model as far as that goes.
    head = replace(served, config=replace(own, lora=None))
    if name is not None and not (speculative.method == "mtp" and name == served.name):
        source = open_source(name, None, own.download_dir)
        source.require("config.json")
        config = ModelConfig(
            source.location,
            source.revision,
            download_dir=own.download_dir,
            quantization=served.quantization,
            load_format="dummy" if own.load_format == "dummy" else "auto",
        )
        head = replace(served, config=config, name=name, hf_config=source.read_json("config.json"))
    if speculative.method == "draft_model" and not is_eagle3(head.hf_config):
        return None
    kind: DraftHeadKind = "mtp" if speculative.method == "mtp" else "eagle3"
    try:
        described = describe_head(kind, head.hf_config, describe(served.hf_config))
    except ModelError as error:
        raise ModelError(f"speculative_config: {kind} from {head.name}: {error}") from None
    if source:
        fetch_weight_files(head.config, described.architecture, source)
    return kind, head
