"""Lines that a client puts in its system prompt for its own provider, and not for the model.

Claude Code's billing header changes with every request. At the start of a prompt, it would leave
no page to be found in the cache, and no two requests with the same reply.
"""

import re

# A proxy may join the next block to the last of a header's `key=value;` pairs, with no line end.
_HEADERS = re.compile(r"(?:x-anthropic-[\w-]+:(?:(?: *[\w.-]+=[^;\s]*;?)+ *|[^\n]*)[\r\n]*)+", re.I)


def without_headers(text: str) -> str | None:
    """A text of a system message, or None if it was nothing but such lines."""
    if (found := _HEADERS.match(text)) is None:
        return text
    return text[found.end() :] or None
