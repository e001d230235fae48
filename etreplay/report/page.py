"""A report for a browser: a Document on the first screen, and below it chapters, which may have charts."""

from dataclasses import dataclass, field

from etreplay.report.charts.flame import Flame
from etreplay.report.charts.model import Chart
from etreplay.report.document import Document, Section


@dataclass
class Facts:
    title: str
    rows: list[tuple[str, str]]


Block = Section | Facts | Chart | Flame | Document


@dataclass
class Page:
    document: Document
    charts: list[Chart] = field(default_factory=list)  # They stand between its headline and its facts.
    chapters: dict[str, list[Block | None]] = field(default_factory=dict)  # What is empty is left out.
