"""The table of operations, each with its candidates in order of preference."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.cuda import flash
from lockstep.kernels.cuda.checks import fallbacks, trials
from lockstep.kernels.cuda.checks.selfcheck import TOLERANCE, Candidate, Operation
from lockstep.kernels.cuda.device.errors import UnsupportedOnCudaError
from lockstep.kernels.cuda.matrix_operations import MatrixOperations
from lockstep.kernels.cuda.triton import attention, rotary, rowwise, sampling

logger = logging.getLogger(__name__)

ATTENTION_BACKENDS = ("auto", "flash_attn", "triton_attn", "torch")
_ALIASES = {"flash": "flash_attn", "triton": "triton_attn"}

_TRITON_ATTENTION = Candidate("Triton", attention.attend)
_TORCH_ATTENTION = Candidate("PyTorch", fallbacks.attend, graph_tokens=0)


def _attention_candidates(
    requested: str | None, deterministic: bool
) -> tuple[list[Candidate], list[Candidate]]:
    """The tuned candidates for steps that hold long prompts, and for all other steps."""
    name = (requested or "auto").lower()
    name = _ALIASES.get(name, name)
    if name not in ATTENTION_BACKENDS:
        raise UnsupportedOnCudaError(
            f"--attention-backend {requested!r} is not one of {', '.join(ATTENTION_BACKENDS)}"
        )
    if deterministic and name in ("flash_attn", "torch"):
        raise UnsupportedOnCudaError(
            f"--attention-backend {name} sums in an order that follows the batch, so it cannot "
            "be used with --deterministic"
        )
    own = [] if name == "torch" else [_TRITON_ATTENTION]
    if deterministic or name in ("triton_attn", "torch"):
        return own, own
    demanded = name == "flash_attn"
    try:
        run = flash.load_flash_attention()
    except ImportError as error:
        if demanded:
            raise UnsupportedOnCudaError(
                f"--attention-backend flash_attn needs vLLM's build of FlashAttention, and the "
                f"torch that it was built for: run `{flash.INSTALL}` ({error})"
            ) from error
        logger.debug("FlashAttention is not used: %s", error)
        return own, own
    theirs = [Candidate("FlashAttention", run, 1, flash.why_unfit, demanded)]
    # Only ours reads a shared prefix once, and takes prompts and drafts inside a graph.
    return theirs + own, theirs + own if demanded else own + theirs


class Operations:
    """All that the back end launches."""

    def __init__(
        self, dtype: torch.dtype, attention_backend: str | None, deterministic: bool
    ) -> None:
        def operation(name: str, trial: Callable[..., list[Tensor]], *run: Candidate) -> Operation:
            return Operation(name, run, trial, TOLERANCE[dtype], may_fall_back=not deterministic)

        def simple(
            name: str, trial: Callable[..., list[Tensor]], *runs: Callable[..., object]
        ) -> Operation:
            # The reference may read values back, so it is never captured.
            last = Candidate("PyTorch", runs[1], graph_tokens=0)
            return operation(name, trial, Candidate("Triton", runs[0]), last)

        self.matrices = MatrixOperations(dtype, deterministic)
        self.norm = simple("norm", trials.norm, rowwise.norm, fallbacks.norm)
        self.activate = simple("activation", trials.activate, rowwise.activate, fallbacks.activate)
        self.write_kv = simple("cache write", trials.write_kv, rotary.write_kv, fallbacks.write_kv)
        self.sample = simple("sampling", trials.sample, sampling.sample, fallbacks.sample)
        prompt, usual = _attention_candidates(attention_backend, deterministic)
        # This follows from the options alone, so that all the ranks of a group pad alike.
        self.graphs_prompts = usual[:1] == [_TRITON_ATTENTION]
        self.attend = self.prefill = operation("attention", trials.attend, *usual, _TORCH_ATTENTION)
        if prompt != usual:
            self.prefill = operation("prefill attention", trials.attend, *prompt, _TORCH_ATTENTION)
        self._in_graphs = (
            self.attend, self.matrices.matmul, *self.matrices.others, self.norm, self.activate,
            self.write_kv,
        )  # fmt: skip

    @property
    def graph_tokens(self) -> int:
        """The most new tokens a sequence may have in a step that a graph serves."""
        return min(candidate.graph_tokens for op in self._in_graphs for candidate in op.in_use)

    @property
    def graphs_long_prompts(self) -> bool:
        """Whether a graph serves long prompts too, because no other kernel is quicker on them."""
        return all(candidate is _TRITON_ATTENTION for candidate in self.prefill.in_use)

    def describe(self) -> str:
        """The attention and matmul kernels, and any other that is not the usual one."""
        named = [self.prefill] if self.prefill is not self.attend else []
        named += [self.attend, self.matrices.matmul]
        named += [op for op in (*self._in_graphs[2:], self.sample) if _names(op) != "Triton"]
        return ", ".join(f"{_names(op)} {op.name}" for op in named)


def _names(operation: Operation) -> str:
    return " and ".join(candidate.name for candidate in operation.in_use)
