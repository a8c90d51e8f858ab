"""From a prompt as it was given to token ids: templates, the system prompt and the tokenizer."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from lockstep.cluster.requests.bounds.limits import MAX_PROMPT_CHARS
from lockstep.cluster.requests.media.layouts import processor_of
from lockstep.cluster.requests.media.shown import NO_PICTURES, Pictures
from lockstep.cluster.requests.prompts import templates
from lockstep.cluster.requests.prompts.conversation import Conversation, read_conversation
from lockstep.cluster.requests.prompts.detection import Formats
from lockstep.cluster.requests.prompts.fitting import ChatTemplate
from lockstep.cluster.requests.prompts.options import SYSTEM_SLOT, USER_SLOT
from lockstep.cluster.requests.prompts.pictures import without_pictures
from lockstep.cluster.requests.prompts.placeholders import Filled, Placeholders
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.media.parts import GIVEN_FIELD, TEXT_ONLY
from lockstep.protos.model import ModelBundle
from lockstep.protos.pictures import PictureSpan
from lockstep.protos.reading.checks import (
    check_flag,
    check_text,
    check_token_ids,
    context_overflow,
    invalid,
)
from lockstep.protos.text.requests import ChatPrompt, PicturePrompt, Prompt

logger = logging.getLogger(__name__)

# The tokenizer needs some hundred bytes per character, so a long text is first counted in slices.
_SLICE_CHARS = 262_144
_TOKENS_ADDED_BY_A_CUT = 64


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt's ids, and what the rest of the request needs to know of their origin."""

    token_ids: list[int]
    text: str | None = None
    conversation: Conversation | None = None
    pinned_tokens: int = 0
    end_of_turn: str | None = None  # a stop string, where no token ends the model's turn
    notices: tuple[str, ...] = ()
    formats: Formats = Formats()  # of the template that made it, or else of the model's
    pictures: tuple[PictureSpan, ...] = ()


