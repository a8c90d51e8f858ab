import pytest

from lockstep.cluster.router.decisions.prefixes import MAX_KEYS_PER_GROUP, PrefixIndex, prefix_keys


def keys(tokens, salt=""):
    return prefix_keys(tuple(tokens), salt)


@pytest.mark.parametrize("shared", [0, 15, 16, 100, 1000, 99_999])
def test_a_match_is_never_too_long_and_nearly_whole(shared):
    index = PrefixIndex(10**6)
    index.add(keys(range(100_000)))
    assert shared - max(15, shared / 16) <= index.match(keys([*range(shared), *[0] * 50])) <= shared


def test_adapters_share_nothing():
    index, prompt = PrefixIndex(1000), tuple(range(64))
    index.add(prefix_keys(prompt, "", "a"))
    scopes = [("", "a"), ("", "b"), ("a", ""), ("", "")]
    assert [index.match(prefix_keys(prompt, *scope)) for scope in scopes] == [64, 0, 0, 0]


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
