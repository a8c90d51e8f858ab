"""FP8 and FP4 weights as wider floats, on cards that have neither type.

A code whose exponent and mantissa are moved into those of a wider float keeps its value, but for
a power of two. That holds for subnormals too. The scale makes up for the power of two.
"""

import triton
import triton.language as tl

from lockstep.kernels.cuda.triton.integers import (
    block_of_words,
    for_each_input,
    in_input_order,
    rounded_fma,
)


@triton.jit
def _masked_onto(words, MASK: tl.constexpr, onto):
    """`words & MASK ^ onto` in one instruction."""
    operands = [words, tl.full((), MASK, tl.int32), onto]
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _widened(words, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """The codes of `words` [rows, words], each with the bias of `DTYPE`'s exponent."""
    # This is how many more bits the wider float's exponent has.
    GAP: tl.constexpr = (5 if tl.float16 == DTYPE else 8) - BITS // 2
    SIZE: tl.constexpr = (1 << BITS - 1) - 1 << 16 - BITS - GAP
    tops = words[:, :, None] << (16 - BITS - BITS * tl.arange(0, 16 // BITS))[None, None, :]
    pairs = _masked_onto(tops >> GAP, SIZE * 0x10001, tops & -0x7FFF8000)
    if tl.float32 == DTYPE:
        both = tl.join(pairs << 16, pairs & -0x10000)
    else:
        both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return in_input_order(both.to(DTYPE, bitcast=True))


@triton.jit
def _e5m3_scales(
    scales, n, height, turn,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """FP4's scales for one block, times 2^112 unless they are f16. Four come in each load."""
    EACH: tl.constexpr = 64 // GROUP_SIZE
    first = (turn * (BLOCK_K // 64) + tl.arange(0, BLOCK_K // 64)) * EACH
    word = first // 4
    if DEPTH % BLOCK_K != 0:
        word = tl.minimum(word, (DEPTH - 1) // GROUP_SIZE // 4)
    words = tl.load(scales + n[:, None] + word[None, :] * height)
    if EACH < 4:
        words >>= 8 * (first % 4)[None, :]
    # With a broadcast here in place of joins, the weights would pass through shared memory.
    if EACH == 4:
        words = tl.join(words, words >> 16)
    each = tl.join(words, words >> 8) & 0xFF
    if tl.float32 == DTYPE:
        bits = each << 20 | 0x70000000
    elif tl.float16 == DTYPE:
        bits = (each << 7).to(tl.int16)
    else:
        bits = (each << 4 | 0x7000).to(tl.int16)
    return tl.reshape(bits.to(DTYPE, bitcast=True), (words.shape[0], BLOCK_K // GROUP_SIZE))


@triton.jit
def decoded(
    values, scales, n, height, turn,
    DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr,
    RUN: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """One block of the weights of rows `n`, but for their `row_factors`.

    These are exact in 16 bits, unless a row of FP8 has several scales.
    """
    words, group = block_of_words(values, n, turn, DEPTH, GROUP_SIZE, BITS, BLOCK_K, RUN)
    if BITS == 4:
        scale = _e5m3_scales(scales, n, height, turn, DEPTH, GROUP_SIZE, BLOCK_K, DTYPE)
    else:
        scale = tl.load(scales + n[:, None] + group[None, :] * height).to(tl.float32, bitcast=True)
        scale = (scale * (2.0**8 if tl.float16 == DTYPE else 2.0**120)).to(DTYPE)
    spread = for_each_input(scale, BLOCK_K // scale.shape[1])
    return rounded_fma(_widened(words, BITS, DTYPE), spread, tl.full((), 0.0, DTYPE))


@triton.jit
def row_factors(factors, n, BITS: tl.constexpr):
    """What `decoded` leaves out of rows `n`, in f32."""
    return tl.load(factors + n) * (2.0**14 if BITS == 4 else 1.0)
