"""Filling the templates. Jinja escapes every value, and the page's script writes only text nodes."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from etreplay.report.document import Document, Listing, Table
from etreplay.report.html.chart_data import chart_data
from etreplay.report.summary import full_document
from etreplay.report.text import printable
from etreplay.results.collector import collector_paused
from etreplay.results.file import to_json
from etreplay.results.model import Result, is_operator_benchmark
from etreplay.version import VERSION

_SCRIPTS = ("common.js", "charts.js", "op_table.js")


@collector_paused()
def result_page(result: Result) -> str:
    document = full_document(result)
    if is_operator_benchmark(result):  # It has no step to draw.
        return render("document.html.jinja", document=document)
    script = "\n".join(_asset(name) for name in _SCRIPTS)
    # No "<" is left in the data, so nothing in it can end its element or open a comment.
    data = to_json(chart_data(result), indent=False).decode().replace("<", "\\u003c")
    return render(
        "result.html.jinja",
        document=document,
        listings=[section for section in document.sections if isinstance(section, Listing)],
        tables=[section for section in document.sections if isinstance(section, Table)],
        settings={**result.environment, **result.settings, "digest": result.trace.digest},
        data=Markup(data),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def document_fragment(document: Document) -> str:
    """For `_repr_html_`: no script, and styles that reach nothing else in the notebook."""
    return render("fragment.html.jinja", document=document)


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
