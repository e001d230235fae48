"""Self-contained HTML: whole pages, and fragments for notebooks.

Text from a trace cannot become markup: Jinja escapes every value, and the script writes only text nodes.
"""

import base64
import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from etreplay.core.collector import collector_paused
from etreplay.core.text import printable
from etreplay.core.version import VERSION
from etreplay.report.document import Document, Table, clipped
from etreplay.report.html.flame import flame_graph
from etreplay.report.replay.breakdown import bound_shares
from etreplay.report.replay.summary import (
    ANY_TRACE,
    brief_document,
    chapters,
    full_document,
    summary_document,
)
from etreplay.results.file import to_json
from etreplay.results.model import Result, is_operator_benchmark
from etreplay.timeline.bounds import step_parts
from etreplay.timeline.layout import critical_path, lanes, slowest_rank

_SCRIPTS = ("common.js", "plot.js", "timeline.js", "charts.js", "op_table.js", "navigation.js")
_CHARTED_RANKS = 16
_TEXT_LIMIT = 300


@collector_paused()
def result_page(result: Result) -> str:
    if is_operator_benchmark(result):  # It has no step to draw.
        return document_page(full_document(result))
    parts = step_parts(result)
    script = "\n".join(_asset(name) for name in _SCRIPTS)
    # No "<" is left in the data, so nothing in it can end its element or open a comment.
    data = to_json(_chart_data(result), indent=False).decode().replace("<", "\\u003c")
    return render(
        "result.html.jinja",
        document=summary_document(result, parts),
        bounds=bound_shares(parts) if parts else {},
        chapters=chapters(result, parts, ANY_TRACE),
        flame=flame_graph(result),
        settings={**result.environment, **result.settings, "digest": result.trace.digest},
        data=Markup(data),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def document_page(document: Document) -> str:
    return render("document.html.jinja", document=document)


def result_fragment(result: Result) -> str:
    """The brief report, with the other tables folded away."""
    document = brief_document(result, trace=None)
    if is_operator_benchmark(result):
        return document_fragment(document)
    shown = {"Next", *(section.title for section in document.sections if isinstance(section, Table))}
    more = full_document(result)
    more.sections = [section for section in more.sections if section.title not in shown]
    return render("fragment.html.jinja", document=document, flame=flame_graph(result), more=more)


def document_fragment(document: Document) -> str:
    """For `_repr_html_`: no script, and styles that reach nothing else in the notebook."""
    return render("fragment.html.jinja", document=document, flame=None, more=None)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["version"] = VERSION
    environment.tests["table"] = lambda section: isinstance(section, Table)
    return environment


def _chart_data(result: Result) -> dict[str, Any]:
    """What the page's script draws, in columns and with each string stored once to keep pages small."""
    ops = result.ops
    strings: dict[str, int] = {}

    def indices(texts: Iterable[str]) -> list[int]:
        return [strings.setdefault(text, len(strings)) for text in texts]

    text_columns = {
        name: indices(getattr(op, name) for op in ops)
        for name in ("name", "shapes", "phase", "status", "kind", "clock")
    }
    text_columns["scope"] = indices(" / ".join(op.scope) for op in ops)
    text_columns |= {name: indices(getattr(op, name) or "" for op in ops) for name in ("module", "source")}
    return {
        "strings": [printable(clipped(text, _TEXT_LIMIT)) for text in strings],
        "text": text_columns,
        "numbers": {
            "rank": [op.rank for op in ops],
            "node": [op.node for op in ops],
            "replay": [_rounded(op.replay_us) for op in ops],
            "original": [_rounded(op.original_us) for op in ops],
            "live": [op.live_bytes for op in ops],
        },
        "ranks": _charted_ranks(result),
    }


def _charted_ranks(result: Result) -> list[dict[str, Any]]:
    """The timeline and critical path of each rank. The slowest is first, so the page opens with it."""
    ranks = list(dict.fromkeys([slowest_rank(result), *(op.rank for op in result.ops)]))[:_CHARTED_RANKS]
    row_of = {id(op): row for row, op in enumerate(result.ops)}
    charted = []
    for rank in ranks:
        drawn = []
        for (side, lane), spans in lanes(result, rank).items():
            bars = [(row_of[id(span.op)], round(span.start_us, 2), round(span.end_us, 2)) for span in spans]
            drawn.append({"side": side, "lane": lane, "bars": bars})
        path = critical_path(result, rank) if any(op.after for op in result.ops) else None
        critical = [row_of[id(op)] for op in path.ops] if path else []
        charted.append({"rank": rank, "lanes": drawn, "critical": critical})
    return charted


def _rounded(time_us: float | None) -> float | None:
    return None if time_us is None else round(time_us, 2)
