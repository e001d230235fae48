"""The profiler's file as this process wrote it, searched and patched in place of being parsed.

It can be huge, and one quote in a label makes it invalid JSON. The recorder uses this where only torch is
installed.
"""

import json
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from etreplay.core.files import Patch, Text, mapped
from etreplay.core.recorded import TensorRef, leaves
from etreplay.core.variation import StepSize
from etreplay.operators import traits
from etreplay.trace.model import STEP_LABEL, Node

OPERATOR = re.compile(r"\w+::\w+")
_STRINGS = rb'\[(?:\s*"[^"]*",?)*\s*\]'
# Its name, thread, start, length and arguments.
_CALL = (
    rb'"name": "([^"]*)",\s*"pid": \d+,\s*"tid": (\d+),\s*"ts": ([\d.]+),\s*"dur": ([\d.]+)\s*,'
    rb'\s*"args": (\{[^}]*\})'
)
_ARGS = 5
_ANY_CALL, _CPU_OP = re.compile(_CALL), re.compile(rb'"cat": "cpu_op",\s*' + _CALL)
_STEP = re.compile(
    rb'"user_annotation",\s*"name": "%b(\d+)",[^{}]*?"ts": ([\d.]+),\s*"dur": ([\d.]+)' % STEP_LABEL.encode()
)
_DIMS = re.compile(rb'"Input Dims": ([][\d, ]*)')
_RECORD_ID = re.compile(rb'"Record function id": (\d+)')
_CONCRETE_INPUTS = re.compile(rb'"Concrete Inputs": (' + _STRINGS + rb")")
_INPUT_TYPES = re.compile(rb'"Input type": (' + _STRINGS + rb")")
_MEMORY_EVENT = re.compile(rb'"name": "\[memory\]",[^{]*"ts": ([\d.]+)[^{]*(\{[^}]*\})')
_HOST = re.compile(rb'"(?:host_name|traceName)": "[^\n]*?"(\s*,|(?=\s*\}))')
_NAME_WITH_QUOTE = re.compile(rb'"name": "([^"]*"(?!,)[^\n]*?)",(?=\s*"pid")')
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
        for name, _, start, _, args in map(re.Match.groups, _CPU_OP.finditer(text)):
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


class ObservedCalls(NamedTuple):
    """By record function id."""

    starts_us: dict[int, float]
    numbers: dict[int, bytes]  # A JSON list of texts: the scalar inputs at full precision.


def observed_calls(path: Path) -> ObservedCalls:
    found = ObservedCalls({}, {})
    with mapped(path) as text:
        for _, _, start, _, args in map(re.Match.groups, _ANY_CALL.finditer(text)):
            if record := _RECORD_ID.search(args):
                found.starts_us[record_id := int(record[1])] = float(start)
                if listed := _CONCRETE_INPUTS.search(args):
                    found.numbers[record_id] = listed[1]
    return found


def memory_events(path: Path) -> list[MemoryEvent]:
    with mapped(path) as text:
        found = _MEMORY_EVENT.findall(text)
    every = json.loads(b"[%b]" % b",".join(args for _, args in found))
    return [
        MemoryEvent(
            float(at_us),
            "cpu" if args["Device Type"] == _CPU else f"cuda:{args['Device Id']}",
            args["Addr"],
            args["Bytes"],
            args["Total Allocated"],
        )
        for (at_us, _), args in zip(found, every, strict=True)
        if args["Device Type"] in (_CPU, _CUDA)
    ]


@lru_cache(maxsize=4096)
def escaped(name: bytes) -> bytes:
    """torch writes a label as it is, quotes and all."""
    with suppress(ValueError):
        json.loads(b'"%b"' % name)
        return name
    return json.dumps(name.decode(errors="replace"))[1:-1].encode()


def with_valid_names(text: Text) -> list[Patch]:
    return [(found.span(1), escaped(found[1])) for found in _NAME_WITH_QUOTE.finditer(text)]


def without_host_names(text: Text) -> list[Patch]:
    """Each goes with the comma after it, or the last with that before it."""
    return [
        ((found.start() if found[1] else text.rfind(b",", 0, found.start()), found.end()), b"")
        for found in _HOST.finditer(text)
    ]


class EditedCall:
    """A profiled call. Change `node`, and `patch` gives the same change to the file."""

    def __init__(self, node: Node, event: re.Match[bytes]) -> None:
        """Raises ValueError if a label's own text breaks its arguments."""
        self.node, self._event = node, event
        self._before = node.inputs = _shown_arguments(json.loads(event[_ARGS]))

    def patch(self) -> Patch:
        listed = _CONCRETE_INPUTS.search(self._event.string, *self._event.span(_ARGS))
        assert listed is not None
        texts = zip(json.loads(listed[1]), self._before, self.node.inputs, strict=False)
        changed = [text if new == old else str(new) for text, old, new in texts]
        return listed.span(1), json.dumps(changed).encode()


def edited_calls(
    text: Text, is_wanted: Callable[[str, bytes, bytes], bool]
) -> tuple[list[Node], list[EditedCall]]:
    """Every call in start order, with its parent, and those that can be edited.

    `is_wanted` gets a call's name, and its scalar inputs and its shapes as the file has them.
    """
    events = sorted(_ANY_CALL.finditer(text), key=lambda each: (float(each[3]), -float(each[4])))
    nodes: list[Node] = []
    edited: list[EditedCall] = []
    open_calls = defaultdict[bytes, list[tuple[float, Node]]](list)
    for event in events:
        raw_name, thread, start, length, args = event.groups()
        name, start_us, stack = decoded_name(raw_name), float(start), open_calls[thread]
        node = Node(len(nodes), name, thread=int(thread), schema=name * name.startswith(traits.ATEN))
        while stack and stack[-1][0] <= start_us:
            stack.pop()
        node.parent = stack[-1][1] if stack else None
        stack.append((start_us + float(length), node))
        nodes.append(node)
        listed, dims = _CONCRETE_INPUTS.search(args), _DIMS.search(args)
        if listed and is_wanted(name, listed[1], dims[1] if dims else b""):
            with suppress(ValueError):
                edited.append(EditedCall(node, event))
    return nodes, edited


@lru_cache(maxsize=4096)
def decoded_name(name: bytes) -> str:
    return name.decode(errors="replace")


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
