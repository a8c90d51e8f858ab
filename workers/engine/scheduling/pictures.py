"""Decides which of the vision tower's passes each step runs, and so how far a prompt can go."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

import numpy as np

from lockstep.kernels.inputs import Int32s, StepInputs, StepLimits
from lockstep.protos.errors import GenerationError
from lockstep.protos.pictures import Picture, PictureSpan
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.workers.architectures.towers.layout import Encoding, TowerLayout
from lockstep.workers.engine.cache.pictures import EncodedPictures
from lockstep.workers.engine.step.picture_rows import with_picture_rows
from lockstep.workers.engine.step.plan import Plan
from lockstep.workers.engine.step.sequence import Sequence

# A picture that has lacked slots for so many plans takes those that running prompts still read.
_PATIENCE_PLANS = 64
_NO_SLOTS = np.empty(0, np.int32)


@dataclass(slots=True)
class _Job:
    """A picture that is being encoded, or waits in its track. Times are the numbers of plans."""

    picture: Picture
    tokens: int
    wanted_in: int = 0
    client_wanted_in: int = -1
    refused_in: int | None = None  # when it first found no slots
    slots: Int32s | None = None
    done: int = 0  # passes


def with_room_for_pictures(limits: StepLimits, tower: TowerLayout) -> StepLimits:
    """The largest step that a model must hold, given what its plans may overdraw."""
    return replace(
        limits,
        max_tokens=limits.max_tokens + 2 * tower.overdraft,
        max_logit_rows=limits.max_logit_rows + tower.overdraft,
        pictures=True,
    )


def _key(prompt: TokenPrompt, span: PictureSpan) -> Hashable:
    """With the salt, a quick reply tells nobody what another has sent. No adapter reaches it."""
    return prompt.fingerprint, prompt.cache_salt, span.picture.digest


class PictureScheduler:
    """A prompt that has come to a picture spends its tokens on the tower until that is encoded.

    Each track is a queue. A prompt has one picture in it at a time, and helps those ahead of its
    own. Prompts say again in every plan what they want, so nothing has to be told when one ends or
    makes way: a job that none wanted in the last plan is dropped, and an encoded picture may be.
    """

    def __init__(self, layout: TowerLayout, counts: Counter[str]) -> None:
        self.layout = layout
        self.encodings: list[Encoding] = []  # the latest plan's, to run ahead of its batch
        self.cache = EncodedPictures(layout.slots)
        self._counts = counts
        self._tracks: list[dict[Hashable, _Job]] = [{} for _ in layout.tracks]
        self._passes = lru_cache(16)(layout.passes)
        self._cost = lru_cache(1024)(lambda tokens: sum(p.cost for p in layout.passes(tokens)))
        self._plan = 0
        self._spare_tokens = self._spare_rows = 0  # of the overdraft

    def check(self, prompt: TokenPrompt) -> None:
        """Raise `GenerationError` for a picture that would break the tower."""
        end = 0
        for span in prompt.pictures:
            height, width = span.picture.height, span.picture.width
            rows, columns = self.layout.tower.grid(height, width)
            fault = self.layout.fault(height, width)
            if len(span.picture.pixels) != 3 * height * width:
                fault = f"it has {len(span.picture.pixels)} bytes"
            elif span.length != rows * columns or not end <= span.start < span.end <= len(
                prompt.ids
            ):
                fault = f"it cannot fill the positions from {span.start} up to {span.end}"
            if fault:
                raise GenerationError(f"a picture is {width} by {height}, but {fault}")
            end = span.end

    def begin_plan(self) -> None:
        self._plan += 1
        self.encodings = []
        self._spare_tokens, self._spare_rows = 2 * self.layout.overdraft, self.layout.overdraft
        for track in self._tracks:
            for key in [key for key, job in track.items() if job.wanted_in < self._plan - 1]:
                self._drop(track, key)
            job = next(iter(track.values()), None)
            if job and job.slots is None and self._is_overdue(job):
                job.slots = self.cache.take(job.tokens, kept_since=self._plan)

    def fit(
        self, sequence: Sequence, stop: int, end: int, tokens: int, is_first: bool
    ) -> tuple[int, int]:
        """Where a chunk can stop, and how many of its `tokens` have gone to the tower.

        It was meant to reach `stop`, and may not pass `end`. Where a picture's rows see each other,
        it may be stretched to the picture's end. One that `is_first` can always be.
        """
        prompt, start, spent = sequence.submission.prompt, sequence.planned, 0
        stop = max(stop, start)
        for span in prompt.pictures_in(start, stop + 1):
            if (first := max(span.start, start)) > stop:
                break
            key = _key(prompt, span)
            if key not in self.cache:
                left = tokens - spent - (first - start)
                spent += self._work_towards(key, span, left, is_client=not sequence.replay)
                stop = min(stop, start + tokens - spent)
            if key not in self.cache:
                stop = first
                break
            self.cache.use(key, self._plan)
            if self.layout.overdraft and first < stop < span.end:
                rows = max(0, span.end - max(stop, sequence.first_unscored))
                fits = span.end <= end and self._overdraw(span.end - stop, rows, is_first)
                stop = span.end if fits else first
                break
        ahead = prompt.pictures_in(stop, len(prompt.ids))
        costs = (self._cost(x.length) for x in ahead if _key(prompt, x) not in self.cache)
        sequence.tower_tokens = ceil(sum(costs))
        return stop, spent

    def seal(self, plan: Plan, inputs: StepInputs) -> StepInputs:
        """Add the plan's pictures to its inputs."""

        def slots_of(prompt: TokenPrompt, span: PictureSpan) -> Int32s:
            return self.cache.use(_key(prompt, span), self._plan)

        return with_picture_rows(inputs, plan, self.layout.tower, slots_of)

    def _overdraw(self, tokens: int, rows: int, is_first: bool) -> bool:
        kept = 0 if is_first else self.layout.overdraft
        if tokens > self._spare_tokens - kept or rows > self._spare_rows - kept:
            return False
        self._spare_tokens -= tokens
        self._spare_rows -= rows
        return True

    def _work_towards(self, key: Hashable, span: PictureSpan, tokens: int, is_client: bool) -> int:
        """Spend up to so many tokens on its track. The last pass may cost more than are left."""
        track = self._tracks[self.layout.track_of(span.length)]
        own = track.setdefault(key, _Job(span.picture, span.length))
        own.wanted_in = self._plan
        if is_client:
            own.client_wanted_in = self._plan
        spent = 0.0
        while key in track and spent < tokens:
            head, job = next(iter(track.items()))
            if is_client and job.client_wanted_in < self._plan - 1:
                self._drop(track, head)  # No client waits for an audit's picture.
            elif self._find_slots(job):
                spent += self._advance(track, head, tokens - spent)
            else:
                break
        return min(ceil(spent), max(tokens, 0))

    def _find_slots(self, job: _Job) -> bool:
        if job.slots is None:
            job.slots = self.cache.take(job.tokens, kept_since=self._plan - 1)
        if job.slots is None and job.refused_in is None:
            job.refused_in = self._plan
        return job.slots is not None

    def _is_overdue(self, job: _Job) -> bool:
        return job.refused_in is not None and self._plan - job.refused_in > _PATIENCE_PLANS

    def _advance(self, track: dict[Hashable, _Job], key: Hashable, tokens: float) -> float:
        job, spent = track[key], 0.0
        assert job.slots is not None
        picture, passes, first = job.picture, self._passes(job.tokens), job.done
        while job.done < len(passes) and spent < tokens:
            spent += passes[job.done].cost
            job.done += 1
        given = (b"", _NO_SLOTS) if first else (picture.pixels, job.slots)
        self.encodings.append(Encoding(picture.height, picture.width, first, job.done, *given))
        if job.done == len(passes):
            del track[key]
            self.cache.add(key, job.slots, self._plan)
            self._counts["encoded_pictures"] += 1
        return spent

    def _drop(self, track: dict[Hashable, _Job], key: Hashable) -> None:
        if (slots := track.pop(key).slots) is not None:
            self.cache.give_back(slots)
