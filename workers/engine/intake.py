"""Makes sequences of submissions."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from lockstep.protos.errors import GenerationError, InvalidRequestError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    PagePurge,
    Pooling,
    Submission,
    TokenSampling,
    WeightCheck,
)
from lockstep.workers.engine.sampling.grammar import Grammar, GrammarCompiler
from lockstep.workers.engine.sampling.randomness import random_key
from lockstep.workers.engine.sampling.rules import FixedOptions, FixedRules
from lockstep.workers.engine.sampling.thoughts import BoundedThought
from lockstep.workers.engine.step.marks import MARKED_LOGPROBS, Marker, Replay
from lockstep.workers.engine.step.picks import TokenRange
from lockstep.workers.engine.step.sequence import Sequence


class Abilities(NamedTuple):
    """The kinds of work that an engine was started for."""

    pools: bool  # in place of generating
    has_adapters: bool
    has_audits: bool
    check_pictures: Callable[[TokenPrompt], None] | None  # None if it has no vision tower


class Intake:
    """Works out where a submission ends, and refuses one that could never run."""

    def __init__(
        self,
        vocabulary: TokenRange,
        max_sequence_tokens: int,
        grammars: GrammarCompiler | None,
        abilities: Abilities,
    ) -> None:
        self._abilities = abilities
        self._eos_ids = frozenset(vocabulary.eos_ids)
        self._max_tokens = max_sequence_tokens
        self._grammars = grammars
        self._vocab_size = vocabulary.size
        # Choices, and a call's prompts, come one after another and share what the last one made.
        self._latest_prompt: tuple[tuple[int, ...], array[int]] = ((), array("i"))
        self._latest_rules: FixedRules | None = None

    def accept(self, submission: Submission, arrived_s: float) -> Sequence | None:
        """The submission's sequence, or None if its task computes no token. A refusal is raised."""
        task, prompt_len = submission.task, len(submission.prompt.ids)
        is_for_audit = submission.replayed_ids or isinstance(task, WeightCheck)
        if is_for_audit and not self._abilities.has_audits:
            raise GenerationError("an audit needs an engine started with audit_fraction")
        if isinstance(task, WeightCheck | PagePurge):
            return None
        self._check_model(submission)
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

    def _check_model(self, submission: Submission) -> None:
        abilities, prompt = self._abilities, submission.prompt
        if prompt.adapter and not abilities.has_adapters:
            raise GenerationError("an adapter needs an engine started with enable_lora")
        if isinstance(submission.task, Pooling) != abilities.pools:
            verb = "generate" if abilities.pools else "pool"
            raise GenerationError(f"this model does not {verb}")
        if prompt.pictures:
            if abilities.check_pictures is None:
                raise InvalidRequestError(
                    "a picture cannot be read: the model takes only text, since its vision tower "
                    "is not loaded. The server's log says why."
                )
            abilities.check_pictures(prompt)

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
