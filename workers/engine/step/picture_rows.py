"""Tells a model which of a step's rows are pictures, and where every row lies on M-RoPE's axes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lockstep.kernels.inputs import Int32s, PictureField, StepInputs, text_rows
from lockstep.protos.pictures import PictureSpan
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.workers.architectures.towers.tower import Tower
from lockstep.workers.engine.step.plan import Plan


def with_picture_rows(
    inputs: StepInputs,
    plan: Plan,
    tower: Tower,
    slots_of: Callable[[TokenPrompt, PictureSpan], Int32s],
) -> StepInputs:
    """The plan's inputs with their `pictures`, unless every row is as it would be in text."""
    # Under M-RoPE, a picture moves all that comes after it.
    touched = [
        (index, work)
        for index, work in enumerate(plan)
        if work.sequence.pictures_end > (0 if tower.axes else work.start)
    ]
    if not touched:
        return inputs
    starts, token_ids = inputs.seq_starts, inputs.token_ids.copy()
    offsets = np.repeat(inputs.seq_lens - starts[1:], np.diff(starts))
    rows = text_rows(np.arange(len(token_ids)) + offsets)
    for index, work in touched:
        own, prompt = slice(starts[index], starts[index + 1]), work.sequence.submission.prompt
        for span in prompt.pictures_in(work.start, work.stop):
            here, part = _overlap(span, work.start, work.stop)
            token_ids[own][here] = tower.stand_in_id
            rows[own][here, PictureField.SLOT] = slots_of(prompt, span)[part]
            if tower.sees_whole != "nowhere":
                rows[own][here, PictureField.HORIZON] = span.end - 1
        if tower.axes:
            _place_on_axes(rows[own, PictureField.TIME :], work.start, prompt, tower)
    return replace(inputs, token_ids=token_ids, pictures=rows)


def _overlap(span: PictureSpan, start: int, stop: int) -> tuple[slice, slice]:
    """What a span shares with these positions: as a part of them, and as a part of itself."""
    first, end = max(span.start, start), min(span.end, stop)
    return slice(first - start, end - start), slice(first - span.start, end - span.start)


def _place_on_axes(places: Int32s, start: int, prompt: TokenPrompt, tower: Tower) -> None:
    """A picture's tokens lie in a grid at one time, and text goes on past its longer side."""
    stop, shift = start + len(places), 0
    for span in prompt.pictures_in(0, stop):
        height, width = tower.grid(span.picture.height, span.picture.width)
        if span.end > start:
            here, part = _overlap(span, start, stop)
            y, x = np.divmod(np.arange(part.start, part.stop), width)
            places[here] = span.start - shift + np.stack([np.zeros_like(y), y, x], 1)
        saved = span.length - max(height, width)
        places[max(span.end - start, 0) :] -= saved
        shift += saved
