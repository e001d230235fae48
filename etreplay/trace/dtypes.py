"""From a C++ compiler's spelling of an element type to torch's name for it."""

_SPELLINGS = {
    "uint8": ("unsigned char", "byte"),
    "int8": ("signed char", "char"),
    "int16": ("short int", "short"),
    "int32": ("int",),
    "int64": ("long int", "long", "long long", "long long int", "__int64"),
    "uint16": ("short unsigned int", "unsigned short"),
    "uint32": ("unsigned int",),
    "uint64": (
        "long unsigned int",
        "unsigned long",
        "long long unsigned int",
        "unsigned long long",
        "unsigned __int64",
    ),
    "float16": ("half",),
    "float32": ("float",),
    "float64": ("double",),
    "complex32": ("complex<half>",),
    "complex64": ("complex<float>",),
    "complex128": ("complex<double>",),
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_NAMED_ALIKE = ("bool", "bfloat16", "float8_", "float4_", "qint", "quint", "bits")


def dtype_name(spelling: str) -> str:
    """An unknown spelling is returned as written."""
    bare = spelling
    for noise in ("struct ", "class ", "c10::", "at::", "torch::headeronly::"):
        bare = bare.replace(noise, "")
    bare = bare.replace(" >", ">").strip().lower()
    return _NAMES.get(bare, bare if bare.startswith(_NAMED_ALIKE) else spelling)
