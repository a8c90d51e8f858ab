"""The table of operations, each with its candidates in order of preference."""

import logging

import torch
from torch import Tensor

from lockstep.kernels.cuda import flash
from lockstep.kernels.cuda.checks import fallbacks, matrix_trials, trials
from lockstep.kernels.cuda.checks.selfcheck import TOLERANCE, Candidate, Operation, Run, Trial
from lockstep.kernels.cuda.device.errors import UnsupportedOnCudaError
from lockstep.kernels.cuda.layout.products import DEQUANTIZE, Matmul, Tiling, plain_tile
from lockstep.kernels.cuda.triton import (
    attention,
    by_head,
    grouped,
    matmul,
    pictures,
    recurrence,
    rotary,
    rowwise,
    sampling,
    spans,
    unpacking,
)
from lockstep.kernels.reference.formulas import place_pictures

logger = logging.getLogger(__name__)

ATTENTION_BACKENDS = ("auto", "flash_attn", "triton_attn", "torch")
_ALIASES = {"flash": "flash_attn", "triton": "triton_attn"}
_DEQUANTIZED_VALUES = 2**27  # The most that are floats at one time, which take 256 MiB.

_TRITON_ATTENTION = Candidate("Triton", attention.attend)
_TORCH_ATTENTION = Candidate("PyTorch", fallbacks.attend, graph_tokens=0)


