"""A running pooling request: one sequence for each input, and one reply for them all."""

import asyncio
from collections import deque
from collections.abc import Awaitable

from lockstep.cluster.requests.generation import Services
from lockstep.cluster.requests.pooling.validator import ValidPooling
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.protos.errors import GenerationError, LockstepError, QueueFullError, UnavailableError
from lockstep.protos.text.pooling import PoolingReply
from lockstep.protos.text.requests import RequestRecord, Usage
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission

_INPUTS_PER_TURN = 128  # Between so many, the event loop serves others.


class PoolingRun:
    """It ends exactly once, in `_end`, whatever the cause. Each input is billed as it is done.

    The inputs are submitted one by one, so that they spread over the groups and fail over alone.
    They take turns with other requests as one call. The request is admitted with the first few,
    and the others wait here for as long as the back end's queue is full.
    """

    def __init__(self, valid: ValidPooling, services: Services, timeline: Timeline) -> None:
        self.request_id, self.sender = valid.request.request_id, valid.request.sender
        self.prompt_tokens = sum(len(sequence.ids) for sequence in valid.sequences)
        self._valid, self._services, self._timeline = valid, services, timeline
        self._call_id = valid.request.call_id or ""
        if len(valid.sequences) > 1 and not self._call_id:
            self._call_id = f"\0\0{next(services.sequence_ids)}"  # no client's can be this
        self._live: dict[int, int] = {}  # each sequence's place among the inputs
        self._unsent = deque(range(len(valid.sequences)))
        self._moved = asyncio.Event()  # set when an input is done, and at the end
        self._rows = [b""] * len(valid.sequences)
        self._fingerprint = ""
        self._prompt_tokens = self._cached_tokens = 0
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._record: RequestRecord | None = None
        self._error: LockstepError | None = None

    async def begin(self) -> None:
        """Submit the first inputs. Until one is billed, a refusal is the request's."""
        self._timeline.submit()
        try:
            await self._submit_some()
        except asyncio.CancelledError:
            self.close()
            raise
        except LockstepError as error:
            if self._record is None and not self._prompt_tokens:
                self._abort_live()
                raise
            self.fail(error)
        self._services.journal.admitted_pooling(self._valid)

    async def reply(self) -> PoolingReply:
        """Submit the other inputs, and wait for them all."""
        valid = self._valid
        try:
            await self._submit_rest()
        except LockstepError as error:
            self.fail(error)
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
            self._fingerprint,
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

    async def _submit_rest(self) -> None:
        """An input that is done frees a place. With none under way, the queue is full of others."""
        while self._unsent and self._record is None:
            await asyncio.sleep(0)
            self._moved.clear()
            try:
                await self._submit_some()
            except QueueFullError:
                if not (self._live or self._moved.is_set()):
                    raise
                await self._moved.wait()

    async def _submit_some(self) -> None:
        """Any input that is refused goes back among the unsent."""
        answers: dict[int, Awaitable[None]] = {}
        for _ in range(min(len(self._unsent), _INPUTS_PER_TURN)):
            if self._record is not None:
                break
            sequence_id = next(self._services.sequence_ids)
            try:
                if (answer := self._submit(sequence_id, self._unsent.popleft())) is not None:
                    answers[sequence_id] = answer
            except QueueFullError:
                self._take_back(sequence_id)
                raise
        if answers:  # a door in a process of its own hears of a refusal later
            heard = await asyncio.gather(*answers.values(), return_exceptions=True)
            refused = {i: e for i, e in zip(answers, heard, strict=True) if e is not None}
            for sequence_id in refused:
                self._take_back(sequence_id)
            if refused:
                raise next(iter(refused.values()))

    def _take_back(self, sequence_id: int) -> None:
        if sequence_id in self._live:
            self._unsent.appendleft(self._live.pop(sequence_id))

    def _submit(self, sequence_id: int, place: int) -> Awaitable[None] | None:
        request, (ids, task) = self._valid.request, self._valid.sequences[place]
        submission = Submission(
            sequence_id,
            TokenPrompt(ids, self._valid.fingerprint, request.cache_salt or ""),
            task,
            priority=request.priority,
            call_id=self._call_id,
            tenant=self.sender.tenant,
        )
        self._live[sequence_id] = place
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
        self._moved.set()
        self._prompt_tokens += tokens
        self._cached_tokens += update.cached_tokens
        self._services.observer.count_prompt(tokens)
        if self._prompt_tokens == self.prompt_tokens:
            self._end("stop")

    def _end(self, reason: str) -> None:
        self._moved.set()
        self._fingerprint = self._services.fingerprint()  # once it has ended, weights may change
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
