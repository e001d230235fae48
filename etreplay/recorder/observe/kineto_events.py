"""The little that the recorder needs from a Kineto file.

Searched rather than parsed: the file can be huge, and one quote in a label makes it invalid JSON.
"""

import json
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_STRINGS = rb'\[(?:\s*"[^"\n]*",?)*\s*\]'
_OPERATOR = re.compile(rb'"cat": "cpu_op",\s*"name": "([^"\n]*)",[^{}]*\{([^{}]*)\}')
_RECORD_ID = re.compile(rb'"Record function id": (\d+)')
_CONCRETE_INPUTS = re.compile(rb'"Concrete Inputs": (' + _STRINGS + rb")")
_KERNEL_FILE = re.compile(rb'"kernel_file": "([^"\n]+\.py)"')
_INPUT_TYPES = re.compile(rb'"Input type": (' + _STRINGS + rb")")
_START = re.compile(rb'"ts": ([\d.]+)[^{}]*\{[^{}]*"Record function id": (\d+)')
_MEMORY_EVENT = re.compile(rb'"name": "\[memory\]",[^{}]*"ts": ([\d.]+)[^{}]*(\{[^{}]*\})')
_CPU, _CUDA = 0, 1  # Device types.


class MemoryEvent(NamedTuple):
    at_us: float
    device: str
    address: int
    nbytes: int  # Negative for a free.
    total_bytes: int  # Afterwards. On a CPU it counts only what a profiler saw being allocated.


def input_types(path: Path) -> dict[str, set[str]]:
    """For each operator name, every type that its inputs had."""
    with mapped(path) as text:
        calls = {(name, found[1]) for name, args in _operators(text) if (found := _INPUT_TYPES.search(args))}
    types: dict[str, set[str]] = {}
    for name, listed in calls:
        types.setdefault(name.decode(errors="replace"), set()).update(json.loads(listed))
    return types


def concrete_inputs(path: Path) -> dict[int, list[str]]:
    """The scalar inputs of each call as text, at full precision, by record function id."""
    inputs = {}
    with mapped(path) as text:
        for _, args in _operators(text):
            record_id, listed = _RECORD_ID.search(args), _CONCRETE_INPUTS.search(args)
            if record_id and listed:
                inputs[int(record_id[1])] = json.loads(listed[1])
    return inputs


def kernel_files(path: Path) -> set[Path]:
    """The source files of the Triton kernels that ran. None are known without a profile."""
    if not path.exists():
        return set()
    with mapped(path) as text:
        return {Path(os.fsdecode(name)) for name in _KERNEL_FILE.findall(text)}


def start_times(path: Path) -> dict[int, float]:
    """When each call began, by its record function id."""
    with mapped(path) as text:
        return {int(record_id): float(start) for start, record_id in _START.findall(text)}


def memory_events(path: Path) -> list[MemoryEvent]:
    with mapped(path) as text:
        found = [(float(time), json.loads(args)) for time, args in _MEMORY_EVENT.findall(text)]
    return [
        MemoryEvent(
            at_us,
            "cpu" if args["Device Type"] == _CPU else f"cuda:{args['Device Id']}",
            args["Addr"],
            args["Bytes"],
            args["Total Allocated"],
        )
        for at_us, args in found
        if args["Device Type"] in (_CPU, _CUDA)
    ]


def _operators(text: mmap.mmap) -> Iterator[tuple[bytes, bytes]]:
    return ((found[1], found[2]) for found in _OPERATOR.finditer(text))


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        yield text