def cublas_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = x @ weight.T + bias`, written in place unless `out` is of a wider type."""
    if out.dtype == x.dtype:
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
    elif bias is None and x.is_cuda and hasattr(torch.ops.aten.mm, "dtype"):
        # From torch 2.8, logits can skip the rounding to 16 bits, which makes false ties.
        out.copy_(torch.ops.aten.mm.dtype(x, weight.T, out.dtype))
    else:
        out.copy_(torch.nn.functional.linear(x, weight, bias))


def _cublas(p: Matmul, tiling: Tiling) -> None:
    cublas_matmul(p.x, p.w.values, p.bias, p.out)


def _through_floats(p: Matmul) -> None:
    """Write a single quantized matrix out as floats, a piece at a time, for cuBLAS to multiply."""
    x, width = matmul.in_stored_order(p), p.out.shape[1]
    y = x.new_empty(len(x), p.height) if p.gated else p.out
    step = max(_DEQUANTIZED_VALUES // p.w.inputs // 256, 1) * 256
    floats = x.new_empty(min(step, p.height), p.w.inputs)
    for first in range(0, p.height, step):
        own, piece = slice(first, first + step), floats[: p.height - first]
        unpacking.dequantize(p.w, first, piece)
        cublas_matmul(x, piece, None if p.bias is None else p.bias[own], y[:, own])
    if p.gated or p.activation:
        rowwise.activate(y[:, :width], y[:, width:] if p.gated else None, p.out, p.activation, 0.0)


def tiled(p: Matmul, tiling: Tiling) -> None:
    """Compute `p` with the tile for its number of rows."""
    if (tile := tiling.tile(p)) == DEQUANTIZE:
        _through_floats(p)
    else:
        matmul.matmul(p, tile, tiling)


def _with_plain_tile(p: Matmul, tiling: Tiling) -> None:
    matmul.matmul(p, plain_tile(p), tiling)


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
    theirs = [Candidate("FlashAttention", run, 1, flash.why_unfit, demanded, flash.is_excused)]
    # Only ours reads a shared prefix once, and takes prompts and drafts inside a graph.
    return theirs + own, theirs + own if demanded else own + theirs


class Operations:
    """All that the back end launches."""

    def __init__(
        self, dtype: torch.dtype, attention_backend: str | None, deterministic: bool
    ) -> None:
        def operation(name: str, trial: Trial, *run: Candidate) -> Operation:
            return Operation(name, run, trial, TOLERANCE[dtype], may_fall_back=not deterministic)

        def simple(name: str, trial: Trial, kernel: Run, reference: Run) -> Operation:
            # The reference may read values back, so it is never captured.
            last = Candidate("PyTorch", reference, graph_tokens=0)
            return operation(name, trial, Candidate("Triton", kernel), last)

        self.fixed_order = deterministic
        self.norm = simple("norm", trials.norm, rowwise.norm, fallbacks.norm)
        self.activate = simple("activation", trials.activate, rowwise.activate, fallbacks.activate)
        self.write_kv = simple("cache write", trials.write_kv, rotary.write_kv, fallbacks.write_kv)
        self.recur = simple("recurrence", trials.recur, recurrence.recur, fallbacks.recur)
        self.attend_spans = simple(
            "span attention", trials.attend_spans, spans.attend_spans, fallbacks.attend_spans
        )
        self.pool_rows = simple("pooling", trials.pool_rows, spans.pool_rows, fallbacks.pool_rows)
        self.place = simple("picture placing", trials.place, pictures.place, place_pictures)
        self.clamp = simple("clamp", trials.clamp, pictures.clamp, fallbacks.clamp)
        self.sample = simple("sampling", trials.sample, sampling.sample, fallbacks.sample)
        self.lookup = simple("lookup", matrix_trials.lookup, rowwise.lookup, fallbacks.lookup)
        self.route = simple("routing", matrix_trials.route, grouped.route, fallbacks.route)
        self.sort = simple("row sorting", matrix_trials.sort, grouped.sort, fallbacks.sort)
        self.mix = simple("expert sum", matrix_trials.mix, grouped.mix, fallbacks.mix)
        self.by_head = simple(
            "matmul by head",
            matrix_trials.linear_by_head,
            by_head.linear_by_head,
            fallbacks.linear_by_head,
        )

        self._plain = simple("matmul", matrix_trials.matmul, _with_plain_tile, fallbacks.matmul)
        # Any matmul. Its tiles are measured against the plain tile, and that against PyTorch. The
        # plain tile keeps one order of summation, so --deterministic may fall back to it too.
        one_tile = Candidate("one plain tile", lambda p, tiling: self._plain(p.variant, p, tiling))
        self.multiply = Operation(
            "tiled matmul",
            [Candidate("Triton", tiled), one_tile],
            matrix_trials.tiles,
            TOLERANCE[dtype],
            may_fall_back=True,
        )
        # A single matrix of floats, with no activation.
        self.matmul = self._plain
        if not deterministic:
            self.matmul = operation(
                "matmul",
                matrix_trials.matmul,
                Candidate("cuBLAS", _cublas),
                Candidate("Triton", lambda p, tiling: self.multiply(p.variant, p, tiling)),
                Candidate("PyTorch", fallbacks.matmul),
            )

        prompt, usual = _attention_candidates(attention_backend, deterministic)
        # This follows from the options alone, so that all the ranks of a group pad alike.
        self.graphs_prompts = usual[:1] == [_TRITON_ATTENTION]
        self.attend = self.prefill = operation("attention", trials.attend, *usual, _TORCH_ATTENTION)
        if prompt != usual:
            self.prefill = operation("prefill attention", trials.attend, *prompt, _TORCH_ATTENTION)

        # The other operations of a forward pass. Triton is the first choice of each.
        self._others = (
            self.lookup, self.route, self.sort, self._plain, self.multiply, self.mix, self.norm,
            self.activate, self.write_kv, self.recur, self.by_head, self.attend_spans,
            self.pool_rows, self.place, self.clamp,
        )  # fmt: skip

    @property
    def graph_tokens(self) -> int:
        """The most new tokens a sequence may have in a step that a graph serves."""
        in_graphs = (self.attend, self.matmul, *self._others)
        return min(candidate.graph_tokens for op in in_graphs for candidate in op.in_use)

    @property
    def graphs_long_prompts(self) -> bool:
        """Whether a graph serves long prompts too, because no other kernel is quicker on them."""
        return all(candidate is _TRITON_ATTENTION for candidate in self.prefill.in_use)

    def describe(self) -> str:
        """The attention and matmul kernels, and any other that is not the usual one."""
        named = [self.prefill] if self.prefill is not self.attend else []
        named += [self.attend, self.matmul]
        named += [op for op in (*self._others, self.sample) if _names(op) != "Triton"]
        return ", ".join(f"{_names(op)} {op.name}" for op in named)


def _names(operation: Operation) -> str:
    return " and ".join(candidate.name for candidate in operation.in_use)
