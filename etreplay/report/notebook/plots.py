"""matplotlib plots of results and graphs. Each returns its axes."""

import re
from itertools import islice
from statistics import mean, median
from typing import TYPE_CHECKING, Any, get_args

from etreplay.analysis.breakdown.differences import costliest, differences
from etreplay.analysis.breakdown.lanes import Side, lanes
from etreplay.analysis.breakdown.parts import leading_rank
from etreplay.analysis.stats import median_of_known
from etreplay.core.errors import InputError
from etreplay.core.text import printable
from etreplay.report.document import clipped
from etreplay.report.notebook import require
from etreplay.report.units import duration, size
from etreplay.results.model import OpRow, Result

if TYPE_CHECKING:
    import networkx as nx

_LINE_STYLES = ("-", "--", ":", "-.")
_COLOURS = {
    "data": "#8a8f98",
    "forward": "#3b82d6",
    "backward": "#e8873a",
    "optimizer": "#36a77c",
    "collective": "#a565c9",
}
_GREY = "#68717d"
_BLUE, _ORANGE = _COLOURS["forward"], _COLOURS["backward"]
_BARS = 10


def plot_result(result: Result, kind: str = "timeline", *, rank: int | None = None, ax: Any = None) -> Any:
    """One of: timeline, scatter, differences, costliest, memory, collectives, steps.

    `rank` chooses whose timeline or memory is shown; by default the late rank's, if there is one.
    """
    rank = leading_rank(result) if rank is None else rank
    plots = {
        "timeline": lambda: _timeline(result, rank, ax),
        "scatter": lambda: _scatter(result, ax),
        "differences": lambda: _differences(result, ax),
        "costliest": lambda: _costliest(result, ax),
        "memory": lambda: _memory(result, rank, ax),
        "collectives": lambda: _collectives(result, ax),
        "steps": lambda: _steps(result, ax),
    }
    if kind not in plots:
        raise InputError(f"a result has no plot {kind!r}. Choose from {', '.join(plots)}.")
    return plots[kind]()


def _steps(result: Result, ax: Any) -> Any:
    """Every timed step, with a row for each process and the median marked."""
    mode, whole = _plot_text(result.settings.get("mode", "")), result.whole_step
    series = {mode: result.step.samples_ms}
    if whole:
        series = {f"{mode}, step": whole.samples_ms, f"{mode}, ops alone": result.step.samples_ms}
    rows = [
        (f"{label}, process {number}" if len(repeats) > 1 else label, samples)
        for label, repeats in series.items()
        for number, samples in enumerate(repeats, 1)
        if samples
    ]
    _require_data(rows, result, "timed steps")
    ax = _new_axes(ax, 8, 1.3 + 0.4 * len(rows), "Step time")
    for row, (_, samples) in enumerate(rows):
        ax.scatter(samples, [row] * len(samples), color=_BLUE, alpha=0.45, linewidths=0)
        ax.vlines(median(samples), row - 0.3, row + 0.3, color="black")
    if original_ms := result.original.step_ms:
        ax.axvline(original_ms, color=_ORANGE, linestyle="--", label="original")
        _legend_above(ax)
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    ax.set(xlabel="ms", xlim=(0, ax.get_xlim()[1] * 1.05), ylim=(len(rows) - 0.5, -0.5))
    return ax


def _timeline(result: Result, rank: int, ax: Any) -> Any:
    rows = {
        f"{side}, {lane}": spans
        for side in get_args(Side)
        for lane, spans in lanes(result, rank, side).items()
    }
    _require_data(rows, result, f"timed ops on rank {rank}")
    ax = _new_axes(ax, 10, 1.5 + 0.45 * len(rows), "Timeline" + _of_rank(result, rank))
    for row, spans in enumerate(rows.values()):
        bars = [(span.start_us / 1e3, (span.end_us - span.start_us) / 1e3) for span in spans]
        colours = [_colour(span.op) for span in spans]
        ax.broken_barh(bars, (row - 0.35, 0.7), facecolors=colours, linewidth=0)
    ax.set_yticks(range(len(rows)), list(rows))
    ax.set(xlabel="ms", xlim=(0, None), ylim=(len(rows) - 0.5, -1.2))
    _add_legend(ax, {_colour_key(span.op.kind, span.op.phase) for spans in rows.values() for span in spans})
    return ax


def _scatter(result: Result, ax: Any) -> Any:
    ops = [op for op in result.ops if op.replay_us and op.original_us]
    _require_data(ops, result, "ops timed in both the replay and the original")
    original, replay = [op.original_us or 0.0 for op in ops], [op.replay_us or 0.0 for op in ops]
    limits = (min(*original, *replay) / 1.5, max(*original, *replay) * 3)
    ax = _new_axes(ax, 5.5, 5, "Each op, replay against original")
    ax.plot(limits, limits, color=_GREY, linewidth=0.8)
    ax.scatter(original, replay, s=16, c=[_colour(op) for op in ops], alpha=0.6, linewidths=0)
    ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits, xlabel="original, µs", ylabel="replay, µs")
    _add_legend(ax, {_colour_key(op.kind, op.phase) for op in ops})
    return ax


