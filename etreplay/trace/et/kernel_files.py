"""Inductor's kernels within the module that calls them. The recorder needs this too, with only torch."""

import ast
import base64
import hashlib

_LONGEST_MODULE = 64 << 20


def embedded_kernels(module: bytes) -> dict[str, bytes]:
    """The kernel sources that a compiled graph's module holds as strings, by the names of their own files.

    The observer saves only the modules that Python loaded. A kernel that was compiled in another process, or
    that came from Inductor's cache, is not among them.
    """
    if b"async_compile.triton(" not in module or len(module) > _LONGEST_MODULE:
        return {}
    try:
        statements = ast.parse(module).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    sources = []
    for statement in statements:
        match statement:
            case ast.Assign(value=ast.Call(ast.Attribute(attr="triton"), [_, ast.Constant(str(source))])):
                sources.append(source.encode(errors="replace"))
    return {_inductor_file_name(source): source for source in sources}


def _inductor_file_name(source: bytes) -> str:
    """Inductor names a file after its contents."""
    return f"c{base64.b32encode(hashlib.sha256(source.strip()).digest())[:51].decode().lower()}.py"
