"""`SamplingInputs` on the device. One program owns a row, so its batch-mates cannot change it.

Nothing is sorted: top-k and top-p each find a cut-off logit, usually in one pass over the row. A
row of results is token, status, logprob, rank, the top ids and the top logprobs, with floats stored
as their bits.
"""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.device.gpu import Download, Gpu
from lockstep.kernels.inputs import PendingSamples, RowStatus, Samples, SamplingInputs, ScoreMode

_INF = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)
_NO_ID = tl.constexpr(2**30)
_OK = tl.constexpr(int(RowStatus.OK))
_NOT_FINITE = tl.constexpr(int(RowStatus.NOT_FINITE))
_NOTHING_ALLOWED = tl.constexpr(int(RowStatus.NOTHING_ALLOWED))
_LOGITS = tl.constexpr(int(ScoreMode.LOGITS))
_PROCESSED = tl.constexpr(int(ScoreMode.PROCESSED))


@triton.jit(do_not_specialize=["words"])
def _mask(raw, edited, index, bits, stride, vocab, words, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(raw + row * stride + ids, ids < vocab)
    mask = tl.load(index + row).to(tl.int64)
    word = tl.load(bits + mask * words + ids // 32, (ids < vocab) & (mask >= 0), -1)
    x = tl.where((word >> (ids % 32)) & 1 != 0, x, -_INF)
    tl.store(edited + row * vocab + ids, x, ids < vocab)


@triton.jit
def _edit(edited, starts, token_ids, bias, repetition, penalty, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    end = tl.load(starts + row + 1)
    for block in range(tl.load(starts + row), end, BLOCK):
        entry = block + tl.arange(0, BLOCK)
        live = entry < end
        target = edited + row * vocab + tl.load(token_ids + entry, live, 0)
        x = tl.load(target, live, 0.0) + tl.load(bias + entry, live, 0.0)
        factor = tl.load(repetition + entry, live, 1.0)
        x = tl.where(x > 0, tl.div_rn(x, factor), x * factor) - tl.load(penalty + entry, live, 0.0)
        tl.store(target, tl.minimum(x, _LARGEST), live)


@triton.jit
def _best_after(logits, vocab, value, token, BLOCK: tl.constexpr):
    """The logit and id that follow (value, token), by falling logit and then rising id."""
    best = tl.full((BLOCK,), -_INF, tl.float32)
    best_ids = tl.full((BLOCK,), _NO_ID, tl.int32)
    for block in range(0, vocab, BLOCK):
        ids = block + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < vocab, -_INF)
        follows = ((x < value) | ((x == value) & (ids > token))) & (ids < vocab)
        better = follows & ((x > best) | (best_ids == _NO_ID))  # a token that is cut counts too
        best = tl.where(better, x, best)
        best_ids = tl.where(better, ids, best_ids)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_ids, _NO_ID))


@triton.jit
def _weights(x, peak, temperature, min_p, floor):
    # The peak is set apart because a tiny temperature may be flushed to zero.
    weights = tl.where(x == peak, 1.0, tl.exp((x - peak) / temperature))
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _shares(x, peak, temperature, min_p, floor, WEIGH: tl.constexpr):
    """What each logit from `floor` up adds: its weight for top-p, or 1 for top-k."""
    if WEIGH:
        return _weights(x, peak, temperature, min_p, floor)
    else:
        return tl.where(x >= floor, 1.0, 0.0)


@triton.jit
def _from(bound, x, shares):
    return tl.where(x >= bound, shares, 0.0)


@triton.jit
def _bisect(low, need, a, b, c, a_shares, b_shares, c_shares):
    """The greatest logit from which the shares reach `need`. In each lane, a >= b >= c."""
    high = tl.max(a)
    # Each bound moves to a logit that is really there, so every turn rules out at least one.
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        shares = _from(middle, a, a_shares) + _from(middle, b, b_shares)
        if tl.sum(shares + _from(middle, c, c_shares)) >= need:
            above = tl.where(b >= middle, b, tl.where(a >= middle, a, _INF))
            low = tl.min(tl.where(c >= middle, c, above))
        else:
            below = tl.where(b < middle, b, tl.where(c < middle, c, -_INF))
            high = tl.max(tl.where(a < middle, a, below))
    return low


