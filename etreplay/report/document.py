"""The content of a report, without its format. The terminal, Markdown and HTML each render a Document.

Every string in one is plain, untrusted text, which each format must escape in its own way.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from etreplay.core.notice import Notice
from etreplay.report.demangling import demangled

Tone = Literal["good", "neutral", "warning", "bad"]  # Decides the colour of a heading.

TEXT_LIMIT = 20_000  # Even a page cuts a text here. The longest names of real kernels have half of that.
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


@dataclass
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # How many leading columns hold text. The others hold numbers.
    note: str = ""
    depths: list[int] = field(default_factory=list)  # Of each row, if the rows form a tree.
    single_lines: bool = False  # A narrow terminal drops the later columns of text, and wraps no row.
    width: int = 160  # Of a cell in a terminal or in Markdown. With `single_lines` it keeps its end.

    def __post_init__(self) -> None:
        cells = iter(_readable([cell for row in self.rows for cell in row]))
        self.rows = [[next(cells) for _ in row] for row in self.rows]

    @property
    def texts(self) -> list[str]:
        return [cell for row in self.rows for cell in row]

    def shortened(self) -> "Table":
        cut = without_start if self.single_lines else clipped
        rows = [
            [cut(_BOILERPLATE.sub("", cell), self.width) if len(cell) > self.width else cell for cell in row]
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def without_empty_columns(self) -> "Table":
        """Drop what no row has, such as the original's times when there is no profile."""
        kept = [i for i in range(len(self.headers)) if any(row[i] not in ("", "-") for row in self.rows)]
        return replace(
            self,
            headers=[self.headers[i] for i in kept],
            rows=[[row[i] for i in kept] for row in self.rows],
            text_columns=len([i for i in kept if i < self.text_columns]),
        )


@dataclass
class Listing:
    """A titled list of sentences, which would be hard to read in the cells of a table."""

    title: str
    rows: list[str]
    tone: Tone = "neutral"
    width: int = 1000

    def __post_init__(self) -> None:
        self.rows = _readable(self.rows)

    @property
    def texts(self) -> list[str]:
        return self.rows

    def shortened(self) -> "Listing":
        return replace(self, rows=[clipped(row, self.width) for row in self.rows])


Section = Table | Listing


@dataclass
class Document:
    headline: str  # The main finding, in one line.
    subject: str  # What was run, and on what.
    tone: Tone = "neutral"
    facts: list[tuple[str, str]] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.facts = [
            (label, clipped(demangled([text])[0], Listing.width)) for label, text in self.facts if text
        ]
        self.sections = tidied(self.sections)

    def with_whole_texts(self) -> "Document":
        """With a last section for all that a terminal shortens, on lines that can be copied and searched."""
        cut = dict.fromkeys(text for each in self.sections for text in each.texts if len(text) > each.width)
        return replace(self, sections=[*self.sections, Listing("In full", list(cut), width=TEXT_LIMIT)])


def tidied(sections: Sequence[Section]) -> list[Section]:
    """Without the empty ones, and without empty columns."""
    return [s.without_empty_columns() if isinstance(s, Table) else s for s in sections if s.rows]


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def without_start(name: str, limit: int) -> str:
    """Long names of ops differ at their ends, as a backward op does from its forward op."""
    if len(name) <= limit:
        return name
    return "..." + re.sub(r"^[^\W_]*[_.](?=.{12})", "", name[2 - limit :])  # From the start of a word.


def _readable(texts: Sequence[str]) -> list[str]:
    return [clipped(text, TEXT_LIMIT) for text in demangled(texts)]


def first_lines(lines: Sequence[str], limit: int) -> list[str]:
    rest = len(lines) - limit
    return [*lines[:limit], f"and {rest:,} more"] if rest > 1 else list(lines)


def part_note(shown: int, total: int) -> str:
    return f"The first {shown:,} of {total:,}." if total > shown else ""
