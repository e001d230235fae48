"""The observer's file as it wrote it, read node by node.

A trace can be larger than the memory that the recorded program has left, and one quote in a label makes the
whole file invalid JSON, so only the few nodes that matter are ever parsed.
"""

import json
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_NODE = re.compile(
    rb'\n *\{\n *"id": (\d+), "name": "(.*?)", "ctrl_deps": (\d+),\n *"inputs": ([^\n]*),\n'
    rb'.*?"rf_id", "type": "uint64", "value": (\d+).*?"tid", "type": "uint64", "value": (\d+)',
    re.DOTALL,
)


class RawNode(NamedTuple):
    id: int
    name: str
    parent: int
    record_id: int
    thread: int
    start: int  # This and the spans are places in the file.
    parent_span: tuple[int, int]
    inputs_span: tuple[int, int]


class RawTrace:
    def __init__(self, text: mmap.mmap) -> None:
        self._text = text
        self._in_file_order = [_node(found) for found in _NODE.finditer(text)]
        self._inputs: dict[int, tuple[list[Any], list[str]]] = {}
        self.nodes = {node.id: node for node in sorted(self._in_file_order)}  # In start order.
        self._step = next(
            (node for node in self.nodes.values() if node.name.startswith("ProfilerStep#")), None
        )
        if self._step and self._step.parent not in self.nodes:  # It stands on the recorder's spare entries.
            threads = (node for node in self.nodes.values() if node.name.endswith("|thread]"))
            top = next((node.id for node in threads if node.thread == self._step.thread), self._step.parent)
            self.nodes[self._step.id] = self._step._replace(parent=top)
        self.is_finished = bool(self.nodes) and b'"finish_ts"' in text[-100:]

    def mentions(self, node: RawNode, word: bytes) -> bool:
        return self._text.find(word, *node.inputs_span) >= 0

    def inputs(self, node: RawNode) -> tuple[list[Any], list[str]]:
        """Values and types; empty if the observer garbled them."""
        if node.id not in self._inputs:
            try:
                inputs = json.loads(self._text[slice(*node.inputs_span)])
                self._inputs[node.id] = inputs["values"], inputs["types"]
            except ValueError:
                self._inputs[node.id] = [], []
        return self._inputs[node.id]

    def ancestors(self, node: RawNode) -> Iterator[RawNode]:
        while node.parent < node.id and node.parent in self.nodes:
            node = self.nodes[node.parent]
            yield node

    def write(self, path: Path, without: list[RawNode]) -> None:
        """Copy the file but for the given nodes, giving every node a parent that is there."""
        dropped = {node.id for node in without}
        ends = [node.start for node in self._in_file_order[1:]] + [len(self._text)]
        with path.open("wb") as file:
            file.write(self._text[: self._in_file_order[0].start])
            for node, end in zip(self._in_file_order, ends, strict=True):
                if node.id not in dropped:
                    before, after = node.parent_span
                    parent = self._surviving_parent(self.nodes[node.id], dropped)
                    file.write(b"%b%d%b" % (self._text[node.start : before], parent, self._text[after:end]))

    def _surviving_parent(self, node: RawNode, dropped: set[int]) -> int:
        parent, step = node.parent, self._step
        for _ in dropped:
            if parent not in dropped:
                break
            parent = self.nodes[parent].parent
        # A label that was still open when the step ended, or an op that raised, never got its node.
        if parent and parent not in self.nodes and step and step.thread == node.thread and step.id < node.id:
            return step.id
        return parent


def _node(found: re.Match[bytes]) -> RawNode:
    name = found[2].decode(errors="replace")
    numbers = int(found[3]), int(found[5]), int(found[6])
    return RawNode(int(found[1]), name, *numbers, found.start(), found.span(3), found.span(4))
