"""The bound on a grammar's parsing, which the router and the engine both do beside other work."""

import time
from types import TracebackType

from lockstep.protos.errors import InvalidRequestError

PARSE_CPU_S_PER_TOKEN = 0.005  # a schema or a regex takes about a thousandth of this
PARSE_CPU_S_IN_HAND = 0.1


class ParseBudget:
    """The CPU time that one choice's parser may still take. Work under `with` spends it.

    Under an ambiguous grammar, each token costs as the cube of the reply's length. llguidance's own
    limit, on the items in a row of its chart, cannot be lowered to stop that sooner: a rule with
    many alternatives, or a long right-recursive list, fills a row too, at little cost.
    """

    def __init__(self) -> None:
        self._left_s = PARSE_CPU_S_IN_HAND
        self._began_s = 0.0

    def earn(self, tokens: int) -> None:
        """Add the share of the tokens that are about to be parsed."""
        self._left_s = min(self._left_s + tokens * PARSE_CPU_S_PER_TOKEN, PARSE_CPU_S_IN_HAND)

    def __enter__(self) -> None:
        self._began_s = time.thread_time()

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        # One pause, such as the garbage collector's, must not be enough to blame a grammar.
        self._left_s -= min(time.thread_time() - self._began_s, PARSE_CPU_S_IN_HAND / 2)
        if self._left_s < 0 and kind is None:
            raise InvalidRequestError(
                "the structured output's grammar cannot be followed: parsing the reply takes more "
                f"than {PARSE_CPU_S_PER_TOKEN * 1000:g} ms for each token. It is probably "
                'ambiguous: write a rule like `e: e "+" e` as `e: e "+" term`'
            )
