"""A prompt that is made of a row's cells."""

import re
from typing import Any

from lockstep.cluster.batch.readers.rows import MAX_ROW_CHARS, as_text, cell
from lockstep.protos.errors import ConfigError, InvalidRequestError

# `str.format` would read `{a.b}`, `{a[0]}` and `{a:b}` as code, and columns have such names.
_MARK = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_LITERAL = "write {{ and }} for braces that are text"


class PromptTemplate:
    """Text in which `{name}` stands for a row's cell. A cell's own braces mean nothing."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._texts = [""]  # those before, between and after the cells
        self._names: list[str] = []
        end = 0
        for mark in _MARK.finditer(text):
            self._texts[-1] += text[end : mark.start()]
            end = mark.end()
            if mark[0] in ("{{", "}}"):
                self._texts[-1] += mark[0][0]
            elif not (name := (mark[1] or "").strip()) or name.startswith('"'):
                where = f"{mark[0]!r:.50} at character {mark.start() + 1}"
                raise ConfigError(f"the prompt template's {where} names no column; {_LITERAL}")
            else:
                self._names.append(name)
                self._texts.append("")
        self._texts[-1] += text[end:]
        self.columns = tuple(dict.fromkeys(self._names))

    def render(self, values: dict[str, Any]) -> str:
        """An empty cell adds nothing, but a row whose cells are all empty has no prompt."""
        cells = {n: "" if (v := cell(values, n)) is None else as_text(v) for n in self.columns}
        if cells and not any(cells.values()):
            raise InvalidRequestError(f"the row has no {' or '.join(cells):.500}")
        pieces = [self._texts[0]]
        for name, text in zip(self._names, self._texts[1:], strict=True):
            pieces += cells[name], text
        if sum(map(len, pieces)) > MAX_ROW_CHARS:
            raise InvalidRequestError(f"the prompt is over the limit of {MAX_ROW_CHARS} characters")
        return "".join(pieces)
