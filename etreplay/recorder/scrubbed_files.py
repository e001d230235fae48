"""Rewriting a recording's files without the program's data, and without the names of this machine."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from etreplay.core.collector import collector_paused
from etreplay.core.files import Patch, Text, mapped
from etreplay.core.recorded import TensorRef
from etreplay.operators import traits
from etreplay.trace.et.raw import EditedNode, RawNode, RawTrace
from etreplay.trace.kineto.raw import edited_calls, with_valid_names, without_host_names
from etreplay.transforms.scrub import places_views, scrub
from etreplay.transforms.scrub.magnitudes import value_positions

_WORD = rb"""(?:[^/"'\s\\:]|\\u|'(?=\w))+"""  # Of a folder's name, within JSON or Python.
_FOLDERS = re.compile(rb"(/(?<![\w.:/)\]]/)[\w.@+-]+)/(?:%b(?: %b)*/)*" % (_WORD, _WORD))
# Inductor's sources end in a benchmark, with the arguments of the call that was compiled.
_BENCHMARK = re.compile(rb"^def (?:get_args|benchmark_compiled_module)\(.*", re.DOTALL | re.MULTILINE)
# Among a call's scalars, in either file.
_LARGE_NUMBER = re.compile(rb'(?:^|,|")-?(?:9|\d\d)')
_NOT_ZERO = re.compile(rb'(?:^|,|")-?[1-9]')
_PIECE_BYTES = 1 << 20


def scrubbed_source(text: bytes) -> bytes:
    return _FOLDERS.sub(_without_folders, _BENCHMARK.sub(b"", text))


def scrub_trace(path: Path, notes: dict[int, dict[str, Any]], keeps_data: bool) -> None:
    """`notes` are the sidecar's for each node, and are changed too."""
    _rewrite(path, lambda text: [] if keeps_data else _trace_patches(text, notes))


def scrub_profile(path: Path, keeps_data: bool) -> None:
    patchers = [without_host_names, with_valid_names, *([] if keeps_data else [_profile_patches])]
    _rewrite(path, lambda text: [patch for patcher in patchers for patch in patcher(text)])


@collector_paused()
def _rewrite(path: Path, patches_for: Callable[[Text], list[Patch]]) -> None:
    rewritten, position = path.with_suffix(".scrubbed"), 0
    with mapped(path) as text, rewritten.open("wb") as file:
        for (start, end), new in [*sorted(patches_for(text)), ((len(text), len(text)), b"")]:
            while (line_end := text.find(b"\n", position + _PIECE_BYTES, start)) >= 0:
                file.write(_FOLDERS.sub(_without_folders, text[position:line_end]))
                position = line_end
            file.write(_FOLDERS.sub(_without_folders, text[position:start] + new))
            position = end
    rewritten.replace(path)


def _without_folders(found: re.Match[bytes]) -> bytes:
    """A label such as /train/step only looks like a path."""
    return b"" if _is_folder(found[1]) else found[0]


_is_folder = cache(os.path.isdir)


def _may_hold_data(name: str, scalars: bytes) -> bool:
    is_placed = name in traits.CUTS or (name in traits.OFFSET_AT and _NOT_ZERO.search(scalars))
    return bool(is_placed or name in traits.RETURNS_ITEM or _LARGE_NUMBER.search(scalars))


def _nodes_to_scrub(trace: RawTrace, notes: dict[int, dict[str, Any]]) -> list[RawNode]:
    """Those that scrubbing may change or learns from. Most are neither, and decoding them takes long."""
    chosen, moving = set[int](), trace.storages_with_offsets()
    last_of_kind: dict[tuple[str, int, bytes], int] = {}  # They show each size's last use, and each thread.
    for node in trace.nodes.values():
        layouts, scalars = trace.layouts_and_scalars(node)
        last_of_kind[node.name, node.thread, layouts] = node.id
        if (
            _may_hold_data(node.name, scalars)
            or trace.has_ranges(node)
            or "numbers" in notes.get(node.id, ())
        ):
            chosen.add(node.id)
            moving.update(trace.storages(node) if places_views(node.name) else ())
    chosen.update(last_of_kind.values())
    for node in reversed(trace.nodes.values()):
        if node.id in chosen or (moving and not moving.isdisjoint(trace.storages(node))):
            chosen.update((node.id, node.parent))
    return [node for node in trace.nodes.values() if node.id in chosen]


def _trace_patches(text: Text, notes: dict[int, dict[str, Any]]) -> list[Patch]:
    edited = list(map(EditedNode, _nodes_to_scrub(RawTrace(text), notes)))
    nodes = {each.node.id: each.node for each in edited}
    for id, node in nodes.items():
        node.parent = nodes.get(node.parent_id) if node.parent_id < id else None
        for position, number in notes.get(id, {}).get("numbers", {}).items():
            if type(number) is int and list(map(type, node.inputs[position : position + 1])) == [TensorRef]:
                node.inputs[position] = node.inputs[position]._replace(number=number)
    scrub(list(nodes.values()))
    for id, node in nodes.items():
        for position, given in enumerate(node.inputs):
            if type(given) is TensorRef and given.number is not None:
                notes[id]["numbers"][position] = given.number
    return [patch for each in edited for patch in each.patches()]


def _profile_patches(text: Text) -> list[Patch]:
    seen: set[bytes] = set()

    def is_wanted(name: str, scalars: bytes, shapes: bytes) -> bool:
        if is_new := places_views(name) and shapes not in seen:  # A number that is a size is no data.
            seen.add(shapes)
        return is_new or _may_hold_data(name, scalars)

    nodes, calls = edited_calls(text, is_wanted)
    # A thread that has more than ops is no parallel loop's worker.
    chosen = {
        *(call.node for call in calls),
        *{node.thread: node for node in nodes if not node.schema}.values(),
    }
    for node in reversed(nodes):
        if node in chosen and node.parent:
            chosen.add(node.parent)
    for node in (call.node for call in calls):
        are_numbers = tuple(type(each) in (int, float) for each in node.inputs)
        node.schema = node.schema and _schema_of(node.name, are_numbers)
    scrub([node for node in nodes if node in chosen], has_results=False)
    return [call.patch() for call in calls if call.node.attr("stand_ins")]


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
