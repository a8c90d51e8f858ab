"""The keys by which the router and the groups speak of cached prefixes."""

from bisect import bisect_right

from lockstep.protos.tokens.prompts import TokenPrompt

MAX_KEYS_PER_GROUP = 16_384


def _cut_points() -> list[int]:
    """Prefix lengths that get a key: close enough to misjudge a match by 16 tokens or 6%."""
    points = [0]
    while points[-1] < 1 << 24:
        points.append(points[-1] + 16 * max(1, points[-1] // 256))
    return points


CUTS = _cut_points()


def prefix_keys(prompt: TokenPrompt) -> list[int]:
    """Hashes of ever longer prefixes. A collision costs a recompute, never a wrong token."""
    return prompt.quick_keys(CUTS[: bisect_right(CUTS, len(prompt.ids))])
