"""Decoding a node's arguments, late, from the bytes that its reader kept.

Those bytes are the observer's own: `VALUES, "shapes": SHAPES, "types": TYPES[, "strides": STRIDES]`.
All that follows the values repeats from node to node, so it is parsed once and kept as converters.
"""

from collections.abc import Iterator
from typing import Any

import orjson

from etreplay.errors import InputError
from etreplay.recorded import TensorRef
from etreplay.text import excerpt
from etreplay.trace.model import Argument, Node
from etreplay.trace.parsed import Damage
from etreplay.trace.repair import parse_repaired
from etreplay.trace.values import Converter, Malformed, converters

_SHAPES_KEY = b'shapes": '
_CACHED_SIGNATURES = 50_000


def pack(values: Any, shapes: Any, types: Any, strides: Any = None) -> bytes:
    """The bytes for arguments that arrived already parsed."""
    try:
        raw = b'%b, "shapes": %b, "types": %b' % (
            orjson.dumps(values),
            orjson.dumps(shapes),
            orjson.dumps(types),
        )
        return raw if strides is None else b'%b, "strides": %b' % (raw, orjson.dumps(strides))
    except orjson.JSONEncodeError:  # Too deep or too large. It is an error only if the node is decoded.
        return b"?"


def slots(arguments: list[Argument]) -> Iterator[tuple[list[Argument], int]]:
    """Where each argument that is no list stands, in order."""
    for position, argument in enumerate(arguments):
        if type(argument) is list:
            yield from slots(argument)
        else:
            yield arguments, position


class JsonDecoder:
    def __init__(self, damage: Damage) -> None:
        self.damage = damage
        self._converters: dict[bytes, list[Converter]] = {}

    def decode(self, node: Node, raw: bytes) -> list[Argument]:
        head, _, signature = raw.rpartition(_SHAPES_KEY)
        try:
            plan = self._converters.get(signature)
            if plan is None:
                plan = self._plan(node, signature)
            text = head[: head.rfind(b",")]
            try:
                values = orjson.loads(text)
            except orjson.JSONDecodeError:
                values = self._repair(text)
            if type(values) is not list or (len(values) != len(plan) and node.parent_id):
                raise Malformed(f"it has {len(plan)} types but the values {excerpt(values)}")
            return [convert(value) for convert, value in zip(plan, values)]  # noqa: B905
        except Malformed as fault:
            raise self.refusal(node, fault) from None

    def refusal(self, node: Node, fault: Malformed) -> InputError:
        return InputError(
            f"{self.damage.label}: node {node.id} ({excerpt(node.name)}) has malformed arguments: {fault}. "
            "Record the trace again, or go back to an unedited copy."
        )

    def _plan(self, node: Node, signature: bytes) -> list[Converter]:
        text = b'{"shapes": %b}' % signature.replace(b'"input_', b'"').replace(b'"output_', b'"')
        try:
            fields = orjson.loads(text)
        except orjson.JSONDecodeError:
            fields = self._repair(text)
        shapes, types = fields["shapes"], fields.get("types")
        if not node.parent_id and type(shapes) is type(types) is list and len(shapes) != len(types):
            whole = min(len(shapes), len(types))  # The observer gave up half-way through an argument.
            return converters(types[:whole], shapes[:whole], fields.get("strides"))
        if len(self._converters) >= _CACHED_SIGNATURES:
            self._converters.clear()
        plan = self._converters[signature] = converters(types, shapes, fields.get("strides"))
        return plan

    def _repair(self, text: bytes) -> Any:
        repaired = parse_repaired(text)
        if repaired is None or repaired.rest.strip():
            raise Malformed("they are not JSON, or nest too deeply")
        for fault in repaired.faults:
            self.damage.note("repaired", fault)
        return repaired.value


class ShiftedDecoder:
    """Keeps the tensors of a file's later traces apart from those of its first."""

    def __init__(self, inner: Any, shift: int) -> None:
        self._inner = inner
        self._shift = shift

    def decode(self, node: Node, raw: bytes) -> list[Argument]:
        arguments = self._inner.decode(node, raw)
        for holder, position in slots(arguments):
            tensor = holder[position]
            if type(tensor) is TensorRef:
                storage = tensor.storage and tensor.storage + self._shift
                holder[position] = tensor._replace(id=tensor.id + self._shift, storage=storage)
        return arguments
