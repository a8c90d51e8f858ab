"""Whether a Lark grammar can end: llguidance takes one that cannot."""

from collections import defaultdict

from lockstep.cluster.requests.grammars.schemas.document import SchemaError
from lockstep.cluster.requests.grammars.syntax import Choice, read_lark

_Symbol = str | int  # a rule's name, or the number of a group in brackets
_Way = tuple[_Symbol, set[_Symbol]]  # one alternative of a symbol, with all that it needs


def can_end(grammar: str) -> bool:
    """False if each way through `start` needs a rule inside itself. `grammar` has compiled.

    Whatever is not a plain rule counts as ending, so no good grammar is refused.
    """
    try:
        rules = read_lark(grammar)
    except SchemaError:  # such as rules with parameters
        return True
    ways: list[_Way] = []
    for name, choice in rules.items():
        _add_ways(ways, name, choice)
    unsettled = {owner for owner, _ in ways}
    users = defaultdict(list)
    for owner, needs in ways:
        needs &= unsettled
        for needed in needs:
            users[needed].append((owner, needs))
    ending = [owner for owner, needs in ways if not needs]
    while ending:
        ended = ending.pop()
        unsettled.discard(ended)
        for owner, needs in users.pop(ended, ()):
            needs.remove(ended)
            if not needs:
                ending.append(owner)
    return "start" not in unsettled


def _add_ways(ways: list[_Way], owner: _Symbol, choice: Choice) -> None:
    """A group in brackets becomes a rule of its own."""
    for sequence in choice:
        needs: set[_Symbol] = set()
        ways.append((owner, needs))
        for item in sequence:
            if item.name:
                needs.add(item.name)
            elif item.group is not None and not item.is_optional:
                needs.add(number := len(ways))
                _add_ways(ways, number, item.group)
