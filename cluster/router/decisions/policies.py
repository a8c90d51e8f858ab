"""Which group gets a ticket."""

from collections.abc import Callable, Sequence

from lockstep.cluster.router.decisions.books import GroupAccount, Ticket

# Given a ticket and the groups that take work, of which one at least has room.
Policy = Callable[[Ticket, Sequence[GroupAccount]], GroupAccount]

# A group with one more sequence than another must have this many more tokens cached to be chosen.
TOKENS_PER_SEQUENCE = 32
# No cache is worth a load of more than `OVERLOAD_RATIO` times the lightest, plus `OVERLOAD_SLACK`.
OVERLOAD_RATIO = 1.5
OVERLOAD_SLACK = 4


def round_robin(ticket: Ticket, groups: Sequence[GroupAccount]) -> GroupAccount:
    """The group with room that has gone longest without a ticket."""
    return min((group for group in groups if group.has_room), key=lambda group: group.last_turn)


def least_loaded(ticket: Ticket, groups: Sequence[GroupAccount]) -> GroupAccount:
    """The group with room that holds the fewest sequences. Equals take turns."""
    return min(
        (group for group in groups if group.has_room),
        key=lambda group: (group.assigned, group.last_turn),
    )


def cache_aware(ticket: Ticket, groups: Sequence[GroupAccount]) -> GroupAccount:
    """The group that has most of the prompt cached, unless it is overloaded."""
    best = least_loaded(ticket, groups)
    if not ticket.prefix_keys:
        return best
    max_assigned = OVERLOAD_RATIO * best.assigned + OVERLOAD_SLACK
    best_gain = best.prefixes.match(ticket.prefix_keys) - TOKENS_PER_SEQUENCE * best.assigned
    for group in groups:
        if group.assigned > max_assigned or not (
            cached := group.prefixes.match(ticket.prefix_keys)
        ):
            continue
        gain = cached - TOKENS_PER_SEQUENCE * group.assigned
        mostly_cached = 2 * cached >= len(ticket.first.prompt.ids)
        if gain > best_gain and (group.has_room or (mostly_cached and group.has_room_for_cached)):
            best, best_gain = group, gain
    return best


POLICIES: dict[str, Policy] = {
    "cache_aware": cache_aware,
    "least_loaded": least_loaded,
    "round_robin": round_robin,
}
