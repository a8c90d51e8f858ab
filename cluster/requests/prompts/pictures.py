"""Pictures in a chat template.

While a conversation is fitted to its template, each picture is a mark in a text, so every rewrite
carries it along. In the end the template gets the marks as parts of the type `image`, in the roles
for which it reads those. In any other role the mark stays in the text, as the family writes it.
"""

import re
from collections.abc import Callable, Mapping

from lockstep.cluster.requests.media.layouts import Processor
from lockstep.cluster.requests.media.shown import MARK, UNNUMBERED_MARK, mark
from lockstep.cluster.requests.prompts.forms import Forms
from lockstep.cluster.requests.prompts.messages import Json, text_part
from lockstep.protos.media.parts import (
    TEXT_ONLY,
    PicturePart,
    invalid_picture,
    picture_parts,
    with_parts,
)
from lockstep.protos.text.requests import ChatPrompt

_RESULT_ROLES = ("tool", "function")
_SHOWN_CHARS = 60


class PictureTemplate:
    """A copy of a template that writes a mark where it would write the placeholder.

    So what the template writes is told apart from a user's text that spells the placeholder.
    """

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], processor: Processor
    ) -> None:
        self._placeholder = processor.placeholder
        self._around = processor.around
        self._source = source.replace(self._placeholder, UNNUMBERED_MARK)
        self._tokens = {
            name: UNNUMBERED_MARK for name, t in special_tokens.items() if t == self._placeholder
        }
        self._forms = Forms(self._source, {**special_tokens, **self._tokens})

    def render(
        self, render: Callable[[str, Json], str], messages: list[Json], variables: Json
    ) -> str:
        """The text with each picture's own mark. `variables` has the `messages` converted."""
        variables, order = variables | self._tokens, list[int]()
        typed = [
            self._typed(message, converted, order)
            for message, converted in zip(messages, variables["messages"], strict=True)
        ]
        text = render(self._source, variables | {"messages": typed})
        if text.count(UNNUMBERED_MARK) != len(order):  # it is not known which of them it wrote
            text, order = render(self._source, variables), []
        before, after = self._around
        text = MARK.sub(lambda found: before + found[0] + after, text)
        marks = map(mark, order)
        return re.sub(UNNUMBERED_MARK, lambda _: next(marks, self._placeholder), text)

    def _typed(self, message: Json, converted: Json, order: list[int]) -> Json:
        """The converted message with its pictures as parts, whose indices join `order`."""
        texts = [part["text"] for part in message["content"]]
        is_plain = "tool_calls" not in message and "reasoning_content" not in message
        if not (is_plain and any(map(MARK.search, texts))):
            return converted
        if not self._forms.shows_picture(message["role"], UNNUMBERED_MARK):
            return converted
        parts = []
        for text in texts:
            for position, piece in enumerate(MARK.split(text)):
                if position % 2:
                    order.append(int(piece))
                    parts.append({"type": "image"})
                elif piece:
                    parts.append(text_part(piece))
        return {**converted, "content": parts}


def stand_in(kind: str) -> tuple[str, str]:
    """The text for a tool's result that the model cannot read, and the notice of it.

    An agent sends a result again on every later turn, so a refusal would end its session.
    """
    kind, why = kind[:_SHOWN_CHARS], TEXT_ONLY
    return f"[{kind} left out: {why}]", f"a tool's result of the type {kind!r} was left out: {why}"


def without_pictures(chat: ChatPrompt) -> tuple[ChatPrompt, tuple[str, ...]]:
    """A chat for a model that reads only text, and its notices."""
    notices: dict[str, None] = {}

    def as_text(_: int, part: PicturePart) -> Json:
        if chat.messages[part.message].get("role") not in _RESULT_ROLES:
            problem = f"is {part.kind!r}, which is not supported here: {TEXT_ONLY}"
            raise invalid_picture(f"{part.path}.type", problem)
        text, notice = stand_in(part.kind)
        notices[notice] = None
        return text_part(text)

    if not (parts := list(picture_parts(chat.messages))):
        return chat, ()
    return with_parts(chat, parts, as_text), tuple(notices)