@triton.jit
def _cut_off(
    logits, vocab, peak, temperature, min_p, floor, wanted, WEIGH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """The greatest bound that keeps `wanted` logits, or that part of the weight, or else `floor`.

    It lies in [low, high]. A pass keeps each lane's three greatest logits below `high`, which
    settles it if it is among the next thousand or so. For when it is not, the pass also measures
    at each quarter of the range, and so leaves a quarter for the next.
    """
    low = floor
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        lower = 0.5 * low + 0.5 * middle
        upper = 0.5 * middle + 0.5 * high
        whole = tl.zeros((BLOCK,), tl.float32)
        from_lower, from_middle, from_upper, from_high = whole, whole, whole, whole
        a = tl.full((BLOCK,), -_INF, tl.float32)
        b, c, left_out = a, a, a
        for block in range(0, vocab, BLOCK):
            ids = block + tl.arange(0, BLOCK)
            x = tl.load(logits + ids, ids < vocab, -_INF)
            shares = _shares(x, peak, temperature, min_p, floor, WEIGH)
            whole += shares
            from_lower += _from(lower, x, shares)
            from_middle += _from(middle, x, shares)
            from_upper += _from(upper, x, shares)
            from_high += _from(high, x, shares)
            x = tl.where(x < high, x, -_INF)
            a, x = tl.maximum(a, x), tl.minimum(a, x)
            b, x = tl.maximum(b, x), tl.minimum(b, x)
            c, x = tl.maximum(c, x), tl.minimum(c, x)
            left_out = tl.maximum(left_out, x)
        need = wanted * tl.sum(whole) if WEIGH else wanted
        missing = need - tl.sum(from_high)
        lower_holds = tl.sum(from_lower) >= need
        middle_holds = tl.sum(from_middle) >= need
        upper_holds = tl.sum(from_upper) >= need
        # The three of each lane include every logit between this one and `high`.
        known = tl.maximum(tl.max(left_out), low)
        a_shares = _shares(a, peak, temperature, min_p, known, WEIGH)
        b_shares = _shares(b, peak, temperature, min_p, known, WEIGH)
        c_shares = _shares(c, peak, temperature, min_p, known, WEIGH)
        if missing <= 0:
            low = high
        elif tl.sum(a_shares + b_shares + c_shares) >= missing:
            low = _bisect(known, missing, a, b, c, a_shares, b_shares, c_shares)
            high = low
        else:
            low = tl.where(middle_holds, middle, tl.where(lower_holds, lower, low))
            low = tl.where(upper_holds, upper, low)
            top = tl.where(lower_holds, tl.where(middle_holds, upper, middle), lower)
            high = tl.where(upper_holds, known, tl.minimum(top, known))
    return low


@triton.jit
def _first_past(weights, point):
    """The first entry with weight whose running sum passes `point`, or the last with weight."""
    index = tl.arange(0, weights.shape[0])
    passed = (tl.cumsum(weights, 0) > point) & (weights > 0)
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.minimum(tl.min(tl.where(passed, index, _NO_ID)), last)


@triton.jit
def _draw(
    logits, vocab, peak, temperature, min_p, floor, uniform,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    blocks = tl.arange(0, BLOCKS)
    masses = tl.zeros((BLOCKS,), tl.float64)
    for block in range(tl.cdiv(vocab, BLOCK)):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < vocab, -_INF)
        mass = tl.sum(_weights(x, peak, temperature, min_p, floor))
        masses = tl.where(blocks == block, mass.to(tl.float64), masses)
    point = tl.sum(masses) * uniform
    chosen = _first_past(masses, point)
    rest = (point - tl.sum(tl.where(blocks < chosen, masses, 0.0))).to(tl.float32)
    own = chosen * BLOCK + tl.arange(0, BLOCK)
    own_logits = tl.load(logits + own, own < vocab, -_INF)
    return chosen * BLOCK + _first_past(_weights(own_logits, peak, temperature, min_p, floor), rest)


@triton.jit(do_not_specialize=["results_stride"])
def _pick(
    raw, edited, results, cuts, temperatures, top_ks, top_ps, min_ps, uniforms, forced_ids,
    raw_stride, edited_stride, results_stride, vocab, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits = edited + row * edited_stride
    broken = tl.zeros((BLOCK,), tl.int32)
    least = tl.full((BLOCK,), _INF, tl.float32)
    best = tl.full((BLOCK,), -_INF, tl.float32)
    best_ids = tl.full((BLOCK,), _NO_ID, tl.int32)
    for block in range(0, vocab, BLOCK):
        ids = block + tl.arange(0, BLOCK)
        finite = tl.abs(tl.load(raw + row * raw_stride + ids, ids < vocab, 0.0)) < _INF
        broken = tl.where(finite, broken, 1)
        x = tl.load(logits + ids, ids < vocab, -_INF)
        least = tl.minimum(least, tl.where(x > -_INF, x, _INF))
        best_ids = tl.where(x > best, ids, best_ids)
        best = tl.where(x > best, x, best)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_ids, _NO_ID))
    forced = tl.load(forced_ids + row)
    status = tl.where((forced < 0) & (peak == -_INF), _NOTHING_ALLOWED, _OK)
    status = tl.where(tl.max(broken) > 0, _NOT_FINITE, status)
    floor = tl.min(least)

    temperature = tl.load(temperatures + row)
    if (status == _OK) & (forced < 0) & (temperature > 0):
        min_p = tl.load(min_ps + row)
        top_k = tl.load(top_ks + row)
        top_p = tl.load(top_ps + row)
        if (top_k > 0) & (top_k < vocab):
            count = top_k.to(tl.float32)
            floor = _cut_off(logits, vocab, peak, temperature, min_p, floor, count, False, BLOCK)
        if top_p < 1:
            floor = _cut_off(logits, vocab, peak, temperature, min_p, floor, top_p, True, BLOCK)
        uniform = tl.load(uniforms + row)
        token = _draw(logits, vocab, peak, temperature, min_p, floor, uniform, BLOCK, BLOCKS)
    token = tl.where(forced < 0, token, forced)
    tl.store(results + row * results_stride, tl.where(status == _OK, token, 0))
    tl.store(results + row * results_stride + 1, status)
    tl.store(cuts + 2 * row, peak)
    tl.store(cuts + 2 * row + 1, floor)