class PromptEncoder:
    """Called from the event loop and from worker threads alike."""

    def __init__(self, bundle: ModelBundle, config: RequestConfig, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = bundle.model.vocab_size
        self.processor = processor_of(bundle, vocabulary.added_tokens)
        encode_part = functools.partial(vocabulary.encode, add_special_tokens=False)
        self._placeholders = Placeholders(self.processor, encode_part) if self.processor else None
        self._template = functools.lru_cache(maxsize=16)(
            functools.partial(
                ChatTemplate,
                special_tokens=bundle.tokenizer.special_tokens,
                tool_call_parser=config.tool_call_parser,
                processor=self.processor,
            )
        )
        self._templates = bundle.tokenizer.chat_templates
        if config.chat_template is not None:
            self._templates = {"default": config.chat_template}
        for source in self._templates.values():
            with contextlib.suppress(TemplateSyntaxError):  # refuses chats only, when they come
                templates.compile_template(source)
        self._text_formats = self.formats(has_tools=False)
        self._takes_templates = config.trusted_clients
        self._warned: set[str] = set()
        self._system = (config.sys_prompt or "").strip()
        before, _, self._after_user = (config.sys_schema or "").partition(USER_SLOT)
        self._before_user = before.replace(SYSTEM_SLOT, self._system)
        self._pinned_text: list[int] = []
        self._pinned_chat: list[int] = []
        if config.enable_relay_attention:
            self._find_pinned_prefixes()

    @property
    def added_chars(self) -> int:
        """How much the system prompt adds to the text of each request."""
        return len(self._system)

    @property
    def default_template(self) -> str | None:
        """The chat template of the model, or the one that the server was given in its place."""
        return self._templates.get("default")

    def formats(self, has_tools: bool) -> Formats:
        """What the model writes, as far as the server's template tells."""
        source = self._own_source(has_tools)
        return Formats() if source is None else self._template(source).formats

    def encode(
        self,
        prompt: Prompt,
        add_special_tokens: bool | None,
        context: int | None = None,
        pictures: Pictures = NO_PICTURES,
    ) -> EncodedPrompt:
        """With `context`, a text that is far too long for it is refused without reading it all.

        A model that takes pictures has had them taken out of `prompt` already.
        """
        if add_special_tokens is not None:
            check_flag("add_special_tokens", add_special_tokens)
        if isinstance(prompt, ChatPrompt):
            return self._encode_chat(prompt, add_special_tokens, context, pictures)
        if isinstance(prompt, PicturePrompt):
            raise invalid(GIVEN_FIELD, f"is not supported here: {TEXT_ONLY}")
        places, shown, formats = self._placeholders, pictures.shown, self._text_formats
        if not isinstance(prompt, str):
            ids = self.checked_ids("prompt", prompt)
            ids, spans, _ = places.in_ids(ids, shown) if places and shown else Filled(ids)
            return EncodedPrompt(ids, formats=formats, pictures=spans)
        text = check_text("prompt", prompt, MAX_PROMPT_CHARS)
        if self._system:
            text = self._before_user + text.strip() + self._after_user
        add_special = add_special_tokens is not False
        tokenize = functools.partial(self._tokenize, "prompt", add_special, context)
        filled = places.in_text(text, shown, tokenize) if places and shown else None
        ids, spans, _ = filled or Filled(tokenize(text))
        pinned = _shared_length(ids, self._pinned_text)
        return EncodedPrompt(ids, text, pinned_tokens=pinned, formats=formats, pictures=spans)

    def checked_ids(self, name: str, given: Any) -> list[int]:
        """`given` as a list of ids that the model has."""
        return check_token_ids(name, given, MAX_PROMPT_CHARS, self._vocab_size)

    def _encode_chat(
        self,
        chat: ChatPrompt,
        add_special_tokens: bool | None,
        context: int | None,
        pictures: Pictures = NO_PICTURES,
    ) -> EncodedPrompt:
        if chat.chat_template is not None and not self._takes_templates:
            raise invalid(
                "chat_template", "is not supported: start the server with --chat-template"
            )
        places, shown = self._placeholders, pictures.shown
        chat, notices = (chat, pictures.notices) if places else without_pictures(chat)
        conversation = read_conversation(chat)
        template = self._template(
            chat.chat_template or self._model_source(bool(conversation.listed_tools))
        )
        opens_turn, continues = chat.add_generation_prompt, chat.continue_final_message
        rendered = template.render(conversation, self._system, opens_turn, continues, bool(shown))
        text = check_text("messages", rendered.text)
        is_plain = template.source is templates.PLAIN_TEMPLATE
        if add_special_tokens is None:
            add_special_tokens = is_plain  # a model's own template writes its BOS
        tokenize = functools.partial(self._tokenize, "messages", add_special_tokens, context)
        filled = places.in_marked("messages", text, shown, tokenize) if places and shown else None
        ids, spans, echoed = filled or Filled(tokenize(text), (), text)
        pinned = _shared_length(ids, self._pinned_chat)
        end_of_turn = templates.PLAIN_TEMPLATE_STOP if is_plain else None
        notices += rendered.notices
        return EncodedPrompt(
            ids, echoed, conversation, pinned, end_of_turn, notices, template.formats, spans
        )

    def _own_source(self, has_tools: bool) -> str | None:
        for_tools = self._templates.get("tool_use") if has_tools else None
        return self.default_template if for_tools is None else for_tools

    def _model_source(self, has_tools: bool) -> str:
        if (source := self._own_source(has_tools)) is None:
            self._warn_once(
                "The model has no chat template, so chats use a plain 'User: ... Assistant:' "
                "transcript. Set chat_template to give it one"
            )
        return templates.PLAIN_TEMPLATE if source is None else source

    def _tokenize(self, name: str, add_special: bool, context: int | None, text: str) -> list[int]:
        if context is not None and len(text) > _SLICE_CHARS:
            self._refuse_if_far_too_long(name, text, context)
        ids = self._vocabulary.encode(text, add_special)
        if ids and (largest := max(ids)) >= self._vocab_size:
            raise invalid(
                name,
                f"holds the token {self._vocabulary.token_text(largest)!r}, whose id "
                f"{largest} is outside the model's vocabulary of {self._vocab_size}",
            )
        return ids

    def _refuse_if_far_too_long(self, name: str, text: str, context: int) -> None:
        at_least = 0
        for start in range(0, len(text), _SLICE_CHARS):
            ids = self._vocabulary.encode(text[start : start + _SLICE_CHARS], False)
            at_least += len(ids) - _TOKENS_ADDED_BY_A_CUT
            if at_least > context:
                problem = f"the prompt has more than {at_least} tokens ({len(text)} characters)"
                raise context_overflow(name, problem, at_least, context)

    def _find_pinned_prefixes(self) -> None:
        if not self._system:
            logger.warning("enable_relay_attention is set, but there is no sys_prompt to pin")
            return
        self._pinned_text = self._vocabulary.encode(self._before_user, True)
        if "default" in self._templates:
            with contextlib.suppress(InvalidRequestError):  # not every template takes a system turn
                one, other = (
                    self._encode_chat(ChatPrompt([{"role": "user", "content": text}]), None, None)
                    for text in "a1"
                )
                self._pinned_chat = one.token_ids[: _shared_length(one.token_ids, other.token_ids)]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
