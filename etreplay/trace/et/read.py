"""The reader for Execution Trace JSON: flat, nested and linked (ET+)."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timezone
from itertools import compress, count, repeat
from typing import Any

import orjson

from etreplay.core.errors import InputError
from etreplay.core.recorded import Kernel, Timing
from etreplay.trace.et.arguments import JsonDecoder, pack
from etreplay.trace.kineto.read import HOST_CATEGORIES, category_of
from etreplay.trace.model import Node
from etreplay.trace.parsing.parsed import UNREADABLE_NODE, Damage, Parsed
from etreplay.trace.parsing.scanner import Item, Layout, Scanner, header_value, parse_repaired, regions
from etreplay.trace.parsing.source import Source

_LAYOUT = Layout("node", re.compile(rb'"nodes"\s*:\s*\['), lambda item: "id" in item and "name" in item)

# The observer's own lines. Matching them leaves arguments unparsed, which halves the time and the memory.
_NESTED = re.compile(
    rb'\{\n +"id": (\d{1,19}), "name": "([^"]*)", "ctrl_deps": (\d{1,19}),\n'
    rb' +"inputs": \{"values": ([^\n]*)\},\n'
    rb' +"outputs": \{"values": ([^\n]*)\},\n'
    rb' +"attrs": \[\{"name": "rf_id", "type": "uint64", "value": (\d{1,19})\}, ?'
    rb'\{"name": "fw_parent", "type": "uint64", "value": \d+\}, ?'
    rb'\{"name": "seq_id", "type": "int64", "value": (-?\d{1,19})\},([^\n]*)\]\n +\},\n +(?=\{|\Z)'
)
_FLAT = re.compile(
    rb'\{\n +"name": "([^"]*)", "id": (\d{1,19}), "rf_id": (\d{1,19}), "parent": (\d{1,19}), '
    rb'"fw_parent": \d+, "seq_id": (-?\d{1,19}), ([^\n]*),\n'
    rb' +"inputs": ([^\n]*),\n'
    rb' +"outputs": ([^\n]*)\n +\},\n +(?=\{|\Z)'
)
_GROUPS = 8
# Where id, name, parent, record id, sequence, the remaining attributes, inputs and outputs are captured.
_COLUMNS = {_NESTED: (1, 2, 3, 6, 7, 8, 4, 5), _FLAT: (2, 1, 4, 3, 5, 6, 7, 8)}

_NOT_ATTRS = frozenset(
    {"id", "name", "parent", "ctrl_deps", "attrs", "rf_id", "fw_parent", "seq_id", "scope", "tid", "fw_tid"}
    | {"op_schema", "inputs", "input_shapes", "input_types", "input_strides"}
    | {"outputs", "output_shapes", "output_types", "output_strides"}
    | {"ts", "dur", "inclusive_dur", "exclusive_dur", "inter_thread_dep", "sync_dep", "data_deps"}
)
_NO_ARGUMENTS = {  # Stored once, not for each label.
    raw: raw
    for raw in (
        pack([], [], []),
        pack([], [], [], []),
        *(b'[], "%b_shapes": [], "%b_types": []' % (side, side) for side in (b"input", b"output")),
    )
}
_CACHE_ENTRIES = 20_000
_UNREADABLE_SCOPE = -1  # Marks a node whose attributes cannot be parsed. Real scopes are never negative.

Common = tuple[int, int, str, dict[str, Any] | None]  # Scope, thread, schema and attrs.


class _Cache(dict):
    """Computes missing values. Most of a node's text repeats, so each piece is parsed only once."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __missing__(self, key: Any) -> Any:
        if len(self) >= _CACHE_ENTRIES:
            self.clear()
        value = self[key] = self._compute(key)
        return value


def read_et(source: Source, damage: Damage) -> Parsed:
    return _Reader(damage).read(source.text_chunks(damage))


