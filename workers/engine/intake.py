"""Makes sequences of submissions."""

from array import array

from lockstep.protos.errors import GenerationError
from lockstep.protos.sequences import Submission, TokenSampling
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler
from lockstep.workers.engine.sampling.randomness import random_key
from lockstep.workers.engine.sampling.rules import FixedOptions, FixedRules
from lockstep.workers.engine.sampling.thoughts import BoundedThought
from lockstep.workers.engine.step.marks import MARKED_LOGPROBS, Marker, Replay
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
        self._vocab_size = vocabulary.size
        # Choices, and a call's prompts, come one after another and share what the last one made.
        self._latest_prompt: tuple[tuple[int, ...], array[int]] = ((), array("i"))
        self._latest_rules: FixedRules | None = None

    def accept(self, submission: Submission, arrived_s: float) -> Sequence:
        """The submission's sequence, or `GenerationError`."""
        task, prompt_len = submission.task, len(submission.prompt.ids)
        self._check_length(submission)
        sequence = Sequence(
            submission,
            tokens=self._prompt_tokens(submission.prompt.ids) + array("i", submission.output_ids),
            max_len=min(prompt_len + task.max_tokens, self._max_tokens),
            arrived_s=arrived_s,
            line=(submission.priority, submission.caller),
        )
        if pictures := submission.prompt.pictures:
            sequence.pictures_end = pictures[-1].end
        if task.prompt_logprobs is not None and not submission.output_ids:
            sequence.prompt_logprobs, sequence.unscored = [], prompt_len - 1
        if isinstance(task, TokenSampling):
            self._prepare_sampling(sequence, task)
        if submission.marked or submission.replayed_ids:
            self._prepare_audit(sequence)
        return sequence

    def _prompt_tokens(self, ids: tuple[int, ...]) -> "array[int]":
        if ids is not self._latest_prompt[0]:
            self._latest_prompt = (ids, array("i", ids))
        return self._latest_prompt[1]

    def _prepare_sampling(self, sequence: Sequence, sampling: TokenSampling) -> None:
        sequence.sampling = sampling
        if (options := FixedOptions.of(sampling, sequence.submission.prompt.ids)) is not None:
            if self._latest_rules is None or self._latest_rules.options != options:
                self._latest_rules = FixedRules(options, self._vocab_size)
            sequence.fixed_rules = self._latest_rules
        sequence.random_key = random_key(sampling.seed, sequence.submission.choice)
        # A complete grammar allows nothing but EOS, so there EOS ends even under `ignore_eos`.
        if not sampling.ignore_eos or sampling.grammar is not None:
            sequence.stop_ids = self._eos_ids
        if sampling.stop_token_ids:
            sequence.stop_ids = sequence.stop_ids.union(sampling.stop_token_ids)
        if sampling.grammar is None and sampling.thought_tokens is None:
            return
        if self._grammars is None:
            raise GenerationError(
                "structured output and thinking budgets need an engine that has a tokenizer"
            )
        grammar = None
        if sampling.grammar is not None:
            sequence.grammar = grammar = Grammar(
                self._grammars, sampling.grammar, sequence.submission
            )
        if sampling.thought_tokens is not None:
            sequence.grammar = BoundedThought(self._grammars, sequence.submission, grammar)

    def _prepare_audit(self, sequence: Sequence) -> None:
        asked = sequence.sampling.logprobs if sequence.sampling else None
        sequence.marker = Marker(min(max(asked or 0, MARKED_LOGPROBS), self._vocab_size))
        if replayed := sequence.submission.replayed_ids:
            sequence.replay = Replay(len(sequence.tokens), sequence.tokens[:])
            sequence.tokens.extend(replayed[:-1])  # no position follows the last
            sequence.unscored += len(replayed) - 1
            sequence.prompt_logprobs = None

    def _check_length(self, submission: Submission) -> None:
        if not submission.prompt.ids:
            raise GenerationError("the prompt has no tokens")
        has = len(submission.prompt.ids) + len(submission.output_ids)
        has += max(0, len(submission.replayed_ids) - 1)
        needs = has + (len(submission.output_ids) < submission.task.max_tokens)
        if needs > self._max_tokens:
            raise GenerationError(
                f"this sequence needs room for at least {needs} tokens, and the model's context "
                f"and the KV cache allow {self._max_tokens}"
            )
