"""The router's guess at what each group has cached."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Sequence

from lockstep.protos.prompts import TokenPrompt

MAX_KEYS_PER_GROUP = 16_384


def _cut_points() -> list[int]:
    """Prefix lengths that get a key: close enough to misjudge a match by 16 tokens or 6%."""
    points = [0]
    while points[-1] < 1 << 24:
        points.append(points[-1] + max(16, points[-1] // 16))
    return points


_CUTS = _cut_points()


def prefix_keys(prompt: TokenPrompt) -> list[int]:
    """Hashes of ever longer prefixes. A collision costs a recompute, never a wrong token."""
    return prompt.quick_keys(_CUTS[: bisect_right(_CUTS, len(prompt.ids))])


class PrefixIndex:
    """The prefixes last sent to one group, up to as many tokens as its pool holds."""

    def __init__(self, pool_tokens: int) -> None:
        self._spare_tokens = pool_tokens
        self._tokens_by_key: OrderedDict[int, int] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        return len(self._tokens_by_key)

    def match(self, keys: Sequence[int]) -> int:
        """How many leading tokens of the prompt with these keys are likely cached."""
        known = self._tokens_by_key
        if not keys or keys[0] not in known:
            return 0
        return _CUTS[bisect_left(keys, True, key=lambda key: key not in known)]

    def add(self, keys: Sequence[int]) -> None:
        """Note that the group is computing the prompt with these keys."""
        known = self._tokens_by_key
        # Tails are forgotten before heads, as pages are, which lets `match` bisect.
        for depth in reversed(range(len(keys))):
            if keys[depth] in known:
                known.move_to_end(keys[depth])
            else:
                known[keys[depth]] = tokens = _CUTS[depth + 1] - _CUTS[depth]
                self._spare_tokens -= tokens
        while self._spare_tokens < 0 or len(known) > MAX_KEYS_PER_GROUP:
            self._spare_tokens += known.popitem(last=False)[1]
