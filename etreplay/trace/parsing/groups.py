"""Process groups, from the table that the observer, Kineto or the recorder wrote."""

import re
from contextlib import suppress
from typing import Any

import orjson

from etreplay.core.errors import InputError
from etreplay.core.recorded import Group
from etreplay.trace import limits
from etreplay.trace.model import GROUP_TABLE, Node
from etreplay.trace.parsing.parsed import Damage


def groups_in(nodes: list[Node], damage: Damage) -> list[Group]:
    rows: list[Any] = []
    for node in [node for node in nodes if node.name == GROUP_TABLE]:
        try:
            text = node.inputs[0] if node.inputs else None
        except InputError:
            text = "?"
        if isinstance(text, str):
            rows += _rows(text, damage)
    return parse_groups(rows, damage.label)


def _rows(text: str, damage: Damage) -> list[Any]:
    try:
        table = orjson.loads(text)
    except orjson.JSONDecodeError:  # Old observers cut long strings.
        damage.lose("the table of process groups is cut off or damaged; its whole rows were kept")
        table = []
        for row in re.findall(r"\{[^{}]*\}", text):
            with suppress(orjson.JSONDecodeError):
                table.append(orjson.loads(row))
    return table if isinstance(table, list) else []


def parse_groups(rows: list[Any], label: str) -> list[Group]:
    groups: dict[str, Group] = {}
    for row in rows:
        if not isinstance(row, dict):
            continue
        name = _first(row, "pg_name", "name", "pg_id", "uid")
        ranks, size = row.get("ranks") or [], _first(row, "group_size", "pg_size")
        if isinstance(ranks, dict):  # Early tables map global ranks to ranks in the group.
            ranks = [int(rank) for rank in ranks if re.fullmatch("[0-9]{1,9}", rank)]
        if name is None or not isinstance(ranks, list) or any(type(rank) is not int for rank in ranks):
            continue
        if not ranks and type(size) is int:  # An empty list stands for everyone.
            ranks = range(checked_world_size(size, label))
        if ranks and min(ranks) >= 0:
            checked_world_size(max(ranks) + 1, label)
            description = str(_first(row, "pg_desc", "description") or "")
            backend = str(_first(row, "backend_config", "backend") or "")
            groups[str(name)] = Group(str(name), description, tuple(ranks), backend)
    return list(groups.values())


def checked_world_size(size: int, label: str) -> int:
    if size > limits.WORLD_SIZE:
        raise InputError(
            f"{label}: it claims {size:,} ranks, past the limit of {limits.WORLD_SIZE:,}. Record it again."
        )
    return size


def _first(row: dict[str, Any], *keys: str) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None)
