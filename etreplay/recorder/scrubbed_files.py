"""Rewriting a recording's files without the program's data, and without the names of this machine."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from etreplay.core.collector import collector_paused
from etreplay.core.files import Patch
from etreplay.core.recorded import TensorRef
from etreplay.trace.et.raw import EditedNode, RawTrace
from etreplay.trace.kineto.raw import edited_calls, with_valid_names, without_host_names
from etreplay.transforms.scrub import places_views, scrub
from etreplay.transforms.scrub.magnitudes import value_positions

_WORD = rb"""(?:[^/"'\s\\:]|\\u|'(?=\w))+"""  # Of a folder's name, within JSON or Python.
_FOLDERS = re.compile(rb"(/(?<![\w.:/)\]]/)[\w.@+-]+)/(?:%b(?: %b)*/)*" % (_WORD, _WORD))
# Inductor's sources end in a benchmark, with the arguments of the call that was compiled.
_BENCHMARK = re.compile(rb"^def (?:get_args|benchmark_compiled_module)\(.*", re.DOTALL | re.MULTILINE)
_LARGE_NUMBER = re.compile(rb'"-?(?:9|\d\d)')


def scrubbed_source(text: bytes) -> bytes:
    return _FOLDERS.sub(_without_folders, _BENCHMARK.sub(b"", text))


def scrub_trace(path: Path, notes: dict[int, dict[str, Any]], keeps_data: bool) -> None:
    """`notes` are the sidecar's for each node, and are changed too."""
    _rewrite(path, lambda text: [] if keeps_data else _trace_patches(text, notes))


def scrub_profile(path: Path, keeps_data: bool) -> None:
    patchers = [without_host_names, with_valid_names, *([] if keeps_data else [_profile_patches])]
    _rewrite(path, lambda text: [patch for patcher in patchers for patch in patcher(text)])


@collector_paused()
def _rewrite(path: Path, patches_for: Callable[[bytes], list[Patch]]) -> None:
    text, position = path.read_bytes(), 0
    with path.open("wb") as file:
        for (start, end), new in [*sorted(patches_for(text)), ((len(text), len(text)), b"")]:
            file.write(_FOLDERS.sub(_without_folders, text[position:start] + new))
            position = end


def _without_folders(found: re.Match[bytes]) -> bytes:
    """A label such as /train/step only looks like a path."""
    return b"" if _is_folder(found[1]) else found[0]


_is_folder = cache(os.path.isdir)


def _trace_patches(text: bytes, notes: dict[int, dict[str, Any]]) -> list[Patch]:
    edited = list(map(EditedNode, RawTrace(text).nodes.values()))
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


def _profile_patches(text: bytes) -> list[Patch]:
    calls, read = edited_calls(text), []
    for call in calls:
        node = call.node
        if call.numbers_text and (places_views(node.name) or _LARGE_NUMBER.search(call.numbers_text)):
            with suppress(ValueError):
                call.read_inputs()
                are_numbers = tuple(type(each) in (int, float) for each in node.inputs)
                node.schema = node.schema and _schema_of(node.name, are_numbers)
                read.append(call)
    scrub([call.node for call in calls], has_results=False)
    return [call.patch() for call in read if call.node.attr("stand_ins")]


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
