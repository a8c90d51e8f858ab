"""Where parsers put what they find."""

import secrets
import string

from lockstep.protos.requests import ChoiceDelta, ToolCallDelta

_ID_ALPHABET = string.ascii_letters + string.digits


class ParsedOutput:
    """Collects pieces until they are moved into a delta."""

    def __init__(self, max_calls: int | None, short_ids: bool, calls_enforced: bool) -> None:
        self.num_calls = 0
        self.calls_enforced = calls_enforced  # so what starts a call can be nothing else
        self._max_calls = max_calls
        self._short_ids = short_ids
        self._dropping = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCallDelta] = []

    def content(self, text: str) -> None:
        self._content.append(text)

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def begin_call(self, name: str) -> None:
        self._dropping = self.num_calls == self._max_calls
        if not self._dropping:
            self._calls.append(ToolCallDelta(self.num_calls, self._new_id(), name))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if self._dropping or not text:
            return
        if not self._calls:
            self._calls.append(ToolCallDelta(self.num_calls - 1))
        self._calls[-1].arguments += text

    def move_into(self, delta: ChoiceDelta) -> None:
        delta.text, delta.reasoning = "".join(self._content), "".join(self._reasoning)
        delta.tool_calls = self._calls
        self._content, self._reasoning, self._calls = [], [], []

    def _new_id(self) -> str:
        if self._short_ids:  # Mistral's templates refuse any id but nine letters and digits
            return "".join(secrets.choice(_ID_ALPHABET) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"
