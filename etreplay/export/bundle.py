"""Copying functions, with all that they use, out of their modules and into a script.

A script then fills inputs and runs substitutes with the very code that a replay does. Each module becomes a
function that returns its definitions, so that no name has to change.
"""

from __future__ import annotations

import ast
import inspect
import io
import symtable
import sys
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from etreplay.operators import rules

_PACKAGE = "etreplay"
_REGISTERS = (rules.substitute, rules.inputs, rules.implementation)
# What a script does without, by module and name.
_REPLACED = {("etreplay.progress", "progress"): "def progress(iterable, *_, **__):\n    return iterable"}
_SECTION = '''def section(function):
    """Turn a function that returns its locals into something like a module."""
    return SimpleNamespace(**function())'''


class NotCopyableError(Exception):
    """The text says why."""


@dataclass
class _Module:
    module: ModuleType
    alias: str
    lines: list[str]
    statements: dict[str, list[ast.stmt]]  # Those that bind each name.
    imports: dict[str, str] = field(default_factory=dict)  # The line that provides each name.
    copied: dict[int, str] = field(default_factory=dict)  # By first line.
    needs: list[_Module] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)


class Bundle:
    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}

    def path(self, definition: Any) -> str:
        """The expression by which the script reaches a module's function or class."""
        module, name = (
            sys.modules.get(getattr(definition, "__module__", "")),
            getattr(definition, "__name__", ""),
        )
        if module is None or getattr(module, name, None) is not definition:
            raise NotCopyableError("it is not defined at the top level of a Python module")
        return f"{self._take(module, name).alias}.{name}"

    def maker(self, function: FunctionType) -> tuple[str, list[Any]]:
        """For an inner function: a function that makes it again, and the arguments for that."""
        module, code = sys.modules.get(function.__module__), function.__code__
        own = (self._modules.get(module.__name__) or self._open(module)) if module else None
        nodes = ast.walk(ast.parse("\n".join(own.lines))) if own else ()
        definitions = (
            node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == code.co_name
        )
        found = next((node for node in definitions if _first_line(node) == code.co_firstlineno), None)
        if own is None or found is None:
            raise NotCopyableError("it is no function that a `def` in a Python module makes")
        name = f"make_{found.name}_{found.lineno}"
        body = _indented(f"{textwrap.dedent(_text(own, found))}\n\nreturn {found.name}")
        self._copy(own, found, f"def {name}({', '.join(code.co_freevars)}):\n{body}")
        return f"{own.alias}.{name}", [cell.cell_contents for cell in function.__closure__ or ()]

    def source(self) -> str:
        ordered: dict[str, _Module] = {}

        def visit(module: _Module, above: tuple[_Module, ...]) -> None:
            if any(module is each for each in above):
                raise NotCopyableError(f"{module.module.__name__} imports a module that imports it")
            if module.alias not in ordered:
                for needed in module.needs:
                    visit(needed, (*above, module))
                ordered[module.alias] = module

        for module in self._modules.values():
            visit(module, ())
        return "\n\n\n".join([_SECTION, *map(_section, ordered.values())])

    def _take(self, module: ModuleType, name: str) -> _Module:
        own = self._modules.get(module.__name__) or self._open(module)
        if name in own.seen:
            return own
        own.seen.add(name)
        if replacement := _REPLACED.get((module.__name__, name)):
            own.copied[-len(own.seen)] = replacement
            return own
        for statement in own.statements.get(name, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(own, statement, name)
            else:
                self._copy(own, statement, _text(own, statement))
        return own

    def _copy(self, own: _Module, statement: ast.stmt, text: str) -> None:
        own.copied[statement.lineno] = text
        for used in _globals_of(text):
            self._take(own.module, used)
            self._take_attributes(own, statement, used)

    def _import(self, own: _Module, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        value = getattr(own.module, name, None)
        alias = next(alias for alias in statement.names if _bound_by(alias) == name)
        if isinstance(value, ModuleType) and _is_ours(value.__name__):
            other = self._modules.get(value.__name__) or self._open(value)
            own.imports[name] = f"{name} = {other.alias}"
        elif isinstance(statement, ast.ImportFrom) and (statement.level or _is_ours(statement.module or "")):
            package = (own.module.__package__ or "").rsplit(".", max(statement.level - 1, 0))[0]
            origin = ".".join(filter(None, (package if statement.level else None, statement.module)))
            other = self._take(sys.modules[origin], alias.name)
            own.imports[name] = f"{name} = {other.alias}.{alias.name}"
        else:
            origin = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            own.imports[f"{name} {alias.name}"] = f"{origin}import {ast.unparse(alias)}"
            return
        own.needs.append(other)

    def _take_attributes(self, own: _Module, statement: ast.stmt, name: str) -> None:
        """Where `name` is one of our modules, what the statement looks up in it."""
        module = getattr(own.module, name, None)
        if isinstance(module, ModuleType) and _is_ours(module.__name__):
            for node in ast.walk(statement):
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == name:
                    self._take(module, node.attr)

    def _open(self, module: ModuleType) -> _Module:
        try:
            text = inspect.getsource(module)
        except (OSError, TypeError):
            raise NotCopyableError(f"the source of {module.__name__} cannot be read") from None
        statements: dict[str, list[ast.stmt]] = {}
        for statement in ast.parse(text).body:
            for name in _names_bound(statement):
                statements.setdefault(name, []).append(statement)
        base = module.__name__.rpartition(".")[2]
        alias = "lib_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in base)
        taken = sum(other.alias.rstrip("0123456789") == alias for other in self._modules.values())
        own = _Module(module, f"{alias}{taken + 1}" if taken else alias, text.split("\n"), statements)
        self._modules[module.__name__] = own
        return own


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] == _PACKAGE


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _names_bound(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        yield from map(_bound_by, statement.names)
    elif not (isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test)):
        symbols = _table(ast.unparse(statement)).get_symbols()
        yield from (symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported())


def _table(text: str) -> symtable.SymbolTable:
    """Annotations are never evaluated in a script, so what they name is not needed."""
    return symtable.symtable(f"from __future__ import annotations\n{text}", "<bundle>", "exec")


def _globals_of(text: str) -> list[str]:
    tables, names = [_table(text)], []
    for table in tables:
        if table.get_name() not in ("__annotate__", "_annotation"):
            tables += table.get_children()
            used = (symbol for symbol in table.get_symbols() if symbol.is_referenced())
            names += [symbol.get_name() for symbol in used if table is tables[0] or symbol.is_global()]
    return sorted(set(names))


def _text(own: _Module, statement: ast.stmt) -> str:
    """With its comments, and without the decorators that enter it in the rule book."""
    if any(isinstance(node, ast.Global) for node in ast.walk(statement)):
        raise NotCopyableError("it assigns to a global variable")
    decorators = [
        f"{' ' * statement.col_offset}@{ast.unparse(decorator)}"
        for decorator in getattr(statement, "decorator_list", ())
        if not (isinstance(decorator, ast.Call) and _looked_up(own.module, decorator.func) in _REGISTERS)
    ]
    return "\n".join([*decorators, *own.lines[statement.lineno - 1 : statement.end_lineno]])


def _first_line(definition: ast.FunctionDef) -> int:
    return min([definition.lineno, *(decorator.lineno for decorator in definition.decorator_list)])


def _looked_up(module: ModuleType, node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_looked_up(module, node.value), node.attr, None)
    return getattr(module, node.id, None) if isinstance(node, ast.Name) else None


def _section(own: _Module) -> str:
    imports = sorted(own.imports.values(), key=lambda line: (" = " in line, line))
    parts = ["\n".join(imports), *(text for _, text in sorted(own.copied.items())), "return locals()"]
    return f"@section\ndef {own.alias}():\n" + _indented("\n\n".join(filter(None, parts)))


def _indented(text: str) -> str:
    """The later lines of a string stay where they are, since they are its contents."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    inside = {
        line
        for token in tokens
        if tokenize.tok_name[token.type] in ("STRING", "FSTRING_MIDDLE")
        for line in range(token.start[0] + 1, token.end[0] + 1)
    }
    lines = enumerate(text.split("\n"), start=1)
    return "\n".join(line if number in inside or not line else f"    {line}" for number, line in lines)
