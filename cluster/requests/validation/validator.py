"""Validation: a `Request` becomes a `ValidRequest`, which the rest of the layer trusts."""

import dataclasses
from dataclasses import dataclass

from lockstep.cluster.requests.bounds import limits
from lockstep.cluster.requests.bounds.lanes import INLINE_CHARS, LONG_CHARS
from lockstep.cluster.requests.bounds.plain_json import rough_chars
from lockstep.cluster.requests.grammars.builder import GrammarBuilder, after_thinking
from lockstep.cluster.requests.parsers import tools
from lockstep.cluster.requests.parsers.reply import ReplyFormat, thinking_after
from lockstep.cluster.requests.prompts.conversation import Conversation
from lockstep.cluster.requests.prompts.encoder import EncodedPrompt, PromptEncoder
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.validation.adapters import AdapterFinder
from lockstep.cluster.requests.validation.rules import token_sampling, with_bounded_logprobs
from lockstep.protos.checks import check_integer, check_real, check_text, context_overflow, invalid
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError, UnknownModelError
from lockstep.protos.model import ModelBundle
from lockstep.protos.prompts import TokenPrompt
from lockstep.protos.requests import ChatPrompt, Prompt, Request
from lockstep.protos.sampling import SamplingParams, checked_copy, constraint_of
from lockstep.protos.sequences import TokenSampling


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

    @property
    def needs_grammar(self) -> bool:
        return constraint_of(self.request.params) is not None or _forces_calls(
            self.prompt.conversation
        )


