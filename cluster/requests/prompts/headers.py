"""Lines that a client puts in its system prompt for its own provider, and not for the model.

Claude Code's billing header changes with every request. At the start of a prompt, it would leave
no page to be found in the cache, and no two requests with the same reply.
"""

import re

# A proxy may join the next block to the last of a header's `key=value;` pairs, with no line end.
# The repeats are bounded because a match holds the GIL, and takes memory for each repeat.
_PAIRS = r"(?: *[\w.-]+=[^;\s]*;?){1,64} *"
_HEADERS = re.compile(rf"(?:x-anthropic-[\w-]+:(?:{_PAIRS}|[^\n]*)[\r\n]*){{1,16}}", re.I)


def without_headers(text: str) -> str | None:
    """A text of a system message, or None if it was nothing but such lines."""
    if (found := _HEADERS.match(text)) is None:
        return text
    return text[found.end() :] or None
