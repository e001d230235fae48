"""Reading the sidecar, X.recording.json, in which etreplay's recorder keeps what the observer loses."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, cast, get_args

import orjson

from etreplay.core.codec import decode
from etreplay.core.errors import InputError
from etreplay.core.gpu_state import GpuState
from etreplay.core.histogram import checked_histogram
from etreplay.core.notice import Code, Notice
from etreplay.core.options import MODES
from etreplay.core.recorded import (
    Allocation,
    CallSite,
    DeviceMemory,
    Library,
    MemoryKind,
    Module,
    Packed,
    map_leaves,
)
from etreplay.core.text import printable
from etreplay.core.variation import Variation
from etreplay.core.yardstick import Settled
from etreplay.trace import limits
from etreplay.trace.et.input_patches import set_data, set_numbers, set_packed, set_scalars
from etreplay.trace.et.resources import Resources
from etreplay.trace.model import PROFILE_SCHEMA, Cycle, Node, Recording, ResizedFrom, Trace, lists_inner_calls
from etreplay.trace.parsing.groups import checked_world_size, parse_groups
from etreplay.trace.parsing.parsed import Damage
from etreplay.trace.parsing.source import Source
from etreplay.trace.recording.notes import FORMAT
from etreplay.trace.recording.saved_times import restore_times

_ONCE_WARNINGS = ("shared_copy", "resized")  # Earlier releases kept these facts so.
_LONGEST_CYCLE = 10_000
_FIELD_TYPES = {
    "rank": int,
    "world_size": int,
    "pid": int,
    "step_ms": list,
    "cycle": dict,
    "variation": dict,
    "magnitudes": dict,
    "page_faults": int,
    "environment": dict,
    "settled": dict,
    "gpu_state": dict,
    "groups": list,
    "nodes": dict,
    "memory": dict,
    "modules": list,
    "sites": list,
    "packed": list,
    "libraries": dict,
    "timed_mode": str,
    "origin": dict,
    "warnings": list,
    "times": dict,
    "resized": dict,
}
# The attributes of a node that it keeps.
NODE_ATTRS: dict[str, type] = {
    **dict.fromkeys(("pinned", "data_deps", "grid", "launchers", "kernels", "branches"), list),
    **dict.fromkeys(("pg_name", "reduce_op", "signature"), str),
    **dict.fromkeys(("switches", "triton_config", "mean_blocks", "lengths"), dict),
}

_KINDS: dict[str, MemoryKind] = {kind: kind for kind in get_args(MemoryKind)}

Notes = dict[str, Any]


def read_sidecar(source: Source) -> Notes:
    try:
        notes = orjson.loads(b"".join(source.text_chunks(Damage(source.label))))
    except orjson.JSONDecodeError as error:
        raise _malformed(source, f"it is not complete JSON ({error})") from None
    notes = _with_whole_numbers(notes)
    if type(notes) is not dict or type(notes.get("format")) is not int:
        raise _malformed(source, "it has no format number")
    if notes["format"] > FORMAT:
        raise InputError(
            f"{source.label}: it has format {notes['format']}, and this etreplay reads up to {FORMAT}. "
            "Upgrade etreplay."
        )
    notes = {key: value for key, value in notes.items() if value is not None}
    for key, kind in _FIELD_TYPES.items():
        if key in notes and (type(notes[key]) is not kind or (kind is int and notes[key] < 0)):
            raise _malformed(source, f"its {key} is malformed")
    if not all(type(time) in (int, float) and time > 0 for time in notes.get("step_ms", ())):
        raise _malformed(source, "its step_ms are not all positive numbers")
    checked_world_size(max(notes.get("rank", 0) + 1, notes.get("world_size", 1)), source.label)
    return notes


def is_from_process(notes: Notes, pid: int | None) -> bool:
    return pid is None or notes.get("pid", pid) == pid


def is_recorded_with(profile: Source, trace: Path) -> bool:
    """Whether the two files have the names that the recorder gives to one rank's."""
    return profile.path.name.startswith(f"{trace.name.partition('.')[0]}.kineto")


