"""Parsing one malformed JSON value, as torch's writers print them, where the fault has only one reading."""

import json
import re
from itertools import islice
from typing import Any, NamedTuple

import orjson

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
