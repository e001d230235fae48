"""From one rank's files to its Trace."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from etreplay.core.collector import long_lived
from etreplay.core.errors import InputError, checked
from etreplay.core.text import excerpt
from etreplay.trace.chakra.read import read_feeder, read_jsonizer, read_protobuf
from etreplay.trace.et.input_patches import set_data, set_ranges
from etreplay.trace.et.read import read_et
from etreplay.trace.et.resources import Resources
from etreplay.trace.find.listing import Kind
from etreplay.trace.kineto.nodes import read_profile_as_trace
from etreplay.trace.link.backward_sites import add_backward_sites
from etreplay.trace.link.times import link_profiles, note_other_run, shows_profiled_work, use_own_timings
from etreplay.trace.model import Knows, Node, Trace, is_marker, lists_inner_calls
from etreplay.trace.nesting import renest
from etreplay.trace.parsing.groups import groups_in
from etreplay.trace.parsing.parsed import Damage, Parsed
from etreplay.trace.parsing.source import Source
from etreplay.trace.recording.sidecar import apply_sidecar
from etreplay.trace.tree import build_tree, restore_start_order

_READERS = {
    Kind.ET: read_et,
    Kind.CHAKRA: read_protobuf,
    Kind.JSONIZER: read_jsonizer,
    Kind.FEEDER: read_feeder,
}
# This decides only whether to warn: the layout is always told from the fields.
_KNOWN_SCHEMA = re.compile(r"1\.0\.[0-4](-chakra\.0\.0\.\d)?|1\.1\.[01]-chakra\.(0\.0\.4|1\.0\.0)")


@dataclass
class RankFiles:
    source: Source
    kind: Kind
    rank: int | None  # None if nothing tells.
    world_size: int = 1  # A lower bound.
    sidecar: Source | None = None
    profiles: list[Source] = field(default_factory=list)
    captures: list[Source] = field(default_factory=list)  # Profiles of its CUDA graphs' capture.
    profiles_named: bool = False  # By the user.
    unrelated_profiles: list[Source] = field(default_factory=list)  # Beside it, but of no known process.
    packed_resources: dict[Path, Source] = field(default_factory=dict)
    is_from_cut_archive: bool = False


def read_trace(name: str, files: RankFiles) -> Trace:
    with long_lived():
        if files.kind is Kind.KINETO:
            trace = read_profile_as_trace(name, files.source, files.rank, files.world_size, files.captures)
        else:
            trace = _read_with_companions(name, files)
        add_backward_sites(trace)
    trace.knows.all_calls &= not files.is_from_cut_archive
    return checked(trace)


def _read_with_companions(name: str, files: RankFiles) -> Trace:
    damage = Damage(files.source.label)
    parsed = _READERS[files.kind](files.source, damage)
    trace = _assemble(name, files, parsed, damage)
    resources = Resources(files.source, files.packed_resources)
    trace.resource = resources.read
    _add_integer_inputs(trace, parsed, resources)
    if files.sidecar:
        apply_sidecar(trace, files.sidecar, resources)
    trace.world_size = max([trace.world_size, *(max(group.ranks) + 1 for group in trace.groups)])
    if parsed.timed and not files.profiles_named:
        use_own_timings(trace, parsed, damage)
    elif files.profiles and not parsed.is_flat:
        link_profiles(trace, parsed, files.profiles, files.profiles_named)
    elif not parsed.is_flat:
        note_other_run(trace, files.unrelated_profiles)
    renest(trace)
    return trace


def stands_for_profile(source: Source, kind: Kind, profile: Source) -> bool:
    """Whether the trace is of the work in the profile. It reads both."""
    damage = Damage(source.label)
    with suppress(InputError), long_lived():
        parsed = _READERS[kind](source, damage)
        return shows_profiled_work(
            _assemble("", RankFiles(source, kind, None), parsed, damage), parsed, profile
        )
    return False


def read_nodes(source: Source, kind: Kind) -> list[Node]:
    """A file's nodes, with no tree or timings, for a quick look at another rank."""
    return _READERS[kind](source, Damage(source.label)).documents[0]


def _assemble(name: str, files: RankFiles, parsed: Parsed, damage: Damage) -> Trace:
    if parsed.is_flat:
        nodes, roots = parsed.documents[0], list(parsed.documents[0])
    else:
        if parsed.timed or parsed.from_chakra:
            for document in parsed.documents:
                restore_start_order(document)
        nodes, roots = build_tree(parsed.documents, damage, root_expected=not parsed.from_chakra)
    if not nodes or (damage.notices and all(map(is_marker, nodes))):
        cause = (
            "it is cut off or damaged before its first whole node" if damage.notices else "it holds no nodes"
        )
        raise InputError(
            f"{damage.label}: {cause}. Record again with `etreplay record`, or start the observer before the "
            "step and call unregister_callback() after it."
        )
    if files.kind is Kind.ET and not _KNOWN_SCHEMA.fullmatch(parsed.schema):
        damage.note(
            "unknown_schema", f"its schema '{excerpt(parsed.schema)}' is unknown; it was read by its fields"
        )
    world_size = max(files.world_size, (files.rank or 0) + 1)
    trace = Trace(name, files.source.path, parsed.schema, parsed.pid, nodes, roots, files.rank, world_size)
    trace.groups, trace.warnings = groups_in(nodes, damage), damage.notices
    trace.knows = Knows(all_calls=not damage.has_losses, inner_calls=lists_inner_calls(parsed.schema))
    return trace


def _add_integer_inputs(trace: Trace, parsed: Parsed, resources: Resources) -> None:
    # Linking and converting renumber the nodes, but not the files that are named after them.
    dumps = {} if parsed.timed or parsed.from_chakra else resources.dumps()
    if not (dumps or parsed.has_ranges or parsed.from_chakra):
        return
    for node in trace.nodes:
        if node.attr("tensor_range"):
            node.patch_inputs(partial(set_ranges, node))
        if node.id in dumps:
            node.patch_inputs(partial(set_data, node, resources, dumps[node.id], True))