def _differences(result: Result, ax: Any) -> Any:
    groups = differences(result, "operator")[:_BARS]
    _require_data(groups, result, "ops timed in both the replay and the original")
    ax = _bar_axes(ax, "Largest differences", [_plot_text(group.name) for group in groups])
    deltas_ms = [group.delta_us / 1e3 for group in groups]
    ax.barh(range(len(groups)), deltas_ms, color=[_ORANGE if delta > 0 else _BLUE for delta in deltas_ms])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("replay minus original, ms")
    return ax


def _costliest(result: Result, ax: Any) -> Any:
    groups = costliest(result)[:_BARS]
    _require_data(groups, result, "timed ops")
    ax = _bar_axes(ax, "Costliest operators", [_plot_text(group.name) for group in groups])
    replay, original = [group.replay_us for group in groups], [group.original_us for group in groups]
    return _paired_bars(ax, {"replay": replay, "original": original})


def _collectives(result: Result, ax: Any) -> Any:
    groups: dict[str, list[Any]] = {}
    for row in sorted(result.collectives, key=lambda row: -row.bytes):
        groups.setdefault(f"{_plot_text(row.kind)}, {size(row.bytes)}", []).append(row)
    shown = list(groups.items())[:_BARS]
    series = {
        label: [median_of_known(getattr(row, name) for row in rows) for _, rows in shown]
        for label, name in (("replay", "replay_us"), ("original", "original_us"), ("exposed", "exposed_us"))
    }
    _require_data(any(any(times) for times in series.values()), result, "timed collectives")
    return _paired_bars(_bar_axes(ax, "Collectives, median latency", [label for label, _ in shown]), series)


def _memory(result: Result, rank: int, ax: Any) -> Any:
    ops = [op for op in result.ops if op.rank == rank and op.live_bytes is not None]
    _require_data(ops, result, f"memory figures for rank {rank}")
    ax = _new_axes(ax, 8, 3.2, "Tensor memory over the step" + _of_rank(result, rank))
    live_mib = [(op.live_bytes or 0) / 2**20 for op in ops]
    for phase in dict.fromkeys(op.phase for op in ops):
        heights = [mib if op.phase == phase else 0 for op, mib in zip(ops, live_mib, strict=True)]
        ax.stairs(heights, fill=True, color=_COLOURS.get(phase, _GREY), linewidth=0)
    ax.set(xlabel="op", ylabel="MiB", xlim=(0, len(ops)), ylim=(0, max(live_mib) * 1.2 or 1))
    _add_legend(ax, {op.phase for op in ops})
    return ax


def _paired_bars(ax: Any, series: dict[str, list[float | None]]) -> Any:
    known = {label: times for label, times in series.items() if any(times)}
    colours = {"replay": _BLUE, "original": _ORANGE, "exposed": _COLOURS["collective"]}
    for index, (label, times_us) in enumerate(known.items()):
        height = 0.8 / len(known)
        places = [row - 0.4 + height * (index + 0.5) for row in range(len(times_us))]
        ax.barh(places, [(us or 0) / 1e3 for us in times_us], height, label=label, color=colours[label])
    ax.set_xlabel("ms")
    _legend_above(ax)
    return ax


def _bar_axes(ax: Any, title: str, labels: list[str]) -> Any:
    ax = _new_axes(ax, 8, 1.5 + 0.32 * len(labels), title)
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.grid(axis="x", color="#e4e7eb")
    return ax


def _legend_above(ax: Any) -> None:
    ax.legend(
        frameon=False, fontsize="small", ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0
    )


def _colour(op: OpRow) -> str:
    return _COLOURS.get(_colour_key(op.kind, op.phase), _GREY)


def _of_rank(result: Result, rank: int) -> str:
    return f", rank {rank}" if result.trace.world_size > 1 else ""


def _require_data(found: object, result: Result, what: str) -> None:
    if not found:
        raise InputError(f"nothing to plot: the result of {result.trace.name} has no {what}.")


