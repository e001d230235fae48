"""Self-contained HTML: whole pages, and fragments for notebooks.

Text from a trace cannot become markup: Jinja escapes every value, and the script writes only text nodes.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from etreplay.core.collector import collector_paused
from etreplay.core.text import printable
from etreplay.core.version import VERSION
from etreplay.report.charts.model import Chart
from etreplay.report.document import Document, Listing, Table, tidied
from etreplay.report.html.chart_data import packed
from etreplay.report.page import Block, Facts, Page

_SCRIPTS = ("units.js", "chart.js", "lanes.js", "points.js", "grid.js", "page.js")


@collector_paused()
def page_html(page: Page) -> str:
    top = list(filter(None, page.charts))
    chapters = {title: kept for title, own in page.chapters.items() if (kept := _not_empty(own))}
    charts = top + [each for own in chapters.values() for each in own if isinstance(each, Chart)]
    script = "\n".join(map(_asset, _SCRIPTS))
    return _template("page.html.jinja").render(
        document=page.document,
        top=top,
        chapters=chapters,
        data=Markup(packed(charts)),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def document_fragment(document: Document, page: Page | None = None) -> str:
    """For `_repr_html_`, with styles that reach nothing else. The page lies folded below it, in a frame."""
    frame = escape(page_html(page)) if page and (page.chapters or any(page.charts)) else None
    return _template("fragment.html.jinja").render(document=document, frame=frame)


def _not_empty(blocks: list[Block | None]) -> list[Block]:
    found: list[Block] = []
    for block in filter(None, blocks):
        if isinstance(block, Table | Listing):
            found += tidied([block])
        elif not isinstance(block, Facts) or block.rows:
            found.append(block)
    return found


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["version"] = VERSION
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template(name)
