"""Validation: a `Request` becomes a `ValidRequest`, which the rest of the layer trusts."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import TypeVar

from llguidance import LLMatcher

from lockstep.cluster.requests.bounds import limits
from lockstep.cluster.requests.bounds.lanes import INLINE_CHARS, LONG_CHARS
from lockstep.cluster.requests.bounds.plain_json import rough_chars
from lockstep.cluster.requests.grammars.builder import Demand, GrammarBuilder
from lockstep.cluster.requests.grammars.progress import text_matcher
from lockstep.cluster.requests.media.shown import NO_PICTURES, Pictures
from lockstep.cluster.requests.parsers.reply import ReplyFormat
from lockstep.cluster.requests.prompts.encoder import EncodedPrompt, PromptEncoder
from lockstep.cluster.requests.prompts.placeholders import cut
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.validation.adapters import AdapterFinder
from lockstep.cluster.requests.validation.budgets import with_thought_budget
from lockstep.cluster.requests.validation.parsers import ParserChoice
from lockstep.cluster.requests.validation.rules import token_sampling, with_bounded_logprobs
from lockstep.cluster.requests.validation.shapes import ReplyShape, reply_shape
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.model import ModelBundle
from lockstep.protos.reading.checks import check_integer, check_real, check_text, context_overflow
from lockstep.protos.text.pooling import PoolingRequest
from lockstep.protos.text.requests import ChatPrompt, Prompt, Request
from lockstep.protos.text.sampling import SamplingParams, checked_copy
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import TokenSampling

logger = logging.getLogger(__name__)

R = TypeVar("R", Request, PoolingRequest)


@dataclass(frozen=True, slots=True)
class ValidRequest:
    """All that is needed to run one request."""

    request: Request  # its `params` are a private, checked copy
    prompt: EncodedPrompt
    sampling: TokenSampling
    stop_strings: tuple[str, ...]
    ending_ids: frozenset[int]  # the tokens that end a choice
    hidden_ids: frozenset[int]  # the tokens that add no text
    reply_format: ReplyFormat | None
    token_prompt: TokenPrompt  # the prompt as the groups get it
    notices: tuple[str, ...] = ()  # each names a part of the request that has no effect
    demand: Demand | None = None
    # Under a grammar, stop strings and these stop tokens end a choice only where its text matches.
    soft_stop_ids: frozenset[int] = frozenset()
    text_matcher: LLMatcher | None = None


class Validator:
    """`checked` is quick. `validate` and `with_grammar` may be slow, and may run on any thread."""

    def __init__(self, bundle: ModelBundle, config: RequestConfig, vocabulary: Vocabulary) -> None:
        self._bundle = bundle
        self._config = config
        self._vocabulary = vocabulary
        self._grammars = GrammarBuilder(bundle.tokenizer, _grammar_tokens(bundle, vocabulary))
        self.names = config.names_of(bundle.model.name)
        self.adapters = AdapterFinder(bundle, self.names, config.trusted_clients)
        self.prompts = PromptEncoder(bundle, config, vocabulary)
        self._parsers = ParserChoice(config, bundle.model)
        self._parsers_line = None  # This renders the template, so it is not left to the event loop.
        if bundle.tokenizer.chat_templates or config.chat_template:
            self._parsers_line = self._parsers.describe(self.prompts.formats(has_tools=True))

    def log_parsers(self) -> None:
        if self._parsers_line:
            logger.info("%r: %s", self.names[0], self._parsers_line)

    def checked(self, request: R) -> R:
        """The request with its small fields checked, and options that its sender cannot change."""
        if not check_text("request_id", request.request_id, limits.MAX_REQUEST_ID_CHARS):
            raise InvalidRequestError("request_id must not be empty", "request_id")
        if request.model is not None:
            self.adapters.named(check_text("model", request.model))
        if isinstance(request, Request) and not isinstance(request.params, SamplingParams):
            raise InvalidRequestError("params must be a SamplingParams", "params")
        if request.cache_salt is not None:
            check_text("cache_salt", request.cache_salt, limits.MAX_CACHE_SALT_CHARS)
        if request.call_id is not None:
            check_text("call_id", request.call_id, limits.MAX_REQUEST_ID_CHARS)
        if request.timeout_s is not None:
            check_real("timeout_s", request.timeout_s, 0, limits.MAX_TIMEOUT_S)
        priority = check_integer("priority", request.priority, -(2**31), 2**31 - 1)
        if isinstance(request, PoolingRequest):
            return (
                request
                if priority is request.priority
                else dataclasses.replace(request, priority=priority)
            )
        return dataclasses.replace(request, params=checked_copy(request.params), priority=priority)

    def cost(self, prompt: Prompt, params: SamplingParams | None = None) -> int:
        """The work of validating, in characters to tokenize."""
        if isinstance(prompt, str):
            chars = len(prompt) + self.prompts.added_chars
        elif isinstance(prompt, ChatPrompt):
            parts = [prompt.messages, prompt.tools, prompt.tool_choice, prompt.chat_template_kwargs]
            given = [part for part in parts if part is not None]
            chars = rough_chars(given, LONG_CHARS) + self.prompts.added_chars
            chars += 0 if prompt.chat_template is None else INLINE_CHARS
        else:
            chars = len(prompt) // 8 if hasattr(prompt, "__len__") else 0
        if params is not None:
            chars += 2 * rough_chars(params.bad_words, LONG_CHARS) if params.bad_words else 0
            chars += len(params.logit_bias or ()) + len(params.allowed_token_ids or ())
        return chars

    def validate(
        self,
        request: Request,
        seed: int,
        context: int,
        fingerprint: str,
        pictures: Pictures = NO_PICTURES,
    ) -> ValidRequest:
        """Everything but the grammar, for sequences of at most `context` tokens."""
        params, model = request.params, self._bundle.model
        prompt = self._fitted_prompt(request, context, pictures)
        sampling = token_sampling(
            params,
            model,
            self._vocabulary,
            room=context - len(prompt.token_ids),
            seed=seed,
            max_logprobs=self._config.max_logprobs,
            logprobs_mode=self._config.logprobs_mode,
        )
        if not self._config.trusted_clients:  # a trusted client fills only its own memory
            sampling = with_bounded_logprobs(sampling, params, len(prompt.token_ids))
        stops = tuple(params.stop or ())
        shape = reply_shape(request, prompt, self._parsers)
        sampling, unbounded = with_thought_budget(sampling, params, prompt, shape, self._vocabulary)
        demand = shape.demand
        constrained = demand is not None
        in_text = demand is None or demand.allows_any_text
        free_to_stop = in_text and not (params.ignore_eos or params.use_beam_search)
        if prompt.end_of_turn and params.detokenize and free_to_stop:
            stops += (prompt.end_of_turn,)
        # A finished grammar allows only EOS, which ends the choice under `ignore_eos` too.
        eos_ids = () if params.ignore_eos and not constrained else model.eos_token_ids
        hidden = self._hidden_ids(shape) if params.skip_special_tokens else frozenset()
        soft_ids = frozenset(sampling.stop_token_ids if constrained else ()).difference(eos_ids)
        if soft_ids:
            hard_ids = tuple(i for i in sampling.stop_token_ids if i not in soft_ids)
            sampling = dataclasses.replace(sampling, stop_token_ids=hard_ids)
        if eos_ids and (ends := self._end_ids(shape).difference(eos_ids)):
            stop_ids = tuple(sorted(ends.union(sampling.stop_token_ids)))
            sampling = dataclasses.replace(sampling, stop_token_ids=stop_ids)
        ending = frozenset((*eos_ids, *sampling.stop_token_ids))
        salt, adapter = request.cache_salt or "", self.adapters.find(request)
        tokens = TokenPrompt(tuple(prompt.token_ids), fingerprint, salt, adapter, prompt.pictures)
        notices = prompt.notices + shape.notices + unbounded
        return ValidRequest(
            request,
            prompt,
            sampling,
            stops,
            ending,
            hidden,
            shape.form,
            tokens,
            notices,
            demand,
            soft_ids,
        )

    def with_grammar(self, valid: ValidRequest) -> ValidRequest:
        """A request that has a `demand`, with its grammar."""
        assert valid.demand is not None
        built = self._grammars.build(valid.demand)
        sampling = dataclasses.replace(valid.sampling, grammar=built.of_tokens)
        valid = dataclasses.replace(valid, sampling=sampling, notices=valid.notices + built.notices)
        if not valid.stop_strings and not valid.soft_stop_ids:
            return valid
        if (matcher := text_matcher(built.of_text)) is not None:
            return dataclasses.replace(valid, text_matcher=matcher)
        notices = (*valid.notices, "stop and stop_token_ids cannot end a grammar that names tokens")
        return dataclasses.replace(
            valid, stop_strings=(), soft_stop_ids=frozenset(), notices=notices
        )

    def close(self) -> None:
        self._grammars.close()

    def _fitted_prompt(self, request: Request, context: int, pictures: Pictures) -> EncodedPrompt:
        params, keep = request.params, request.params.truncate_prompt_tokens
        field = "messages" if isinstance(request.prompt, ChatPrompt) else "prompt"
        prompt = self.prompts.encode(
            request.prompt, request.add_special_tokens, context if keep is None else None, pictures
        )
        longest = context if params.max_tokens == 0 else context - 1
        if keep == -1:
            reply_fits = params.max_tokens is not None and params.max_tokens < context
            keep = context - (params.max_tokens or 0) if reply_fits else longest
        if keep is not None and keep < len(prompt.token_ids):
            prompt = self._truncated(prompt, keep, params.truncation_side)
        if not prompt.token_ids:
            raise InvalidRequestError(f"{field} must not be empty: it yields no token", field)
        if len(prompt.token_ids) > longest:
            raise self._too_long(field, len(prompt.token_ids), context)
        wanted = len(prompt.token_ids) + (params.max_tokens or 0)
        if wanted > context and not request.clamp_max_tokens:
            sizes = f"{len(prompt.token_ids)} tokens and max_tokens={params.max_tokens}"
            problem = f"the prompt's {sizes} make {wanted}"
            raise context_overflow("max_tokens", problem, wanted, context)
        return prompt

    def _truncated(self, prompt: EncodedPrompt, keep: int, side: str | None) -> EncodedPrompt:
        ids, text, decode = prompt.token_ids, prompt.text, self._vocabulary.decode
        # A BOS that the tokenizer added is no part of the text. The model was trained to find it
        # first, so it stays unless that very end is named.
        bos = self._vocabulary.added_start
        is_added = text is not None and ids[: len(bos)] == bos and not text.startswith(decode(bos))
        head = bos[:keep] if is_added and side != "left" else []
        room = keep - len(head)
        start = len(head) if side == "right" else len(ids) - room
        start, end, spans = cut(prompt.pictures, start, start + room, len(head))
        return dataclasses.replace(
            prompt,
            token_ids=head + ids[start:end],
            text=None if text is None else decode(ids[start:end]),
            pinned_tokens=0,
            pictures=tuple(spans),
        )

    def _too_long(self, field: str, tokens: int, context: int) -> InvalidRequestError:
        by_pool = context < self._bundle.model.max_model_len
        advice = (
            f"{' (all that the KV cache holds)' if by_pool else ''}, the reply included; "
            "shorten the prompt or set truncate_prompt_tokens=-1"
        )
        return context_overflow(field, f"the prompt has {tokens} tokens", tokens, context, advice)

    def _hidden_ids(self, shape: ReplyShape) -> frozenset[int]:
        special, ids = self._vocabulary.special_ids, self._vocabulary.added_ids
        return special - {ids.get(marker) for marker in shape.shown} if shape.shown else special

    def _end_ids(self, shape: ReplyShape) -> set[int]:
        """The tokens with which the format of the reply's calls ends a turn."""
        ids, ends = self._vocabulary.added_ids, shape.calls.ends if shape.calls else ()
        return {ids[end] for end in ends if end in ids}


def _grammar_tokens(bundle: ModelBundle, vocabulary: Vocabulary) -> dict[str, int]:
    """The tokens that llguidance matches by id alone: the special ones, and added ones like <b>."""
    return {
        text: token_id
        for text, token_id in vocabulary.added_ids.items()
        if token_id not in bundle.model.eos_token_ids
        and (token_id in vocabulary.special_ids or (text.startswith("<") and text.endswith(">")))
    }
