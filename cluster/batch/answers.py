"""Answers rows. A row's own fault is its outcome; an outage is waited out, and is no row's."""

import asyncio
import base64
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall, Run, running
from lockstep.cluster.apis.formats import ApiFormat
from lockstep.cluster.apis.pooling.formats import EMBEDDINGS, PoolingFormat
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.calls import Calls
from lockstep.cluster.batch.identity import describe_change, served_identity
from lockstep.cluster.batch.in_flight import work_through
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.rows import Row
from lockstep.cluster.batch.schema import ReplySchema
from lockstep.protos import errors
from lockstep.protos.media.parts import has_pictures
from lockstep.protos.text.notices import NoticeLog
from lockstep.protos.text.requests import ModelInfo, RequestService

logger = logging.getLogger(__name__)

LOW_PRIORITY = 1000

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 5.0
_MAX_MESSAGE_CHARS = 2000
# The request layer would refuse more rows than this whose pictures wait to be read.
_PICTURES_AT_ONCE = 16
_CODES: dict[type[Exception], str] = {
    errors.InvalidRequestError: "invalid_request",
    errors.UnknownModelError: "model_not_found",
    errors.DeadlineError: "timeout",
    errors.GenerationError: "generation_failed",
}


@dataclass(frozen=True, slots=True)
class Pace:
    """How a job shares its service. None of this changes a reply."""

    max_in_flight: int = 512
    priority: int = 0  # a higher number waits for lower ones
    outage_timeout_s: float = 600.0


class Answerer:
    """Gives each row its outcome. It runs on the service's event loop."""

    def __init__(
        self, service: RequestService, model: ModelInfo, recipe: Recipe, seed: int, pace: Pace
    ) -> None:
        self._service = service
        self._model = model
        self._recipe = recipe
        self._calls = Calls(model, recipe, seed, pace.priority)
        self._pace = pace
        self._down_since_s: float | None = None
        self._notices = NoticeLog()
        self._admitting_pictures = asyncio.Semaphore(_PICTURES_AT_ONCE)
        self.vector_width = _vector_width(model, recipe)

    async def answer_all(
        self, windows: AsyncIterable[Iterable[Row]], on_outcome: Callable[[Row, Outcome], None]
    ) -> None:
        """Keep a bounded number of rows in flight. However this ends, none is left running."""

        async def answer(row: Row) -> None:
            on_outcome(row, await self.answer(row))

        await work_through(windows, answer, self._pace.max_in_flight)

    async def answer(self, row: Row) -> Outcome:
        """Raises only what ends the whole job, such as a refused key or too long an outage."""
        try:
            own = self._recipe.own_fields(row)
            if not isinstance(api := self._recipe.api(row, own), ApiFormat):
                return await self._persist(partial(self._pool, api, own))
            outcome = await self._persist(partial(self._generate, api, row, own))
        except tuple(_CODES) as error:
            self._refuse_the_job_s_fault(error)
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            return Outcome(code=code, message=_brief(error), fingerprint=self._model.fingerprint)
        return _held_to(schema, outcome) if (schema := self._recipe.schema) else outcome

    def _refuse_the_job_s_fault(self, error: Exception) -> None:
        """A schema that cannot be compiled would fail every row."""
        field = error.field if isinstance(error, errors.InvalidRequestError) else None
        if self._recipe.schema and (field or "").startswith("response_format"):
            raise errors.ConfigError(f"the schema is refused: {_brief(error)}")

    async def _persist(self, attempt: Callable[[], Awaitable[Outcome]]) -> Outcome:
        delay_s = _FIRST_RETRY_S
        while True:
            try:
                outcome = await self._attempt(attempt)
            except errors.QueueFullError:
                self._down_since_s = None  # a busy cluster is no outage
            except errors.UnavailableError as error:
                self._note_outage(error)
            else:
                self._down_since_s = None
                return outcome
            await asyncio.sleep(delay_s * random.uniform(0.5, 1))
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)

    async def _attempt(self, attempt: Callable[[], Awaitable[Outcome]]) -> Outcome:
        if self._down_since_s is not None:
            await self._check_model()
        try:
            return await attempt()
        except errors.UnknownModelError:
            await self._check_model()
            raise

    async def _generate(self, api: ApiFormat, row: Row, own: JsonObject) -> Outcome:
        if found := self._calls.by_pattern(api, row, own):
            pattern, request = found
            outcome = await pattern.answer(self._service, request, self._notices)
        else:
            call = self._calls.to_generate(api, row, own)
            admit = self._admit_pictures if has_pictures(call.request.prompt) else running
            async with admit(self._service, self._model, call) as run:
                self._notices.add(run.notices)
                outcome = Outcome.of_document(await run.whole(), api.gist)
        if outcome.gist and "abort" in outcome.gist.finish_reasons:
            raise errors.UnavailableError("the server aborted a request")
        return outcome

    @contextlib.asynccontextmanager
    async def _admit_pictures(
        self, service: RequestService, info: ModelInfo, call: ApiCall
    ) -> AsyncIterator[Run]:
        async with contextlib.AsyncExitStack() as stack:
            async with self._admitting_pictures:
                run = await stack.enter_async_context(running(service, info, call))
            yield run

    async def _pool(self, api: PoolingFormat, own: JsonObject) -> Outcome:
        call = self._calls.to_pool(api, own)
        outcome = Outcome.of_document(await call.answer(self._service, self._model), api.gist)
        self._notices.add(call.notices)
        if self._recipe.embed and outcome.reply:
            outcome.vector = base64.b64decode(outcome.reply["data"][0]["embedding"])
        return outcome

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


def _vector_width(model: ModelInfo, recipe: Recipe) -> int | None:
    """Also refuses a model of the wrong kind for plain rows, each of which would fail."""
    name, pooling = model.names[0], model.pooling
    if not recipe.embed:
        if pooling is not None and not recipe.is_openai:
            raise errors.ConfigError(f"{name} does not generate text; give --embed for its vectors")
        return None
    if pooling is None or "embed" not in pooling.tasks:
        raise errors.ConfigError(f"--embed needs a model that gives vectors, and {name} does not")
    width = EMBEDDINGS.parse({**recipe.defaults, "input": "a"}).request.dimensions or pooling.width
    if width > pooling.width:
        raise errors.ConfigError(f"dimensions is {width}, and {name} gives only {pooling.width}")
    return int(width)


def _held_to(schema: ReplySchema, outcome: Outcome) -> Outcome:
    """The outcome with the fields of its first choice, or with the reason that it has none."""
    assert outcome.gist is not None
    try:
        if outcome.gist.finish_reasons[0] == "length":
            raise errors.InvalidRequestError(
                "the reply was cut short; --retry-errors with a higher --max-tokens runs it again"
            )
        outcome.fields = schema.fields(outcome.texts[0] or "")
    except errors.InvalidRequestError as error:
        outcome.code, outcome.message = "invalid_reply", _brief(error)
    return outcome


def _brief(error: Exception) -> str:
    return str(error)[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
