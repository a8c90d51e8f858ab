"""A running request: its sequences, its accounts, and the stream that its reader holds."""

import abc
import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from lockstep.cluster.requests.bounds.lanes import Lanes
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.replies.choice import Choice
from lockstep.cluster.requests.replies.logprobs import ScoredDelta
from lockstep.cluster.requests.telemetry.journal import Journal
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.protos.errors import GenerationError, InvalidRequestError, LockstepError
from lockstep.protos.fingerprints import with_adapter
from lockstep.protos.tenants import Sender
from lockstep.protos.text.notices import sendable
from lockstep.protos.text.requests import (
    PromptEcho,
    RequestDelta,
    RequestObserver,
    RequestRecord,
    Usage,
)
from lockstep.protos.tokens.sequences import (
    SequenceUpdate,
    Submission,
    Task,
    TokenBackend,
    TokenLogprobs,
)

logger = logging.getLogger(__name__)


class Running(Protocol):
    """An admitted request of any kind, as the layer's table holds it."""

    request_id: str
    sender: Sender
    prompt_tokens: int

    async def begin(self) -> None: ...

    def close(self) -> None: ...

    def fail(self, error: LockstepError) -> None: ...


@dataclass(frozen=True, slots=True)
class Services:
    """What all of a layer's requests share."""

    backend: TokenBackend
    observer: RequestObserver
    journal: Journal
    vocabulary: Vocabulary
    lanes: Lanes
    sequence_ids: Iterator[int]
    on_end: Callable[[Running, Usage], None]
    fingerprint: Callable[[], str]


