import subprocess
import sys

import pytest

from lockstep.cluster.router.decisions.prefixes import PrefixIndex
from lockstep.protos.tokens.prefixes import prefix_keys
from lockstep.protos.tokens.prompts import TokenPrompt


def keys(tokens, salt=""):
    return prefix_keys(TokenPrompt(tuple(tokens), cache_salt=salt))


@pytest.mark.parametrize("shared", [0, 15, 16, 100, 1000, 99_999])
def test_a_match_is_never_too_long_and_nearly_whole(shared):
    index = PrefixIndex()
    index.add(keys(range(100_000)))
    assert shared - max(15, shared / 16) <= index.match(keys([*range(shared), *[0] * 50])) <= shared


def test_salts_share_nothing():
    index = PrefixIndex()
    index.add(keys(range(64), "a"))
    assert [index.match(keys(range(64), salt)) for salt in ("a", "b", "")] == [64, 0, 0]


def test_a_prefix_is_known_while_a_ticket_has_it_or_the_group_says_that_it_holds_it():
    index, prompt = PrefixIndex(), keys(range(64))
    index.add(prompt)
    for _ in range(2):
        index.learn(dict.fromkeys(prompt[:3], True))
    assert index.match(prompt) == 64
    index.remove(prompt)
    assert index.match(prompt) == 48
    index.learn(dict.fromkeys(prompt[1:], False))
    assert (index.match(prompt), len(index)) == (16, 1)


def test_another_process_makes_the_same_keys():
    code = (
        "from lockstep.protos.tokens.prefixes import *; print(prefix_keys(TokenPrompt((1,) * 40)))"
    )
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.strip() == str(keys([1] * 40))
