"""The one table of dtypes: torch's names and numbers, their sizes, and how traces spell them."""

from typing import NamedTuple


class Dtype(NamedTuple):
    name: str  # As in torch.
    itemsize: int
    # C++ spellings. The first is what the observer writes on Linux, and the rest come from other compilers.
    spellings: tuple[str, ...] = ()


# In the order of torch's ScalarType, whose numbers are what a trace writes for a dtype argument.
_TABLE = [
    Dtype("uint8", 1, ("unsigned char", "byte")),
    Dtype("int8", 1, ("signed char", "char")),
    Dtype("int16", 2, ("short int", "short")),
    Dtype("int32", 4, ("int",)),
    Dtype("int64", 8, ("long int", "long", "long long", "long long int", "__int64")),
    Dtype("float16", 2, ("c10::Half",)),
    Dtype("float32", 4, ("float",)),
    Dtype("float64", 8, ("double",)),
    Dtype("complex32", 4, ("c10::complex<c10::Half>",)),
    Dtype("complex64", 8, ("c10::complex<float>",)),
    Dtype("complex128", 16, ("c10::complex<double>",)),
    Dtype("bool", 1, ("bool",)),
    Dtype("qint8", 1),
    Dtype("quint8", 1),
    Dtype("qint32", 4),
    Dtype("bfloat16", 2, ("c10::BFloat16",)),
    *(Dtype(name, 1) for name in ("quint4x2", "quint2x4", "bits1x8", "bits2x4", "bits4x2", "bits8")),
    Dtype("bits16", 2),
    *(
        Dtype(f"float8_{bits}", 1, (f"c10::Float8_{bits}",))
        for bits in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz")
    ),
    Dtype("uint16", 2, ("short unsigned int", "unsigned short")),
    Dtype("uint32", 4, ("unsigned int",)),
    Dtype(
        "uint64",
        8,
        (
            "long unsigned int",
            "unsigned long",
            "long long unsigned int",
            "unsigned long long",
            "unsigned __int64",
        ),
    ),
    *(Dtype(f"{kind}{bits}", 1) for kind in ("uint", "int") for bits in range(1, 8)),
    Dtype("float8_e8m0fnu", 1, ("c10::Float8_e8m0fnu",)),
    Dtype("float4_e2m1fn_x2", 1, ("c10::Float4_e2m1fn_x2",)),
]
DTYPES = {dtype.name: dtype for dtype in _TABLE}

# What a Python bool, int, float and complex look like in a Tensor argument.
NUMBER_DTYPES = frozenset({"bool", "int64", "float64", "complex128"})


def _normalised(spelling: str) -> str:
    for noise in ("struct ", "class ", "c10::", "at::", "torch::headeronly::"):
        spelling = spelling.replace(noise, "")
    return spelling.replace(" >", ">").strip().lower()


_BY_SPELLING = {_normalised(spelling): dtype.name for dtype in _TABLE for spelling in dtype.spellings}
_NAMED_AS_IN_TORCH = ("float8_", "float4_", "qint", "quint", "bits")


def dtype_name(spelling: str) -> str:
    """torch's name for a C++ element type. An unknown spelling is returned as written."""
    bare = _normalised(spelling)
    return _BY_SPELLING.get(bare, bare if bare.startswith(_NAMED_AS_IN_TORCH) else spelling)


def cpp_spelling(name: str) -> str:
    """The reverse of `dtype_name`."""
    if name not in DTYPES:
        return name
    return next(iter(DTYPES[name].spellings), f"c10::{name}")


def is_integral(name: str) -> bool:
    return name.startswith(("int", "uint"))


def is_inexact(name: str) -> bool:
    return name.startswith(("float", "bfloat", "complex"))
