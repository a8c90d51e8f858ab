"""The request layer's front: it admits requests and keeps the table of those in flight."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lockstep.cluster.requests.admission import Admission, AdmitAll, as_its_tenant_may
from lockstep.cluster.requests.beams import BeamGeneration
from lockstep.cluster.requests.bounds.lanes import INLINE_CHARS, Lanes
from lockstep.cluster.requests.generation import Generation, Running, Services
from lockstep.cluster.requests.media.shown import Pictures
from lockstep.cluster.requests.media.takers import picture_taker
from lockstep.cluster.requests.pooled import PoolingRun
from lockstep.cluster.requests.pooling.validator import pooling_validator
from lockstep.cluster.requests.prompts.options import check_request_config
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.sampled import SampledGeneration
from lockstep.cluster.requests.seeds import arrival_seed
from lockstep.cluster.requests.telemetry.journal import Journal
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.cluster.requests.validation.validator import Validator, ValidRequest
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import (
    DeadlineError,
    DuplicateRequestError,
    LockstepError,
    UnavailableError,
    duplicate_request,
)
from lockstep.protos.fingerprints import with_adapter
from lockstep.protos.model import ModelBundle
from lockstep.protos.reading.checks import invalid
from lockstep.protos.tenants import Sender
from lockstep.protos.text.notices import sendable
from lockstep.protos.text.pooling import PoolingReply, PoolingRequest
from lockstep.protos.text.requests import (
    ChatPrompt,
    ModelInfo,
    Request,
    RequestObserver,
    RequestStream,
    Tokenized,
    Usage,
)
from lockstep.protos.tokens.sequences import TokenBackend

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"
_BLANK_WARNING_INTERVAL_S = 60.0  # per token

R = TypeVar("R", Request, PoolingRequest)
_Run = TypeVar("_Run", bound=Running)
# It validates a request that has these notices already, and makes what will run it.
_Maker = Callable[[R, tuple[str, ...], Timeline], Awaitable[_Run]]


class RequestLayer:
    """A `RequestService` over a `TokenBackend`. Make it anywhere; call it from one event loop.

    `fingerprint` gives the back end's. It changes if a group on another card joins a cluster.
    Layers that share a back end must each be given `sequence_ids` that no other has.
    """

    def __init__(
        self,
        bundle: ModelBundle,
        config: RequestConfig,
        backend: TokenBackend,
        observer: RequestObserver,
        admission: Admission | None = None,
        fingerprint: Callable[[], str] = str,
        sequence_ids: Iterator[int] | None = None,
    ) -> None:
        check_request_config(config)
        self._model = bundle.model
        self._bundle = bundle
        self._seed = config.seed
        self._backend = backend
        self._admission = admission or AdmitAll()
        self._fingerprint = fingerprint
        self._vocabulary = Vocabulary(bundle.tokenizer)
        self._validator = Validator(bundle, config, self._vocabulary)
        self._pooling = pooling_validator(bundle, config, self._vocabulary)
        self._lanes = Lanes()
        processor = self._validator.prompts.processor
        self._pictures = picture_taker(processor, bundle.model.config, config, self._lanes)
        self._journal = Journal(config, self._validator.names[0])
        self._services = Services(
            backend,
            observer,
            self._journal,
            self._vocabulary,
            self._lanes,
            sequence_ids or itertools.count(),
            self._on_end,
            fingerprint,
        )
        self._arrivals = sequence_ids or itertools.count()  # two doors must not draw one seed
        # A request's key in these is its id, as `Tenant.own` gives it.
        self._preparing: dict[str, bool] = {}  # whether each was aborted in the meantime
        self._running: dict[str, Running] = {}
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._blank_warned_at: dict[int, float] = {}
        self._closed_because: str | None = None
        self._info: ModelInfo | None = None  # every request over HTTP asks for it

    @property
    def num_in_flight(self) -> int:
        """Requests that are being prepared, waiting or running."""
        return len(self._preparing) + len(self._running)

    def log_parsers(self) -> None:
        """Name the formats of the model's calls and thoughts. Only one of its layers need do so."""
        self._validator.log_parsers()

    async def start(self, request: Request) -> RequestStream:
        """Validate and admit a request, or raise the `LockstepError` that refuses it."""
        return await self._start(request, self._new_generation)

    async def pool(self, request: PoolingRequest) -> PoolingReply:
        """Answer every input, or raise a `LockstepError`. To cancel the call aborts the request."""
        with contextlib.closing(await self._start(request, self._new_pooling)) as run:
            return await run.reply()

    async def _start(self, request: R, make: _Maker[R, _Run]) -> _Run:
        timeline, sender = Timeline(request.sender.held_s), request.sender
        try:
            self._admission.check(sender.tenant)
            return await self._admit(request, make, timeline)
        except (LockstepError, asyncio.CancelledError) as error:
            if sender.has_spare_id and isinstance(error, DuplicateRequestError):
                raise
            if isinstance(error, LockstepError):
                self._admission.refused(error, sender.tenant)
            self._journal.refused(request, timeline.elapsed_s(), error)
            raise

    async def _admit(self, request: R, make: _Maker[R, _Run], timeline: Timeline) -> _Run:
        self._check_open()
        request, notices = as_its_tenant_may(self._validator.checked(request))
        sender, timeout_s = request.sender, request.timeout_s
        key = sender.tenant.own(request.request_id)
        if key in self._preparing or key in self._running:
            raise duplicate_request(request.request_id)
        self._preparing[key] = sender.is_aborted
        try:
            await self._admission.enter(key, sender)
            making = make(request, notices, timeline)
            if timeout_s is not None:
                making = _within(timeout_s, timeline, making)
            generation = await making
            self._check_open()
        except BaseException:
            self._release(key, sender)
            raise
        finally:
            aborted = self._preparing.pop(key)
        self._running[key] = generation
        if aborted:
            generation.close()
            return generation
        try:
            await generation.begin()
        except BaseException:
            if self._running.get(key) is generation:  # or it has ended, and so been released
                del self._running[key]
                self._release(key, sender)
            raise
        self._admission.bill(sender.tenant, generation.prompt_tokens)
        if timeout_s is not None and self._running.get(key) is generation:
            self._deadlines[key] = asyncio.get_running_loop().call_later(
                timeout_s - timeline.elapsed_s(), generation.fail, _deadline_error(timeout_s)
            )
        return generation

    async def _new_generation(
        self, request: Request, notices: tuple[str, ...], timeline: Timeline
    ) -> Generation:
        if self._pooling:
            name, tasks = self._validator.names[0], " and ".join(self._pooling.info.tasks)
            raise invalid("model", f"{name!r:.200} cannot generate; it can {tasks}")
        valid = await self._prepare(request)
        if notices:
            valid = replace(valid, notices=notices + valid.notices)
        return self._generation(valid, timeline)

    async def _new_pooling(
        self, request: PoolingRequest, notices: tuple[str, ...], timeline: Timeline
    ) -> PoolingRun:
        if self._pooling is None:
            advice = "name a model that pools, or start this one with --runner pooling to embed"
            raise invalid("model", f"{self._validator.names[0]!r:.200} only generates; {advice}")
        context = min(self._model.max_model_len, self._backend.max_sequence_tokens)
        make = partial(self._pooling.validate, request, context, self._fingerprint())
        valid = await self._lanes.run(make, self._pooling.cost(request))
        if notices:
            valid = replace(valid, notices=notices + valid.notices)
        return PoolingRun(valid, self._services, timeline)

    def _release(self, key: str, sender: Sender) -> None:
        """Give up all that a request held. This is done once, whether it was refused or ran."""
        self._admission.leave(key, sender)
        self._pictures.release(key)
        if (deadline := self._deadlines.pop(key, None)) is not None:
            deadline.cancel()

    async def abort(self, request_id: str) -> bool:
        """End the request with this key: it finishes with "abort". False if none has it."""
        if request_id in self._preparing:
            self._preparing[request_id] = True
        elif request_id in self._running:
            self._running[request_id].close()
        else:
            return False
        return True

    def abort_all(self) -> None:
        """End every request in flight, as `abort` does."""
        self._preparing.update(dict.fromkeys(self._preparing, True))
        for generation in list(self._running.values()):
            generation.close()

    def set_bundle(self, bundle: ModelBundle) -> None:
        """Take other adapters or another version. The config and the tokenizer are the same."""
        self._bundle, self._info = bundle, None
        self._validator.adapters.served = bundle.adapters

    async def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool | None = None
    ) -> Tokenized:
        """The ids that `start` would give this prompt, however many they are."""
        holder, encode = object(), self._validator.prompts.encode
        try:
            bare, pictures = await self._pictures.take(prompt, holder, None, None)
            work = partial(encode, bare, add_special_tokens, None, pictures)
            encoded = await self._lanes.run(work, self._validator.cost(bare) + pictures.cost)
        finally:
            self._pictures.release(holder)
        return Tokenized(encoded.token_ids, sendable(encoded.notices))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""

        def decode() -> str:
            checked = self._validator.prompts.checked_ids("token_ids", token_ids)
            return self._vocabulary.decode(checked)

        return await self._lanes.run(decode, 8 * self._validator.cost(token_ids))

    async def token_strs(self, token_ids: Sequence[int]) -> list[str]:
        """Each of these ids as the tokenizer's vocabulary spells it."""

        def spell() -> list[str]:
            checked = self._validator.prompts.checked_ids("token_ids", token_ids)
            return [self._vocabulary.token_str(token_id) for token_id in checked]

        return await self._lanes.run(spell, 8 * self._validator.cost(token_ids))

    async def tokenizer_info(self) -> dict[str, Any]:
        """The tokenizer's special tokens and chat template, under tokenizer_config.json's keys."""
        added, special = self._vocabulary.added_tokens, self._vocabulary.special_ids
        return {
            **self._bundle.tokenizer.special_tokens,
            "tokenizer_class": self._bundle.tokenizer.class_name,
            "chat_template": self._validator.prompts.default_template,
            "model_max_length": self._model.max_model_len,
            "added_tokens_decoder": {
                str(i): {"content": added[i], "special": i in special} for i in sorted(added)
            },
        }

    async def model_info(self) -> ModelInfo:
        """Describe the served model."""
        fingerprint = self._fingerprint()
        if self._info is None or self._info.fingerprint != fingerprint:
            self._info = self._describe(fingerprint)
        return self._info

    def _describe(self, fingerprint: str) -> ModelInfo:
        model, names, adapters = self._model, self._validator.names, self._bundle.adapters
        roots = {name: adapter.location for name, adapter in adapters.items()}
        roots |= self._bundle.adapter_roots
        return ModelInfo(
            names,
            model.vocab_size,
            model.max_model_len,
            model.eos_token_ids,
            dict(model.default_sampling),
            tuple(adapters),
            dict.fromkeys(names, model.name) | roots,
            self._bundle.version,
            {name: adapter.digest for name, adapter in adapters.items()},
            fingerprint,
            {
                name: with_adapter(fingerprint, a.digest)
                for name, a in adapters.items()
                if fingerprint
            },
            pooling=self._pooling.info if self._pooling else None,
        )

    def close(self, reason: str = SHUTTING_DOWN) -> None:
        """Fail what is in flight with `UnavailableError`, refuse the rest, and end the threads."""
        if self._closed_because is not None:
            return
        self._closed_because = reason
        self._lanes.close()
        self._pictures.close()
        self._validator.close()
        for generation in list(self._running.values()):
            generation.fail(UnavailableError(reason))
        self._journal.close()

    def _check_open(self) -> None:
        if self._closed_because is not None:
            raise UnavailableError(self._closed_because)

    async def _prepare(self, request: Request) -> ValidRequest:
        context = min(self._model.max_model_len, self._backend.max_sequence_tokens)
        seed = self._seed_for(request)
        request, pictures = await self._without_pictures(request, context)
        cost = self._validator.cost(request.prompt, request.params) + pictures.cost
        if request.lora_path is not None:  # reading files does not belong on the event loop
            cost += INLINE_CHARS + 1
        arguments = (request, seed, context, self._fingerprint(), pictures)
        valid = await self._lanes.run(partial(self._validator.validate, *arguments), cost)
        if valid.demand is not None:
            complete = partial(self._validator.with_grammar, valid)
            valid = await self._lanes.grammars.run(complete, cost)
        return valid

    async def _without_pictures(self, request: Request, context: int) -> tuple[Request, Pictures]:
        limit = context if request.params.truncate_prompt_tokens is None else None
        key, scope = request.sender.tenant.own(request.request_id), request.cache_salt or ""
        bare, pictures = await self._pictures.take(request.prompt, key, limit, scope)
        return request if bare is request.prompt else replace(request, prompt=bare), pictures

    def _seed_for(self, request: Request) -> int:
        arrival = next(self._arrivals)
        if request.params.seed is not None:
            return request.params.seed % 2**64
        if self._seed is None:
            return secrets.randbits(64)
        return arrival_seed(self._seed, arrival)

    def _generation(self, valid: ValidRequest, timeline: Timeline) -> Generation:
        if valid.request.params.use_beam_search and valid.sampling.max_tokens:
            return BeamGeneration(valid, self._services, timeline, self._model.vocab_size)
        return SampledGeneration(valid, self._services, timeline)

    def _on_end(self, generation: Running, usage: Usage) -> None:
        sender = generation.sender
        key = sender.tenant.own(generation.request_id)
        del self._running[key]
        self._admission.bill(sender.tenant, usage.completion_tokens)
        self._release(key, sender)
        for choice in generation.choices if isinstance(generation, Generation) else ():
            if choice.is_blank and choice.last_token_id is not None:
                self._warn_blank(generation.request_id, choice.num_tokens, choice.last_token_id)

    def _warn_blank(self, request_id: str, num_tokens: int, token_id: int) -> None:
        now, last = time.monotonic(), self._blank_warned_at.get(token_id)
        if last is None or now - last >= _BLANK_WARNING_INTERVAL_S:
            self._blank_warned_at[token_id] = now
            logger.warning(
                "Request %r reached its length of %d tokens on nothing but whitespace or hidden "
                "tokens; the last was %d (%r)",
                request_id,
                num_tokens,
                token_id,
                self._vocabulary.token_text(token_id),
            )


async def _within(timeout_s: float, timeline: Timeline, making: Awaitable[_Run]) -> _Run:
    """What `making` gives, unless the request's time runs out first."""
    try:
        async with asyncio.timeout(timeout_s - timeline.elapsed_s()):
            return await making
    except TimeoutError:
        raise _deadline_error(timeout_s) from None


def _deadline_error(timeout_s: float) -> DeadlineError:
    return DeadlineError(f"the request did not finish within its {timeout_s:g} s")