def draw_graph(graph: "nx.DiGraph", around: int | None = None, count: int = 16, *, ax: Any = None) -> Any:
    """Draw the `count` ops nearest to the node `around`, by default the original's costliest op."""
    part = _without_implied_edges(graph.subgraph(_neighbourhood(graph, around, count)))
    places = _layered(part)
    columns = 2 * max(abs(x) for x, _ in places.values()) + 1
    rows = 1 - min(y for _, y in places.values())
    ax = _new_axes(ax, max(2.5 * columns, 6), 0.82 * rows + 0.5)
    boxes = {node: _draw_op(ax, node, part.nodes[node], place) for node, place in places.items()}
    hazards = [str(hazard or "") for _, _, hazard in part.edges(data="hazard")]
    commonest_first = sorted(set(hazards), key=lambda hazard: (-hazards.count(hazard), hazard))
    styles = {hazard: _LINE_STYLES[index % 4] for index, hazard in enumerate(commonest_first)}
    for (source, target), hazard in zip(part.edges, hazards, strict=True):
        # An edge that passes other layers bends, so that it does not hide behind their boxes.
        bend = 0.0 if places[source][1] - places[target][1] == 1 else 0.2
        arrow = {"arrowstyle": "-|>", "color": _GREY, "linestyle": styles[hazard]}
        arrow |= {"connectionstyle": f"arc3,rad={bend}"}
        ends = {"xycoords": boxes[target], "textcoords": boxes[source]}
        ax.annotate("", (0.5, 1.08), (0.5, -0.08), arrowprops=arrow, zorder=2, **ends)
    for hazard, style in styles.items():
        ax.plot([], [], style, color=_GREY, label=_plot_text(hazard or "dependency"))
    if styles:
        ax.legend(frameon=False, fontsize="small", ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    margin = max(columns, 2.4) / 2
    ax.set(xlim=(-margin, margin), ylim=(0.5 - rows, 0.5))
    ax.set_axis_off()
    return ax


def _neighbourhood(graph: "nx.DiGraph", around: int | None, count: int) -> list[int]:
    import networkx as nx

    if not graph or count < 1:
        raise InputError("nothing to draw: the graph is empty or count is below 1.")
    if around is None:
        around = max(graph, key=lambda node: (graph.nodes[node].get("original_us") or 0, graph.degree[node]))
    if around not in graph:
        raise InputError(
            f"the graph has no op with node id {around}; they run from {min(graph)} to {max(graph)}."
        )
    edges = nx.bfs_edges(graph.to_undirected(as_view=True), around)
    return [around, *(node for _, node in islice(edges, count - 1))]


def _without_implied_edges(part: "nx.DiGraph") -> "nx.DiGraph":
    """The transitive reduction. Edges that a longer path implies would hide the ones that matter."""
    import networkx as nx

    reduced = part.copy()
    reduced.remove_edges_from(part.edges - nx.transitive_reduction(part).edges)
    return reduced


def _layered(part: "nx.DiGraph") -> dict[int, tuple[float, float]]:
    """The (x, y) of each op: a row for each depth, with each op below the ops that it depends on."""
    import networkx as nx

    depth = {node: level for level, nodes in enumerate(nx.topological_generations(part)) for node in nodes}
    for node in part:  # A weight's transpose belongs just above its use, not in the first row.
        if not part.pred[node] and part.succ[node]:
            depth[node] = min(depth[user] for user in part.succ[node]) - 1
    places: dict[int, tuple[float, float]] = {}
    for level in range(max(depth.values()) + 1):
        layer = [node for node in part if depth[node] == level]
        layer.sort(key=lambda node: (mean([places[before][0] for before in part.pred[node]] or [99]), node))
        places |= {node: (index - (len(layer) - 1) / 2, -level) for index, node in enumerate(layer)}
    return places


def _draw_op(ax: Any, node: int, op: dict[str, Any], place: tuple[float, float]) -> Any:
    colour = _COLOURS.get(_colour_key(op.get("kind"), op.get("phase")), _GREY)
    time = "" if op.get("original_us") is None else f", {duration(op['original_us'])}"
    shapes = re.sub(r"\w+\[", "[", str(op.get("shapes", "")))  # There is no room for dtypes.
    lines = [_plot_text(op.get("name", ""), 36), _plot_text(shapes, 36), f"node {node}{time}"]
    box = {"boxstyle": "round,pad=0.35", "facecolor": "white", "edgecolor": colour, "linewidth": 1.5}
    text = "\n".join(line for line in lines if line)
    return ax.text(*place, text, ha="center", va="center", fontsize=7.5, bbox=box, zorder=3)


def _new_axes(ax: Any, width: float, height: float, title: str = "") -> Any:
    """`ax` if the caller gave one, else the axes of a new figure of this size in inches."""
    if ax is None:
        _, ax = require("matplotlib.pyplot").subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if title:
        ax.set_title(title, loc="left", fontweight="bold", fontsize="medium")
    return ax


def _plot_text(text: object, limit: int = 60) -> str:
    """Shorten text and escape its dollar signs, a pair of which matplotlib would parse as a formula."""
    return clipped(printable(text), limit).replace("$", r"\$")


def _colour_key(kind: str | None, phase: str | None) -> str:
    return "collective" if kind in ("collective", "wait") else str(phase)


def _add_legend(ax: Any, keys: set[str]) -> None:
    patch = require("matplotlib.patches").Patch
    handles = [patch(color=colour, label=key) for key, colour in _COLOURS.items() if key in keys]
    if len(handles) > 1:
        style = {"frameon": False, "fontsize": "small", "handlelength": 1, "columnspacing": 1}
        ax.legend(handles=handles, ncols=4, loc="upper center", bbox_to_anchor=(0.5, 1.0), **style)
