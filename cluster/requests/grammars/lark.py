"""Markers in the Lark grammars that we write."""

import json
from collections.abc import Mapping


def symbol(text: str, token_ids: Mapping[str, int]) -> str:
    """The symbol for a text. llguidance matches a token of `token_ids` by its id alone."""
    return f"<[{token_ids[text]}]>" if text in token_ids else json.dumps(text)


def text_through(name: str, marker: str, token_ids: Mapping[str, int]) -> list[str]:
    """A rule for any text up to the first `marker`, with the marker. It may need `TEXT`."""
    token = f" | TEXT? {symbol(marker, token_ids)}" if marker in token_ids else ""
    return [
        f"{name}: {name}_in_text{token}",
        f"{name}_in_text[lazy]: /(?s:.*)/ {json.dumps(marker)}",
    ]
