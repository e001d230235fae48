"""Self-contained HTML: whole pages, and fragments for notebooks.

Text from a trace cannot become markup: Jinja escapes every value, and the script writes only text nodes.
"""

import base64
import hashlib
import zlib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from etreplay.analysis.breakdown.lanes import lanes
from etreplay.analysis.breakdown.modules import Branch, Measure, measures, module_tree
from etreplay.analysis.breakdown.parts import slowest_rank, step_parts
from etreplay.core.collector import collector_paused
from etreplay.core.text import printable
from etreplay.core.version import VERSION
from etreplay.report import units
from etreplay.report.document import Document, Table, clipped
from etreplay.report.replay.breakdown import bound_shares
from etreplay.report.replay.modules import describe_class
from etreplay.report.replay.summary import (
    ANY_TRACE,
    brief_document,
    chapters,
    full_document,
    summary_document,
)
from etreplay.results.file import to_json
from etreplay.results.model import Result, is_operator_benchmark

_SCRIPTS = ("common.js", "plot.js", "timeline.js", "charts.js", "op_table.js", "navigation.js")
_CHARTED_RANKS = 16
_TEXT_LIMIT = 300
_TITLES = {
    "replay_us": "Replay's op time",
    "original_us": "Original's op time",
    "peak_bytes": "Memory at the peak",
}
_LEAST_SHARE = 0.0002  # Of the step. Narrower frames would only make the page large.
_NAME_LIMIT = 200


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
        critical = [row for row, op in enumerate(result.ops) if op.critical and op.rank == rank]
        charted.append({"rank": rank, "lanes": drawn, "critical": critical})
    return charted


def _rounded(time_us: float | None) -> float | None:
    return None if time_us is None else round(time_us, 2)


class Frame(NamedTuple):
    name: str
    module_class: str
    figures: list[tuple[Measure, str]]
    tooltip: str
    style: str  # Its colour, and its share of its parent by each measure.
    children: "list[Frame]"


class Flame(NamedTuple):
    measures: list[tuple[Measure, str]]
    root: Frame


def flame_graph(result: Result) -> Flame | None:
    tree = module_tree(result)
    if tree is None or not (known := measures(tree)):
        return None

    tree.name = "all ops"  # Their times come from a pass of their own, and are not the step's.

    def frame(branch: Branch, parent: Branch) -> Frame:
        own = branch.totals
        figures = [
            (each, (units.size if each == "peak_bytes" else units.duration)(own[each])) for each in known
        ]
        facts = [
            f"{_TITLES[each]} {text} ({units.percent(own[each] / tree.totals[each])})"
            for each, text in figures
        ]
        if own["backward_us"]:
            facts.insert(1, f"{units.percent(own['backward_us'] / own['replay_us'])} of it backward")
        texts = branch.path or branch.name, describe_class(branch), branch.source
        tooltip = "; ".join([", ".join(clipped(text, _NAME_LIMIT) for text in texts if text), *facts])
        style = [f"--{each}: {own[each] / (parent.totals[each] or 1):.3%}" for each in known]
        hue = zlib.crc32(branch.module_class.encode(errors="replace")) % 360
        style += [f"--hue: {hue}", f"--saturation: {55 if branch.path else 0}%"]
        wide = [
            c
            for c in branch.children
            if any(c.totals[each] >= _LEAST_SHARE * tree.totals[each] for each in known)
        ]
        kind = "" if branch.name == describe_class(branch) else describe_class(branch)
        name, kind = (clipped(text, _NAME_LIMIT) for text in (branch.name, kind))
        return Frame(name, kind, figures, tooltip, "; ".join(style), [frame(child, branch) for child in wide])

    return Flame([(each, _TITLES[each]) for each in known], frame(tree, tree))
