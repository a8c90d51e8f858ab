"""Structured output: llguidance matchers, compiled and replayed off the engine thread."""

import threading
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.tokens.parse_budget import ParseBudget
from lockstep.protos.tokens.sequences import Submission

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILER_THREADS = 4  # so that one slow grammar holds up no other
_CACHED_GRAMMARS = 32

# The tokens that a row allows, one bit each or None for all, and whether only EOS is among them.
Mask = tuple[bytes | None, bool]


class GrammarCompiler:
    """Makes matchers for one model. It costs nothing until the first grammar."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self.mask_bytes = -(-vocab_size // 32) * 4
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, "lockstep-grammar")
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    @cached_property
    def tokenizer(self) -> "Future[LLTokenizer]":
        """The model's tokens. The first use begins to load them."""
        return self._threads.submit(self._loaded_tokenizer)

    def start(self, grammar: str, output_ids: tuple[int, ...]) -> "Future[LLMatcher]":
        """Begin to make a matcher that has consumed `output_ids`."""
        return self._threads.submit(self._replay, grammar, output_ids)

    def close(self) -> None:
        """Drop the work that has not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._compiled.cache_clear()

    def _replay(self, grammar: str, output_ids: tuple[int, ...]) -> "LLMatcher":
        compiled = self._compiled(grammar)
        with self._lock:
            matcher = compiled.deep_copy()
        for token in output_ids:  # one at a time, which lets the engine thread have the GIL
            matcher.consume_token(token)
        matcher.compute_bitmask()  # the first mask builds most of the lexer
        return matcher

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._loaded_tokenizer(), grammar, log_level=0, limits=limits)

    def _loaded_tokenizer(self) -> "LLTokenizer":
        if not self._eos_ids:
            raise InvalidRequestError(
                "structured output and thinking budgets need a model that has an EOS token"
            )
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self._load_tokenizer()
            return self._tokenizer

    def _load_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        eos_ids = list(self._eos_ids)
        try:
            own = LLTokenizer(self._tokenizer_json, self._vocab_size, eos_ids, slices=[])
        except ValueError:  # some tokenizers have added tokens that their model lacks
            own = LLTokenizer(self._tokenizer_json, None, eos_ids, slices=[])
        return LLTokenizer(TokenizerWrapper(_ExactTokenizer(own)), eos_token=eos_ids)


class _ExactTokenizer:
    """The model's tokenizer, but that its tokens always spell just the text that it was given.

    Where a grammar leaves no choice of text, llguidance allows only that text's first token. The
    model's own tokenizer may normalize the text, or find a special token in it, and the grammar
    would then refuse the one token that it had allowed.
    """

    def __init__(self, own: "LLTokenizer") -> None:
        self.eos_token_id, self.bos_token_id = own.eos_token, None
        self.tokens = [own.decode_bytes([token]) for token in range(own.vocab_size)]
        # An id that has no text decodes as its number in brackets.
        self.special_token_ids = [
            token
            for token, text in enumerate(self.tokens)
            if own.is_special_token(token) or text == b"<[%d]>" % token
        ]
        self._special = frozenset(self.special_token_ids)
        self._own = own

    def __call__(self, text: bytes) -> list[int]:
        ids = self._own.tokenize_bytes(text)
        if self._special.isdisjoint(ids) and self._own.decode_bytes(ids) == text:
            return ids
        return self._own.greedy_tokenize(text.decode())


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, compiler: GrammarCompiler, grammar: str, submission: Submission) -> None:
        self._compiler = compiler
        self._grammar = grammar
        self._output_ids = submission.output_ids
        self._consumed = len(submission.prompt.ids) + len(submission.output_ids)
        self._matcher: Future[LLMatcher] | None = None
        self._budget = ParseBudget()

    def ready(self) -> bool:
        """Whether `masks` can answer at once.

        The first call begins the compilation, so sequences that only wait hold no matcher.
        """
        if self._matcher is None:
            self._matcher = self._compiler.start(self._grammar, self._output_ids)
        return self._matcher.done()

    def cancel(self) -> None:
        """Skip the compilation, if it has not begun."""
        if self._matcher is not None:
            self._matcher.cancel()

    def masks(self, tokens: "array[int]", draft: tuple[int, ...]) -> list[Mask]:
        """The allowed tokens after `tokens` and after each draft token, and whether only EOS is.

        Nothing is allowed after a draft token that the grammar refuses.
        """
        assert self._matcher is not None
        matcher = self._matcher.result()
        self._budget.earn(len(tokens) - self._consumed)
        with self._budget:
            matcher.consume_tokens(tokens[self._consumed :].tolist())
            matcher.compute_ff_bytes()  # the mask would parse any forced text, outside the budget
        self._consumed = len(tokens)
        size = self._compiler.mask_bytes
        masks: list[Mask] = [(matcher.compute_bitmask()[:size], matcher.is_stopped())]
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise InvalidRequestError(
                f"the structured output's grammar cannot be followed: {reason}"
            )
        if draft:
            matcher = matcher.deep_copy()  # not every grammar can be rolled back
        for token in draft:
            matcher.consume_token(token)
            bits = matcher.compute_bitmask()[:size]
            masks.append((bytes(size) if matcher.is_error() else bits, matcher.is_stopped()))
        return masks
