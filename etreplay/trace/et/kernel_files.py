"""The sources of Triton kernels that go with a trace. The recorder needs this too, with only torch."""

import ast
import base64
import hashlib
import re
from typing import NamedTuple

from etreplay.trace.model import NOT_COPIED

_LONGEST_MODULE = 64 << 20
_OWN_FILE = re.compile(rb"cache_dir\(\), '\w\w', '(\w+\.py)'")


class Source(NamedTuple):
    file: str  # A name that follows from the text.
    text: bytes
    functions: tuple[str, ...] = ()  # Those of the user's that it holds.


UNKNOWN = Source(NOT_COPIED, b"")


def embedded_kernels(module: bytes) -> dict[str, bytes]:
    """The sources of the kernels in a compiled graph's module, by the names of their variables.

    It holds each as a string, or since torch 2.16 as code of its own.
    """
    if b"async_compile." not in module or len(module) > _LONGEST_MODULE:
        return {}
    try:
        statements = ast.parse(module).body
        definitions = {name: at for at, each in enumerate(statements) for name in _defined_by(each)}
        sources = {}
        for statement in statements:
            match statement:
                case ast.Assign(
                    [ast.Name(name)], ast.Call(ast.Attribute(attr="triton"), [_, ast.Constant(str(source))])
                ):
                    sources[name] = source
                case ast.FunctionDef(name, decorator_list=[ast.Call(keywords=keywords), *_]) if any(
                    each.arg == "inductor_meta" for each in keywords
                ):
                    sources[name] = _with_what_it_names(definitions[name], statements, definitions)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    return {name: source.encode(errors="replace") for name, source in sources.items()}


def _defined_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import(names) | ast.ImportFrom(names=names):
            return [each.asname or each.name.partition(".")[0] for each in names]
        case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return [name]
    return []


def _with_what_it_names(first: int, statements: list[ast.stmt], definitions: dict[str, int]) -> str:
    needed, unread = {first}, [first]
    while unread:
        names = [each for each in ast.walk(statements[unread.pop()]) if isinstance(each, ast.Name)]
        read = {each.id for each in names} - {each.id for each in names if type(each.ctx) is ast.Store}
        unread += (new := {definitions[name] for name in read & definitions.keys()} - needed)
        needed |= new
    # Each kernel repeats its imports, so the last of a name may come after this kernel.
    order = sorted(needed, key=lambda at: (not isinstance(statements[at], ast.Import | ast.ImportFrom), at))
    return "".join(f"{ast.unparse(statements[at])}\n" for at in order)


def file_name(source: bytes) -> str:
    """The one that Inductor gives it, which follows from its contents unless those name it."""
    if named := _OWN_FILE.search(source):
        return named[1].decode()
    return f"c{base64.b32encode(hashlib.sha256(source.strip()).digest())[:51].decode().lower()}.py"
