"""Makes sequences of submissions."""

from array import array

from lockstep.protos.errors import GenerationError
from lockstep.protos.sequences import Submission
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler
from lockstep.workers.engine.sampling.randomness import random_key
from lockstep.workers.engine.step.picks import TokenRange
from lockstep.workers.engine.step.sequence import Sequence


class Intake:
    """Works out where a submission ends, and refuses one that could never run."""

    def __init__(
        self, vocabulary: TokenRange, max_sequence_tokens: int, grammars: GrammarCompiler | None
    ) -> None:
        self._eos_ids = frozenset(vocabulary.eos_ids)
        self._max_tokens = max_sequence_tokens
        self._grammars = grammars

    def accept(self, submission: Submission, arrived_s: float) -> Sequence:
        """The submission's sequence, or `GenerationError`."""
        sampling, prompt_len = submission.sampling, len(submission.prompt_ids)
        self._check_length(submission)
        # A complete grammar allows nothing but EOS, so there EOS ends even under `ignore_eos`.
        ends_at_eos = not sampling.ignore_eos or sampling.grammar is not None
        stop_ids = self._eos_ids if ends_at_eos else frozenset()
        if sampling.stop_token_ids:
            stop_ids = stop_ids.union(sampling.stop_token_ids)
        sequence = Sequence(
            submission,
            tokens=array("i", submission.prompt_ids + submission.output_ids),
            max_len=min(prompt_len + sampling.max_tokens, self._max_tokens),
            stop_ids=stop_ids,
            random_key=random_key(sampling.seed, submission.choice),
            arrived_s=arrived_s,
        )
        if sampling.prompt_logprobs is not None and not submission.output_ids:
            sequence.prompt_logprobs, sequence.unscored = [], prompt_len - 1
        if sampling.grammar is not None and sampling.max_tokens:
            if self._grammars is None:
                raise GenerationError("structured output needs an engine that has a tokenizer")
            sequence.grammar = Grammar(self._grammars, sampling.grammar, submission)
        return sequence

    def _check_length(self, submission: Submission) -> None:
        if not submission.prompt_ids:
            raise GenerationError("the prompt has no tokens")
        has = len(submission.prompt_ids) + len(submission.output_ids)
        needs = has + (len(submission.output_ids) < submission.sampling.max_tokens)
        if needs > self._max_tokens:
            raise GenerationError(
                f"this sequence needs room for at least {needs} tokens, and the model's context "
                f"and the KV cache allow {self._max_tokens}"
            )
