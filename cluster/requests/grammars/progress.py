"""Following a reply's text through its grammar, so that a stop ends it only where it matches."""

import functools

from llguidance import LLMatcher, LLTokenizer


@functools.cache
def _bytewise() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def text_matcher(grammar: str) -> LLMatcher | None:
    """A matcher of bytes for a checked grammar, which may be slow. None if it names tokens."""
    matcher = LLMatcher(_bytewise(), grammar, log_level=0)
    return None if matcher.is_error() else matcher


class Progress:
    """One choice's text so far. It costs next to nothing until a stop turns up."""

    def __init__(self, start: LLMatcher) -> None:
        self._start = start
        self._matcher: LLMatcher | None = None
        self._unread: list[str] = []

    def add(self, text: str) -> None:
        self._unread.append(text)

    def may_end_after(self, more: str) -> bool:
        """Whether the text so far, and then `more`, is a whole match."""
        if self._matcher is None:
            self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(list("".join(self._unread).encode()))
        self._unread.clear()
        if not more:
            return self._matcher.is_accepting()
        ending = [*more.encode(), _bytewise().eos_token]
        return self._matcher.validate_tokens(ending) == len(ending)
