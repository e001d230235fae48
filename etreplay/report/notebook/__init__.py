"""Views for Jupyter: DataFrames in `tables`, figures in `plots`, and here the summary of a graph.

pandas and matplotlib are an optional extra, so they are imported only when a view needs them.
"""

import importlib
from collections import Counter
from typing import TYPE_CHECKING, Any

from etreplay.core.errors import InputError
from etreplay.report.document import Document, Table, part_note
from etreplay.report.html import document_fragment
from etreplay.report.units import counted, duration

if TYPE_CHECKING:
    import networkx as nx

_ROWS = 8


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this view needs {module}. Install it with etreplay's `notebook` extra.") from error


def graph_html(graph: "nx.DiGraph") -> str:
    ops = [attributes for _, attributes in graph.nodes(data=True)]
    names = Counter(str(op.get("name")) for op in ops)
    times: dict[str, float] = {}
    for op in ops:
        if op.get("original_us") is not None:
            times[str(op.get("name"))] = times.get(str(op.get("name")), 0.0) + op["original_us"]
    ranked = sorted(names, key=lambda name: (-times.get(name, 0.0), -names[name]))[:_ROWS]
    rows = [[name, f"{names[name]:,}", duration(times.get(name))] for name in ranked]
    table = Table("Operators", ["Operator", "Calls", "Original"], rows, 1, part_note(_ROWS, len(names)))
    facts = [
        ("Phases", _tally(Counter(op.get("phase") for op in ops))),
        ("Edges", _tally(Counter(hazard for _, _, hazard in graph.edges(data="hazard")))),
    ]
    headline = f"A graph of {counted(len(ops), 'op')} and {counted(graph.number_of_edges(), 'edge')}"
    return document_fragment(Document(headline, "", facts=facts, sections=[table]))


def _tally(counts: Counter[object]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common() if name)
