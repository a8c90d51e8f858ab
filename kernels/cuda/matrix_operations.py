"""The operations that read matrices, each with its candidates in order of preference."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.cuda.checks import matrix_fallbacks as fallbacks
from lockstep.kernels.cuda.checks import matrix_trials as trials
from lockstep.kernels.cuda.checks.selfcheck import TOLERANCE, Candidate, Operation
from lockstep.kernels.cuda.triton import grouped, matmul, rowwise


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


class MatrixOperations:
    """Table lookups, matmuls, and the routing of rows to experts and adapters."""

    def __init__(self, dtype: torch.dtype, deterministic: bool) -> None:
        def operation(name: str, trial: Callable[..., list[Tensor]], *run: Candidate) -> Operation:
            return Operation(name, run, trial, TOLERANCE[dtype], may_fall_back=not deterministic)

        def simple(
            name: str, trial: Callable[..., list[Tensor]], *runs: Callable[..., object]
        ) -> Operation:
            # The reference may read values back, so it is never captured.
            last = Candidate("PyTorch", runs[1], graph_tokens=0)
            return operation(name, trial, Candidate("Triton", runs[0]), last)

        self.lookup = simple("lookup", trials.lookup, rowwise.lookup, fallbacks.lookup)
        self.route = simple("routing", trials.route, grouped.route, fallbacks.route)
        self.sort = simple("row sorting", trials.sort, grouped.sort, fallbacks.sort)
        self.multiply = simple(
            "grouped matmul", trials.multiply, grouped.multiply, fallbacks.multiply
        )
        self.mix = simple("expert sum", trials.mix, grouped.mix, fallbacks.mix)
        matmuls = [Candidate("Triton", matmul.matmul), Candidate("PyTorch", fallbacks.matmul)]
        if not deterministic:
            matmuls.insert(0, Candidate("cuBLAS", cublas_matmul))
        self.matmul = operation("matmul", trials.matmul, *matmuls)

    @property
    def others(self) -> tuple[Operation, ...]:
        """Every operation but `matmul`. Triton is the first choice of each."""
        return (self.lookup, self.route, self.sort, self.multiply, self.mix)