class Generation(abc.ABC):
    """A `RequestStream`. It ends exactly once, in `_end`, whatever the cause.

    Nothing is queued for the reader: each choice keeps what is new, and a read takes all of it.
    """

    def __init__(self, valid: ValidRequest, services: Services, timeline: Timeline) -> None:
        self.request_id = valid.request.request_id
        self.sender = valid.request.sender
        self.prompt_tokens = len(valid.token_prompt.ids)
        self.notices = sendable(valid.notices)
        self.choices: list[Choice] = []  # those that the reader may see
        self._valid = valid
        self._services = services
        self._timeline = timeline
        self._live: set[int] = set()
        self._lead_id: int | None = None  # the sequence that reports on the prompt
        self._prompt_scores: Sequence[TokenLogprobs] | None = None
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        # Not an `asyncio.Event`: there is one reader, and this is paid for every token.
        self._has_news = False
        self._waiter: asyncio.Future[None] | None = None
        self._new_waiter = asyncio.get_running_loop().create_future
        self._record: RequestRecord | None = None
        self._error: LockstepError | None = None
        self._final_fingerprint = ""  # The weights may change before a slow reader has the end.
        sampling = valid.sampling
        self._has_logprobs = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        self._scored: ScoredDelta | None = None
        self._prompt_known = self._prompt_sent = self._drained = False

    @abc.abstractmethod
    def _next_submissions(self) -> list[Submission]:
        """The sequences to run next. The request's very first reports on the prompt."""

    @abc.abstractmethod
    def _advance(self, update: SequenceUpdate, now: float) -> None:
        """Apply an update that is not an error, and call `_end` after the last."""

    @abc.abstractmethod
    def _cut_short(self) -> None:
        """Leave `n` finished choices in `choices`, after an abort."""

    async def begin(self) -> None:
        """Hand the request to the back end, which may refuse it. If cancelled, this aborts it."""
        submissions = self._next_submissions()
        self._lead_id = submissions[0].sequence_id
        self._timeline.submit()
        if (answer := self._submit(submissions, admitted=False)) is not None:
            try:
                await answer
            except asyncio.CancelledError:
                self.close()
                raise
            except LockstepError:
                if self._record is None:  # or it was aborted meanwhile, and that is its outcome
                    raise
        self._services.journal.admitted(self._valid)

    def close(self) -> None:
        """Abort the request if it still runs."""
        if self._record is None:
            self._cut_short()
            self._end()

    def fail(self, error: LockstepError) -> None:
        """End the request. Its reader gets the tokens so far, and then `error`."""
        if self._record is None:
            self._error = error
            self._end()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> RequestDelta:
        while self._scored is None and not self._drained:
            if not self._has_news:
                self._waiter = self._new_waiter()
                await self._waiter
            self._has_news = False
            self._drained = self._record is not None
            if (delta := self._take()) is not None:
                if not self._has_logprobs:
                    return delta
                scores = [self.choices[choice.index].take_scores() for choice in delta.choices]
                self._scored = ScoredDelta(delta, scores, self._prompt_scores)
                self._prompt_scores = None
        if self._scored is not None:  # kept until it is returned, in case this read is cancelled
            services = self._services
            delta = await self._scored.complete(self._valid, services.vocabulary, services.lanes)
            self._scored = None
            return delta
        if self._error is not None:
            raise self._error
        raise StopAsyncIteration

    def _take(self) -> RequestDelta | None:
        choices = []
        for choice in self.choices:  # before Python 3.12 a comprehension costs a call
            if (new := choice.take()) is not None:
                choices.append(new)
        if not choices:
            return None
        fingerprint = self._final_fingerprint or self._services.fingerprint()
        if (adapter := self._valid.token_prompt.adapter) is not None:
            fingerprint = with_adapter(fingerprint, adapter.digest)
        delta = RequestDelta(self.request_id, choices, system_fingerprint=fingerprint)
        if not self._prompt_sent:
            self._prompt_sent, prompt = True, self._valid.prompt
            delta.prompt = PromptEcho(prompt.text, prompt.token_ids, None, self._cached_tokens)
        if self._record is not None and self._error is None:
            delta.usage, delta.metrics = self._record.usage, self._record.metrics
        return delta

    def _submission(
        self, task: Task, choice: int, family: int | None, output: tuple[int, ...] = ()
    ) -> Submission:
        prompt = self._valid.token_prompt
        return Submission(
            next(self._services.sequence_ids),
            prompt,
            task,
            output,
            choice,
            family=family,
            priority=self._valid.request.priority,
            call_id=self._valid.request.call_id or "",
            tenant=self.sender.tenant,
            # Each salt and adapter has its own copy of the prefix: all of them would fill the pool.
            pinned_tokens=0
            if prompt.cache_salt or prompt.adapter
            else self._valid.prompt.pinned_tokens,
        )

    def _submit(self, submissions: list[Submission], admitted: bool) -> Awaitable[None] | None:
        self._live.update(submission.sequence_id for submission in submissions)
        return self._services.backend.submit(submissions, self._on_update, admitted=admitted)

    def _on_update(self, update: SequenceUpdate) -> None:
        if update.sequence_id not in self._live:
            return
        if update.finish is not None:
            self._live.remove(update.sequence_id)
        if update.finish == "error":
            self.fail(update.error or GenerationError("the engine gave no reason"))
            return
        try:
            if not self._prompt_known:
                self._note_prompt(update)
            self._advance(update, self._timeline.note(update))
        except InvalidRequestError as error:  # its grammar has become too slow to follow
            self.fail(error)
        except Exception as error:  # the caller is delivering other requests' tokens too
            logger.exception("Request %r failed in the request layer", self.request_id)
            self.fail(GenerationError(f"the reply could not be assembled: {error!r}"))

    def _note_prompt(self, update: SequenceUpdate) -> None:
        if not self._prompt_tokens:
            self._prompt_tokens = len(self._valid.token_prompt.ids)
            self._services.observer.count_prompt(self._prompt_tokens)
        # The other choices find the lead's pages, which is no cache hit for the request.
        if update.sequence_id == self._lead_id:
            self._prompt_known = True
            self._cached_tokens = update.cached_tokens
            self._prompt_scores = update.prompt_logprobs or ()  # a one-token prompt has none

    def _count(self, tokens: int, gap_s: float | None) -> None:
        """Bill tokens that the reader will get, and wake it."""
        if tokens:
            self._completion_tokens += tokens
            self._services.observer.count_generated(tokens, gap_s)
        if self._prompt_known:
            self._wake()

    def _wake(self) -> None:
        self._has_news = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _reveal(self, best_first: Sequence[Choice]) -> None:
        """Show the winners of a search. The losers are work, and no client's tokens."""
        self.choices = list(best_first[: self._valid.request.params.n])
        for index, choice in enumerate(self.choices):
            choice.index = index
        self._count(sum(choice.num_tokens for choice in self.choices), None)

    def _end(self) -> None:
        self._final_fingerprint = self._services.fingerprint()
        reasons, thought, empty, blank, longest = [], 0, 0, 0, 0
        for choice in self.choices:
            reasons.append(choice.finish_reason or "error")
            thought += choice.reasoning_tokens
            empty += choice.is_empty
            blank += choice.is_blank
            longest = max(longest, choice.num_tokens)
        self._record = RequestRecord(
            Usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens, thought),
            self._timeline.metrics(),
            tuple(reasons) or ("error",) * self._valid.request.params.n,
            empty_choices=empty,
            blank_choices=blank,
            max_tokens=self._valid.sampling.max_tokens,
            longest_choice_tokens=longest,
            tenant=self.sender.tenant.name,
        )
        self._wake()
        self._services.on_end(self, self._record.usage)
        live, self._live = self._live, set()
        if live:
            self._services.backend.abort(sorted(live))
        self._services.observer.finish(self._record)
        self._services.journal.finished(self._valid, self._record, self._error)
