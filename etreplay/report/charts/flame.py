"""The modules as a flame graph."""

import zlib
from collections import defaultdict
from typing import NamedTuple

from etreplay.analysis.breakdown.modules import Branch, Measure, measures, module_tree
from etreplay.report import units
from etreplay.report.document import TEXT_LIMIT, clipped
from etreplay.results.model import Result

_TITLES = {
    "replay_us": "Replay's op time",
    "original_us": "Original's op time",
    "peak_bytes": "Memory at the peak",
}
_LEAST_SHARE = 0.0002  # Of the step. Narrower frames would only make the page large.
_NAMED_CLASSES = 12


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
    legend: list[tuple[str, int]]  # The costliest classes, each with its hue.


def flame_graph(result: Result) -> Flame | None:
    tree = module_tree(result)
    if tree is None or not (known := measures(tree)):
        return None

    tree.name = "all ops"  # Their times come from a pass of their own, and are not the step's.

    classes: dict[str, float] = defaultdict(float)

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
        texts = branch.path or branch.name, branch.class_text, branch.source
        tooltip = "; ".join([", ".join(clipped(text, TEXT_LIMIT) for text in texts if text), *facts])
        style = [f"--{each}: {own[each] / (parent.totals[each] or 1):.3%}" for each in known]
        classes[branch.module_class] += own[known[0]] * bool(branch.path)
        style += [f"--hue: {_hue(branch.module_class)}", f"--saturation: {55 if branch.path else 0}%"]
        wide = [
            c
            for c in branch.children
            if any(c.totals[each] >= _LEAST_SHARE * tree.totals[each] for each in known)
        ]
        kind = "" if branch.name == branch.class_text else branch.class_text
        name, kind = (clipped(text, TEXT_LIMIT) for text in (branch.name, kind))
        return Frame(name, kind, figures, tooltip, "; ".join(style), [frame(child, branch) for child in wide])

    root, largest = frame(tree, tree), sorted(filter(classes.get, classes), key=lambda name: -classes[name])
    legend = [(clipped(name, TEXT_LIMIT), _hue(name)) for name in largest[:_NAMED_CLASSES]]
    return Flame([(each, _TITLES[each]) for each in known], root, legend)


def _hue(module_class: str) -> int:
    return zlib.crc32(module_class.encode(errors="replace")) % 360
