"""The result file, format 1. Its schema is result.schema.json, beside this module."""

import io
import json
import math
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from etreplay.core.codec import ShapeError, decode, encode
from etreplay.core.collector import collector_paused
from etreplay.core.errors import InputError
from etreplay.core.files import DECOMPRESSION_ERRORS, StrPath, decompressor_for, why_unusable, write_output
from etreplay.results.model import BENCHMARK, CallRow, Result

FORMAT = 1

_NON_FINITE = ("nan", "inf", "-inf")  # JSON has no such numbers, so scalars hold these words instead.
_MAKE_ONE = "Write a result with: etreplay TRACE --json FILE"
# Other JSON files that users have, by a key that only each has.
_OTHER_KINDS = {
    "nodes": "an Execution Trace",
    "traceEvents": "a Kineto file",
    "verdict": "a comparison",
    "problems": "an inspection",
}
_INDENTED_ROWS = 5_000
_LISTED_RANKS = 64


@dataclass
class _Groups:
    groups: list[list[int]]


@dataclass
class _OperatorBenchmark(Result):
    """Tells the decoder what the rows of such a file hold."""

    ops: list[CallRow] = field(default_factory=list)  # type: ignore[assignment]


def to_dict(result: Result) -> dict[str, Any]:
    with collector_paused():
        data = {"format": FORMAT} | encode(result)
    for row in data["verification"]["scalars"] if data["verification"] else ():
        for key in ("recorded", "replayed"):
            if isinstance(row[key], float) and not math.isfinite(row[key]):
                row[key] = str(row[key])
    return data


def from_dict(data: Any, cls: type[Result] = Result, *, source: str = "the result") -> Result:
    """Check `data` and build a `cls` from it. `source` names it in errors."""
    _check_format(data, source)
    try:
        with collector_paused():
            content = {key: value for key, value in data.items() if key != "format"}
            groups = _take_groups(content)
            result = decode(_OperatorBenchmark if _is_benchmark(data) else Result, content, cls)
        for position, members in groups.items():
            result.collectives[position].group = members
        _check_values(result)
        _migrate(result, data)
    except ShapeError as error:
        raise InputError(f"{source} is damaged: {error}. {_MAKE_ONE}") from None
    for row in result.verification.scalars if result.verification else ():
        row.recorded = float(row.recorded) if row.recorded in _NON_FINITE else row.recorded
        row.replayed = float(row.replayed) if row.replayed in _NON_FINITE else row.replayed
    return result


