"""Nothing that a host chooses for itself reaches a result: its libm, or a thread's float modes."""

import ast
import ctypes
import decimal
import platform
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from lockstep.kernels import arithmetic
from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.workers.architectures.rope import Rope
from lockstep.workers.models.blocks.rope_tables import rope_tables
from tests.support.cpu.steps import linear, randn, sampling_inputs

CHECKOUT = Path(__file__).parents[3]
LIBM = ctypes.CDLL("libm.so.6")
ROUND_UP = {"x86_64": 0x800, "aarch64": 0x400000}
# The code that prepares a model's numbers, or ranks its replies.
ON_THE_PATH = [
    "kernels/cpu",
    "workers/architectures",
    "workers/loading",
    "workers/models",
    "workers/rank/listed_logprobs.py",
    "workers/engine/sampling",
    "workers/engine/step",
    "cluster/requests/beams.py",
    "cluster/requests/replies/choice.py",
    "cluster/requests/sampled.py",
]
INEXACT = re.compile(
    r"(exp(2|m1)?|log(2|10|1p)?|pow(er)?|a?(cos|sin|tan)h?|erfc?|rsqrt|sigmoid|(log_)?softmax"
    r"|logsumexp|mean|std|dot|matmul|einsum|rand(n|int)?|(cum|nan)?sum|cumprod)_?"
)
# Even the built-in `sum` rounds floats differently from Python 3.12 on. These add integers.
SUMS_OF_INTEGERS = re.compile(
    r"sum\((heights|shelves|widest|self\.tracks|(\S+\.)?widths)\)"
    r"|sum\(\((len\(\S+\)|width|\w+\.(nbytes|slot_bytes|position_values)) for .*\)"
    r"|\w+\.cumsum\(dtype=np\.int32\)"
)


def symbols(path, which):
    listed = subprocess.check_output(["nm", "--dynamic", "-j", which, path], text=True)
    return {line.partition("@")[0] for line in listed.split()}


def test_the_module_takes_no_arithmetic_from_libm():
    (libm,) = set(re.findall(r"/\S*/libm(?:\.so|-2)\S*", Path("/proc/self/maps").read_text()))
    offered = symbols(libm, "--defined-only")
    assert {"exp", "fmaf", "sqrtf"} <= offered
    assert symbols(_native.__file__, "--undefined-only") & offered == {"fegetenv", "fesetenv"}


def is_inexact(node):
    """Whether IEEE 754 leaves its bits open: a function, a power, or a sum in no stated order."""
    match node:
        case ast.Call() if SUMS_OF_INTEGERS.fullmatch(ast.unparse(node)):
            return False
        case (
            ast.Call(func=ast.Attribute(attr=name) | ast.Name(id="sum" | "pow" as name))
            | ast.Attribute(value=ast.Name(id="math" | "np" | "torch"), attr=name)
        ):
            return bool(INEXACT.fullmatch(name))
        case ast.ImportFrom(module="math" | "numpy" | "torch", names=names):
            return any(INEXACT.fullmatch(alias.name) for alias in names)
        case ast.BinOp(op=ast.Pow()):
            return not re.fullmatch(r"2(\.0)? \*\* \(?-?\d+\)?", ast.unparse(node))
        case ast.AugAssign(op=ast.Pow() | ast.MatMult()) | ast.BinOp(op=ast.MatMult()):
            return True
    return False


def inexact_expressions(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if is_inexact(node)]


def test_the_search_tells_inexact_from_exact():
    inexact = ["from math import log", "f(np.exp)", "x.mean()", "sum(floats)", "x.sum()"]
    inexact += ["x.cumsum()", "a @ b", "a @= b", "pow(a, b)", "d**-0.5", "x **= y", "2**0.3"]
    assert [source for source in inexact if not inexact_expressions(source)] == []
    assert not inexact_expressions("2**31 + 2.0**-53 + math.sqrt(x) + sum(len(x) for x in y)")


def test_python_takes_none_from_libm_numpy_or_torch():
    for place in map(CHECKOUT.joinpath, ON_THE_PATH):
        for path in place.rglob("*.py") if place.is_dir() else [place]:
            found = set(inexact_expressions(path.read_text()))
            assert not found, f"{path} should use kernels/arithmetic.py"


def test_powers_ignore_the_callers_decimal_context():
    with decimal.localcontext(prec=3, traps=[decimal.FloatOperation, decimal.Inexact]):
        assert arithmetic.log(10) == 2.302585092994046
        powers = [arithmetic.power(*pair) for pair in [(2, 0.5), (64, -0.5), (7, 1), (9, 0)]]
    assert powers == [1.4142135623730951, 0.125, 7, 1]


def test_rotary_tables_are_as_close_as_f32_allows():
    # The first pair turns one radian for each position.
    tables, angles = rope_tables(Rope(4, 1e4), 2**17, torch.device("cpu")), np.arange(2.0**17)
    for table, exact in ((tables.cos, np.cos(angles)), (tables.sin, np.sin(angles))):
        np.testing.assert_allclose(table[:, 0].double(), exact, rtol=2**-24, atol=1e-15)


@contextmanager
def flushing_and_rounding_up():
    assert torch.set_flush_denormal(True) and LIBM.fesetround(ROUND_UP[platform.machine()]) == 0
    try:
        yield
    finally:
        LIBM.fesetround(0)
        torch.set_flush_denormal(False)


@pytest.mark.skipif(platform.machine() not in ROUND_UP, reason="its rounding modes are not known")
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_callers_float_modes_change_nothing_and_are_left_alone(isa, quantization):
    x, weight, logits = randn(40, 300), randn(200, 300, seed=1), randn(40, 500)
    x[::2] *= 1e-40
    inputs = sampling_inputs(40, temperature=1, num_logprobs=5)

    def run():
        kernels = CpuKernels(2)
        out = linear(kernels, x, weight, quantization=quantization)
        return out.numpy().tobytes(), kernels.sample(logits, inputs).top_logprobs.tobytes()

    expected = run()
    with flushing_and_rounding_up():
        assert run() == expected
        assert LIBM.fegetround() == ROUND_UP[platform.machine()] and not (x[0] * 1).any()
