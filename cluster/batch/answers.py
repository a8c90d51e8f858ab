"""Answers rows. A row's own fault is its outcome; an outage is waited out, and is no row's."""

import asyncio
import dataclasses
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.core.runner import ApiCall, running
from lockstep.cluster.apis.formats import ApiFormat
from lockstep.cluster.batch.bodies import Recipe, parse_body, row_seed
from lockstep.cluster.batch.identity import describe_change, served_identity
from lockstep.cluster.batch.readers.rows import Row
from lockstep.protos import errors
from lockstep.protos.notices import NoticeLog
from lockstep.protos.requests import ModelInfo, RequestService

logger = logging.getLogger(__name__)

LOW_PRIORITY = 1000
MAX_BYTES_IN_FLIGHT = 256 * 2**20

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 5.0
_MAX_MESSAGE_CHARS = 2000
_CODES: dict[type[Exception], str] = {
    errors.InvalidRequestError: "invalid_request",
    errors.UnknownModelError: "model_not_found",
    errors.DeadlineError: "timeout",
    errors.GenerationError: "generation_failed",
}


@dataclass(frozen=True, slots=True)
class Outcome:
    """The reply that the HTTP door would give, or an error."""

    reply: JsonObject | None = None
    code: str | None = None
    message: str | None = None
    fingerprint: str = ""  # the reply's, or the model's that refused; "" if a server tells none
    gist: Gist | None = None  # of the reply

    @property
    def texts(self) -> Sequence[str | None]:
        """Of each choice. A choice that only calls tools has None."""
        return self.gist.texts if self.gist else ()

    @property
    def is_empty(self) -> bool:
        return any(text is not None and not text.strip() for text in self.texts)

    @property
    def is_cut_short(self) -> bool:
        """Whether a choice met its limit of tokens. A row that only scores its prompt did not."""
        gist = self.gist
        return gist is not None and gist.completion_tokens > 0 and "length" in gist.finish_reasons

    @property
    def tokens(self) -> tuple[int, int]:
        """Those of the prompt, and those generated."""
        return (self.gist.prompt_tokens, self.gist.completion_tokens) if self.gist else (0, 0)


@dataclass(frozen=True, slots=True)
class Pace:
    """How a job shares its service. None of this changes a reply."""

    max_in_flight: int = 512
    priority: int = 0  # a higher number waits for lower ones
    outage_timeout_s: float = 600.0


class Answerer:
    """Runs on the service's event loop."""

    def __init__(
        self, service: RequestService, model: ModelInfo, recipe: Recipe, seed: int, pace: Pace
    ) -> None:
        self._service = service
        self._model = model
        self._recipe = recipe
        self._seed = seed
        self._pace = pace
        self._down_since_s: float | None = None
        self._notices = NoticeLog()

    async def answer_all(
        self, rows: AsyncIterator[Row], on_outcome: Callable[[Row, Outcome], None]
    ) -> None:
        """Keep a bounded number of rows in flight. However this ends, none is left running."""
        running: dict[asyncio.Task[None], int] = {}
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        size = 0

        async def answer(row: Row) -> None:
            on_outcome(row, await self.answer(row))

        async def reap() -> int:
            task = await ended.get()
            task.result()
            return running.pop(task)

        try:
            async for row in rows:
                while len(running) >= self._pace.max_in_flight or size > MAX_BYTES_IN_FLIGHT:
                    size -= await reap()
                task = asyncio.create_task(answer(row))
                task.add_done_callback(ended.put_nowait)
                running[task] = row.size
                size += row.size
            while running:
                await reap()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def answer(self, row: Row) -> Outcome:
        """Raises only what ends the whole job, such as a refused key or too long an outage."""
        try:
            own = self._recipe.own_fields(row)
            api = self._recipe.api(row, own)
            return await self._persist(api, self._call(api, row, own))
        except tuple(_CODES) as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            message = str(error)[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
            return Outcome(code=code, message=message, fingerprint=self._model.fingerprint)

    def _call(self, api: ApiFormat, row: Row, own: JsonObject) -> ApiCall:
        call = parse_body(api, self._recipe.with_defaults(own), self._model.default_sampling)
        request = call.request
        if request.params.seed is None:
            request.params.seed = row_seed(self._seed, row)
        call.request = dataclasses.replace(
            request,
            # Naming the model keeps another one, started at the same address, from answering.
            model=request.model or self._model.names[0],
            priority=request.priority + self._pace.priority,
            # The job's limit is for rows of any length, so it gives way to the context.
            clamp_max_tokens=request.clamp_max_tokens
            or all(own.get(n) is None for n in ("max_tokens", "max_completion_tokens")),
        )
        return call

    async def _persist(self, api: ApiFormat, call: ApiCall) -> Outcome:
        delay_s = _FIRST_RETRY_S
        while True:
            try:
                return await self._attempt(api, call)
            except errors.QueueFullError:
                self._down_since_s = None  # busy, but there
            except errors.UnavailableError as error:
                self._note_outage(error)
            await asyncio.sleep(delay_s * random.uniform(0.5, 1))
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)

    async def _attempt(self, api: ApiFormat, call: ApiCall) -> Outcome:
        if self._down_since_s is not None:
            await self._check_model()
        # The id is random because jobs may share a cluster.
        call.request = dataclasses.replace(call.request, request_id=secrets.token_hex(16))
        try:
            async with running(self._service, self._model, call) as run:
                self._notices.add(run.notices)
                reply: JsonObject = msgspec.json.decode(b"".join(await run.whole()))
        except errors.UnknownModelError:
            await self._check_model()
            raise
        if "abort" in (gist := api.gist(reply)).finish_reasons:
            raise errors.UnavailableError("the server aborted a request")
        self._down_since_s = None
        return Outcome(reply, fingerprint=reply.get("system_fingerprint") or "", gist=gist)

    async def _check_model(self) -> None:
        before = served_identity(self._model)
        now = served_identity(await self._service.model_info())
        if changed := [name for name in before if now.get(name) != before[name]]:
            change = describe_change(changed[0], before[changed[0]], now.get(changed[0]))
            raise errors.LockstepError(f"the cluster now serves a different model: {change}")

    def _note_outage(self, error: errors.UnavailableError) -> None:
        now_s, patience_s = time.monotonic(), self._pace.outage_timeout_s
        if self._down_since_s is None:
            self._down_since_s = now_s
            if patience_s:
                logger.warning("Rows wait for up to %g s: %s", patience_s, error)
        if now_s - self._down_since_s >= patience_s:
            raise error
