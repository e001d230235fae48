"""The sources of Triton kernels that go with a trace. The recorder needs this too, with only torch."""

import ast
import base64
import hashlib
from typing import NamedTuple

from etreplay.trace.model import NOT_COPIED

_LONGEST_MODULE = 64 << 20


class Source(NamedTuple):
    file: str  # A name that follows from the text.
    text: bytes
    functions: tuple[str, ...] = ()  # Those of the user's that it holds.


UNKNOWN = Source(NOT_COPIED, b"")


def embedded_kernels(module: bytes) -> dict[str, bytes]:
    """The kernel sources that a compiled graph's module holds as strings, by the names of their variables."""
    if b"async_compile.triton(" not in module or len(module) > _LONGEST_MODULE:
        return {}
    try:
        statements = ast.parse(module).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    sources = {}
    for statement in statements:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(attr="triton"), [_, ast.Constant(str(source))])
            ):
                sources[name] = source.encode(errors="replace")
    return sources


def file_name(source: bytes) -> str:
    """The one that Inductor gives it, which follows from its contents."""
    return f"c{base64.b32encode(hashlib.sha256(source.strip()).digest())[:51].decode().lower()}.py"
