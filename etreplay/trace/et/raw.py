"""The observer's file as this process wrote it, searched and patched in place of being parsed.

A trace can be larger than the memory that is left, and one quote in a label makes it invalid JSON. The
recorder uses this where only torch is installed.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from etreplay.core.files import Patch, Text
from etreplay.core.recorded import TensorRef, leaves, map_leaves
from etreplay.core.variation import StepSize
from etreplay.trace.kineto.raw import OPERATOR, decoded_name, escaped
from etreplay.trace.model import STEP_LABEL, Node
from etreplay.trace.steps import step_number

_NODE = re.compile(
    rb'\n *\{\n *"id": (?P<id>\d+), "name": "(?P<name>.*?)", "ctrl_deps": (?P<parent>\d+),\n'
    rb' *"inputs": (?P<inputs>[^\n]*),\n *"outputs": (?P<outputs>[^\n]*),'
    rb'.*?"rf_id", "type": "uint64", "value": (?P<record>\d+)'
    rb'(?:[^}]*\})+?, ?\{"name": "tid", "type": "uint64", "value": (?P<thread>\d+)',
    re.DOTALL,
)
_REST_OF_NODE = re.compile(
    rb'.*?"op_schema", "type": "string", "value": "(?P<schema>[^\n]*?)"}(?P<more>)'
    rb'(?:,[^\n]*?"tensor_range", "type": "string", "value": "(?P<ranges>(?:\{[^}]*\})?)")?',
    re.DOTALL,
)
_TENSOR = re.compile(rb'\[(\d+),(\d+)(?=,\d+,\d+,\d+,"[^"]*"\])')  # Its own id, and its storage's.
_SHAPES = re.compile(r'"shapes": ([][\d, ]*)')
_ATTR = b',{"name": "%b", "type": "%b", "value": %b}'
_ATTR_TYPES = {bool: b"bool", int: b"int64", str: b"string"}
_KERNEL = b'"kernel_backend", "type": "string", "value": "triton"'
_RANGES = b'"tensor_range", "type": "string", "value": "{'
_STORAGE = re.compile(rb'\[\d+,(\d+),\d+,\d+,\d+,"')
_AT_AN_OFFSET = re.compile(rb'\[\d+,(\d+),[1-9]\d*,\d+,\d+,"')
_STRING_OR_FLAT_LIST = re.compile(rb'"[^"]*"|\[[^][]*\]')

Attrs = Mapping[str, bool | int | str]
NewIds = Callable[[int, int], tuple[int, int]]  # For a tensor and its storage.


class RawNode(NamedTuple):
    id: int
    name: str
    parent: int
    record_id: int
    thread: int
    text: re.Match[bytes]


class RawTrace:
    def __init__(self, text: Text) -> None:
        self._text = text
        self.in_end_order = [_raw_node(found) for found in _NODE.finditer(text)]
        starts = [node.text.start() for node in self.in_end_order] + [len(text)]
        self.header = text[: starts[0]]
        self._ends = {node.id: end for node, end in zip(self.in_end_order, starts[1:], strict=True)}
        self._inputs: dict[int, list[Any]] = {}
        self.nodes = {node.id: node for node in sorted(self.in_end_order)}  # In start order.
        self._steps = [node for node in self.nodes.values() if node.name.startswith(STEP_LABEL)]
        for step in self._steps:
            threads = (node for node in self.nodes.values() if node.name.endswith("|thread]"))
            # Its parent is the recorder's stack padding, or whatever an earlier step left open.
            top = next((node.id for node in threads if node.thread == step.thread), step.parent)
            if step.parent not in self.nodes or step is not self._steps[0]:
                self.nodes[step.id] = step._replace(parent=top)
        self.is_finished = bool(self.nodes) and b'"finish_ts"' in text[-100:]

    def step_sizes(self, without: set[RawNode]) -> dict[int, StepSize]:
        """By the step's number, as `profiled_ops` gives them."""
        sizes, size = {}, StepSize()
        for node in self.nodes.values():
            if (number := step_number(node)) is not None:
                size = sizes[number] = StepSize()
            elif OPERATOR.fullmatch(node.name) and node not in without:
                size.add(node.name, "".join(_SHAPES.findall(node.text["inputs"].decode(errors="replace"))))
        return sizes

    def has_floats(self, node: RawNode) -> bool:
        return self._text.find(b"Double", *node.text.span("inputs")) >= 0

    def has_ranges(self, node: RawNode) -> bool:
        return self._text.find(_RANGES, node.text.end(), self._ends[node.id]) >= 0

    def storages(self, node: RawNode) -> list[bytes]:
        """The ids of its tensors' storages, which are far cheaper to find than the tensors."""
        return _STORAGE.findall(self._text, node.text.start("inputs"), node.text.end("outputs"))

    def storages_with_offsets(self) -> set[bytes]:
        return set(_AT_AN_OFFSET.findall(self._text))

    def layouts_and_scalars(self, node: RawNode) -> tuple[bytes, bytes]:
        """Text for the shapes and types of its inputs and outputs, and for those inputs that are scalars."""
        values, _, layouts = node.text["inputs"].partition(b', "shapes": ')
        scalars = _STRING_OR_FLAT_LIST.sub(b"", values.partition(b"[")[2])
        return layouts + node.text["outputs"].partition(b', "shapes": ')[2], scalars

    def inputs_without_ids(self, node: RawNode) -> bytes:
        return _TENSOR.sub(b"", node.text["inputs"])

    def inputs(self, node: RawNode) -> list[Any]:
        if node.id not in self._inputs:
            self._inputs[node.id] = _arguments(node.text["inputs"])
        return self._inputs[node.id]

    def ancestors(self, node: RawNode) -> Iterator[RawNode]:
        while node.parent < node.id and node.parent in self.nodes:
            node = self.nodes[node.parent]
            yield node

    def tensors(self, node: RawNode) -> list[TensorRef]:
        return leaves([self.inputs(node), _arguments(node.text["outputs"])], TensorRef)

    def text_of(
        self, node: RawNode, id: int, parent: int, attrs: Attrs, new_ids: NewIds | None = None
    ) -> bytes:
        """The node as the observer would have written it with these changes, and with a valid name."""
        found = node.text
        rest = self._text[found.end("parent") : self._ends[node.id]]
        if new_ids:
            rest = _TENSOR.sub(lambda ids: b"[%d,%d" % new_ids(int(ids[1]), int(ids[2])), rest)
        start, name = self._text[found.start() : found.start("id")], escaped(found["name"])
        return b'%b%d, "name": "%b", "ctrl_deps": %d%b' % (start, id, name, parent, _with_attrs(rest, attrs))

    def write(self, path: Path, without: list[RawNode], attrs: Mapping[int, Attrs]) -> None:
        """Copy the file without the given nodes. Each other gets a parent in the copy, and its `attrs`."""
        dropped = {node.id for node in without}
        with path.open("wb") as file:
            file.write(self.header)
            for node in (node for node in self.in_end_order if node.id not in dropped):
                parent = self._surviving_parent(self.nodes[node.id], dropped)
                if (
                    parent == node.parent
                    and node.id not in attrs
                    and escaped(name := node.text["name"]) == name
                ):
                    file.write(self._text[node.text.start() : self._ends[node.id]])
                else:
                    file.write(self.text_of(node, node.id, parent, attrs.get(node.id, {})))

    def _surviving_parent(self, node: RawNode, dropped: set[int]) -> int:
        parent = node.parent
        for _ in dropped:
            if parent not in dropped:
                break
            parent = self.nodes[parent].parent
        # A label that was still open when the step ended, or an op that raised, never got its node.
        if parent and parent not in self.nodes:
            return max(
                (id for id, *_, thread, _ in self._steps if thread == node.thread and id < node.id),
                default=parent,
            )
        return parent


