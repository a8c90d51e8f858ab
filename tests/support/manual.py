"""The README and the pages under docs/, parsed."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGES = [*sorted(f"docs/{path.name}" for path in (CHECKOUT / "docs").glob("*.md")), "README.md"]


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block."""

    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        return shlex.split(self.text, comments=True)


def tokens(page):
    """The page's blocks, each followed by what is inside it."""
    for block in MarkdownIt().enable("table").parse((CHECKOUT / page).read_text()):
        yield block
        yield from block.children or ()


def examples(page):
    for block in tokens(page):
        if block.type not in ("fence", "code_block"):
            continue
        first_line = block.map[0] + 2
        if block.info != "sh":
            yield Example(page, first_line, block.info, block.content)
            continue
        for command in re.finditer(r"^[^#\n](?:\\\n|.)*", block.content, re.MULTILINE):
            line = first_line + block.content.count("\n", 0, command.start())
            yield Example(page, line, "sh", command[0].replace("\\\n", ""))


def anchors(page):
    """The fragments that GitHub makes of the page's headings."""
    found = list(tokens(page))
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
