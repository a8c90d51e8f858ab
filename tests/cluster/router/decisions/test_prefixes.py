import pytest

from lockstep.cluster.router.decisions.prefixes import MAX_KEYS_PER_GROUP, PrefixIndex, prefix_keys
from lockstep.protos.prompts import TokenPrompt


def keys(tokens, salt=""):
    return prefix_keys(TokenPrompt(tuple(tokens), cache_salt=salt))


@pytest.mark.parametrize("shared", [0, 15, 16, 100, 1000, 99_999])
def test_a_match_is_never_too_long_and_nearly_whole(shared):
    index = PrefixIndex(10**6)
    index.add(keys(range(100_000)))
    assert shared - max(15, shared / 16) <= index.match(keys([*range(shared), *[0] * 50])) <= shared


def test_salts_share_nothing():
    index = PrefixIndex(1000)
    index.add(keys(range(64), "a"))
    assert [index.match(keys(range(64), salt)) for salt in ("a", "b", "")] == [64, 0, 0]


def test_the_least_recent_tail_is_forgotten_when_the_pool_is_full():
    index, prompts = PrefixIndex(160), [keys([token] * 64) for token in range(3)]
    for prompt in (prompts[0], prompts[1], prompts[0], prompts[2]):
        index.add(prompt)
    assert [index.match(prompt) for prompt in prompts] == [64, 32, 64]


def test_the_index_is_bounded_however_large_the_pool():
    index = PrefixIndex(10**12)
    for token in range(MAX_KEYS_PER_GROUP // 4):
        index.add(keys([token] * 128))
    assert len(index) == MAX_KEYS_PER_GROUP