def apply_sidecar(trace: Trace, source: Source, resources: Resources) -> None:
    notes = read_sidecar(source)
    if not is_from_process(notes, trace.pid):
        message = f"{source.label}: it was written by another process than the trace, so it is ignored."
        trace.warnings.append(Notice("recording_other_run", message))
        return
    if notes.get("complete") is False:
        message = (
            f"{source.label}: the program failed during the recorded step, so the trace holds a part of it."
        )
        trace.warnings.append(Notice("salvaged", message))
    origin = _origin(source, notes)
    knows, schema = trace.knows, origin.get("schema")
    trace.schema = trace.schema if schema is None else str(schema)
    knows.dataflow = "inferred" if trace.schema == PROFILE_SCHEMA else "recorded"
    knows.all_calls &= notes.get("complete") is not False and origin.get("salvaged") is not True
    knows.inner_calls, knows.own_run = lists_inner_calls(trace.schema), not notes.get("resized")
    knows.names = origin.get("shared") is not True
    if origin.get("recorder") is not False:
        trace.recording = _recording(source, notes)
    if notes.get("short") is True:
        message = (
            f"{source.label}: the script ended early, so the trace is of a step in its warm-up, which may do "
            f"one-off work. Steps that could be timed: {len(notes.get('step_ms', ()))}. Run more steps for a "
            "full recording."
        )
        trace.warnings.append(Notice("short_recording", message))
    trace.world_size = max(trace.world_size, notes.get("world_size", 1))
    groups = [*trace.groups, *parse_groups(notes.get("groups", []), source.label)]
    trace.groups = list({group.name: group for group in groups}.values())
    with _reading(source, "warnings"):
        for code, text in notes.get("warnings", ()):
            if code not in _ONCE_WARNINGS:
                trace.warnings.append(
                    Notice(cast(Code, printable(code)), f"{source.label}: {printable(text)}")
                )
    with _reading(source, "nodes"):
        by_id = _by_number(notes.get("nodes", {}))
        packed = {id: _packed(id, entry) for id, entry in enumerate(notes.get("packed", ())) if entry}
        for node in trace.nodes:
            if node.id in by_id:
                _apply_to_node(node, by_id[node.id], resources, packed)
    with _reading(source, "modules or sites"):
        sites = _sites(notes.get("modules", []), notes.get("sites", []))
    for node in trace.nodes if sites else ():
        node.site = sites.get(node.id, node.site)
    if resized := notes.get("resized"):
        with _reading(source, "sizes"):
            trace.resized = ResizedFrom(int(resized["size"]), tuple(map(int, resized["sizes"])))
    if "times" in notes:
        with _reading(source, "times"):
            restore_times(trace, notes["times"])


def _origin(source: Source, notes: Notes) -> Notes:
    """How the recording came about. What earlier releases lacked of that is told from their warnings."""
    with _reading(source, "warnings"):
        codes = {code for code, _ in notes.get("warnings", ())}
    return {"shared": "shared_copy" in codes, "salvaged": "salvaged" in codes} | notes.get("origin", {})


