"""The parts of a step that --subgraph selects: those under a label, or those of a module."""

from collections.abc import Callable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import groupby

from etreplay.errors import InputError
from etreplay.graph.steps import Span
from etreplay.recorded import Module, with_ancestors
from etreplay.text import excerpt
from etreplay.trace.model import SCOPE_USER, Node, Trace, is_marker
from etreplay.trace.nesting import end_of

_LISTED = 12

_Match = Callable[[str, str], bool]


def subgraph_spans(trace: Trace, labels: list[Node], work: list[Node], pattern: str) -> list[Span]:
    """`labels` and `work` are the step's. The first way of matching that finds anything decides."""
    labels = [label for label in labels if not is_marker(label)]
    innermost = dict.fromkeys(node.site.module for node in work)
    modules = with_ancestors(innermost)

    def labelled(matches: _Match) -> list[Span]:
        return _label_spans(trace, [label for label in labels if matches(label.name, pattern)])

    def in_modules(matches: _Match) -> list[Span]:
        chosen = {module for module in modules if matches(module.path, pattern)}
        inside = {module for module in innermost if module and not chosen.isdisjoint(module.lineage())}
        return _module_spans(trace, work, inside)

    spans = (
        labelled(str.__eq__)
        or in_modules(str.__eq__)
        or labelled(fnmatchcase)
        or in_modules(lambda path, _: fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}"))
        or labelled(str.__contains__)
    )
    if not spans:
        raise InputError(f"{trace.path}: {_no_match(pattern, labels, modules)}.")
    return spans


def _label_spans(trace: Trace, labels: list[Node]) -> list[Span]:
    spans: list[Span] = []
    for label in labels:
        if not (spans and label.id < spans[-1].end):
            spans.append(Span(label.id, end_of(label, trace), label))
    return spans


def _module_spans(trace: Trace, work: list[Node], modules: set[Module]) -> list[Span]:
    runs = (tuple(run) for chosen, run in groupby(work, lambda node: node.site.module in modules) if chosen)
    return [Span(run[0].id, end_of(run[-1], trace), members=run) for run in runs]


def _no_match(pattern: str, labels: list[Node], modules: list[Module]) -> str:
    names = list(dict.fromkeys(label.name for label in labels if label.scope == SCOPE_USER))
    known = f"It has: {_listed(names)}" if names else "Add some with torch.profiler.record_function"
    if not modules:
        return f"no label in this step matches --subgraph {pattern!r}. {known}"
    paths = [module.path for module in sorted(modules, key=lambda module: len(module.lineage()))]
    close = get_close_matches(pattern, paths, _LISTED // 2)
    known = f"The closest modules are: {_listed(close)}" if close else f"Its modules begin: {_listed(paths)}"
    known += f". Its labels are: {_listed(names)}" if names else ""
    return f"no module or label in this step matches --subgraph {pattern!r}. {known}"


def _listed(names: list[str]) -> str:
    return ", ".join(map(excerpt, names[:_LISTED]))