class _Reader:
    def __init__(self, damage: Damage) -> None:
        self._damage = damage
        self._scanner = Scanner(_LAYOUT, damage)
        self._decode = JsonDecoder(damage).decode
        self._parsed = Parsed()
        self._names = _Cache(self._parse_name)
        self._commons = _Cache(self._parse_common)
        self._interned = _Cache(lambda text: text)
        self._gpu_nodes: list[tuple[int, Kernel]] = []
        self._has_unreadable = False

    def read(self, chunks: Iterable[bytes]) -> Parsed:
        pattern = None
        for region in regions(chunks, self._damage.label):
            pattern = pattern or next((known for known in _COLUMNS if known.search(region)), None)
            if pattern:
                self._read_lines(pattern, region)
            else:
                self._take(self._scanner.feed(region))
        self._take(self._scanner.finish())
        self._attach_kernels()
        self._read_header()
        if self._scanner.lost_items:
            # Overlapping writers can splice the halves of two nodes into one, which only decoding reveals.
            self._parsed.documents = [
                self._readable(nodes, self._decodes) for nodes in self._parsed.documents
            ]
        return self._parsed

    def _readable(self, nodes: list[Node], is_readable: Callable[[Node], bool]) -> list[Node]:
        kept = list(filter(is_readable, nodes))
        if len(kept) < len(nodes):
            self._damage.lose(UNREADABLE_NODE, len(nodes) - len(kept))
        return kept

    def _decodes(self, node: Node) -> bool:
        try:
            self._decode(node, node.raw_inputs)
            self._decode(node, node.raw_outputs)
        except InputError:
            return False
        return True

    def _read_header(self) -> None:
        keys = "schema", "pid", "time", "start_ts", "finish_ts"
        schema, pid, time, start, finish = (header_value(self._scanner.header, key) for key in keys)
        self._parsed.schema = "" if schema is None else str(schema)
        self._parsed.pid = pid if type(pid) is int else None
        if type(start) is type(finish) is int:
            self._parsed.lasted_s = (finish - start) / 1000
        with suppress(ValueError, TypeError):
            self._parsed.local_time_s = datetime.fromisoformat(time).replace(tzinfo=timezone.utc).timestamp()

    def _read_lines(self, pattern: re.Pattern[bytes], region: bytes) -> None:
        parts = pattern.split(region)
        gaps = parts[:: _GROUPS + 1]
        nodes = self._build(*(parts[column :: _GROUPS + 1] for column in _COLUMNS[pattern]))
        taken = 0  # Text between two matches is a node in another form, and goes through the scanner.
        for index in [0, *compress(count(1), gaps[1:])]:  # Index 0 flushes the previous region's rest.
            self._keep(nodes[taken:index])
            self._take(self._scanner.feed(gaps[index], whole=index < len(nodes)))
            taken = index
        self._keep(nodes[taken:])

    def _build(self, *columns: list[bytes]) -> list[Node]:
        ids, names, parents, records, sequences, commons, inputs, outputs = columns
        if not ids:
            return []
        return list(
            map(
                Node,
                map(int, ids),
                map(self._names.__getitem__, names),
                map(int, parents),
                map(int, records),
                map(int, sequences),
                *zip(*map(self._commons.__getitem__, commons), strict=True),
                map(_NO_ARGUMENTS.get, inputs, inputs),
                map(_NO_ARGUMENTS.get, outputs, outputs),
                repeat(self._decode),
            )
        )

    def _keep(self, nodes: list[Node]) -> None:
        if self._has_unreadable:
            nodes = self._readable(nodes, lambda node: node.scope != _UNREADABLE_SCOPE)
        self._parsed.documents[-1] += nodes

    def _parse_name(self, raw: bytes) -> str:
        try:
            return orjson.loads(b'"%b"' % raw)
        except orjson.JSONDecodeError:
            self._damage.note("repaired", "repaired a string with unescaped characters")
            return raw.decode(errors="replace")

    def _parse_common(self, raw: bytes) -> Common:
        nested = raw.lstrip().startswith(b"{")
        text = b"[%b]" % raw if nested else b"{%b}" % raw
        try:
            fields = orjson.loads(text)
        except orjson.JSONDecodeError:
            repaired = parse_repaired(text)
            fields = repaired.value if repaired and not repaired.rest else None
            if repaired:
                for fault in sorted(repaired.faults):
                    self._damage.note("repaired", fault)
        try:
            return self._common(_named(fields) if nested else fields)
        except (TypeError, KeyError, ValueError, AttributeError):
            self._has_unreadable = True
            return _UNREADABLE_SCOPE, 0, "", None

    def _common(self, fields: Item) -> Common:
        schema = fields.get("op_schema") or ""
        if type(schema) is not str:
            raise TypeError(schema)
        attrs = {key: fields[key] for key in fields.keys() - _NOT_ATTRS if fields[key] not in ("", None)}
        if "tensor_range" in attrs:
            self._parsed.has_ranges = True
        return (
            abs(whole_number(fields.get("scope", 0))),
            whole_number(fields.get("tid", 1)),
            self._interned[schema],
            attrs,
        )

    def _take(self, items: Iterable[Item | None]) -> None:
        for item in items:
            if item is None:
                self._attach_kernels()
                self._parsed.documents.append([])
                continue
            try:
                self._add(item)
            except (TypeError, KeyError, ValueError, AttributeError, IndexError):
                self._damage.lose(UNREADABLE_NODE)

    def _add(self, item: Item) -> None:
        if "attrs" in item:
            item = _named(item["attrs"]) | item
        parent = item["parent"] if "parent" in item else item.get("ctrl_deps", 0)
        parent = whole_number((parent or [0])[0] if type(parent) is list else parent)
        name = item["name"]
        if type(name) is not str:
            raise TypeError(name)
        duration = item.get("inclusive_dur", item.get("dur"))
        if item.get("cat") and category_of(item["cat"]) not in HOST_CATEGORIES:
            stream = item.get("stream")
            kernel = Kernel(
                name,
                float(item.get("ts", 0)),
                float(duration or 0),
                None if stream is None else whole_number(stream),
            )
            self._gpu_nodes.append((parent, kernel))
            return
        node = Node(
            whole_number(item["id"]),
            self._interned[name],
            parent,
            whole_number(item.get("rf_id", 0)),
            whole_number(item.get("seq_id", -1)),
            *self._common(item),
            _raw_arguments(item, "input"),
            _raw_arguments(item, "output"),
            self._decode,
        )
        if duration is not None and "ts" in item:
            node.timing = Timing(float(item["ts"]), float(duration))
            self._parsed.timed = True
        self._parsed.documents[-1].append(node)

    def _attach_kernels(self) -> None:
        """Turn ET+ GPU nodes into kernels. Each copies its launching op, which would then run twice."""
        if self._gpu_nodes:
            by_id = {node.id: node for node in self._parsed.documents[-1]}
            self._parsed.kernels += [(by_id[at], kernel) for at, kernel in self._gpu_nodes if at in by_id]
            self._gpu_nodes.clear()


def _named(attrs: list[Item]) -> Item:
    return {attr["name"]: attr.get("value") for attr in attrs}


def whole_number(number: Any) -> int:
    if type(number) is int:
        return number
    if type(number) is float and number.is_integer():
        return int(number)
    if type(number) is str and len(number) <= 20:
        return int(number)
    raise TypeError(number)


def _raw_arguments(item: Item, side: str) -> bytes:
    values = item.get(f"{side}s", [])
    if type(values) is dict:
        return pack(
            values.get("values", []), values.get("shapes", []), values.get("types", []), values.get("strides")
        )
    return pack(
        values, item.get(f"{side}_shapes", []), item.get(f"{side}_types", []), item.get(f"{side}_strides")
    )
