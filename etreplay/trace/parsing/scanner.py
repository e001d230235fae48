"""Reading the long array of objects in a JSON file a region at a time, and mending what has one reading."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import orjson

from etreplay.core.errors import InputError
from etreplay.trace import limits
from etreplay.trace.parsing.parsed import Damage

# An object that is neither the value of a key nor an entry of a node's attribute list.
_ITEM_START = re.compile(
    rb'[^:\s]\s*(\{)(?=\s*"\w[\w ]{0,40}"\s*:)'
    rb'(?!\s*(?:"name"\s*:\s*"[^"]{0,200}"\s*,\s*)?"(?:(?:type"\s*:\s*"[a-z])|value"|\w+(?:Val|List)"))'
)
_LOOKAHEAD = 512  # What _ITEM_START needs to see of an object to judge it.
_JOINED_PIECES = 64
_SEPARATORS = b" \t\r\n,"

Item = dict[str, Any]
_UNESCAPED = "repaired a string with unescaped characters"
_COMMAS = "repaired an extra or missing comma"
_BARE = "repaired a bare inf or nan"
_ENCODING = "repaired text that is not UTF-8"

_TOKEN = re.compile(r'[\s,]*([][{}:"]|[^][{}:",\s]+)')
_NON_FINITE = re.compile(r"([-+]?)(inf|nan)(?:inity|\(ind\))?", re.IGNORECASE)
_WELL_FORMED = re.compile(r'((?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*)"')
_AFTER_STRING = r'(?=\s*(?:[,:\]}]|"\w+"\s*:|\Z))'
_STRING_END = re.compile('"' + _AFTER_STRING)
_MAY_FOLLOW_STRING = re.compile(_AFTER_STRING)
# A name is free text, so only the key that its writer puts next shows where it ends.
_NAME_END = re.compile(r'"(?=[\s,]*"(?:ctrl_deps|id|pid)"\s*:\s*["\d-])')
_MAY_FOLLOW_NAME = re.compile(r'[\s,]*(?:"\w+"\s*:|\}[\s,]*(?:\{\s*"\w|\]|\Z))')
_NAME_AT_MOST = 8192
_END_CANDIDATES = 4096
_DEEPEST = 200
_WIDE_ESCAPES = re.compile("(?:\uffffff[89a-f][0-9a-f])+")


@dataclass(frozen=True)
class Layout:
    """What tells one JSON format's items from the text around them."""

    noun: str  # What messages call an item.
    array: re.Pattern[bytes]  # Matches up to the bracket that opens the array.
    is_item: Callable[[Item], bool]
    bare: bool = False  # Items follow each other without commas or a closing bracket.


