"""A model and its tokenizer, resolved once at start and passed on as plain data."""

from dataclasses import dataclass, field

from lockstep.protos.config import DraftHeadKind, DType, ModelConfig, Quantization
from lockstep.protos.pictures import VisionSpec

# A file's inode, size, and times of writing and of change. Any write to the file alters it.
FileStamp = tuple[int, int, int, int]

# How a byte-level tokenizer spells bytes: printable ones as themselves, the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHAR = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


@dataclass(frozen=True)
class ResolvedModel:
    """A checkpoint whose revision is pinned and whose defaults are filled in."""

    config: ModelConfig  # `revision` is a commit hash; a folder is an absolute path
    name: str  # as the user wrote it
    hf_config: dict[str, object] = field(repr=False)  # config.json, with overrides applied
    dtype: DType
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    # generation_config.json's sampling defaults, under `SamplingParams` names.
    default_sampling: dict[str, float] = field(default_factory=dict)
    vision: VisionSpec | None = None  # None if it has no tower, or may be sent no picture

    @property
    def quantization(self) -> Quantization | None:
        """What is done to the weights at load."""
        asked = self.config.quantization
        return asked if asked == "int8" or asked == "int4" else None


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that fits the model, as any host can find it again."""

    location: str  # an absolute path, or a name on the hub
    revision: str | None
    digest: str  # of its files


@dataclass(frozen=True)
class TokenizerSpec:
    """All that `tokenizers` and Jinja need, so that no actor imports `transformers`."""

    tokenizer_json: str = field(repr=False)
    chat_templates: dict[str, str] = field(repr=False)  # "default", and perhaps "tool_use"
    special_tokens: dict[str, str]  # bos_token, eos_token and so on, as templates name them
    eos_token_id: int | None
    class_name: str = "TokenizersBackend"  # as tokenizer_config.json has it; only clients read it


@dataclass(frozen=True)
class FileDigest:
    """What one file of weights held while it had this stamp."""

    name: str
    sha256: str
    stamp: FileStamp


@dataclass(frozen=True)
class ModelBundle:
    """What is served."""

    model: ResolvedModel  # its `eos_token_ids` include the tokenizer's
    tokenizer: TokenizerSpec
    version: str  # a digest of the weights, the config and the tokenizer
    weights: tuple[FileDigest, ...] = ()
    draft: ResolvedModel | None = None
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by the names that clients use
    draft_head: DraftHeadKind | None = None  # set if `draft` is a head, and not a whole model
    adapter_roots: dict[str, str] = field(default_factory=dict)  # where added adapters came from
