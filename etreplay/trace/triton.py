"""What a trace's other files hold about the Triton kernels that Inductor generated."""

import ast
import base64
import hashlib
import re
from typing import Any

_LONGEST_MODULE = 64 << 20
_SETTING = re.compile(r"(\w+)=([0-9]{1,9})", re.ASCII)


def launch_config(args: dict[str, Any]) -> dict[str, int] | None:
    """The block sizes, warps and stages that tuning chose, from the arguments of a Kineto event."""
    texts = [f"{key}={args.get(key)}" for key in ("num_warps", "num_stages")]
    texts += filter(None, str(args.get("kernel_kwargs", "?")).split(","))
    settings = [found for text in texts if (found := _SETTING.fullmatch(text))]
    return {found[1]: int(found[2]) for found in settings} if len(settings) == len(texts) else None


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
    return {_file_name(source): source for source in sources}


def _file_name(source: bytes) -> str:
    """Inductor names a file after its contents."""
    return f"c{base64.b32encode(hashlib.sha256(source.strip()).digest())[:51].decode().lower()}.py"
