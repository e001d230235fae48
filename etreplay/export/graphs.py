"""The DAG as GraphML and as Graphviz's dot."""

import io

import networkx

from etreplay.core.hazards import READ_AFTER_WRITE
from etreplay.core.text import excerpt, printable
from etreplay.export.timings import Times
from etreplay.graph.model import Graph
from etreplay.results.model import OpRow

_COLOURS = {"data": "#ececec", "forward": "#dbe9f6", "backward": "#fde3cf", "optimizer": "#e0f0da"}
_COMMUNICATION_COLOUR = "#e6dcf2"
_WIDEST_PEN = 4.0


class Dag:
    """The graphs of a job's ranks, side by side."""

    def __init__(self, name: str, source: str, several: bool) -> None:
        """With `several` ranks, whose node ids overlap, a node is called RANK:ID."""
        self._dag = networkx.DiGraph(name=printable(name), timings=source)
        self._several = several

    def add(self, graph: Graph, rows: dict[int, OpRow], times: dict[int, Times]) -> None:
        prefix = f"{graph.rank}:" if self._several else ""
        for op in graph.ops:
            row = rows[op.id]
            texts = {"name": op.name, "shapes": op.shapes, "phase": row.phase, "kind": row.kind}
            texts |= {key: text for key, text in (("module", row.module), ("source", row.source)) if text}
            numbers = {"rank": row.rank, "node": op.id, "stream": row.stream, "flops": row.flops}
            numbers["bytes"] = row.bytes
            measured = {"duration_us": times[op.id].cost_us, "original_us": row.original_us}
            self._dag.add_node(
                f"{prefix}{op.id}",
                # XML cannot hold control characters, even escaped.
                **{key: printable(text) for key, text in (texts | {"scope": " / ".join(row.scope)}).items()},
                **{key: number for key, number in numbers.items() if number is not None},
                **{key: float(us) for key, us in measured.items() if us is not None},
            )
            for earlier, hazard in op.after.items():
                self._dag.add_edge(f"{prefix}{earlier.id}", f"{prefix}{op.id}", hazard=hazard)

    def graphml(self) -> bytes:
        output = io.BytesIO()
        networkx.write_graphml_xml(self._dag, output, named_key_ids=True)
        return output.getvalue()

    def dot(self) -> str:
        dag = self._dag
        longest_us = max((us for _, us in dag.nodes(data="duration_us", default=0.0)), default=0.0)
        by_rank: dict[int, list[str]] = {}
        for key, node in dag.nodes(data=True):
            by_rank.setdefault(node["rank"], []).append(f"  {_quoted(key)} [{_look(node, longest_us)}];")
        lines = [
            f"digraph {_quoted(excerpt(dag.name))} {{",
            # Without limits on its passes, dot takes minutes over a few thousand nodes.
            "  graph [nslimit=1, nslimit1=1, mclimit=0.1, splines=line, outputorder=edgesfirst];",
            '  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=10];',
        ]
        for rank, nodes in by_rank.items():
            opening = f'  subgraph cluster_{rank} {{ label="rank {rank}";'
            lines += [opening, *nodes, "  }"] if self._several else nodes
        for tail, head, hazard in dag.edges(data="hazard"):
            style = "" if hazard == READ_AFTER_WRITE else f" [style=dashed, tooltip={_quoted(hazard)}]"
            lines.append(f"  {_quoted(tail)} -> {_quoted(head)}{style};")
        return "\n".join([*lines, "}", ""])


def _look(node: dict, longest_us: float) -> str:
    lines = [
        f"{excerpt(node['name'])} #{node['node']}",
        *(excerpt(node.get(key, "")) for key in ("module", "shapes")),
    ]
    colour = _COLOURS[node["phase"]] if node["kind"] == "compute" else _COMMUNICATION_COLOUR
    pen = 1.0
    if "duration_us" in node:
        lines.append(f"{node['duration_us']:,.1f} us")
        pen += (_WIDEST_PEN - 1) * node["duration_us"] / (longest_us or 1.0)
    return f'label={_quoted(*filter(None, lines))}, fillcolor="{colour}", penwidth={pen:.1f}'


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
