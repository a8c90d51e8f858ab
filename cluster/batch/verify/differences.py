"""Says where two JSON values first part, in one line of bounded length."""

import re

from lockstep.cluster.batch.readers.rows import to_json

_BEFORE_CHARS, _AFTER_CHARS = 20, 30
_MAX_PATH_CHARS = 200
# These lists have an item for each token.
_TOKEN = re.compile(r"(?:token_ids|prompt_logprobs|logprobs\.\w+)\[(\d+)\]")


def difference(written: object, expected: object, other: str, path: str = "") -> str | None:
    """None if they agree. `other` introduces the expected value. A null is as good as no key."""
    if isinstance(written, dict) and isinstance(expected, dict):
        for key in expected | written:
            step = f".{key}" if key.isidentifier() else f"[{key!r}]"
            if found := difference(written.get(key), expected.get(key), other, path + step):
                return found
        return None
    if isinstance(written, list) and isinstance(expected, list):
        for index, pair in enumerate(zip(written, expected, strict=False)):
            if found := difference(*pair, other, f"{path}[{index}]"):
                return found
        if len(written) == len(expected):
            return None
        where = _where(f"{path}[{min(len(written), len(expected))}]")
        return f"{where}: the file has {len(written)} items, and {other} {len(expected)}"
    if written == expected:
        return None
    where = _where(path)
    if (
        isinstance(written, str | None)
        and isinstance(expected, str | None)
        and (written or expected)
    ):
        texts = written or "", expected or ""
        pairs = enumerate(zip(*texts, strict=False))
        same = next((place for place, (a, b) in pairs if a != b), min(map(len, texts)))
        found, wanted = (excerpt(text, same) for text in texts)
        return f"{where}, character {same + 1}: the file has {found}, and {other} {wanted}"
    return f"{where}: the file has {_brief(written)}, and {other} {_brief(expected)}"


def excerpt(text: str, around: int = 0, after: int = _AFTER_CHARS) -> str:
    """A short quotation, in which no character can act on a terminal."""
    start, end = max(0, around - _BEFORE_CHARS), around + after
    return repr("..." * (start > 0) + text[start:end] + "..." * (end < len(text)))


def _where(path: str) -> str:
    token = _TOKEN.search(path)
    return path.removeprefix(".")[:_MAX_PATH_CHARS] + (
        f", token {int(token[1]) + 1}" if token else ""
    )


def _brief(value: object) -> str:
    if isinstance(value, str):
        return excerpt(value)
    text = to_json(value).decode()
    return excerpt(text) if isinstance(value, dict | list) else text[:_AFTER_CHARS]
