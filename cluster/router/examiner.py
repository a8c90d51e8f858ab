"""Runs a rollout's exams over real streams. `decisions/exams.py` sets and marks them."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.router.decisions.exams import Exam, Question, Sitting, fault_in, own_question
from lockstep.cluster.router.editions import RoutedEdition, TokenSide
from lockstep.cluster.views import EXAM_TIMEOUT_S, GroupInfo
from lockstep.protos.errors import DeployError, StartupError
from lockstep.workers.architectures.families import describe

_POLL_S = 0.02


class Examiner:
    """No client is billed for an exam, and no reply holds its tokens."""

    def __init__(self, tokens: TokenSide) -> None:
        self._tokens = tokens
        self._ids = itertools.count(-1, -1)  # the request layers count upwards

    async def set_exam(self, old: int, new: int) -> Exam:
        """Have the old edition answer its recent requests, while it goes on serving."""
        edition, successor = self._tokens.editions[old], self._tokens.editions[new]
        backend, limit = edition.backend, edition.backend.max_sequence_tokens
        recent = backend.recent.questions(list(successor.bundle.adapters.values()))
        questions = [*(q for q in recent if q.fits(limit)), _own_question(edition, limit)]
        return Exam.of(edition.fingerprint, await self._sit(backend, questions, lambda: False))

    async def examine(self, number: int, group: GroupInfo, exam: Exam) -> int:
        """Check a group that no client reaches yet, and say how many answers were compared.

        A wrong answer raises `DeployError`. A group that dies meanwhile raises `StartupError`.
        """
        edition, limit = self._tokens.editions[number], group.capacity.max_sequence_tokens
        papers = exam.papers_for(group.fingerprint, limit)
        questions = [*(question for question, _ in papers), _own_question(edition, limit)]
        failures: list[str] = []
        backend = self._tokens.trial_backend(number, lambda _, __, reason: failures.append(reason))
        try:
            backend.set_groups(0, [group])
            sitting = await self._sit(backend, questions, lambda: bool(failures))
        finally:
            await backend.close("its check is over")
        if failures:
            raise StartupError(f"it was lost during its check: {failures[0]}")
        if fault := fault_in(sitting.answers, [answer for _, answer in papers], group.fingerprint):
            raise DeployError(f"it failed its check: {fault}")
        return len(papers)

    async def _sit(
        self, backend: RouterBackend, questions: Sequence[Question], is_lost: Callable[[], bool]
    ) -> Sitting:
        sitting = Sitting(questions, self._ids, secrets.token_hex(16))
        deadline = monotonic() + EXAM_TIMEOUT_S

        async def wait_until(condition: Callable[[], bool]) -> None:
            while not (condition() or is_lost()):
                if monotonic() > deadline:
                    raise DeployError(f"its trial requests took over {EXAM_TIMEOUT_S:g} s")
                await asyncio.sleep(_POLL_S)

        try:
            await wait_until(lambda: backend.serving)
            sitting.begin(partial(backend.submit, admitted=True))
            await wait_until(lambda: not sitting.open)
        finally:
            backend.abort(list(sitting.open))
        return sitting


def _own_question(edition: RoutedEdition, limit: int) -> Question:
    model = edition.bundle.model
    return own_question(model.vocab_size, limit, describe(model.hf_config).pooling is not None)
