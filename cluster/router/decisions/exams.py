"""The check of a new edition's group: a few short questions, and the old edition's answers."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lockstep.protos.fingerprints import is_repeatable
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import (
    Pooling,
    SequenceUpdate,
    Submission,
    Task,
    TokenLogprobs,
    TokenSampling,
    UpdateSink,
)

RECENT_REQUESTS = 8
MAX_PROMPT_TOKENS = 1024
MAX_REPLY_TOKENS = 16
# Where bits may vary, a logprob may differ by this much. One step of a bfloat16 logit between 16
# and 32 is 0.125.
LOGPROB_TOLERANCE = 0.25
POOLED_TOLERANCE = 0.05  # and a pooled value by this share of the largest in its vector

_TOP_TOKENS = 2
_MAX_HELD_TOKENS = 65_536  # what a question's pictures and options may weigh
_OWN_PROMPT_TOKENS = 24
_PRIORITY = -(2**31)  # an old edition that is overloaded still answers


class Question(NamedTuple):
    prompt: TokenPrompt
    task: Task

    def fits(self, max_sequence_tokens: int) -> bool:
        return len(self.prompt.ids) + self.task.max_tokens <= max_sequence_tokens


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    pooled: bytes = b""
    error: str = ""


@dataclass(frozen=True)
class Exam:
    """What an edition of this fingerprint answered. It holds users' prompts, so it has no repr."""

    fingerprint: str = ""
    papers: tuple[tuple[Question, Answer], ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, fingerprint: str, sitting: "Sitting") -> "Exam":
        papers = zip(sitting.questions, sitting.answers, strict=True)
        return cls(fingerprint, tuple(paper for paper in papers if not paper[1].error))

    def papers_for(self, fingerprint: str, limit: int) -> list[tuple[Question, Answer]]:
        """Those that a group must match, given its fingerprint and its longest sequence."""
        same = fingerprint == self.fingerprint
        return [paper for paper in self.papers if same and paper[0].fits(limit)]


class RecentRequests:
    """The last few requests of an edition, kept to be asked again."""

    def __init__(self) -> None:
        self._submissions: deque[Submission] = deque(maxlen=RECENT_REQUESTS)

    def note(self, submission: Submission) -> None:
        if submission.prompt.picture_tokens + submission.task.option_tokens <= _MAX_HELD_TOKENS:
            self._submissions.append(submission)

    def questions(self, adapters: Collection[Adapter]) -> list[Question]:
        """Each made short. Those of an adapter that is not among these are left out."""
        questions = []
        for submission in self._submissions:
            prompt = submission.prompt
            # A picture's span and a pooling task both count on the prompt's being whole.
            stays_whole = prompt.pictures or isinstance(submission.task, Pooling)
            is_too_long = stays_whole and len(prompt.ids) > MAX_PROMPT_TOKENS
            if not is_too_long and (prompt.adapter is None or prompt.adapter in adapters):
                prompt = replace(prompt, ids=prompt.ids[:MAX_PROMPT_TOKENS], cache_salt="")
                questions.append(Question(prompt, _shortened(submission.task)))
        return questions


def own_question(vocab_size: int, max_sequence_tokens: int, pools: bool) -> Question:
    """One that any model can be asked, whatever its tokenizer and its traffic."""
    length = max(1, min(_OWN_PROMPT_TOKENS, max_sequence_tokens // 2))
    prompt = TokenPrompt(tuple((7919 * n + 13) % vocab_size for n in range(length)))
    task = TokenSampling(max_sequence_tokens - length, ignore_eos=True)
    return Question(prompt, Pooling() if pools else _shortened(task))


class Sitting:
    """Asks questions of a router, and gathers the answers.

    A new `salt` for each sitting keeps every answer from being computed on cached pages.
    """

    def __init__(self, questions: Sequence[Question], ids: Iterator[int], salt: str) -> None:
        self.questions = questions
        self.answers = [Answer() for _ in questions]
        self.open = {next(ids): number for number in range(len(questions))}  # by sequence id
        self._salt = salt

    def begin(self, submit: Callable[[Sequence[Submission], UpdateSink], None]) -> None:
        for sequence_id, number in list(self.open.items()):
            prompt, task = self.questions[number]
            prompt = replace(prompt, cache_salt=self._salt)
            submit([Submission(sequence_id, prompt, task, priority=_PRIORITY)], self._take)

    def _take(self, update: SequenceUpdate) -> None:
        answer = self.answers[self.open[update.sequence_id]]
        answer.token_ids += update.token_ids
        answer.logprobs += [*(update.prompt_logprobs or ()), *(update.logprobs or ())]
        answer.pooled += update.pooled or b""
        if update.finish == "error":
            answer.error = str(update.error)
        if update.finish is not None:
            del self.open[update.sequence_id]


def fault_in(answers: Sequence[Answer], expected: Sequence[Answer], fingerprint: str) -> str:
    """Why a group fails, or nothing. Answers beyond those `expected` need only not be errors.

    The words go to logs and to whoever deploys, so they tell no token of any request.
    """
    for answer in answers:
        if answer.error:
            return f"it could not answer a trial request: {answer.error}"
    exact = is_repeatable(fingerprint)
    pairs = zip(answers, expected, strict=False)
    if wrong := sum(not (new == old if exact else _is_close(new, old)) for new, old in pairs):
        how = "other bits" if exact else "values beyond the tolerance"
        return (
            f"it has the old groups' fingerprint, {fingerprint}, and yet gave {how} on {wrong} "
            f"of {len(expected)} trial requests"
        )
    return ""


def _shortened(task: Task) -> Task:
    if not isinstance(task, TokenSampling):
        return task
    max_tokens = min(task.max_tokens, MAX_REPLY_TOKENS)
    return replace(
        task,
        max_tokens=max_tokens,
        min_tokens=min(task.min_tokens, max_tokens),
        logprobs=_TOP_TOKENS,
        logprob_token_ids=(),
        prompt_logprobs=None,
    )


def _is_close(new: Answer, old: Answer) -> bool:
    """Replies may part at a near tie, and what follows that cannot be compared."""
    for position, (ours, theirs) in enumerate(zip(new.logprobs, old.logprobs, strict=False)):
        parted = new.token_ids[position : position + 1] != old.token_ids[position : position + 1]
        pairs = [*zip(ours.top_logprobs, theirs.top_logprobs, strict=False)]
        pairs += [] if parted else [(ours.logprob, theirs.logprob)]
        if not all(math.isclose(a, b, abs_tol=LOGPROB_TOLERANCE) for a, b in pairs):
            return False
        if parted:
            break
    values, wanted = array("f", new.pooled), array("f", old.pooled)
    most = POOLED_TOLERANCE * max(map(abs, wanted), default=0.0)
    return all(abs(a - b) <= most for a, b in zip(values, wanted, strict=True))
