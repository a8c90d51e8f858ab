"""Grammars without a model: build them, match texts against them, and write replies under them."""

import random

import numpy as np

from lockstep.cluster.requests.grammars.builder import Demand, GrammarBuilder
from lockstep.cluster.requests.parsers.formats import PLAIN_CALL, PLAIN_CALLS
from lockstep.workers.engine.sampling.grammar import GrammarCompiler
from tests.support.backends import scripted_bundle


class Compiler(GrammarBuilder):
    """A builder with a short way to ask for each kind of grammar."""

    def __init__(self):
        super().__init__(scripted_bundle().tokenizer, {})

    def constraint(self, params):
        return self.build(Demand(params)).of_tokens

    def arguments(self, schema):
        return self.build(Demand(tools={"f": schema}, calls=PLAIN_CALL, forced=True)).of_tokens

    def calls(self, tools, parallel):
        demand = Demand(tools=tools, calls=PLAIN_CALLS, forced=True, parallel_calls=parallel)
        return self.build(demand).of_tokens


class Writer:
    """Stands for the engine: it follows a grammar with the engine's own matchers."""

    def __init__(self, bundle):
        model = bundle.model
        self._compiler = GrammarCompiler(
            bundle.tokenizer.tokenizer_json, model.vocab_size, model.eos_token_ids
        )
        self._eos = model.eos_token_ids[0]
        tokenizer = self._compiler._load_tokenizer()
        texts = [tokenizer.decode_bytes([token]) for token in range(model.vocab_size)]
        # Tokens that close a value are likelier, so that most replies end.
        self._weights = np.array([30.0 if text in b'"]}' else 1.0 for text in texts])
        self._weights[[text in (b"{", b"[", b",", b"@", b"T", b".") for text in texts]] = 12.0
        self._weights[[len(text) > 4 and text[:1] in b"<[" for text in texts]] = 60.0  # markers

    def allows(self, grammar, token_ids):
        """Whether these tokens are a whole reply."""
        matcher = self._compiler._replay(grammar, ())
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def __call__(self, submission):
        """A script for `ScriptedBackend`: random tokens that the submission's grammar allows."""
        rng = random.Random(submission.task.seed + submission.choice)
        matcher = self._compiler._replay(submission.task.grammar, ())
        while True:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            assert not matcher.is_error(), matcher.get_error()
            allowed = np.unpackbits(bits, bitorder="little")[: len(self._weights)]
            totals = np.cumsum(self._weights * allowed)
            token = int(np.searchsorted(totals, rng.random() * totals[-1], side="right"))
            if token == self._eos:
                return
            matcher.consume_token(token)
            yield token
