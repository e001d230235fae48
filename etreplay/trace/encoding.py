"""Arguments as the observer writes them: four parallel lists."""

import math
from typing import Any, NamedTuple

from etreplay.dtypes import cpp_spelling
from etreplay.recorded import Opaque, Packed, TensorRef
from etreplay.trace.model import Argument


class Encoded(NamedTuple):
    values: Any
    shapes: Any
    types: Any
    strides: Any


def encode(arguments: list[Argument]) -> Encoded:
    items = list(map(_encode_one, arguments))
    return Encoded(*([item[column] for item in items] for column in range(len(Encoded._fields))))


def json_float(value: float) -> float | str:
    """JSON has no infinity and no NaN."""
    return float(value) if math.isfinite(value) else str(float(value))


def _encode_one(item: Argument) -> Encoded:
    if type(item) is list:
        inner = encode(item)
        return inner._replace(types=f"GenericList[{','.join(inner.types)}]")
    if type(item) is TensorRef:
        values = [item.id, item.storage, item.offset, item.numel, item.itemsize, item.device]
        return Encoded(
            values, list(item.shape), f"Tensor({cpp_spelling(item.dtype)})", list(item.strides or ())
        )
    value, kind = _scalar(item)
    return Encoded(value, [], kind, [])


def _scalar(item: Argument) -> tuple[Any, str]:
    if isinstance(item, float):
        return json_float(item), "Double"
    if type(item) in (bool, int, str):
        return item, {bool: "Bool", int: "Int", str: "String"}[type(item)]
    if item is None:
        return "<None>", "None"
    kind = item.type if type(item) is Opaque else "Object" if type(item) is Packed else "ComplexDouble"
    return f"<{kind}>", kind
