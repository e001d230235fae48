"""How long collectives take on another network, by nccl-tests' output or by a bus bandwidth."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from etreplay.core.collectives import POINT_TO_POINT, bus_bytes
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.text import first_few, printable
from etreplay.results.model import CollectiveRow

_BANDWIDTH = re.compile(r"(\d+(?:\.\d+)?)\s*([MGT])([Bb])(?:it)?(?:/s|ps)")
_BYTES_PER_US = {"M": 1.0, "G": 1e3, "T": 1e6}
_PROGRAM = re.compile(
    r"(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|sendrecv|broadcast|reduce|gather|scatter)"
)
_KINDS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
_KINDS |= {"alltoall": "all_to_all", "sendrecv": "send"}
_FAR = 2.0  # Times a table's smallest or largest size.
_ADVICE = "Give the output of nccl-tests, such as `all_reduce_perf`, or a bus bandwidth such as 400GB/s."


class Table(NamedTuple):
    """One run of nccl-tests."""

    kind: str
    ranks: int
    sizes: list[float]  # The bytes that cross each link, ascending.
    times_us: list[float]

    def time_us(self, size: float) -> float:
        """Below the table the latency stays, and above it the bandwidth."""
        if size >= self.sizes[-1]:
            return self.times_us[-1] * size / self.sizes[-1]
        if not (at := bisect_left(self.sizes, size)):
            return self.times_us[0]
        (small, large), (short, long) = self.sizes[at - 1 : at + 1], self.times_us[at - 1 : at + 1]
        return short * (long / short) ** (math.log(size / small) / math.log(large / small))


class NetworkTimes:
    def __init__(self, given: str) -> None:
        """`given` is a bandwidth, a file, or a folder of files. Raises InputError."""
        self._given, self._bytes_per_us, self._tables = given, 0.0, list[Table]()
        if rate := _BANDWIDTH.fullmatch(given.strip()):
            self._bytes_per_us = float(rate[1]) * _BYTES_PER_US[rate[2]] / (8 if rate[3] == "b" else 1)
            if not self._bytes_per_us:
                raise InputError(f"--network {given} moves nothing. {_ADVICE}")
            return
        path = Path(given)
        if not (given.strip() and path.exists()):
            raise InputError(f"--network {printable(given)!r} is neither a bandwidth nor a file. {_ADVICE}")
        for file in sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]:
            self._tables += _read(file)
        self._tables = _joined(path, self._tables)
        if not self._tables:
            raise InputError(f"{printable(path)}: it holds no table of sizes and times. {_ADVICE}")

    def time_us(self, call: CollectiveRow) -> float:
        if len(call.group) < 2:
            return 0.0
        size = bus_bytes(call.kind, call.bytes, len(call.group), call.sent_bytes)
        return self._nearest(call).time_us(size) if self._tables else size / self._bytes_per_us

    def notices(self, calls: Iterable[CollectiveRow]) -> list[Notice]:
        doubts = dict.fromkeys(self._doubt(call) for call in calls if self._tables and len(call.group) > 1)
        if not (listed := [each for each in doubts if each]):
            return []
        message = (
            f"{printable(self._given)} does not cover {first_few(listed, 4, '; ')}. They got the time of the "
            "nearest test at the same bytes on each link, which can be far off."
        )
        return [Notice("network_extrapolated", message)]

    def _nearest(self, call: CollectiveRow) -> Table:
        """The group's size counts most, since it decides which links are used."""
        kind, ranks = _tested_as(call)
        return min(self._tables, key=lambda each: (abs(math.log(each.ranks / ranks)), each.kind != kind))

    def _doubt(self, call: CollectiveRow) -> str | None:
        (kind, ranks), table = _tested_as(call), self._nearest(call)
        if kind == "barrier":
            return None
        if table.kind != kind or (table.ranks != ranks and kind != "send"):
            return f"{call.kind} on {ranks:,} ranks"
        size = bus_bytes(call.kind, call.bytes, len(call.group), call.sent_bytes)
        # A table that starts among the small sizes has shown the latency.
        if size < table.sizes[0] / _FAR and table.sizes[0] > 65536:
            return f"{call.kind} far below its smallest size"
        return f"{call.kind} far above its largest size" if size > _FAR * table.sizes[-1] else None