@triton.jit(do_not_specialize=["results_stride"])
def _process(
    raw, edited, results, cuts, temperatures, min_ps, forced_ids, num_logprobs, modes,
    raw_stride, edited_stride, results_stride, vocab, BLOCK: tl.constexpr,
):  # fmt: skip
    """Replace a `PROCESSED` row with the logits that `_pick` drew from."""
    row = tl.program_id(0).to(tl.int64)
    mode = tl.load(modes + row)
    picked = (tl.load(results + row * results_stride + 1) == _OK) & (tl.load(forced_ids + row) < 0)
    if picked & ((mode & _PROCESSED) != 0) & (tl.load(num_logprobs + row) >= 0):
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(edited + row * edited_stride + ids, ids < vocab, -_INF)
        temperature = tl.load(temperatures + row)
        if temperature > 0:
            peak, floor = tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1)
            min_p = tl.load(min_ps + row)
            kept = (x >= floor) & (_weights(x, peak, temperature, min_p, floor) >= min_p)
            shifted = x - tl.where((mode & _LOGITS) != 0, 0.0, peak)
            scaled = tl.where(shifted == 0, 0.0, tl.minimum(shifted / temperature, _LARGEST))
            x = tl.where(kept, scaled, -_INF)
        tl.store(raw + row * raw_stride + ids, x, ids < vocab)