class EditedNode:
    """A node with its arguments. Change `node`, and `patches` gives the same change to the file."""

    def __init__(self, raw: RawNode) -> None:
        rest = _REST_OF_NODE.match(raw.text.string, raw.text.end())
        assert rest is not None
        self._text, self._rest = raw.text, rest
        self.node = node = Node(raw.id, raw.name, raw.parent, thread=raw.thread)
        if raw.text.string.find(_KERNEL, *rest.span()) >= 0:
            node.attrs["kernel_backend"] = "triton"
        ranges, index = json.loads((rest["ranges"] or b"{}").replace(b"\\", b"")), count()

        def with_range(ref: TensorRef) -> TensorRef:
            bounds = ranges.get(str(next(index)))
            return ref._replace(range=tuple(bounds)) if bounds and bounds[0] <= bounds[1] else ref

        node.schema, node.outputs = rest["schema"].decode(errors="replace"), _arguments(raw.text["outputs"])
        node.inputs = map_leaves(_arguments(raw.text["inputs"]), TensorRef, with_range)
        self._before = {"inputs": node.inputs, "outputs": node.outputs}

    def patches(self) -> Iterator[Patch]:
        node, text = self.node, self._text
        for side, old in self._before.items():
            if (new := getattr(node, side)) != old:
                values = _compact(map_leaves(new, TensorRef, lambda ref: ref[:6]))
                end = text.start(side) + text[side].rindex(b', "shapes": ')
                yield (text.start(side), end), b'{"values": %b' % values.encode()
        if self._rest["ranges"]:
            ranges = {at: ref.range for at, ref in enumerate(leaves(node.inputs, TensorRef)) if ref.range}
            yield self._rest.span("ranges"), json.dumps(_compact(ranges))[1:-1].encode()
        flags = (name for name, value in node.attrs.items() if value is True)
        yield from ((self._rest.span("more"), _attr(name, True)) for name in flags)


