"""What a trainer may ask of a served model. Every command is answered with a `TrainingState`."""

from dataclasses import dataclass
from typing import Literal, Protocol, get_args

from lockstep.protos.reading.checks import check_integer, check_text, invalid

# What becomes of the requests in flight. vLLM's "keep" carries them over to the next weights. No
# reply here mixes two versions, so they finish first, as under "wait".
PauseMode = Literal["abort", "wait", "keep"]
WAKE_TAGS = ("weights", "kv_cache")
MAX_NAME_CHARS = 1024
MAX_PATH_CHARS = 4096
# A `SendTensors` of this much data, in so many pieces, fits in one gRPC message.
MAX_SENT_BYTES, MAX_SENT_PIECES = 3 * 2**20, 512


def _check_given(name: str, value: object, most_chars: int) -> None:
    if not check_text(name, value, most_chars) or "\0" in str(value):
        raise invalid(name, "must not be empty, nor hold a null character")


def _check_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise invalid("mode", f"must be abort, wait or keep, got {mode!r:.80}")


@dataclass(frozen=True)
class TrainingState:
    """A model, as a command has left it."""

    fingerprint: str = ""
    version: str = ""  # the digest of the weights that it serves, or will wake with
    paused: bool = False
    asleep: bool = False
    updating: bool = False  # an update has been started, and not finished
    label: str = ""  # the trainer's own name for the weights, vLLM's `weight_version`
    settings: str = "{}"  # JSON: the options that a trainer checks, laid out as vLLM's config


@dataclass(frozen=True)
class GetTrainingState:
    """Change nothing."""


@dataclass(frozen=True)
class Pause:
    """Make new requests wait until `Resume`. It is answered once none is in flight."""

    mode: PauseMode = "abort"
    clear_cache: bool = True

    def __post_init__(self) -> None:
        _check_mode(self.mode)


@dataclass(frozen=True)
class Resume:
    """End a pause."""


@dataclass(frozen=True)
class Sleep:
    """Free the weights and the pages until `WakeUp`. Level 0 only stops serving."""

    level: int = 1
    mode: PauseMode = "abort"

    def __post_init__(self) -> None:
        check_integer("level", self.level, 0, 2)
        _check_mode(self.mode)


@dataclass(frozen=True)
class WakeUp:
    """Load the model again, once every one of `WAKE_TAGS` has been named. No tag names them all."""

    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for tag in self.tags:
            if tag not in (*WAKE_TAGS, "scheduling"):
                raise invalid("tags", f"may hold weights, kv_cache and scheduling, got {tag!r:.80}")


@dataclass(frozen=True)
class ResetPrefixCache:
    """Forget every cached page. Running requests keep theirs."""

    reset_running_requests: bool = False  # vLLM needs this to reset while requests run.
    reset_external: bool = False  # Also remove this model's pages from `kv_cache_dir`.


@dataclass(frozen=True)
class LoadAdapter:
    """Serve a LoRA adapter under a name. Only `load_inplace` replaces one that has the name."""

    lora_name: str = ""
    lora_path: str = ""
    load_inplace: bool = False

    def __post_init__(self) -> None:
        _check_given("lora_name", self.lora_name, MAX_NAME_CHARS)
        _check_given("lora_path", self.lora_path, MAX_PATH_CHARS)


@dataclass(frozen=True)
class UnloadAdapter:
    """Stop serving an adapter. Its requests in flight finish."""

    lora_name: str = ""

    def __post_init__(self) -> None:
        _check_given("lora_name", self.lora_name, MAX_NAME_CHARS)


@dataclass(frozen=True)
class StartUpdate:
    """Begin to gather new weights, and drop any that were being gathered.

    The update's later commands must bring the same `update_id`, so that two trainers cannot mix.
    """

    update_id: str = ""

    def __post_init__(self) -> None:
        check_text("update_id", self.update_id, MAX_NAME_CHARS)


@dataclass(frozen=True)
class SendFolder:
    """Take the update's weights from a whole checkpoint on the server's host."""

    update_id: str = ""
    folder: str = ""

    def __post_init__(self) -> None:
        _check_given("folder", self.folder, MAX_PATH_CHARS)


@dataclass(frozen=True)
class TensorPiece:
    """Some of a tensor's bytes, row-major and little-endian. Its pieces come in order."""

    name: str = ""
    dtype: str = ""  # as torch names it, such as "bfloat16"
    shape: tuple[int, ...] = ()
    offset: int = 0
    data: bytes = b""


@dataclass(frozen=True)
class SendTensors:
    """Add to the update's tensors."""

    update_id: str = ""
    pieces: tuple[TensorPiece, ...] = ()


@dataclass(frozen=True)
class JoinTrainer:
    """Join a trainer's NCCL group. `init_info` is the JSON of vLLM's field of that name."""

    init_info: str = "{}"


@dataclass(frozen=True)
class LeaveTrainer:
    """Leave that group, if one is joined."""


@dataclass(frozen=True)
class ReceiveTensors:
    """Add the tensors that the trainer broadcasts. `update_info` is JSON, likewise."""

    update_id: str = ""
    update_info: str = "{}"


@dataclass(frozen=True)
class FinishUpdate:
    """Serve all that the update has gathered, or else raise and change nothing."""

    update_id: str = ""
    label: str = ""
    discard: bool = False  # drop the update instead

    def __post_init__(self) -> None:
        check_text("weight_version", self.label, MAX_NAME_CHARS)


NcclCommand = JoinTrainer | LeaveTrainer | ReceiveTensors
Command = (
    GetTrainingState
    | Pause
    | Resume
    | Sleep
    | WakeUp
    | ResetPrefixCache
    | LoadAdapter
    | UnloadAdapter
    | StartUpdate
    | SendFolder
    | SendTensors
    | NcclCommand
    | FinishUpdate
)


class TrainingService(Protocol):
    """A cluster, or a client of one."""

    async def train(self, command: Command, model: str | None = None) -> TrainingState:
        """Carry out a command on the model of this name. With no name there must be only one."""
