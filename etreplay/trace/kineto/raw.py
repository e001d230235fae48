"""The profiler's file as this process wrote it, searched and patched in place of being parsed.

It can be huge, and one quote in a label makes it invalid JSON. The recorder uses this where only torch is
installed.
"""

import json
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from etreplay.core.files import Patch, mapped
from etreplay.core.recorded import TensorRef, leaves
from etreplay.core.variation import StepSize
from etreplay.operators import traits
from etreplay.trace.model import STEP_LABEL, Node

OPERATOR = re.compile(r"\w+::\w+")
_STRINGS = rb'\[(?:\s*"[^"\n]*",?)*\s*\]'
_CPU_OP = re.compile(rb'"cat": "cpu_op",\s*"name": "([^"\n]*)",[^{}]*?"ts": ([\d.]+)[^{}]*\{([^{}]*)\}')
_STEP = re.compile(
    rb'"user_annotation",\s*"name": "%b(\d+)",[^{}]*?"ts": ([\d.]+),\s*"dur": ([\d.]+)' % STEP_LABEL.encode()
)
_DIMS = re.compile(rb'"Input Dims": ([][\d, ]*)')
_RECORD_ID = re.compile(rb'"Record function id": (\d+)')
_CONCRETE_INPUTS = re.compile(rb'"Concrete Inputs": (' + _STRINGS + rb")")
_INPUT_TYPES = re.compile(rb'"Input type": (' + _STRINGS + rb")")
_START = re.compile(rb'"ts": ([\d.]+)[^{}]*\{[^{}]*"Record function id": (\d+)')
_MEMORY_EVENT = re.compile(rb'"name": "\[memory\]",[^{}]*"ts": ([\d.]+)[^{}]*(\{[^{}]*\})')
_HOST = re.compile(rb'\s*"(?:host_name|traceName)": "[^\n]*?"\s*,|,\s*"(?:host_name|traceName)": "[^\n]*"')
_EVENT = re.compile(
    rb'"name": "(?P<name>[^"\n]*)",\s*"pid": \d+,\s*"tid": (?P<thread>\d+),\s*"ts": (?P<start>[\d.]+),'
    rb'\s*"dur": (?P<length>[\d.]+)\s*,\s*"args": (?P<args>\{[^{}]*\})'
)
_NAME_WITH_QUOTE = re.compile(rb'"name": "([^"\n]*"(?!,)[^\n]*?)",(?=\s*"pid")')
_CPU, _CUDA = 0, 1  # Device types.


class MemoryEvent(NamedTuple):
    at_us: float
    device: str
    address: int
    nbytes: int  # Negative for a free.
    total_bytes: int  # Afterwards. On a CPU it counts only what a profiler saw being allocated.


class ProfiledOps(NamedTuple):
    input_types: dict[str, set[str]]  # For each operator name, every type that its inputs had.
    sizes: dict[int, StepSize]  # By the step's number.


def profiled_ops(path: Path) -> ProfiledOps:
    with mapped(path) as text:
        steps = sorted(
            (float(start), float(length), int(number)) for number, start, length in _STEP.findall(text)
        )
        starts_us, calls = (
            [start for start, _, _ in steps],
            defaultdict[int, Counter[tuple[bytes, ...]]](Counter),
        )
        for name, start, args in map(re.Match.groups, _CPU_OP.finditer(text)):
            at = bisect_right(starts_us, start_us := float(start)) - 1
            listed, dims = _INPUT_TYPES.search(args), _DIMS.search(args)
            is_inside = at >= 0 and start_us <= sum(steps[at][:2])
            calls[steps[at][2] if is_inside else -1][
                name, listed[1] if listed else b"[]", dims[1] if dims else b""
            ] += 1
    found = ProfiledOps({}, {number: StepSize() for *_, number in steps})
    for number, own in calls.items():
        for (raw_name, listed_types, shapes), count in own.items():
            operator = raw_name.decode(errors="replace")
            found.input_types.setdefault(operator, set()).update(json.loads(listed_types))
            if number in found.sizes and OPERATOR.fullmatch(operator):
                found.sizes[number].add(operator, shapes.decode(), count)
    return found


def concrete_inputs(path: Path) -> dict[int, list[str]]:
    """The scalar inputs of each call as text, at full precision, by record function id."""
    inputs = {}
    with mapped(path) as text:
        for _, _, args in map(re.Match.groups, _CPU_OP.finditer(text)):
            record_id, listed = _RECORD_ID.search(args), _CONCRETE_INPUTS.search(args)
            if record_id and listed:
                inputs[int(record_id[1])] = json.loads(listed[1])
    return inputs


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


@lru_cache(maxsize=4096)
def escaped(name: bytes) -> bytes:
    """torch writes a label as it is, quotes and all."""
    with suppress(ValueError):
        json.loads(b'"%b"' % name)
        return name
    return json.dumps(name.decode(errors="replace"))[1:-1].encode()


def with_valid_names(text: bytes) -> list[Patch]:
    return [(found.span(1), escaped(found[1])) for found in _NAME_WITH_QUOTE.finditer(text)]


def without_host_names(text: bytes) -> list[Patch]:
    return [(found.span(), b"") for found in _HOST.finditer(text)]


class EditedCall:
    """A profiled call. After `read_inputs`, change `node`, and `patch` gives the same change to the file."""

    def __init__(self, node: Node, event: re.Match[bytes]) -> None:
        self.node, self._event = node, event
        self._concrete = _CONCRETE_INPUTS.search(event.string, *event.span("args"))
        self.numbers_text = self._concrete[1] if self._concrete else b""

    def read_inputs(self) -> None:
        """Raises ValueError if a label's own text breaks them."""
        self._before = self.node.inputs = _shown_arguments(json.loads(self._event["args"]))

    def patch(self) -> Patch:
        assert self._concrete is not None
        texts = zip(json.loads(self.numbers_text), self._before, self.node.inputs, strict=False)
        changed = [text if new == old else str(new) for text, old, new in texts]
        return self._concrete.span(1), json.dumps(changed).encode()


def edited_calls(text: bytes) -> list[EditedCall]:
    """In start order, each with its parent."""
    events = sorted(_EVENT.finditer(text), key=lambda each: (float(each["start"]), -float(each["length"])))
    calls: list[EditedCall] = []
    open_calls: dict[int, list[tuple[float, Node]]] = {}
    for event in events:
        name, start_us = event["name"].decode(errors="replace"), float(event["start"])
        node = Node(len(calls), name, thread=int(event["thread"]), schema=name * name.startswith(traits.ATEN))
        stack = open_calls.setdefault(node.thread, [])
        while stack and stack[-1][0] <= start_us:
            stack.pop()
        node.parent = stack[-1][1] if stack else None
        stack.append((start_us + float(event["length"]), node))
        calls.append(EditedCall(node, event))
    return calls


def _shown_arguments(args: dict[str, Any]) -> list[Any]:
    """A profile does not tell tensors apart, so those of one layout count as one storage."""

    def decoded(text: str, shape: Any, strides: Any, kind: str | None) -> Any:
        if kind and not text and not kind.startswith(("Scalar", "TensorList")):
            layout = tuple(leaves(shape or [], int)), tuple(leaves(strides, int)) if strides else None
            return TensorRef(0, hash(layout), 0, 0, 1, "cpu", kind, *layout)
        with suppress(TypeError, ValueError):
            return json.loads(text + "0" * text.endswith("."))
        return None

    columns = (args.get(key, ()) for key in ("Concrete Inputs", "Input Dims", "Input Strides", "Input type"))
    return [decoded(*each) for each in zip_longest(*columns)]