def save_result(result: Result, path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    write_output(path, to_json(_with_groups_once(result), indent=len(result.ops) <= _INDENTED_ROWS), inputs)


def _with_groups_once(result: Result) -> dict[str, Any]:
    """If each row listed a large group's members, a file would grow with the square of the ranks."""
    listed = copy(result)
    listed.collectives = []
    data, positions = to_dict(listed), dict[tuple[int, ...], int]()
    for row in map(copy, result.collectives):
        members, row.group = row.group, []
        data["collectives"].append(saved := encode(row) | {"group": members})
        if len(members) > _LISTED_RANKS:
            saved["group_at"] = positions.setdefault(tuple(saved.pop("group")), len(positions))
    return data | {"groups": list(positions)} if positions else data


def _take_groups(content: dict[str, Any]) -> dict[int, list[int]]:
    """The large groups' members, by the position of the row. `content` is left with empty lists there."""
    if "groups" not in content:
        return {}
    groups = decode(_Groups, {"groups": content.pop("groups")}).groups
    rows, found = content.get("collectives"), {}
    for position, row in enumerate(rows if type(rows) is list else ()):
        if type(row) is dict and "group_at" in row:
            if row["group_at"] not in range(len(groups)):
                raise ShapeError("must be a position in groups", f"collectives[{position}].group_at")
            found[position] = groups[int(row["group_at"])]
    if rows and found:
        content["collectives"] = [
            {key: row[key] for key in row.keys() - {"group_at"}} | {"group": []} if at in found else row
            for at, row in enumerate(rows)
        ]
    return found


def load_result(path: StrPath, cls: type[Result] = Result) -> Result:
    content = _read(path)
    if cause := why_unusable(content[:256]):
        raise InputError(f"{path} is not JSON: {cause}.")
    try:
        with collector_paused():
            data = orjson.loads(content.decode(json.detect_encoding(content)))
    except ValueError as error:
        raise InputError(f"{path} is damaged or is not JSON: {error}. {_MAKE_ONE}") from None
    return from_dict(data, cls, source=str(path))


def _read(path: StrPath) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. {_MAKE_ONE}") from None
    decompress = decompressor_for(content)
    try:
        return decompress(io.BytesIO(content)).read() if decompress else content
    except DECOMPRESSION_ERRORS as error:
        raise InputError(f"cannot unpack {path}: {error}. Copy or pack it again.") from None


def to_json(data: Any, *, indent: bool = True) -> bytes:
    """JSON for any of the files that etreplay writes. Paths and the like become text."""
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    options |= orjson.OPT_INDENT_2 if indent else 0
    try:
        return orjson.dumps(data, default=str, option=options)
    except TypeError:
        return orjson.dumps(_writable(data), default=str, option=options)


def _writable(value: Any) -> Any:
    """Mend the two things that orjson refuses: lone surrogates, as in odd file names, and huge integers."""
    if isinstance(value, dict):
        return {_writable(key): _writable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_writable(item) for item in value]
    if isinstance(value, str | Path):
        return str(value).encode(errors="replace").decode()
    return max(-(2**63), min(value, 2**64 - 1)) if type(value) is int else value


def _migrate(result: Result, data: dict[str, Any]) -> None:
    """Fill in the keys that earlier releases lacked, so that no other code need know of those."""
    codes = {notice.code for notice in result.warnings}
    if "shared" not in data["trace"]:  # These facts were only warnings.
        result.trace.salvaged |= "salvaged" in codes
        result.trace.shared = "shared_copy" in codes
        result.coverage.partial |= "partial_selection" in codes
        result.coverage.hidden_work |= "hidden_work" in codes
    if "varies" not in data["trace"]:
        result.trace.varies = "shapes_vary" in codes
    for op, saved in zip(result.ops, data.get("ops", ()), strict=True):
        if "unknown_cost" not in saved:  # Only products' FLOPs were counted.
            op.unknown_cost = op.kind == "compute" and bool(op.bytes) and op.flops is None


def _is_benchmark(data: dict[str, Any]) -> bool:
    return isinstance(data.get("settings"), dict) and data["settings"].get("benchmark") == BENCHMARK


def _check_format(data: Any, source: str) -> None:
    if not isinstance(data, dict) or "format" not in data or "verdict" in data:
        raise InputError(_not_a_result(data, source))
    version = data["format"]
    if type(version) not in (int, float) or version < 1 or version % 1:
        raise InputError(f"{source} is damaged: format must be a whole number from 1. {_MAKE_ONE}")
    if version > FORMAT:
        raise InputError(
            f"{source} is in result format {version}, newer than format {FORMAT}, which this etreplay "
            "reads. Upgrade etreplay."
        )


def _not_a_result(data: Any, source: str) -> str:
    keys = data if isinstance(data, dict) else {}
    what = next((f" but {name}" for key, name in _OTHER_KINDS.items() if key in keys), "")
    return f"{source} is not an etreplay result{what}. {_MAKE_ONE}"


def _check_values(result: Result) -> None:
    coverage, whole = result.coverage, result.whole_step
    if coverage.replayed < 0 or coverage.ops != coverage.replayed + len(coverage.skipped):
        raise ShapeError("must equal the replayed ops plus the skipped ones", "coverage.ops")
    if result.timeline and result.timeline.spans:
        try:
            result.timeline.spans.rows()
        except (IndexError, ValueError):
            raise ShapeError(
                "must have columns of one length, with positions in texts", "timeline.spans"
            ) from None
    amounts: dict[str, list[Any]] = {
        "step.samples_ms": [sample for repeat in result.step.samples_ms for sample in repeat],
        "step.median_ms": [result.step.median_ms],
        "whole_step.samples_ms": [sample for repeat in whole.samples_ms for sample in repeat]
        if whole
        else [],
        "whole_step.median_ms": [whole and whole.median_ms],
        "original.step_ms": [result.original.step_ms],
        "memory.peak_bytes": [result.memory.peak_bytes],
        "ops[].replay_us": [op.replay_us for op in result.ops],
        "memory.estimated_peak_bytes": [result.memory.estimated_peak_bytes],
        "ops[].flops": [op.flops for op in result.ops],
        "ops[].bytes": [op.bytes for op in result.ops],
        "collectives[].bytes": [row.bytes for row in result.collectives],
        "collectives[].replay_us": [row.replay_us for row in result.collectives],
    }
    for path, values in amounts.items():
        if not all(0 <= value < 1e30 for value in values if value is not None):
            raise ShapeError("must not be negative or beyond any measurement", path)
