"""Following a reply's text through its grammar, so that a stop ends it only where it matches."""

import functools

from llguidance import LLMatcher, LLTokenizer

from lockstep.protos.tokens.parse_budget import ParseBudget


@functools.cache
def _bytewise() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


@functools.lru_cache(maxsize=32)  # each prompt of a list asks for the same one
def text_matcher(grammar: str) -> LLMatcher | None:
    """A matcher of bytes for a checked grammar, which may be slow. None if it names tokens.

    Requests share it, so each must work on a copy.
    """
    matcher = LLMatcher(_bytewise(), grammar, log_level=0)
    return None if matcher.is_error() else matcher


class Progress:
    """One choice's text so far.

    It is matched as it comes. Saving it until a stop turns up would hold the event loop for the
    work of a whole reply, which is seconds under an ambiguous grammar. Both methods raise
    `InvalidRequestError` once the grammar has become too slow to follow.
    """

    def __init__(self, start: LLMatcher) -> None:
        self._start = start
        self._budget = ParseBudget()

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def add(self, text: str) -> None:
        """Take one token's text."""
        self._budget.earn(1)
        if text:
            matcher = self._matcher
            with self._budget:
                matcher.consume_tokens(list(text.encode()))

    def may_end_after(self, more: str) -> bool:
        """Whether the text so far, and then `more`, is a whole match."""
        matcher, ending = self._matcher, [*more.encode(), _bytewise().eos_token]
        with self._budget:
            if not more:
                return matcher.is_accepting()
            return matcher.validate_tokens(ending) == len(ending)
