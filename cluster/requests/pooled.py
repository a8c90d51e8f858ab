"""A running pooling request: one sequence for each input, and one reply for them all."""

import asyncio
from collections.abc import Awaitable

from lockstep.cluster.requests.generation import Services, deadline_error
from lockstep.cluster.requests.pooling.validator import ValidPooling
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.protos.errors import GenerationError, LockstepError, UnavailableError
from lockstep.protos.pooling import PoolingReply
from lockstep.protos.prompts import TokenPrompt
from lockstep.protos.requests import RequestRecord, Usage
from lockstep.protos.sequences import SequenceUpdate, Submission

_INPUTS_PER_TURN = 128  # Between so many, the event loop serves others.


class PoolingRun:
    """It ends exactly once, in `_end`, whatever the cause. Each input is billed as it is done.

    The inputs are submitted one by one, so that they spread over the groups and fail over alone.
    They take turns with other requests as one call.
    """

    def __init__(self, valid: ValidPooling, services: Services, timeline: Timeline) -> None:
        self.request_id, self.sender = valid.request.request_id, valid.request.sender
        self.prompt_tokens = sum(len(sequence.ids) for sequence in valid.sequences)
        self._valid, self._services, self._timeline = valid, services, timeline
        self._call_id = valid.request.call_id or ""
        if len(valid.sequences) > 1 and not self._call_id:
            self._call_id = f"\0\0{next(services.sequence_ids)}"  # no client's can be this
        self._live: dict[int, int] = {}  # each sequence's place among the inputs
        self._rows = [b""] * len(valid.sequences)
        self._prompt_tokens = self._cached_tokens = 0
        self._timer: asyncio.TimerHandle | None = None
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._record: RequestRecord | None = None
        self._error: LockstepError | None = None

    async def begin(self) -> None:
        """Hand the inputs to the back end. Until one is billed, a refusal is the request's."""
        self._timeline.submit()
        try:
            await self._submit_all()
        except asyncio.CancelledError:
            self.close()
            raise
        except LockstepError as error:
            if self._record is None and not self._prompt_tokens:
                self._abort_live()
                raise
            self.fail(error)
        self._services.journal.admitted_pooling(self._valid)
        timeout_s = self._valid.request.timeout_s
        if timeout_s is not None and self._record is None:
            left_s, late = timeout_s - self._timeline.elapsed_s(), deadline_error(timeout_s)
            self._timer = asyncio.get_running_loop().call_later(left_s, self.fail, late)

    async def reply(self) -> PoolingReply:
        """Wait for every input."""
        valid = self._valid
        await self._ended
        if self._error is not None:
            raise self._error
        assert self._record is not None
        cost = valid.finish.cost(len(self._rows))
        values = await self._services.lanes.run(lambda: valid.finish(self._rows), cost)
        token_ids = [sequence.ids for sequence in valid.sequences]
        if valid.finish.pairs:
            token_ids = [token_ids[query] + token_ids[other] for query, other in valid.finish.pairs]
        return PoolingReply(
            values,
            token_ids,
            self._prompt_tokens,
            self._cached_tokens,
            self._services.fingerprint(),
            self._record.metrics,
            valid.notices,
        )

    def close(self) -> None:
        """Abort the request if it still runs."""
        if self._record is None:
            self._error = UnavailableError("the request was aborted")
            self._end("abort")

    def fail(self, error: LockstepError) -> None:
        """End the request with this error."""
        if self._record is None:
            self._error = error
            self._end("error")

    async def _submit_all(self) -> None:
        count = len(self._rows)
        for first in range(0, count, _INPUTS_PER_TURN):
            places = range(first, min(first + _INPUTS_PER_TURN, count))
            answers = [self._submit(place) for place in places if self._record is None]
            if awaited := [answer for answer in answers if answer is not None]:
                await asyncio.gather(*awaited)
            elif places.stop < count:
                await asyncio.sleep(0)

    def _submit(self, place: int) -> Awaitable[None] | None:
        request, (ids, task) = self._valid.request, self._valid.sequences[place]
        submission = Submission(
            next(self._services.sequence_ids),
            TokenPrompt(ids, self._valid.fingerprint, request.cache_salt or ""),
            task,
            priority=request.priority,
            call_id=self._call_id,
            tenant=self.sender.tenant,
        )
        self._live[submission.sequence_id] = place
        return self._services.backend.submit([submission], self._on_update)

    def _abort_live(self) -> None:
        live, self._live = self._live, {}
        if live:
            self._services.backend.abort(list(live))

    def _on_update(self, update: SequenceUpdate) -> None:
        if (place := self._live.pop(update.sequence_id, None)) is None:
            return
        if update.pooled is None:
            self.fail(update.error or GenerationError("the engine gave no reason"))
            return
        self._rows[place], tokens = update.pooled, len(self._valid.sequences[place].ids)
        self._timeline.note(update)
        self._prompt_tokens += tokens
        self._cached_tokens += update.cached_tokens
        self._services.observer.count_prompt(tokens)
        if self._prompt_tokens == self.prompt_tokens:
            self._end("stop")

    def _end(self, reason: str) -> None:
        if self._timer is not None:
            self._timer.cancel()
        usage = Usage(self._prompt_tokens, 0, self._cached_tokens)
        self._record = RequestRecord(
            usage, self._timeline.metrics(), (reason,), tenant=self.sender.tenant.name
        )
        if not self._ended.done():  # it is cancelled if its reader was
            self._ended.set_result(None)
        self._services.on_end(self, usage)
        self._abort_live()
        self._services.observer.finish(self._record)
        error = self._error if reason == "error" else None
        self._services.journal.finished(self._valid, self._record, error)
