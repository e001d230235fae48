"""Rewriting a recording's files without the program's data, and without the names of this machine.

They are patched in place of being parsed, since one quote in a label makes them invalid JSON.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from etreplay.core.collector import collector_paused
from etreplay.core.recorded import TensorRef, leaves, map_leaves
from etreplay.operators import traits
from etreplay.trace.model import Node
from etreplay.transforms.scrub import places_views, scrub
from etreplay.transforms.scrub.magnitudes import value_positions

_WORD = rb"""(?:[^/"'\s\\:]|\\u|'(?=\w))+"""  # Of a folder's name, within JSON or Python.
_FOLDERS = re.compile(rb"(/(?<![\w.:/)\]]/)[\w.@+-]+)/(?:%b(?: %b)*/)*" % (_WORD, _WORD))
# Inductor's sources end in a benchmark, with the arguments of the call that was compiled.
_BENCHMARK = re.compile(rb"^def (?:get_args|benchmark_compiled_module)\(.*", re.DOTALL | re.MULTILINE)
_HOST = re.compile(rb'\s*"(?:host_name|traceName)": "[^\n]*?"\s*,|,\s*"(?:host_name|traceName)": "[^\n]*"')
_NODE = re.compile(
    rb'"id": (?P<id>\d+), "name": "(?P<name>.*?)", "ctrl_deps": (?P<parent>\d+),\n'
    rb' *"inputs": (?P<inputs>[^\n]*),\n *"outputs": (?P<outputs>[^\n]*),'
    rb'.*?"tid", "type": "uint64", "value": (?P<thread>\d+)'
    rb'.*?"op_schema", "type": "string", "value": "(?P<schema>[^\n]*?)"}(?P<more>)'
    rb'(?:,[^\n]*?"tensor_range", "type": "string", "value": "(?P<ranges>(?:\{[^}]*\})?)")?',
    re.DOTALL,
)
_EVENT = re.compile(
    rb'"name": "(?P<name>[^"\n]*)",\s*"pid": \d+,\s*"tid": (?P<thread>\d+),\s*"ts": (?P<start>[\d.]+),'
    rb'\s*"dur": (?P<length>[\d.]+)\s*,\s*"args": (?P<args>\{[^{}]*\})'
)
_CONCRETE = re.compile(rb'(?<="Concrete Inputs": )\[(?:\s*"[^"\n]*",?)*\s*\]')
_LARGE_NUMBER = re.compile(rb'"-?(?:9|\d\d)')
_FLAG = b',{"name": "%b", "type": "bool", "value": true}'

_Patch = tuple[tuple[int, int], bytes]  # The span of the text that it replaces.


def scrub_source(path: Path) -> None:
    _rewrite(path, lambda text: [(found.span(), b"") for found in _BENCHMARK.finditer(text)])


def scrub_trace(path: Path, notes: dict[int, dict[str, Any]], keeps_data: bool) -> None:
    """`notes` are the sidecar's for each node, and are changed too."""
    _rewrite(path, lambda text: [] if keeps_data else _trace_patches(text, notes))


def scrub_profile(path: Path, keeps_data: bool) -> None:
    def patches(text: bytes) -> list[_Patch]:
        names = [(found.span(), b"") for found in _HOST.finditer(text)]
        return names if keeps_data else names + _profile_patches(text)

    _rewrite(path, patches)


@collector_paused()
def _rewrite(path: Path, patches_for: Callable[[bytes], list[_Patch]]) -> None:
    text, position = path.read_bytes(), 0
    with path.open("wb") as file:
        for (start, end), new in [*sorted(patches_for(text)), ((len(text), len(text)), b"")]:
            file.write(_FOLDERS.sub(_without_folders, text[position:start] + new))
            position = end


def _without_folders(found: re.Match[bytes]) -> bytes:
    """A label such as /train/step only looks like a path."""
    return b"" if _is_folder(found[1]) else found[0]


_is_folder = cache(os.path.isdir)


def _trace_patches(text: bytes, notes: dict[int, dict[str, Any]]) -> list[_Patch]:
    found = {int(each["id"]): each for each in _NODE.finditer(text)}
    nodes = {id: _node(found[id], notes.get(id, {}).get("numbers", {})) for id in sorted(found)}
    before = {id: (node.inputs, node.outputs) for id, node in nodes.items()}
    for node in nodes.values():
        node.parent = nodes.get(node.parent_id) if node.parent_id < node.id else None
    scrub(list(nodes.values()))
    patches = []
    for id, node in nodes.items():
        own = found[id]
        for side, old, new in zip(
            ("inputs", "outputs"), before[id], (node.inputs, node.outputs), strict=True
        ):
            if new != old:
                values = json.dumps(map_leaves(new, TensorRef, lambda ref: ref[:6]), separators=(",", ":"))
                end = own.start(side) + own[side].rindex(b', "shapes": ')
                patches.append(((own.start(side), end), b'{"values": %b' % values.encode()))
        if own["ranges"]:
            ranges = {at: ref.range for at, ref in enumerate(leaves(node.inputs, TensorRef)) if ref.range}
            patches.append(
                (own.span("ranges"), json.dumps(json.dumps(ranges, separators=(",", ":")))[1:-1].encode())
            )
        patches += [(own.span("more"), _FLAG % name.encode()) for name in node.attrs]
        for position, given in enumerate(node.inputs):
            if type(given) is TensorRef and given.number is not None:
                notes[id]["numbers"][position] = given.number
    return patches


def _node(found: re.Match[bytes], numbers: dict[int, Any]) -> Node:
    name, schema = (found[key].decode(errors="replace") for key in ("name", "schema"))
    node = Node(int(found["id"]), name, int(found["parent"]), thread=int(found["thread"]), schema=schema)
    inputs, node.outputs = _arguments(found["inputs"]), _arguments(found["outputs"])
    ranges, index = json.loads((found["ranges"] or b"{}").replace(b"\\", b"")), count()

    def with_range(ref: TensorRef) -> TensorRef:
        bounds = ranges.get(str(next(index)))
        return ref._replace(range=tuple(bounds)) if bounds and bounds[0] <= bounds[1] else ref

    node.inputs = inputs = map_leaves(inputs, TensorRef, with_range)
    for position, number in numbers.items():
        if type(number) is int and list(map(type, inputs[position : position + 1])) == [TensorRef]:
            inputs[position] = inputs[position]._replace(number=number)
    return node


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


def _profile_patches(text: bytes) -> list[_Patch]:
    events = sorted(_EVENT.finditer(text), key=lambda each: (float(each["start"]), -float(each["length"])))
    calls: dict[Node, tuple[re.Match[bytes], list[Any]]] = {}
    nodes: list[Node] = []
    open_calls: dict[int, list[tuple[float, Node]]] = {}
    for event in events:
        name, start_us = event["name"].decode(errors="replace"), float(event["start"])
        node = Node(len(nodes), name, thread=int(event["thread"]), schema=name * name.startswith(traits.ATEN))
        stack = open_calls.setdefault(node.thread, [])
        while stack and stack[-1][0] <= start_us:
            stack.pop()
        node.parent = stack[-1][1] if stack else None
        stack.append((start_us + float(event["length"]), node))
        nodes.append(node)
        concrete = _CONCRETE.search(text, *event.span("args"))
        if concrete and (places_views(name) or _LARGE_NUMBER.search(concrete[0])):
            with suppress(ValueError):  # A label's own text may break it.
                node.inputs = _shown_arguments(json.loads(event["args"]))
                are_numbers = tuple(type(each) in (int, float) for each in node.inputs)
                node.schema = node.schema and _schema_of(name, are_numbers)
                calls[node] = concrete, node.inputs
    scrub(nodes, has_results=False)
    patches = []
    for node, (concrete, before) in calls.items():
        if node.attr("stand_ins"):
            texts = zip(json.loads(concrete[0]), before, node.inputs, strict=False)
            changed = [text if new == old else str(new) for text, old, new in texts]
            patches.append((concrete.span(), json.dumps(changed).encode()))
    return patches


@cache
def _schema_of(name: str, are_numbers: tuple[bool, ...]) -> str:
    """A profile names no overload, so this is the one that has most to hide."""
    # `etreplay record` itself loads this module, and must start without torch.
    from etreplay.torch_private.dispatcher import overloads_of, schema_text, signature_of

    overloads = overloads_of(name).values()
    schemas = (
        schema_text(each) for each in overloads if len(signature_of(each).parameters) == len(are_numbers)
    )
    return max(
        schemas, key=lambda schema: sum(are_numbers[at] for at in value_positions(schema)), default=name
    )


def _shown_arguments(args: dict[str, Any]) -> list[Any]:
    """A profile does not tell tensors apart, so those of one layout count as one storage."""

    def decoded(text: str, shape: Any, strides: Any, kind: str | None) -> Any:
        if kind and not text and not kind.startswith(("Scalar", "TensorList")):
            layout = tuple(leaves(shape or [], int)), tuple(leaves(strides, int)) if strides else None
            return TensorRef(0, hash(layout), 0, 0, 1, "cpu", kind, *layout)
        with suppress(TypeError, ValueError):
            return json.loads(text + "0" * text.endswith("."))
        return None

    columns = (args.get(key, ()) for key in ("Concrete Inputs", "Input Dims", "Input Strides", "Input type"))
    return [decoded(*each) for each in zip_longest(*columns)]
