"""Grouping a step's ops into distinct calls, and pairing each backward call with its forward."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from etreplay.core.recorded import Opaque, Packed, leaves, strides_of
from etreplay.graph.model import COLLECTIVE, WAIT, Buffer, Graph, Number, Op, StorageOf, Value
from etreplay.operators import traits
from etreplay.operators.enums import ENUMS
from etreplay.trace.model import EVALUATE_LABEL, SCOPE_BACKWARD, Node

_SHOWN_ITEMS = 8


@dataclass(eq=False)
class Distinct:
    ops: list[Op]
    backward: Counter[Distinct] = field(default_factory=Counter)

    @property
    def first(self) -> Op:
        return self.ops[0]


def distinct_calls(graph: Graph) -> list[Distinct]:
    """The step's distinct calls, in order of first appearance."""
    by_key: dict[tuple, Distinct] = {}
    of_op: dict[Op, Distinct] = {}
    for op in graph.ops:
        call = of_op[op] = by_key.setdefault(_key(op), Distinct([]))
        call.ops.append(op)
    makers: dict[int, Op] = {}
    for op in graph.ops:
        if op.context.phase != "backward":
            # Ops show the number that autograd will give out next, so the last to show one is who got it.
            makers.update(dict.fromkeys(_sequence_numbers(op.node), op))
        elif forward := makers.get(_backward_number(op.node)):
            of_op[forward].backward[of_op[op]] += 1
    return list(by_key.values())


def communicates(op: Op) -> bool:
    return op.kind in (COLLECTIVE, WAIT) or op.name.startswith(traits.COMMUNICATION)


def _key(op: Op) -> tuple:
    """Results count too: they show whether it copied, and what data did to its shape."""
    buffers: dict[Buffer, int] = {}

    def key(item: Any) -> Any:
        if type(item) is Value:
            ref = item.ref
            return (
                ref.dtype,
                ref.shape,
                strides_of(ref),
                ref.device,
                buffers.setdefault(item.buffer, len(buffers)),
            )
        if type(item) is StorageOf:
            return key(item.value)
        if type(item) is Packed:
            return item._replace(id=0)
        return tuple(map(key, item)) if type(item) is list else repr(item)

    kernel = op.node.attr("kernel_file"), op.node.attr("problem")
    call = key(op.args), key(leaves(op.results, Value))
    return op.name, op.operator.overload_name, op.context.phase, kernel, call


def _sequence_numbers(node: Node) -> list[int]:
    nodes = [node]
    for each in nodes:
        nodes += each.children
    return [each.sequence for each in nodes if each.sequence >= 0]


def _backward_number(node: Node) -> int:
    """Reductions of a gradient hang beside the backward function, under a label that may have no number."""
    label = node.parent
    while label is not None:
        if not label.schema and label.sequence >= 0:
            return label.sequence
        if label.name.startswith(EVALUATE_LABEL):
            return next((child.sequence for child in label.children if child.scope == SCOPE_BACKWARD), -1)
        label = label.parent
    return -1


def arguments_text(op: Op) -> str:
    """Strides are shown unless they are contiguous, and arguments unless they have their default."""
    if communicates(op) or not op.operator.recorded:
        return op.shapes
    shown = []
    for parameter, value in zip(op.operator.recorded, op.args, strict=False):
        if value is None or (parameter.has_default and value == parameter.default):
            continue
        enum = ENUMS.get(parameter.bare_type, {})
        if type(value) is int and value in enum:
            if enum[value] != torch.strided:
                shown.append(f"{parameter.name}={str(enum[value]).removeprefix('torch.')}")
            continue
        is_tensor = any(leaves([value], Value))
        shown.append(_text(value) if is_tensor else f"{parameter.name}={_text(value)}")
    return ", ".join(shown)


def _text(item: Any) -> str:
    if type(item) is Value:
        is_dense = strides_of(item.ref) == strides_of(item.ref._replace(strides=None))
        return repr(item) if is_dense else f"{item!r} strides {list(strides_of(item.ref))}"
    if type(item) is list:
        rest = [f"{len(item) - _SHOWN_ITEMS} more"] if len(item) > _SHOWN_ITEMS else []
        return f"[{', '.join([*map(_text, item[:_SHOWN_ITEMS]), *rest])}]"
    if type(item) is Number:
        return "?" if item.value is None else _text(item.value)
    if type(item) is Packed:
        return f"packed {item.dtype}{list(item.shape)}"
    if type(item) in (Opaque, StorageOf):
        return "?"
    return f"{item:.6g}" if isinstance(item, float) else repr(item)
