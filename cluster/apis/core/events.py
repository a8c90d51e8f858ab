"""Server-sent events, whose lines nothing inside their JSON can end."""

import msgspec

# JSON allows these in a string, but Python's `splitlines`, and so httpx, ends a line at each.
_LINE_ENDS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def named_event(name: str, **fields: object) -> bytes:
    """An event that has its name both as its `event` and as the `type` in its data."""
    return b"event: %s\ndata: %s\n\n" % (
        name.encode(),
        msgspec.json.encode({"type": name} | fields),
    )


def framed(data: bytes) -> bytes:
    """Lines of JSON, with every character escaped at which some reader would end one."""
    if not data.isascii():
        for raw, escaped in _LINE_ENDS.items():
            data = data.replace(raw, escaped)
    return data