class Validator:
    """`checked` is quick. `validate` and `with_grammar` may be slow, and may run on any thread."""

    def __init__(self, bundle: ModelBundle, config: RequestConfig, vocabulary: Vocabulary) -> None:
        self._bundle = bundle
        self._config = config
        self._vocabulary = vocabulary
        self._grammars = GrammarBuilder(bundle.tokenizer)
        self.names = config.served_model_names or (bundle.model.name,)
        self._known_names = {*self.names, *bundle.adapters}
        self._adapters = AdapterFinder(bundle, config.trusted_clients)
        self.prompts = PromptEncoder(bundle, config, vocabulary)

    def checked(self, request: Request) -> Request:
        """The request with its small fields checked, and options that its sender cannot change."""
        if not check_text("request_id", request.request_id, limits.MAX_REQUEST_ID_CHARS):
            raise InvalidRequestError("request_id must not be empty", "request_id")
        if (
            request.model is not None
            and check_text("model", request.model) not in self._known_names
        ):
            raise UnknownModelError(
                f"the model {request.model[:200]!r} is not served; use {self.names[0]!r}"
            )
        if not isinstance(request.params, SamplingParams):
            raise InvalidRequestError("params must be a SamplingParams", "params")
        if request.cache_salt is not None:
            check_text("cache_salt", request.cache_salt, limits.MAX_CACHE_SALT_CHARS)
        if request.timeout_s is not None:
            check_real("timeout_s", request.timeout_s, 0, limits.MAX_TIMEOUT_S)
        priority = check_integer("priority", request.priority, -(2**31), 2**31 - 1)
        return dataclasses.replace(request, params=checked_copy(request.params), priority=priority)

    def cost(self, prompt: Prompt, params: SamplingParams | None = None) -> int:
        """The work of planning, in characters to tokenize."""
        if isinstance(prompt, str):
            chars = len(prompt) + self.prompts.added_chars
        elif isinstance(prompt, ChatPrompt):
            parts = [prompt.messages, prompt.tools, prompt.tool_choice, prompt.chat_template_kwargs]
            chars = rough_chars(parts, LONG_CHARS) + self.prompts.added_chars
            chars += 0 if prompt.chat_template is None else INLINE_CHARS
        else:
            chars = len(prompt) // 8 if hasattr(prompt, "__len__") else 0
        if params is not None:
            chars += 2 * rough_chars(params.bad_words, LONG_CHARS)
            chars += len(params.logit_bias or ()) + len(params.allowed_token_ids or ())
        return chars

    def validate(self, request: Request, seed: int, context: int) -> ValidRequest:
        """Everything but the grammar, for sequences of at most `context` tokens."""
        params, model = request.params, self._bundle.model
        prompt = self._fitted_prompt(request, context)
        sampling = token_sampling(
            params,
            model,
            self._vocabulary,
            room=context - len(prompt.token_ids),
            seed=seed,
            max_logprobs=self._config.max_logprobs,
        )
        if not self._config.trusted_clients:  # a trusted client fills only its own memory
            sampling = with_bounded_logprobs(sampling, params, len(prompt.token_ids))
        stops = tuple(params.stop or ())
        constrained = constraint_of(params) is not None or _forces_calls(prompt.conversation)
        free_to_stop = not (params.ignore_eos or params.use_beam_search or constrained)
        if prompt.end_of_turn and params.detokenize and free_to_stop:
            stops += (prompt.end_of_turn,)
        # A finished grammar allows only EOS, which ends the choice under `ignore_eos` too.
        eos_ids = () if params.ignore_eos and not constrained else model.eos_token_ids
        form = self._reply_format(request, prompt)
        hidden = self._hidden_ids(form) if params.skip_special_tokens else frozenset()
        ending = frozenset((*eos_ids, *sampling.stop_token_ids))
        salt, adapter = request.cache_salt or "", self._adapters.find(request)
        tokens = TokenPrompt(tuple(prompt.token_ids), self._bundle.version, salt, adapter)
        return ValidRequest(
            request, prompt, sampling, stops, ending, hidden, form, tokens, prompt.notices
        )

    def with_grammar(self, valid: ValidRequest) -> ValidRequest:
        """A request that `needs_grammar`, with its grammar."""
        chat, conversation = valid.request.prompt, valid.prompt.conversation
        if (constraint := constraint_of(valid.request.params)) is not None:
            grammar = self._grammars.constraint(constraint)
        else:
            assert isinstance(chat, ChatPrompt) and conversation is not None
            schemas = conversation.callable_tools
            if conversation.tool_mode == "named":
                grammar = self._grammars.arguments(*schemas.values())
            else:
                grammar = self._grammars.calls(schemas, chat.parallel_tool_calls)
        if valid.reply_format is not None:
            grammar = after_thinking(
                grammar, valid.reply_format.thinking, self._vocabulary.added_ids
            )
        sampling = dataclasses.replace(valid.sampling, grammar=grammar)
        return dataclasses.replace(valid, sampling=sampling)

    def close(self) -> None:
        self._grammars.close()

    def _fitted_prompt(self, request: Request, context: int) -> EncodedPrompt:
        params, keep = request.params, request.params.truncate_prompt_tokens
        field = "messages" if isinstance(request.prompt, ChatPrompt) else "prompt"
        prompt = self.prompts.encode(
            request.prompt, request.add_special_tokens, context if keep is None else None
        )
        longest = context if params.max_tokens == 0 else context - 1
        if keep == -1:
            reply_fits = params.max_tokens is not None and params.max_tokens < context
            keep = context - (params.max_tokens or 0) if reply_fits else longest
        if keep is not None and keep < len(prompt.token_ids):
            cuts_end = params.truncation_side == "right"
            ids = prompt.token_ids[:keep] if cuts_end else prompt.token_ids[-keep:]
            text = None if prompt.text is None else self._vocabulary.decode(ids)
            prompt = dataclasses.replace(prompt, token_ids=ids, text=text, pinned_tokens=0)
        if not prompt.token_ids:
            raise InvalidRequestError(f"{field} must not be empty: it yields no token", field)
        if len(prompt.token_ids) > longest:
            raise self._too_long(field, len(prompt.token_ids), context)
        wanted = len(prompt.token_ids) + (params.max_tokens or 0)
        if wanted > context and not request.clamp_max_tokens:
            sizes = f"{len(prompt.token_ids)} tokens and max_tokens={params.max_tokens}"
            raise context_overflow("max_tokens", f"the prompt's {sizes} make {wanted}", context)
        return prompt

    def _too_long(self, field: str, tokens: int, context: int) -> InvalidRequestError:
        by_pool = context < self._bundle.model.max_model_len
        advice = (
            f"{' (all that the KV cache holds)' if by_pool else ''}, the reply included; "
            "shorten the prompt or set truncate_prompt_tokens=-1"
        )
        return context_overflow(field, f"the prompt has {tokens} tokens", context, advice)

    def _reply_format(self, request: Request, prompt: EncodedPrompt) -> ReplyFormat | None:
        chat, conversation, params = request.prompt, prompt.conversation, request.params
        if conversation is None or not isinstance(chat, ChatPrompt):
            return None
        forced = _forces_calls(conversation)
        if forced and (constraint_of(params) or params.use_beam_search):
            raise invalid(
                "tool_choice", "cannot force a call together with structured output or beam search"
            )
        if not (chat.parse_output and params.detokenize):
            return None
        parser = None if chat.continue_final_message else self._config.reasoning_parser
        thinking = thinking_after(prompt.text or "", parser)
        if conversation.tool_mode == "none" or constraint_of(params):
            constrained = constraint_of(params) is not None
            return None if thinking == "off" else ReplyFormat(thinking, constrained=constrained)
        return ReplyFormat(
            thinking,
            self._tool_format(conversation),
            tuple(conversation.callable_tools),
            constrained=forced,
            max_calls=None if chat.parallel_tool_calls else 1,
            short_ids=self._config.tool_call_parser == "mistral",
            # OpenAI and vLLM end a call to a named tool with "stop".
            reason_after_calls="stop" if conversation.tool_mode == "named" else "tool_calls",
        )

    def _tool_format(self, conversation: Conversation) -> tools.ToolFormat:
        if conversation.tool_mode == "named":
            return tools.ToolFormat(tools.named_call)
        if conversation.tool_mode == "required":
            return tools.ToolFormat(tools.required_calls)
        if self._config.tool_call_parser is None or not self._config.enable_auto_tool_choice:
            raise invalid(
                "tool_choice",
                '"auto" needs a server started with --enable-auto-tool-choice and '
                '--tool-call-parser; "required" and a named tool work without them',
            )
        return tools.TOOL_FORMATS[self._config.tool_call_parser]

    def _hidden_ids(self, form: ReplyFormat | None) -> frozenset[int]:
        special, ids = self._vocabulary.special_ids, self._vocabulary.added_ids
        return special if form is None else special - {ids.get(marker) for marker in form.markers}


def _forces_calls(conversation: Conversation | None) -> bool:
    return conversation is not None and conversation.tool_mode in ("required", "named")
