"""The process groups of Chakra traces, in which each collective has only a `pg_name`.

STAGE and ASTRA-sim list the members in a JSON file beside the traces, as {"1": [0, 1], "2": [2, 3]}.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import orjson

from etreplay.core.errors import InputError
from etreplay.core.files import StrPath, uncompressed_name
from etreplay.core.notice import Notice
from etreplay.core.recorded import Group
from etreplay.core.text import excerpt
from etreplay.trace.find.listing import Kind, file_source, sniff
from etreplay.trace.model import Node, Trace
from etreplay.trace.parsing.groups import checked_world_size
from etreplay.trace.parsing.parsed import Damage
from etreplay.trace.parsing.source import Source

Members = dict[str, tuple[int, ...]]


class ChakraGroups:
    def __init__(self, lists: list[Source], read_all: Callable[[], Iterable[tuple[int, list[Node]]]]) -> None:
        """`lists` are the candidate group files. `read_all` gives each rank's nodes, which is slow."""
        self._sources, self._read_all = lists, read_all

    def add_to(self, trace: Trace) -> None:
        """Give `trace` the groups that its collectives name, and that its own table lacks."""
        names = _names_in(trace.nodes) - {group.name for group in trace.groups}
        if not names:
            return
        rank, (source, listed) = trace.rank or 0, self._list_for(trace, names)
        members = {name: listed.get(name) or self._ranks_using.get(name, (rank,)) for name in sorted(names)}
        for name, ranks in members.items():
            if source and rank not in ranks:
                raise InputError(
                    f"{source.label}: group {excerpt(name)!r} does not include rank {rank}, whose trace "
                    "communicates on it. Use the list that was generated with these traces."
                )
        if source and (unlisted := names - listed.keys() - {"0"}):  # Simulators take "0" for all ranks.
            message = (
                f"{source.label}: it does not list the group {excerpt(min(unlisted))!r}, so the ranks that "
                "use that name were taken."
            )
            trace.warnings.append(Notice("guessed_group", message))
        trace.world_size = max(trace.world_size, *(max(ranks) + 1 for ranks in members.values()))
        if not trace.groups:  # Sends, and collectives without a name, are on the group of all ranks.
            trace.groups.append(Group("", "default_pg", tuple(range(trace.world_size)), ""))
        trace.groups += [Group(name, "", ranks, "") for name, ranks in members.items()]

    def _list_for(self, trace: Trace, names: set[str]) -> tuple[Source | None, Members]:
        """The group file that lists any of `names`, preferring one that is named like the trace."""
        fitting = [(source, listed) for source, listed in self._lists if names & listed.keys()]
        alike = [pair for pair in fitting if _prefix(pair[0].path.name) == _prefix(trace.path.name)]
        choices = alike or fitting
        if any(listed != choices[0][1] for _, listed in choices):
            raise InputError(
                f"{' and '.join(source.label for source, _ in choices[:4])} list different process groups "
                f"for {excerpt(trace.path.name)}. Keep one, or call the right one "
                f"{_prefix(trace.path.name)}.json."
            )
        return choices[0] if choices else (None, {})

    @cached_property
    def _lists(self) -> list[tuple[Source, Members]]:
        return [(source, _read_list(source)) for source in self._sources]

    @cached_property
    def _ranks_using(self) -> Members:
        users = defaultdict(list)
        for rank, nodes in self._read_all():
            for name in _names_in(nodes):
                users[name].append(rank)
        return {name: tuple(sorted(ranks)) for name, ranks in users.items()}


def group_file_for(trace: Path, inputs: Iterable[StrPath | None], replaces_export: bool) -> Path:
    """Where to write the group file: PREFIX.json for PREFIX.0.et, as STAGE does, if that is free."""
    read = {Path(each).resolve() for each in inputs if each}
    paths = [trace.with_name(f"{_prefix(trace.name)}{suffix}") for suffix in (".json", ".comm_groups.json")]
    earlier = [
        path
        for path in reversed(paths)
        if replaces_export and (source := file_source(path)) and sniff(source)[0] is Kind.GROUPS
    ]
    for path in (*earlier, *(path for path in paths if not path.exists())):
        if path.resolve() not in read:
            return path
    raise InputError(f"cannot write {paths[1]}: another program wrote it. Move it away, or change -o.")


def _names_in(nodes: list[Node]) -> set[str]:
    return {node.attr("pg_name") for node in nodes if node.attr("chakra_type") == "collective"} - {None}


def _prefix(file_name: str) -> str:
    """workload, for workload.3.et and for workload.json."""
    parts = uncompressed_name(file_name).split(".")
    while len(parts) > 1 and (parts[-1] in ("et", "json", "comm_groups") or parts[-1].isdecimal()):
        parts.pop()
    return ".".join(parts)


def _read_list(source: Source) -> Members:
    try:
        table = orjson.loads(b"".join(source.text_chunks(Damage(source.label))))
        members = {name: tuple(sorted(set(map(int, ranks)))) for name, ranks in table.items() if ranks}
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{source.label}: this list of process groups is damaged: {excerpt(error)}. Generate it again, "
            "or remove it to take the ranks that use a name for its group."
        ) from None
    for ranks in members.values():
        checked_world_size(ranks[-1] + 1, source.label)
    return {name: ranks for name, ranks in members.items() if ranks[0] >= 0}
