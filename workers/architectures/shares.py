"""How columns and heads are divided among the ranks of a group. No torch."""

from dataclasses import dataclass
from itertools import pairwise

from lockstep.protos.errors import ConfigError

# Rank `r` has `bounds[r]:bounds[r + 1]`.
Bounds = tuple[int, ...]

# The inputs that share a scale in an integer matrix are a multiple of this many, or else all.
SMALLEST_GROUP = 32


@dataclass(frozen=True)
class HeadRun:
    """Neighbouring query heads that spread evenly over their KV heads: one `attend` call."""

    heads: range
    kv_heads: range


def split_evenly(total: int, ranks: int, unit: int = 1) -> Bounds:
    """Shares that start on multiples of `unit`."""
    units = total // unit
    return (*(-(-units * rank // ranks) * unit for rank in range(ranks)), total)


def split_columns(total: int, ranks: int) -> Bounds:
    """Even shares that start on a kernel's tile edge, where that costs little in balance."""
    if total < ranks:
        raise ConfigError(f"tensor_parallel_size={ranks} is more than a matrix's {total} columns")
    for unit in (64, 32, 16):
        if _is_balanced(total, ranks, unit):
            return split_evenly(total, ranks, unit)
    return split_evenly(total, ranks)


def split_groups(total: int, ranks: int, group_size: int) -> Bounds:
    """Shares of a quantized matrix's inputs: whole groups, or failing balance, smaller ones."""
    for unit in sorted((group_size, 64), reverse=True):
        if _is_balanced(total, ranks, unit):
            return split_evenly(total, ranks, unit)
    if total >= SMALLEST_GROUP * ranks:
        return split_evenly(total, ranks, SMALLEST_GROUP)
    return split_columns(total, ranks)


def _is_balanced(total: int, ranks: int, unit: int) -> bool:
    return total % (unit * ranks) == 0 or total >= 16 * unit * ranks


def split_heads(heads: int, kv_heads: int, ranks: int) -> Bounds:
    """Shares of the query heads. A KV head whose readers are divided is held by each of them."""
    if heads < ranks:
        raise ConfigError(
            f"tensor_parallel_size={ranks} is more than the model's {heads} attention heads"
        )
    group = heads // kv_heads

    def busiest_rank(bounds: Bounds) -> int:
        """Heads of Q, K and V that it projects."""
        return max(b - a + 2 * (-(-b // group) - a // group) for a, b in pairwise(bounds))

    if ranks <= kv_heads:
        aligned = split_evenly(heads, ranks, group)
    else:
        # Each KV head gets some of the ranks, which divide its readers.
        crews = pairwise(split_evenly(ranks, kv_heads))
        starts = (split_evenly(group, b - a)[:-1] for a, b in crews)
        aligned = (*(kv * group + s for kv, some in enumerate(starts) for s in some), heads)
    return min(aligned, split_evenly(heads, ranks), key=busiest_rank)


def head_runs(heads: range, group: int) -> list[HeadRun]:
    """A rank's heads as at most three runs: the end of a group, whole groups, the start of one."""
    whole_start = min(-(-heads.start // group) * group, heads.stop)
    whole_stop = max(heads.stop // group * group, whole_start)
    cuts = pairwise((heads.start, whole_start, whole_stop, heads.stop))
    return [HeadRun(range(a, b), range(a // group, -(-b // group))) for a, b in cuts if a < b]


def cut_run(run: HeadRun, parts: int) -> list[HeadRun]:
    """A run as up to so many runs, of whole KV heads."""
    group, cuts = len(run.heads) // len(run.kv_heads), split_evenly(len(run.kv_heads), parts)
    own = ((a, b) for a, b in pairwise(cuts) if a < b)
    return [HeadRun(run.heads[a * group : b * group], run.kv_heads[a:b]) for a, b in own]


def split_layers(layers: int, stages: int) -> Bounds:
    """Each stage's layers. The last has the head as well, so the spare ones go to the others."""
    if layers < stages:
        raise ConfigError(
            f"pipeline_parallel_size={stages} is more than the model's {layers} layers"
        )
    return split_evenly(layers, stages)