@contextmanager
def _reading(source: Source, part: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _malformed(source, f"its {part} are malformed") from None


def _recording(source: Source, notes: Notes) -> Recording:
    environment = _with_whole_numbers(notes.get("environment", {}))
    recording = Recording(
        [float(time) for time in notes.get("step_ms", ())],
        environment,
        notes.get("page_faults"),
        notes.get("orphans") is not False,
        {device: _memory(source, memory) for device, memory in notes.get("memory", {}).items()},
        timed_mode(notes),
        {name: _library(entry) for name, entry in notes.get("libraries", {}).items() if type(entry) is dict},
        waited=notes.get("waited", "cuda" in environment) is True,  # Recorders without that key did on a GPU.
    )
    with _reading(source, "cycle's figures"):
        if cycle := notes.get("cycle"):
            recording.cycle = Cycle(
                int(cycle["steps"]), float(cycle["extra_ms"]), cycle.get("is_profiled") is True
            )
            if not (1 < recording.cycle.steps <= _LONGEST_CYCLE and recording.cycle.extra_ms >= 0):
                raise ValueError
        if variation := notes.get("variation"):
            recording.variation = Variation(variation["period"] and int(variation["period"]))
            if not (variation["period"] is None or 0 < variation["period"] <= _LONGEST_CYCLE):
                raise ValueError
    with _reading(source, "settled times"):
        if settled := notes.get("settled"):
            recording.settled = Settled(*(float(settled[name]) for name in Settled._fields))
            if not all(0 < each < 1e9 for each in recording.settled):
                raise ValueError
    with _reading(source, "GPU's figures"):
        recording.gpu_state = decode(GpuState, notes["gpu_state"]) if "gpu_state" in notes else None
    with _reading(source, "magnitudes"):
        recording.magnitudes = {
            id: float(value) for id, value in _by_number(notes.get("magnitudes", {})).items()
        }
    return recording


def _sites(listed_modules: list[Any], listed_sites: list[Any]) -> dict[int, CallSite]:
    """Each node's site, by node id. A module is named by its position, and comes after its parent."""
    modules: dict[int | None, Module | None] = {None: None}
    for position, (path, kind, parent, *_) in enumerate(listed_modules):
        module = Module(str(path), str(kind), modules[parent])
        modules[position] = module if len(module.lineage()) <= limits.MODULE_DEPTH else module.parent
    sites: dict[int, CallSite] = {}
    for entry in listed_sites:
        source = None if entry.get("source") is None else str(entry["source"])
        site = CallSite(modules[entry.get("module")], source, entry.get("compiled") is True)
        sites |= dict.fromkeys(entry["ids"], site)
    return sites


def timed_mode(notes: Notes) -> str | None:
    return notes["timed_mode"] if notes.get("timed_mode") in MODES else None


def _library(entry: Notes) -> Library:
    module, file = (entry[key] if type(entry.get(key)) is str else None for key in Library._fields)
    return Library(module, file)


def _packed(id: int, entry: Notes) -> Packed:
    shape, *settings = (tuple(map(int, each)) for each in (entry["shape"], *entry.get("settings", ())))
    if not shape or min(shape) < 0 or prod(shape) > limits.TENSOR_ELEMENTS:
        raise ValueError
    flags = entry["per_channel"] is True, entry["bias"] is True
    return Packed(id, str(entry["kind"]), str(entry["dtype"]), shape, *flags, tuple(settings))


def _apply_to_node(node: Node, notes: Notes, resources: Resources, packed: dict[int, Packed]) -> None:
    if numbered := notes.get("packed"):
        found = {
            at: map_leaves(map_leaves([given], float, int), int, packed.get)[0]
            for at, given in _by_number(numbered).items()
        }
        node.patch_inputs(partial(set_packed, found))
    if scalars := notes.get("scalars"):
        node.patch_inputs(partial(set_scalars, _by_number(scalars)))
    if numbers := notes.get("numbers"):
        node.patch_inputs(partial(set_numbers, _by_number(numbers)))
    if data := notes.get("data"):
        names = {index: str(name) for index, name in _by_number(data).items()}
        node.patch_inputs(partial(set_data, node, resources, names, False))
    for key, kind in NODE_ATTRS.items():
        if (value := notes.get(key)) is not None:
            node.attrs[key] = list(map(int, value)) if kind is list else kind(value)
    if lengths := notes.get("lengths"):
        node.attrs["lengths"] = {name: checked_histogram(each) for name, each in lengths.items()}


def _memory(source: Source, notes: Any) -> DeviceMemory:
    def count(value: Any) -> int:
        if type(value := _with_whole_numbers(value)) is not int or not 0 <= value < 2**63:
            raise ValueError
        return value

    def optional(value: Any) -> int | None:
        return None if value is None else count(value)

    try:
        allocations = tuple(
            Allocation(count(nbytes), optional(made), optional(freed), optional(storage), _KINDS.get(kind))
            for nbytes, made, freed, storage, kind, *_ in notes["allocations"]
        )
        return DeviceMemory(count(notes["peak_bytes"]), count(notes["unknown_bytes"]), allocations)
    except (LookupError, TypeError, ValueError):
        raise _malformed(source, "its memory is malformed") from None


def _by_number(table: dict[str, Any]) -> dict[int, Any]:
    return {int(key): value for key, value in table.items() if int(key) >= 0}


def _malformed(source: Source, cause: str) -> InputError:
    return InputError(f"{source.label}: {cause}. Record again, or remove this file to use the trace alone.")


def _with_whole_numbers(value: Any) -> Any:
    """Some JSON writers spell 4 as 4.0. This mends a number, or those directly in an object."""
    if type(value) is dict:
        return {key: item if type(item) is dict else _with_whole_numbers(item) for key, item in value.items()}
    return int(value) if type(value) is float and value.is_integer() else value
