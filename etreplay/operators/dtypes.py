"""Dtypes and the other enumerations that a trace writes as numbers."""

import torch

_BY_NUMBER = """
uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 qint32
bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz
float8_e4m3fnuz uint16 uint32 uint64 uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6
int7 float8_e8m0fnu float4_e2m1fn_x2
"""

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _BY_NUMBER.split()}

ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": dict(enumerate(DTYPES.values())),
    "Layout": {
        0: torch.strided,
        1: torch.sparse_coo,
        2: torch.sparse_csr,
        4: torch.sparse_csc,
        5: torch.sparse_bsr,
        6: torch.sparse_bsc,
        7: torch.jagged,
    },
    "MemoryFormat": dict(
        enumerate(
            (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
        )
    ),
}

# What a Python bool, int, float and complex look like in a Tensor argument.
NUMBER_DTYPES = frozenset({"bool", "int64", "float64", "complex128"})


def is_integral(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def is_inexact(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
