"""The shapes that steps are padded to, each of which has a CUDA graph."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.kernels.cuda.layout.tiles import MAX_DECODE_TOKENS
from lockstep.kernels.inputs import StepLimits

_DECODE_TOKENS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
# Past 256 tokens, where a row starts to cost time, padding adds at most an eighth. Past the last
# size, launches cost nothing beside the work.
_PROMPT_TOKENS = (
    *(16, 32, 48),
    *range(64, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 8193, 256),
)
# A step with a prompt has far fewer logit rows than tokens. These sizes serve it until it has so
# many tokens for each of them that the head is a small part of its time, however many rows it has.
_LOGIT_ROWS = (32, 96)
_TOKENS_PER_LOGIT_ROW = 8


class StepShape(NamedTuple):
    """All that the launches of a padded step depend on."""

    adapted: bool  # some row has a LoRA adapter
    prompts: bool  # a sequence may have more than `MAX_DECODE_TOKENS` new tokens
    tokens: int
    logit_rows: int


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    largest = min(limit, sizes[-1])
    return [size for size in sizes if size < largest] + [largest]


def step_shapes(limits: StepLimits, *, prompts: bool, adapters: bool) -> list[StepShape]:
    """The shapes for steps within `limits`, sorted."""
    decodes = _up_to(_DECODE_TOKENS, min(limits.max_seqs, limits.max_tokens))
    prompts = prompts and limits.max_tokens > min(decodes[-1], MAX_DECODE_TOKENS)
    shapes = []
    for adapted in (False, True) if adapters else (False,):
        shapes += [StepShape(adapted, False, n, min(n, limits.max_logit_rows)) for n in decodes]
        for tokens in _up_to(_PROMPT_TOKENS, limits.max_tokens) if prompts else ():
            most = min(tokens, limits.max_logit_rows)
            fewer = [n for n in _LOGIT_ROWS if tokens / _TOKENS_PER_LOGIT_ROW <= n < most]
            shapes += [StepShape(adapted, True, tokens, n) for n in (*fewer, most)]
    return shapes


def smallest_holding(shapes: Sequence[StepShape], step: StepShape) -> StepShape | None:
    """The first of the sorted `shapes` that a step can be padded to, if there is one."""
    for shape in shapes[bisect_left(shapes, step) :]:
        if shape.adapted != step.adapted:
            break
        if shape.tokens >= step.tokens and shape.logit_rows >= step.logit_rows:
            return shape
    return None
