"""Integer weights as floats. `layout.levels` describes the words that these kernels read."""

import math

import triton
import triton.language as tl

from lockstep.kernels.cuda.layout.weights import Matrices


@triton.jit
def _masked(words, MASK: tl.constexpr, POWER: tl.constexpr):
    """`words & MASK ^ POWER` in one instruction, which the compiler would split into several."""
    operands = [words, tl.full((), MASK, tl.int32), tl.full((), POWER, tl.int32)]
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1
    )


@triton.jit
def rounded_fma(a, b, c):
    """`a * b + c`, rounded once. The compiler would take 16-bit values one at a time."""
    if a.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2
        )
    elif a.dtype == tl.float16:
        return tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2
        )
    else:
        return a * b + c


@triton.jit
def in_input_order(both):
    """[rows, inputs], from a value for each row, word, place and half of a word."""
    ROWS: tl.constexpr = both.shape[0]
    UNITS: tl.constexpr = both.shape[1] // 8
    PLACES: tl.constexpr = both.shape[2]
    both = tl.reshape(both, (ROWS, UNITS, 4, 2, PLACES, 2))
    return tl.reshape(tl.permute(both, (0, 1, 3, 4, 2, 5)), (ROWS, UNITS * 16 * PLACES))


@triton.jit
def _levels(
    words, MASK: tl.constexpr, POWER: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr
):
    """`level & MASK ^ POWER` for each level of `words` [rows, words], read as a float."""
    shifted = words[:, :, None] >> (BITS * tl.arange(0, 16 // BITS))[None, None, :]
    if tl.float32 == DTYPE:
        both = tl.join(shifted, shifted >> 16) & MASK ^ POWER
    else:
        pairs = _masked(shifted, MASK * 0x10001, POWER * 0x10001)
        both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return in_input_order(both.to(DTYPE, bitcast=True))


@triton.jit
def for_each_input(each_run, RUN: tl.constexpr):
    """[rows, inputs], from a value for each row and each `RUN` of its inputs."""
    ROWS: tl.constexpr = each_run.shape[0]
    RUNS: tl.constexpr = each_run.shape[1]
    spread = tl.broadcast_to(each_run[:, :, None], (ROWS, RUNS, RUN))
    return tl.reshape(spread, (ROWS, RUNS * RUN))


@triton.jit
def block_of_words(
    values, n, turn,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    """The words of rows `n` for one turn of a loop, and the group of each `RUN` of their inputs."""
    WORDS: tl.constexpr = (DEPTH + 63) // 64 * 2 * BITS
    BLOCK_W: tl.constexpr = BLOCK_K * BITS // 32
    word = turn * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    source = values + n.to(tl.int64)[:, None] * WORDS + word
    group = (turn * BLOCK_K + RUN * tl.arange(0, BLOCK_K // RUN)) // GROUP_SIZE
    if DEPTH % BLOCK_K == 0:
        words = tl.load(source)
    else:
        words = tl.load(source, word < WORDS, 0)
        group = tl.minimum(group, (DEPTH - 1) // GROUP_SIZE)
    return words, group


@triton.jit
def dequantized(
    values, scales, n, height, turn,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr,
    RUN: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """One block of the weights of rows `n`. Each `RUN` of inputs lies within one group.

    A card converts integers to floats at a fraction of its usual rate. So a level is written into
    the mantissa of a power of two whose last place is 1, and that power is subtracted, exactly.
    """
    words, group = block_of_words(values, n, turn, DEPTH, GROUP_SIZE, BITS, BLOCK_K, RUN)
    # A group's scale and zero point come in one load, which is wide enough to be prefetched.
    both = tl.load(scales + n[:, None] + group[None, :] * height)
    if tl.float32 == DTYPE:
        scale, zero = both.to(tl.int32), (both >> 32).to(tl.int32)
    else:
        scale, zero = both.to(tl.int16), (both >> 16).to(tl.int16)
    scale, zero = scale.to(DTYPE, bitcast=True), zero.to(DTYPE, bitcast=True)
    one = tl.full((), 1.0, DTYPE)
    if tl.float32 == DTYPE:
        levels = _levels(words, (1 << BITS) - 1, 0x4B000000, BITS, DTYPE)
        offset = -8388608.0 - zero
    elif tl.float16 == DTYPE:
        levels = _levels(words, (1 << BITS) - 1, 0x6400, BITS, DTYPE)
        offset = -1024.0 - zero
    elif BITS == 4:
        levels = _levels(words, 0xF, 0x4300, BITS, DTYPE)
        offset = -128.0 - zero
    else:
        # bf16 has room for seven bits. The eighth chooses whether 128 or 256 is subtracted.
        eighth = _levels(words, 0x80, 0x4380, BITS, DTYPE)
        low = _levels(words, 0x7F, 0x4300, BITS, DTYPE)
        levels = rounded_fma(eighth, tl.full((), -1.0, DTYPE), low)
        offset = 128.0 - zero
    steps = rounded_fma(levels, one, for_each_input(offset.to(DTYPE), RUN))
    return rounded_fma(steps, for_each_input(scale, RUN), tl.full((), 0.0, DTYPE))


def run_length(w: Matrices, block: int) -> int:
    """The most inputs of an aligned block of them that are sure to share a group."""
    return block if w.group_size >= w.inputs else math.gcd(w.group_size, block)
