"""An op's arguments as Chakra keeps them: the observer's four parallel lists, printed by Python."""

import math
from itertools import count
from typing import Any, NamedTuple

import orjson

from etreplay.dtypes import DTYPES, cpp_spelling
from etreplay.graph.model import Buffer, Number, Op, StorageOf, Value
from etreplay.recorded import Opaque, Packed, TensorRef, leaves

_FIRST_NUMBER_ID = 1 << 48  # Past any id that the observer gives out.


class Written(NamedTuple):
    values: Any
    shapes: Any
    types: Any
    strides: Any


class ArgumentWriter:
    """Each life of a storage gets an id of its own, where the observer's are recycled addresses."""

    def __init__(self) -> None:
        self._ids = count(_FIRST_NUMBER_ID)
        self._buffers: dict[Buffer, int] = {}
        self._addresses: dict[int, int] = {}  # Of the current op, for the arguments that are as recorded.

    def start(self, op: Op) -> None:
        values = (*op.reads, *leaves(op.results, Value))
        self._addresses = {value.ref.storage: self._storage(value) for value in values}

    def write(self, arguments: list[Any]) -> Written:
        items = [self._item(argument) for argument in arguments]
        return Written(*([item[column] for item in items] for column in range(len(Written._fields))))

    def _storage(self, value: Value) -> int:
        return value.ref.storage and self._buffers.setdefault(value.buffer, len(self._buffers) + 1)

    def _item(self, item: Any) -> Written:
        if type(item) is list:
            inner = self.write(item)
            return inner._replace(types=f"GenericList[{','.join(inner.types)}]")
        if type(item) is Value:
            return _tensor(item.ref, self._storage(item))
        if type(item) is TensorRef:
            return _tensor(item, item.storage and self._addresses.setdefault(item.storage, next(self._ids)))
        if type(item) is Number and (item.value is None or isinstance(item.value, complex)):
            id = next(self._ids)
            return _tensor(TensorRef(id, id, 0, 1, DTYPES[item.kind].itemsize, "cpu", item.kind, (), ()), id)
        if type(item) is Number:
            item = {"bool": bool, "int64": int, "float64": float}[item.kind](item.value)
        value, kind = _scalar(item)
        return Written(value, [], kind, [])


def _tensor(ref: TensorRef, storage: int) -> Written:
    values = [ref.id, storage, ref.offset, ref.numel, ref.itemsize, ref.device]
    return Written(values, list(ref.shape), f"Tensor({cpp_spelling(ref.dtype)})", list(ref.strides or ()))


def _scalar(item: Any) -> tuple[Any, str]:
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else str(float(item)), "Double"
    if type(item) in (bool, int, str):
        return item, {bool: "Bool", int: "Int", str: "String"}[type(item)]
    if item is None:
        return "<None>", "None"
    kinds: dict[type, str] = {StorageOf: "Storage", Packed: "Object"}
    kind = item.type if type(item) is Opaque else kinds.get(type(item), "ComplexDouble")
    return f"<{kind}>", kind


def ranges_text(op: Op) -> str | None:
    """The attribute tensor_range, whose keys count the tensors among the inputs as they are written here."""
    ranges, position = {}, count()

    def visit(items: list[Any]) -> None:
        for item in items:
            if type(item) is list:
                visit(item)
            elif type(item) is Value:
                index, facts = next(position), (op.saved or {}).get(item)
                if facts and facts.range:
                    ranges[str(index)] = facts.range
            elif type(item) is Number and (item.value is None or isinstance(item.value, complex)):
                next(position)

    visit(op.args if op.saved else [])
    return orjson.dumps(ranges).decode() if ranges else None