def regions(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """Re-cut a file's chunks into regions, each of which ends where an item seems to start."""
    held = b""
    for chunk in chunks:
        cut = _last_start(chunk)
        if cut:
            yield held + memoryview(chunk)[:cut]
            held = chunk[cut:]
        else:
            held += chunk
            if len(held) > limits.ITEM_BYTES:
                raise InputError(
                    f"{label}: one entry runs past the limit of {limits.ITEM_BYTES // limits.MIB} MiB, "
                    "so the file is damaged or is no trace. Record it again."
                )
    yield held


def _last_start(chunk: bytes) -> int:
    for window in (1 << 12, 1 << 16, len(chunk)):
        found = _ITEM_START.finditer(chunk, max(0, len(chunk) - window))
        starts = [start.start(1) for start in found if start.end() < len(chunk) - _LOOKAHEAD]
        if starts:
            return starts[-1]
    return 0


class Scanner:
    """Parses a file's regions, in order. It yields each item, and None where a further document begins."""

    def __init__(self, layout: Layout, damage: Damage) -> None:
        self.layout = layout
        self.damage = damage
        self.header = bytearray()  # The first document's text before and after the array.
        self.documents = 0
        self.is_open = False
        self.lost_items = False  # Other than at the file's end.
        self._held = b""
        self._at_end = False

    def scan(self, chunks: Iterable[bytes]) -> Iterator[Item | None]:
        for region in regions(chunks, self.damage.label):
            yield from self.feed(region)
        yield from self.finish()

    def feed(self, region: bytes, whole: bool = False) -> Iterator[Item | None]:
        """`whole` promises that no item reaches past the region's end."""
        region, self._held = self._held + region, b""
        if not self.documents:
            opening = self.layout.array.search(region)
            if opening is None:
                self._hold(region)
                return
            self.header += region[: opening.end()]
            self.documents, self.is_open = 1, True
            region = region[opening.end() :]
        items = self._parse_intact(region)
        if items is None and (cut := _last_start(region)):  # Often only the array's end is in the way.
            items = self._parse_intact(region[:cut])
            region = region if items is None else region[cut:]
        elif items is not None:
            region = b""
        yield from items or ()
        if region:
            yield from self._parse_pieces(region, whole)

    def finish(self) -> Iterator[Item | None]:
        self._at_end = True
        yield from self.feed(b"", whole=True)
        if self.is_open and not self.layout.bare:
            self._note_cut()

    def _note_cut(self) -> None:
        self.damage.lose(
            "the file is cut off, as when a process dies or its observer is never unregistered; "
            f"every whole {self.layout.noun} was kept",
        )

    def _hold(self, text: bytes) -> None:
        if len(text) > limits.ITEM_BYTES:
            raise InputError(
                f"{self.damage.label}: no {self.layout.noun} ends within the limit of "
                f"{limits.ITEM_BYTES // limits.MIB} MiB, so the file is damaged. Record it again."
            )
        self._held = text

    def _parse_intact(self, region: bytes) -> list[Item] | None:
        body = region.rstrip()
        if not body.endswith(b",") or not self.is_open:
            return None
        try:
            items = orjson.loads(b"".join((b"[", memoryview(body)[:-1], b"]")))
        except orjson.JSONDecodeError:
            return None
        is_item = self.layout.is_item
        return items if items and all(type(item) is dict and is_item(item) for item in items) else None

    def _parse_pieces(self, region: bytes, whole: bool) -> Iterator[Item | None]:
        starts = [0, *(start.start(1) for start in _ITEM_START.finditer(region)), len(region)]
        index, last = 0, len(starts) - 1
        while index < last:
            item, rest, after = self._parse_from(region, starts, index)
            if item is not None:
                yield item
                if rest.strip() == b"," or (not rest.strip() and (self._at_end or self.layout.bare)):
                    rest = b""
                elif not rest.strip():
                    rest = b",,"  # A missing comma is noted like an extra one.
            elif not whole and last - index <= _JOINED_PIECES:
                self._hold(region[starts[index] :])
                return
            if rest:
                yield from self._between_items(rest, at_end=self._at_end and after == last)
            index = after

    def _parse_from(self, region: bytes, starts: list[int], index: int) -> tuple[Item | None, bytes, int]:
        """The item at `starts[index]`, the text after it, and the next index. False starts are skipped."""
        first = region[starts[index] : starts[index + 1]]
        unclosed = 0
        if first.lstrip().startswith(b"{") and not self.layout.array.search(first):
            for after in range(index + 1, min(index + _JOINED_PIECES, len(starts))):
                part = region[starts[after - 1] : starts[after]]
                unclosed += part.count(b"{") - part.count(b"}")
                if unclosed <= 0 or after == index + 1:
                    item, rest = self._parse_piece(region[starts[index] : starts[after]])
                    if item is not None:
                        return item, rest, after
                    if unclosed <= 0 and after > index + 1:
                        break
        return None, first, index + 1

    def _parse_piece(self, piece: bytes) -> tuple[Item | None, bytes]:
        body = piece.rstrip(_SEPARATORS)
        faults: set[str] = set()
        try:
            item, rest = orjson.loads(body), piece[len(body) :]
        except orjson.JSONDecodeError:
            repaired = parse_repaired(piece)
            if repaired is None:
                return None, piece
            item, faults, rest = repaired.value, repaired.faults, repaired.rest.encode()
        if type(item) is not dict or not self.layout.is_item(item):
            return None, piece
        for fault in sorted(faults):
            self.damage.note("repaired", fault)
        return item, rest

    def _between_items(self, text: bytes, at_end: bool) -> Iterator[None]:
        body = text.lstrip(_SEPARATORS)
        has_comma = b"," in text[: len(text) - len(body)]
        if self.is_open and has_comma and (body[:1] == b"]" or not (body or at_end)):
            self.damage.note("repaired", f"repaired an extra or missing comma between {self.layout.noun}s")
        if not body:
            return
        if self.is_open and body.startswith(b"]"):
            self.is_open = False
        if self.layout.array.search(body):
            if self.is_open:
                self._note_cut()
            self.documents, self.is_open = self.documents + 1, True
            yield None
        elif not self.is_open:
            if self.documents == 1 and len(self.header) < limits.ITEM_BYTES:
                self.header += text
        elif not body.strip(b"}" + _SEPARATORS):
            self.damage.note("repaired", "repaired an extra closing brace")
        elif not at_end or self.layout.bare:
            self.lost_items = True
            self.damage.lose(f"left out a half-written or unreadable {self.layout.noun}")
        elif (
            re.search(rb"\]\s*(,\s*\"\w+\"\s*:[^][{}]*)\}\s*\Z", body[-1024:])
            and b"finish_ts" in body[-1024:]
        ):
            self.is_open = False
            self.damage.lose(f"left out a half-written or unreadable {self.layout.noun}")


def header_value(header: bytes | bytearray, key: str) -> Any:
    """The value of a key in a file's header or trailer, or None. The text may be incomplete."""
    found = re.search(rb'"%b"\s*:\s*' % re.escape(key).encode(), header)
    repaired = found and parse_repaired(bytes(header[found.end() : found.end() + 8 * limits.MIB]))
    return repaired.value if repaired else None


class Repaired(NamedTuple):
    value: Any
    faults: set[str]
    rest: str  # What follows the value.


def parse_repaired(data: bytes) -> Repaired | None:
    """The value that `data` starts with, or None if it is incomplete or beyond repair."""
    text = data.decode(errors="replace")
    faults = set() if text.encode() == data else {_ENCODING}
    tokens: list[str] = []
    position = depth = 0
    while found := _TOKEN.match(text, position):
        token, position = found[1], found.end()
        wants_comma = bool(tokens) and tokens[-1] not in ("[", "{", ":") and token not in ("]", "}", ":")
        if text.count(",", found.start(), found.start(1)) != (1 if wants_comma else 0):
            faults.add(_COMMAS)
        if token == '"':
            is_name = depth == 1 and tokens[-2:] == ['"name"', ":"]
            string = _read_string(text, position, is_name, faults)
            if string is None:
                return None
            token, position = string
        elif bare := _NON_FINITE.fullmatch(token):
            token = f'"{bare[1].strip("+")}{bare[2].lower()}"'
            faults.add(_BARE)
        if wants_comma:
            tokens.append(",")
        tokens.append(token)
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if not 0 < depth < _DEEPEST:
            break
    try:
        return Repaired(orjson.loads("".join(tokens)), faults, text[position:])
    except orjson.JSONDecodeError:
        return None


def _read_string(text: str, start: int, is_name: bool, faults: set[str]) -> tuple[str, int] | None:
    """The string that opens before `start`, as JSON, and where it ends."""
    well_formed = _WELL_FORMED.match(text, start)
    if well_formed and (_MAY_FOLLOW_NAME if is_name else _MAY_FOLLOW_STRING).match(text, well_formed.end()):
        return f'"{well_formed[0]}', well_formed.end()
    end = _NAME_END.search(text, start, start + _NAME_AT_MOST) if is_name else None
    end = end or _likely_end(text, start)
    if end is None:
        return None
    faults.add(_UNESCAPED)
    return json.dumps(text[start : end.start()], ensure_ascii=False), end.end()


def _likely_end(text: str, start: int) -> re.Match[str] | None:
    """The first quote that could close the string with its brackets paired: it may hold JSON itself."""
    depth, position = 0, start
    for end in islice(_STRING_END.finditer(text, start), _END_CANDIDATES):
        part, position = text[position : end.start()], end.start()
        depth += sum(map(part.count, "[{(")) - sum(map(part.count, "]})"))
        if depth <= 0:
            return end
    return None


def mend_string(text: str) -> str:
    """Undo the observer's eight-digit escapes, one for each byte of a non-ASCII character."""
    if "\uffff" not in text:
        return text
    return _WIDE_ESCAPES.sub(
        lambda run: bytes.fromhex(run[0].replace("\uffffff", "")).decode(errors="replace"), text
    )
