"""Writing a Trace as a recording: an Execution Trace, and a sidecar with all that it has no place for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from etreplay.core.files import compress_if_large, write_output, writing
from etreplay.core.recorded import Exact, Packed, TensorRef, leaves, map_leaves
from etreplay.trace.et.arguments import encode
from etreplay.trace.model import MARKER_PREFIX, Node, Trace, has_root
from etreplay.trace.recording.notes import Author, Sidecar, json_number
from etreplay.trace.recording.saved_times import saved_times
from etreplay.trace.recording.sidecar import NODE_ATTRS

_SCHEMA = "1.1.1-chakra.0.0.4"
# The observer's own lines, for which the reader has a fast path.
_NODE = b"""
    {
      "id": %d, "name": %b, "ctrl_deps": %d,
      "inputs": %b,
      "outputs": %b,
      "attrs": [%b]
    }"""
_ARGUMENTS = b'{"values": %b, "shapes": %b, "types": %b, "strides": %b}'
_ATTRIBUTE = b'{"name": %b, "type": "%b", "value": %b}'
_ATTRIBUTE_TYPES = {bool: b"bool", int: b"int64", str: b"string"}


def write_recording(trace: Trace, stem: Path, author: Author) -> None:
    """STEM.et.json and STEM.recording.json. Saved contents and kernel sources are not written."""
    with writing(f"{stem}.et.json") as stream:
        stream.write(b'{\n  "schema": "%b", "pid": %d,\n  "nodes": [' % (_SCHEMA.encode(), trace.pid or 0))
        for position, text in enumerate(_node_texts(trace)):
            stream.write(b"," + text if position else text)
        stream.write(b"\n  ]\n}\n")
    compress_if_large(Path(f"{stem}.et.json"))
    write_output(
        f"{stem}.recording.json", orjson.dumps(_sidecar(trace, author).to_dict(), default=list) + b"\n"
    )


def _node_texts(trace: Trace) -> Iterator[bytes]:
    """The nodes as JSON, with their recorded parents and order, which both show ops that raised."""
    root = None
    # Chakra traces and profiles have no root. In a salvaged trace, its absence shows that the end was lost.
    if not has_root(trace) and trace.knows.all_calls:
        root = Node(
            trace.nodes[-1].id + 1 if trace.nodes else 1, f"{MARKER_PREFIX}execution_trace|process]", thread=0
        )
    for node in sorted(trace.nodes, key=lambda node: node.end_order):
        yield _node_text(node, root.id if root and node.parent is None else node.parent_id)
    if root:
        yield _node_text(root, root.id)


def _node_text(node: Node, parent: int) -> bytes:
    common = {"rf_id": node.record_id, "fw_parent": 0, "seq_id": node.sequence, "scope": node.scope}
    own = {key: value for key, value in node.attrs.items() if key not in (*NODE_ATTRS, "tensor_range")}
    ranges = {str(at): ref.range for at, ref in enumerate(leaves(node.inputs, TensorRef)) if ref.range}
    own |= {"tensor_range": orjson.dumps(ranges).decode()} if ranges else {}
    attributes = (
        _ATTRIBUTE % (orjson.dumps(key), _attribute_type(key, value), orjson.dumps(value))
        for key, value in (common | {"tid": node.thread, "fw_tid": 0, "op_schema": node.schema} | own).items()
    )
    inputs, outputs = (
        _ARGUMENTS % tuple(map(orjson.dumps, encode(side))) for side in (node.inputs, node.outputs)
    )
    return _NODE % (node.id, orjson.dumps(node.name), parent, inputs, outputs, b",".join(attributes))


def _attribute_type(key: str, value: Any) -> bytes:
    is_unsigned = key in ("rf_id", "fw_parent", "scope", "tid", "fw_tid")
    return b"uint64" if is_unsigned else _ATTRIBUTE_TYPES.get(type(value), b"string")


def _sidecar(trace: Trace, author: Author) -> Sidecar:
    packed: dict[Packed, int] = {}
    nodes = {node.id: notes for node in trace.nodes if (notes := _node_notes(node, packed))}
    return Sidecar(
        author,
        trace.rank or 0,
        trace.world_size,
        trace.pid or 0,
        trace.groups,
        trace.recording,
        nodes,
        [{key: value for key, value in each._asdict().items() if key != "id"} for each in packed],
        {node.id: node.site for node in trace.nodes},
        graphs=trace.has_open_graphs,
        schema=trace.schema,
        knows=trace.knows,
        resized=trace.resized,
        warnings=trace.warnings,
        times=saved_times(trace, trace.baseline) if trace.baseline else None,
    )


def _node_notes(node: Node, packed: dict[Packed, int]) -> dict[str, Any]:
    """`packed` numbers the packed weights, and grows."""
    notes: dict[str, Any] = {key: node.attr(key) for key in NODE_ATTRS if node.attr(key) is not None}
    for position, argument in enumerate(node.inputs):
        if type(argument) is TensorRef and argument.number is not None:
            key, value = "numbers", json_number(argument.number)
        elif leaves([argument], Exact):
            key, value = "scalars", map_leaves([argument], Exact, json_number)[0]
        elif leaves([argument], Packed):
            key, value = (
                "packed",
                map_leaves([argument], Packed, lambda each: packed.setdefault(each, len(packed)))[0],
            )
        else:
            continue
        notes.setdefault(key, {})[str(position)] = value
    return notes