def _attr(name: str, value: bool | int | str) -> bytes:
    kind = b"uint64" if name in ("rf_id", "tid") else _ATTR_TYPES[type(value)]
    return _ATTR % (name.encode(), kind, json.dumps(value).encode())


def _with_attrs(text: bytes, attrs: Attrs) -> bytes:
    """`text` ends with a node's attributes. One that is there already is replaced where it stands."""
    for name, value in attrs.items():
        old = re.search(
            rb'\{"name": "%b", "type": "\w+", "value": [^\n]*?\}(?=,\{|\]\n)' % name.encode(), text
        )
        start, end = old.span() if old else (text.rindex(b"}]\n") + 1,) * 2
        text = text[:start] + _attr(name, value).lstrip(b"," if old else b"") + text[end:]
    return text


def _raw_node(found: re.Match[bytes]) -> RawNode:
    id, name, parent, record_id, thread = found.group("id", "name", "parent", "record", "thread")
    return RawNode(int(id), decoded_name(name), int(parent), int(record_id), int(thread), found)


def _arguments(text: bytes) -> list[Any]:
    """A node's inputs or outputs, or nothing if the observer garbled them."""

    def decoded(value: Any, shape: Any, strides: Any, kind: str | None = None) -> Any:
        if type(value) is not list:
            return value
        if list(map(type, value)) == [int] * 5 + [str]:
            return TensorRef(*value, kind or "", tuple(shape or ()), tuple(strides) if strides else None)  # type: ignore[call-arg]
        return [decoded(*each) for each in zip_longest(value, shape or (), strides or ())][: len(value)]

    with suppress(ValueError):
        side = json.loads(text)
        columns = (side.get(key, ()) for key in ("values", "shapes", "strides", "types"))
        return [decoded(*each) for each in zip_longest(*columns)][: len(side["values"])]
    return []


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