@triton.jit(do_not_specialize=["width"])
def _score(raw, results, num_logprobs, modes, stride, width, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits = raw + row * stride
    result = results + row * (4 + 2 * width)
    wanted = tl.load(num_logprobs + row)
    if (wanted < 0) | (tl.load(result + 1) != _OK):
        return
    own = tl.load(logits + tl.load(result))
    peak, token = _best_after(logits, vocab, _INF, -1, BLOCK)
    mass = tl.zeros((BLOCK,), tl.float32)
    greater = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, vocab, BLOCK):
        ids = block + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < vocab, -_INF)
        mass += tl.exp(x - peak)
        greater += (x > own).to(tl.int32)
    as_logits = (tl.load(modes + row) & _LOGITS) != 0
    shift = tl.where(as_logits, 0.0, peak)
    log_mass = tl.where(as_logits, 0.0, tl.log(tl.sum(mass)))
    tl.store(result + 2, (own - shift - log_mass).to(tl.int32, bitcast=True))
    tl.store(result + 3, 1 + tl.sum(greater))
    value = peak
    for place in range(tl.minimum(wanted, vocab)):
        tl.store(result + 4 + place, token)
        tl.store(result + 4 + width + place, (value - shift - log_mass).to(tl.int32, bitcast=True))
        value, token = _best_after(logits, vocab, value, token, BLOCK)


@dataclass(frozen=True)
class _Pending:
    token_ids: Tensor  # on the card, as `CudaStep.feed` takes them
    download: Download
    width: int

    def result(self) -> Samples:
        table = self.download()
        floats, split = table.view(np.float32), 4 + self.width
        return Samples(
            token_ids=table[:, 0],
            status=table[:, 1],
            logprobs=floats[:, 2],
            ranks=table[:, 3],
            top_ids=table[:, 4:split],
            top_logprobs=floats[:, split:],
        )


def _edited(gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> Tensor:
    """The logits after masks and edits, in a copy because logprobs may be of the raw ones."""
    rows, vocab = raw.shape
    edited = raw
    if (masks := inputs.masks) is not None and masks.bits.size:
        edited = raw.new_empty(rows, vocab)
        _mask[rows, triton.cdiv(vocab, 1024)](
            raw, edited, *gpu.upload(masks.index, masks.bits),
            raw.stride(0), vocab, masks.bits.shape[1], BLOCK=1024,
        )  # fmt: skip
    if (edits := inputs.edits) is not None and edits.token_ids.size:
        if edited is raw:
            edited = raw.new_empty(rows, vocab).copy_(raw)
        columns = (edits.starts, edits.token_ids, edits.bias, edits.repetition, edits.penalty)
        _edit[(rows,)](edited, *gpu.upload(*columns), vocab, BLOCK=256, enable_fp_fusion=False)
    return edited


def sample(gpu: Gpu, raw: Tensor, inputs: SamplingInputs) -> PendingSamples:
    """Queue the picking and scoring of every row of `raw`, and the copy of the results."""
    rows, vocab = raw.shape
    block = min(triton.next_power_of_2(vocab), 4096)
    warps = max(block // 256, 1)
    most_logprobs = int(inputs.num_logprobs.max())
    width = max(most_logprobs, 0)
    *settings, num_logprobs, modes = gpu.upload(
        inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p, inputs.uniform,
        inputs.forced_ids, inputs.num_logprobs,
        np.zeros(rows, np.int32) if inputs.modes is None else inputs.modes,
    )  # fmt: skip
    edited = _edited(gpu, raw, inputs)
    results = raw.new_zeros((rows, 4 + 2 * width), dtype=torch.int32)
    cuts = raw.new_empty((rows, 2))  # each row's greatest logit, and the least that it keeps
    strides = raw.stride(0), edited.stride(0), results.stride(0)
    _pick[(rows,)](
        raw, edited, results, cuts, *settings, *strides, vocab,
        BLOCK=block, BLOCKS=max(triton.next_power_of_2(triton.cdiv(vocab, block)), 32),
        num_warps=warps,
    )  # fmt: skip
    if most_logprobs >= 0 and inputs.modes is not None:
        temperatures, _, _, min_ps, _, forced_ids = settings
        _process[rows, triton.cdiv(vocab, block)](
            raw, edited, results, cuts, temperatures, min_ps, forced_ids, num_logprobs, modes,
            *strides, vocab, BLOCK=block, num_warps=warps,
        )  # fmt: skip
    if most_logprobs >= 0:
        _score[(rows,)](
            raw, results, num_logprobs, modes, raw.stride(0), width, vocab,
            BLOCK=block, num_warps=warps,
        )  # fmt: skip
    return _Pending(results[:, 0], gpu.download(results), width)
