"""A prompt that is made of a row's cells."""

import re
from collections import Counter
from operator import mul
from typing import Any

from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS, as_text, cell
from lockstep.protos.errors import ConfigError, InvalidRequestError

# `str.format` would read `{a.b}`, `{a[0]}` and `{a:b}` as code, and columns have such names. So it
# is given the template with a number in place of each name.
_MARK = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_LITERAL = "write {{ and }} for braces that are text"


class PromptTemplate:
    """Text in which `{name}` stands for a row's cell. A cell's own braces mean nothing."""

    def __init__(self, text: str) -> None:
        self.text = text
        places: dict[str, int] = {}  # of each column among the arguments of `str.format`
        uses: Counter[str] = Counter()

        def rewritten(mark: re.Match[str]) -> str:
            if mark[0] in ("{{", "}}"):
                return mark[0]
            if not (name := (mark[1] or "").strip()) or name.startswith('"'):
                where = f"{mark[0]!r:.50} at character {mark.start() + 1}"
                raise ConfigError(f"the prompt template's {where} names no column; {_LITERAL}")
            uses[name] += 1
            return f"{{{places.setdefault(name, len(places))}}}"

        self._fill = _MARK.sub(rewritten, text).format
        self.columns = tuple(uses)
        self._uses = tuple(uses.values())
        self._own_chars = len(self._fill(*[""] * len(uses)))

    def render(self, values: dict[str, Any]) -> str:
        """An empty cell adds nothing, but a row whose cells are all empty has no prompt."""
        cells = ["" if (v := cell(values, name)) is None else as_text(v) for name in self.columns]
        chars = sum(map(mul, map(len, cells), self._uses))
        if cells and not chars:
            raise InvalidRequestError(f"the row has no {' or '.join(self.columns):.500}")
        if self._own_chars + chars > MAX_ROW_CHARS:
            raise InvalidRequestError(f"the prompt is over the limit of {MAX_ROW_CHARS} characters")
        return self._fill(*cells)