def _joined(path: Path, tables: list[Table]) -> list[Table]:
    """Runs of one test may cover other sizes, or repeat each other."""
    runs: dict[tuple[str, int], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        for size, time_us in zip(table.sizes, table.times_us, strict=True):
            runs[table.kind, table.ranks][size].append(time_us)
    for (kind, ranks), by_size in runs.items():
        if median([max(own) / min(own) for own in by_size.values() if len(own) > 1] or [1]) > _FAR:
            raise InputError(
                f"{printable(path)}: its tests of {kind} on {ranks:,} ranks differ over twofold. Keep only "
                "the one that ran on the job's network."
            )
    return [
        Table(*key, sorted(own), [median(own[size]) for size in sorted(own)]) for key, own in runs.items()
    ]


def _tested_as(call: CollectiveRow) -> tuple[str, int]:
    return "send" if call.kind in POINT_TO_POINT else call.kind, len(call.group)


def _read(path: Path) -> Iterator[Table]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{printable(path)}: {error.strerror}. {_ADVICE}") from None
    before: list[str] = []  # The lines since the last table.
    heading: list[str] = []
    columns: list[str] = []
    rows: list[dict[str, str]] = []
    for line in [*text.splitlines(), "# size time algbw busbw"]:
        # mpirun and srun can put a tag before each line.
        words = re.sub(r"^\s*(\[[\d,]+\]<std\w+>:|\d+:)", "", line).replace("#", " ", 1).split()
        if words[:1] == ["size"] and "busbw" in words:
            if columns:
                yield _table(path, "\n".join(heading), rows)
            heading, before, columns, rows = before, [], words[: words.index("busbw") + 1], []
        elif columns and words and words[0].isdecimal() and len(words) >= len(columns):
            before = []
            rows.append(dict(zip(columns, words, strict=False)))
        else:
            before.append(line)


def _table(path: Path, heading: str, rows: list[dict[str, str]]) -> Table:
    times_us: dict[int, float] = {}
    for row in rows:
        try:
            size, time_us, _, _ = int(row["size"]), *(float(row[key]) for key in ("time", "algbw", "busbw"))
        except (KeyError, ValueError):
            continue  # NCCL's own log can break into a row.
        if not 0 < time_us < math.inf:
            raise InputError(
                f"{printable(path)}: the time for {size:,} bytes is {time_us:g}. Run the test again."
            )
        if size:
            times_us[size], last = time_us, row
    ranks = len(set(re.findall(r"#\s*Rank\s+(\d+)", heading)))
    if not times_us or ranks < 2:
        lack = (
            "a table has no complete row" if not times_us else "it lists fewer than two ranks above a table"
        )
        raise InputError(f"{printable(path)}: {lack}. Give the whole output of a test on several GPUs.")
    named = re.findall(rf"{_PROGRAM.pattern}_perf", heading) or _PROGRAM.findall(path.name.lower())
    kind = _KINDS.get(named[-1].replace("_", ""), named[-1]) if named else _kind_by_columns(last, ranks)
    sizes = sorted(times_us)
    return Table(kind, ranks, [bus_bytes(kind, size, ranks) for size in sizes], [times_us[s] for s in sizes])


def _kind_by_columns(row: dict[str, str], ranks: int) -> str:
    """Older releases do not print the test's name. Those that work in chunks count one rank's elements."""
    reduces, count = row.get("redop", "none") != "none", row.get("count", "")
    is_chunked = count.isdecimal() and int(row["size"]) == int(count) * ranks * _item_bytes(
        row.get("type", "")
    )
    if is_chunked:
        return "reduce_scatter" if reduces else "all_gather"
    if row.get("root", "-1") != "-1":
        return "reduce" if reduces else "broadcast"
    return "all_reduce" if ranks == 2 or float(row["busbw"]) > float(row["algbw"]) else "send"


def _item_bytes(name: str) -> int:
    bits = re.search(r"\d+", name)
    return int(bits[0]) // 8 if bits else {"half": 2, "double": 8}.get(name, 4)
