"""Where a ticket's pages are to come from: another group's cache, or a prefill group."""

from collections.abc import Sequence
from typing import NamedTuple

from lockstep.cluster.router.decisions.books import GroupAccount, Ticket

# Asking another group costs a step and a connection, which fewer tokens would not repay. The group
# that asks also compares the speed of its copies with that of its steps.
LEAST_COPIED_TOKENS = 128


class Source(NamedTuple):
    """The best that a group can do for a ticket without computing."""

    tokens: int
    lender: GroupAccount | None = None  # None if they are in its own cache


def best_source(ticket: Ticket, group: GroupAccount, serving: Sequence[GroupAccount]) -> Source:
    """The group that the ticket has just left has its reply so far too, which no index shows."""
    keys = ticket.prefix_keys or ()
    best = Source(group.prefixes.match(keys))
    least = best.tokens + LEAST_COPIED_TOKENS
    if ticket.tokens < least:
        return best
    if (left := ticket.last_group) and left.may_lend_to(group):
        return Source(ticket.tokens, left)
    for other in serving:
        if (tokens := other.prefixes.match(keys)) >= least and other.may_lend_to(group):
            best, least = Source(tokens, other), tokens + 1
    return best


def choose_prefiller(
    ticket: Ticket, group: GroupAccount, prefillers: Sequence[GroupAccount]
) -> GroupAccount | None:
    """The one that would finish its prompt first, among those whose pages `group` could use."""
    keys = ticket.prefix_keys or ()
    return min(
        (each for each in prefillers if each.has_seat and each.fingerprint == group.fingerprint),
        key=lambda each: (each.backlog_tokens - each.prefixes.match(keys), each.last_turn),
        default=None,
    )
