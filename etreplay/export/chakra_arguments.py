"""An op's arguments as Chakra keeps them: the observer's four parallel lists, printed by Python."""

from itertools import count
from typing import Any

import orjson

from etreplay.dtypes import DTYPES
from etreplay.graph.model import Buffer, Number, Op, StorageOf, Value
from etreplay.recorded import Opaque, TensorRef, leaves
from etreplay.trace.encoding import Encoded, encode

_FIRST_NUMBER_ID = 1 << 48  # Past any id that the observer gives out.


class ArgumentWriter:
    """Each life of a storage gets an id of its own, where the observer's are recycled addresses."""

    def __init__(self) -> None:
        self._ids = count(_FIRST_NUMBER_ID)
        self._buffers: dict[Buffer, int] = {}
        self._addresses: dict[int, int] = {}  # Of the current op, for the arguments that are as recorded.

    def start(self, op: Op) -> None:
        values = (*op.reads, *leaves(op.results, Value))
        self._addresses = {value.ref.storage: self._storage(value) for value in values}

    def write(self, arguments: list[Any]) -> Encoded:
        return encode(self._as_recorded(arguments))

    def _storage(self, value: Value) -> int:
        return value.ref.storage and self._buffers.setdefault(value.buffer, len(self._buffers) + 1)

    def _as_recorded(self, item: Any) -> Any:
        if type(item) is list:
            return list(map(self._as_recorded, item))
        if type(item) is Value:
            return item.ref._replace(storage=self._storage(item))
        if type(item) is TensorRef:
            return item._replace(
                storage=item.storage and self._addresses.setdefault(item.storage, next(self._ids))
            )
        if type(item) is Number and (item.value is None or isinstance(item.value, complex)):
            id = next(self._ids)
            return TensorRef(id, id, 0, 1, DTYPES[item.kind].itemsize, "cpu", item.kind, (), ())
        if type(item) is Number:
            return {"bool": bool, "int64": int, "float64": float}[item.kind](item.value)
        return Opaque("Storage") if type(item) is StorageOf else item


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
