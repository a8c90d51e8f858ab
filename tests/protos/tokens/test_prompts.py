"""The engine's cache, the router's index and the quarantine agree on which prompts are the same."""

from dataclasses import replace

import pytest

from lockstep.cluster.router.decisions.books import Ticket
from lockstep.cluster.router.decisions.prefixes import PrefixIndex
from lockstep.cluster.router.decisions.quarantine import _likeness
from lockstep.protos.model import Adapter
from lockstep.protos.tokens.prefixes import prefix_keys
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Scoring, Submission
from tests.support.backends import FINGERPRINT, collect, scripted_layer
from tests.support.engine.fake_engine import fake_engine
from tests.support.engine.runs import run

FIRST = TokenPrompt(tuple(range(8, 41)), "1", "2")
OTHERS = {
    "the same": (replace(FIRST), True),
    "ids": (replace(FIRST, ids=(9, *FIRST.ids[1:])), False),
    "fingerprint": (replace(FIRST, fingerprint="3"), False),
    "salt": (replace(FIRST, cache_salt="3"), False),
    "parts swapped": (replace(FIRST, fingerprint="2", cache_salt="1"), False),
    "parts run together": (replace(FIRST, fingerprint="12", cache_salt=""), False),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_all_three_agree(difference):
    other, same = OTHERS[difference]
    first, second = (Submission(i, prompt, Scoring()) for i, prompt in enumerate((FIRST, other)))
    engine, index = fake_engine(), PrefixIndex()
    run(engine, [first])
    index.add(prefix_keys(FIRST))
    assert run(engine, [second])[0].cached_tokens == index.match(prefix_keys(other)) == 32 * same
    likenesses = [_likeness(Ticket(each, print, 0.0)) for each in (first, second)]
    assert (likenesses[0] == likenesses[1]) == (other == FIRST) == same


def test_an_adapter_is_known_by_its_digest_alone():
    here, there, retrained = (
        replace(FIRST, adapter=Adapter(place, None, digest))
        for place, digest in (("/a", "1"), ("/b", "1"), ("/a", "2"))
    )
    assert here == there and prefix_keys(here) == prefix_keys(there)
    assert len({prompt.scope for prompt in (FIRST, here, retrained)}) == 3


async def test_the_request_layer_puts_the_fingerprint_in_every_prompt():
    served = scripted_layer()
    await collect(served.layer, [5, 6], max_tokens=0, prompt_logprobs=1)
    (submission,) = served.backend.submissions
    assert (submission.prompt, submission.task) == (TokenPrompt((5, 6), FINGERPRINT), Scoring(1))
