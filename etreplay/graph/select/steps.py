"""Finding a trace's steps, the phases within one, and the part that --subgraph selects."""

from bisect import bisect_left
from collections.abc import Callable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import groupby, pairwise
from typing import NamedTuple

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.recorded import Module, with_ancestors
from etreplay.core.text import excerpt
from etreplay.graph.model import Op
from etreplay.operators import traits
from etreplay.trace.loop import default_steps
from etreplay.trace.model import OPTIMIZER_LABEL, SCOPE_USER, Node, Trace, is_marker
from etreplay.trace.nesting import end_of, end_of_step
from etreplay.trace.steps import cuts_at_updates, step_number

_LISTED = 12

_Match = Callable[[str, str], bool]


class Span(NamedTuple):
    """A range of node ids. Ids count up across threads, so it holds the backward thread's ops too."""

    start: float
    end: float
    label: Node | None = None
    members: tuple[Node, ...] = ()  # Its outermost ops, if no label bounds it.


EVERYTHING = Span(float("-inf"), float("inf"))


def find_steps(trace: Trace, labels: list[Node], ops: list[Node]) -> dict[int, Span]:
    """The steps that hold any of `ops`, by number."""
    starts = [node.id for node in ops]
    steps: dict[int, Span] = {}
    for label in labels:
        if (number := step_number(label)) is not None:
            span = Span(label.id, end_of_step(label, trace), label)
            if _count(starts, span):
                steps.setdefault(number, span)
    return steps or _steps_from_optimizer(trace, labels, ops)


def _steps_from_optimizer(trace: Trace, labels: list[Node], ops: list[Node]) -> dict[int, Span]:
    updates = [(label.id, end_of(label, trace)) for label in labels if label.name.startswith(OPTIMIZER_LABEL)]
    cuts = cuts_at_updates(updates, [(node.id, node.name) for node in ops]) if updates else []
    return {number: Span(*cut) for number, cut in enumerate(cuts)}


def guessed_steps(steps: dict[int, Span], step: int | None, ops: list[Node]) -> list[Notice]:
    """A warning if the steps were cut at the optimizer's calls, and are not all alike."""
    if step is None or steps[step].label is not None:
        return []
    chosen = _names(_ops_in(steps[step], ops))
    if _names(ops) == chosen * len(steps):
        return []
    message = (
        "The trace marks no steps, so it was cut after each optimizer update. The parts differ, and only "
        f"part {step} is replayed: {len(chosen):,} of {len(ops):,} calls. If all of them make one step, "
        "as in a GAN, pass --step all."
    )
    return [Notice("guessed_steps", message)]


def _ops_in(span: Span, ops: list[Node]) -> list[Node]:
    return [node for node in ops if span.start <= node.id < span.end]


def _names(nodes: list[Node]) -> list[str]:
    return [node.name for node in nodes]


def choose_steps(trace: Trace, steps: dict[int, Span], ops: list[Node], asked: int | str | None) -> list[int]:
    """The numbers of the steps to replay. There are none for the whole trace as one step."""
    if asked is None or (asked == "all" and trace.recording and trace.recording.variation):
        starts = [node.id for node in ops]
        return default_steps(trace, {number: _count(starts, span) for number, span in steps.items()})
    if asked == "all":
        return []
    if not isinstance(asked, int) or asked not in steps:
        found = f"Its steps are {', '.join(map(str, steps))}" if steps else "It marks no steps; omit --step"
        raise InputError(f"{trace.path}: there is no step {asked} with ops in it. {found}.")
    return [asked]


def _count(starts: list[int], span: Span) -> int:
    return bisect_left(starts, span.end) - bisect_left(starts, span.start)


def correct_phases(trace: Trace, ops: list[Op], labels: list[Node]) -> None:
    """Set the phases that no label marks: around an optimizer's step, and inside it. `ops` is in order."""
    ids = [op.id for op in ops]
    for before, op in pairwise(ops):
        # DDP cuts each reduced bucket into its gradients, outside all of autograd's labels.
        if op.name == traits.AS_STRIDED and (before.context.phase, op.context.phase) == (
            "backward",
            "forward",
        ):
            op.context = op.context._replace(phase="backward")
    for label in (label for label in labels if label.name.startswith(OPTIMIZER_LABEL)):
        start, end = bisect_left(ids, label.id), bisect_left(ids, end_of(label, trace))
        backward = [at for at in range(start, end) if ops[at].context.phase == "backward"]
        if backward:
            _mark_closure(ops[start : backward[-1]], backward[0] - start)
        else:
            _mark_clipping(ops[:start])


def _mark_closure(ops: list[Op], first_backward: int) -> None:
    """L-BFGS calls its closure many times, and does its own work between those without autograd."""
    for position, op in enumerate(ops):
        if op.context.phase == "optimizer" and (position < first_backward or _under_autograd(op.node)):
            op.context = op.context._replace(phase="forward")


def _under_autograd(node: Node) -> bool:
    while node.parent and (node.parent.schema or (node.parent.parent and node.parent.parent.schema)):
        node = node.parent
    return node.sequence >= 0


def _mark_clipping(before: list[Op]) -> None:
    """What lies between backward and the optimizer's step clips, unscales or checks the gradients."""
    start = len(before)
    while start and before[start - 1].context.phase == "forward":
        start -= 1
    for op in before[start:] if start and before[start - 1].context.phase == "backward" else ():
        op.context = op.context._replace(phase="optimizer")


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
