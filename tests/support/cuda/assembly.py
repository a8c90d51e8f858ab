"""Runs the kernels' inline PTX in Triton's interpreter, from its text, by NVIDIA's definitions."""

import re
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _lop3(table, a, b, c):
    """Bit `4a + 2b + c` of the table is the result for the bits a, b and c."""
    result = np.zeros_like(a.data)
    for case in range(8):
        if table >> case & 1:
            x, y, z = (v.data if case & bit else ~v.data for v, bit in ((a, 4), (b, 2), (c, 1)))
            result |= x & y & z
    return TensorHandle(result, a.dtype.scalar)


def _fma(name, *operands):
    """For the kernels' operands float32 is exact, so the only rounding is the last."""
    dtype, own = {"bf16": (torch.bfloat16, tl.bfloat16), "f16": (torch.float16, tl.float16)}[name]
    assert all(operand.dtype.scalar == own for operand in operands)
    a, b, c = (torch.from_numpy(np.array(x.data).view(np.int16)).view(dtype) for x in operands)
    result = (a.float() * b.float() + c.float()).to(dtype).view(torch.int16).numpy()
    return TensorHandle(result.view(operands[0].data.dtype), own)


def _run(builder, text, constraints, operands, types, is_pure, pack):
    assert constraints == "=r,r,r,r"
    if pack == 1 and (lop3 := re.fullmatch(r"lop3\.b32 \$0, \$1, \$2, \$3, (\w+);", text)):
        result = _lop3(int(lop3[1], 16), *operands)
    elif pack == 2 and (fma := re.fullmatch(r"fma\.rn\.(b?f16)x2 \$0, \$1, \$2, \$3;", text)):
        result = _fma(fma[1], *operands)
    else:
        raise NotImplementedError(f"the interpreter has not been taught {text!r}")
    return SimpleNamespace(get_result=[result].__getitem__)


def teach_assembly():
    InterpreterBuilder.create_inline_asm = _run
