"""Drawing a part of the DAG, top to bottom."""

import re
from itertools import islice
from statistics import mean
from typing import TYPE_CHECKING, Any

from etreplay.errors import InputError
from etreplay.report.notebook.extras import COLOURS, GREY, colour_key, new_axes, plot_text
from etreplay.report.units import duration

if TYPE_CHECKING:
    import networkx as nx

_LINE_STYLES = ("-", "--", ":", "-.")


def draw_graph(graph: "nx.DiGraph", around: int | None = None, count: int = 16, *, ax: Any = None) -> Any:
    """Draw the `count` ops nearest to the node `around`, by default the original's costliest op."""
    part = _without_implied_edges(graph.subgraph(_neighbourhood(graph, around, count)))
    places = _layered(part)
    columns = 2 * max(abs(x) for x, _ in places.values()) + 1
    rows = 1 - min(y for _, y in places.values())
    ax = new_axes(ax, max(2.5 * columns, 6), 0.82 * rows + 0.5)
    boxes = {node: _draw_op(ax, node, part.nodes[node], place) for node, place in places.items()}
    hazards = [str(hazard or "") for _, _, hazard in part.edges(data="hazard")]
    commonest_first = sorted(set(hazards), key=lambda hazard: (-hazards.count(hazard), hazard))
    styles = {hazard: _LINE_STYLES[index % 4] for index, hazard in enumerate(commonest_first)}
    for (source, target), hazard in zip(part.edges, hazards, strict=True):
        # An edge that passes other layers bends, so that it does not hide behind their boxes.
        bend = 0.0 if places[source][1] - places[target][1] == 1 else 0.2
        arrow = {"arrowstyle": "-|>", "color": GREY, "linestyle": styles[hazard]}
        arrow |= {"connectionstyle": f"arc3,rad={bend}"}
        ends = {"xycoords": boxes[target], "textcoords": boxes[source]}
        ax.annotate("", (0.5, 1.08), (0.5, -0.08), arrowprops=arrow, zorder=2, **ends)
    for hazard, style in styles.items():
        ax.plot([], [], style, color=GREY, label=plot_text(hazard or "dependency"))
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
    """An edge beside a longer path adds no order, and there are enough of them to hide the rest."""
    import networkx as nx

    reduced = part.copy()
    reduced.remove_edges_from(part.edges - nx.transitive_reduction(part).edges)
    return reduced


def _layered(part: "nx.DiGraph") -> dict[int, tuple[float, float]]:
    """A row for each depth, with each op below the ops that it depends on."""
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
    colour = COLOURS.get(colour_key(op.get("kind"), op.get("phase")), GREY)
    time = "" if op.get("original_us") is None else f", {duration(op['original_us'])}"
    shapes = re.sub(r"\w+\[", "[", str(op.get("shapes", "")))  # There is no room for dtypes.
    lines = [plot_text(op.get("name", ""), 36), plot_text(shapes, 36), f"node {node}{time}"]
    box = {"boxstyle": "round,pad=0.35", "facecolor": "white", "edgecolor": colour, "linewidth": 1.5}
    text = "\n".join(line for line in lines if line)
    return ax.text(*place, text, ha="center", va="center", fontsize=7.5, bbox=box, zorder=3)
