"""What a new edition's group is asked, and what passes."""

from array import array
from dataclasses import replace
from itertools import count

import pytest

from lockstep.cluster.router.decisions import exams
from lockstep.cluster.router.decisions.exams import Answer, Exam, RecentRequests, Sitting, fault_in
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Pooling, Submission, TokenLogprobs, TokenSampling
from tests.support.engine.fake_engine import POISON, VOCAB_SIZE, expected_output, fake_engine

EXACT, VARIES = "fp_0", "fp_0_varies"


def answer(tokens=(5, 6), shift=0.0, pooled=()):
    tops = (-0.5 + shift, -1.0)
    logprobs = [TokenLogprobs(-0.5 + shift, 1, (token, 9), tops) for token in tokens]
    return Answer(list(tokens), logprobs, array("f", pooled).tobytes())


def test_the_last_requests_are_made_short_and_lose_their_sender_s_salt():
    recent, kept, gone = RecentRequests(), Adapter("a", None, "1"), Adapter("b", None, "2")
    long, task = tuple(range(5000)), TokenSampling(500, min_tokens=100, prompt_logprobs=3)
    for length in range(1, 20):
        recent.note(Submission(0, TokenPrompt(long[:length]), task))
    for adapter in (kept, gone):
        recent.note(Submission(0, TokenPrompt(long, "", "a tenant's", adapter), task))
    recent.note(Submission(0, TokenPrompt(long), Pooling()))
    questions = recent.questions([kept])
    assert [len(q.prompt.ids) for q in questions] == [15, 16, 17, 18, 19, exams.MAX_PROMPT_TOKENS]
    assert {(q.task.max_tokens, q.task.min_tokens, q.prompt.cache_salt) for q in questions} == {
        (exams.MAX_REPLY_TOKENS, exams.MAX_REPLY_TOKENS, "")
    }


@pytest.mark.parametrize("limit", [2, 3, 30, 256])
def test_a_sitting_gathers_an_engine_s_answers_and_an_exam_keeps_those_that_can_be_asked(limit):
    own = exams.own_question(VOCAB_SIZE, limit, pools=False)
    poisoned = own._replace(prompt=TokenPrompt((POISON,)))
    engine, sitting, sinks = fake_engine(), Sitting([own, poisoned], count(), "salt"), []
    sitting.begin(lambda submissions, sink: (engine.submit(submissions), sinks.append(sink)))
    while engine.has_work:
        for update in engine.step().updates:
            sinks[0](update)
    assert not sitting.open and "could not answer" in fault_in(sitting.answers, [], EXACT)
    exam = Exam.of(EXACT, sitting)
    [(_, found)] = exam.papers_for(EXACT, limit)
    assert tuple(found.token_ids) == expected_output(Submission(0, *own)) != ()
    assert len(found.logprobs) == len(found.token_ids)
    assert not exam.papers_for("fp_other", limit) and not exam.papers_for(EXACT, 1)
    assert repr(exam) == f"Exam(fingerprint={EXACT!r})"


@pytest.mark.parametrize(
    ("new", "is_close"),
    [
        (answer(shift=1e-7), True),
        (answer(tokens=(5, 7), shift=0.1), True),
        (
            replace(
                answer(tokens=(7, 6)), logprobs=[answer().logprobs[0], *answer(shift=9).logprobs]
            ),
            True,
        ),
        (answer(shift=-0.3), False),
        (answer(shift=float("nan")), False),
    ],
)
def test_bits_must_be_equal_unless_the_fingerprint_says_that_they_vary(new, is_close):
    assert not fault_in([answer(), new], [answer()], EXACT)  # the last has no old answer
    assert "other bits on 1 of 2 " in fault_in([answer(), new], [answer()] * 2, EXACT)
    assert bool(fault_in([new], [answer()], VARIES)) != is_close


def test_pooled_values_are_compared_likewise():
    old, near, far = (answer((), pooled=(10.0, value)) for value in (1.0, 1.1, 2.0))
    assert fault_in([near], [old], EXACT) and not fault_in([near], [old], VARIES)
    assert fault_in([far], [old], VARIES)
