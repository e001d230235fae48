"""The Python that an exported script carries, so that it needs nothing but torch.

Small functions of etreplay's are copied as they are. For substitutes and collectives the script carries whole
files, with the files that those import, and unpacks them when it starts.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice

_PACKAGE, _COPY = "etreplay", "etreplay_copy"  # The real one may be installed too, in another version.
# Stands for etreplay.rules, which would bring every built-in rule along.
_RULES = f"from {_COPY}.operators.domains import *\nfrom {_COPY}.operators.rules import *\n"
_FOR_RULES = ("etreplay.operators.domains", "etreplay.operators.rules")


class Copies:
    def __init__(self) -> None:
        self.imports: set[str] = {"import torch"}
        self.functions: dict[str, str] = {}  # Their source, by name.
        self.files: dict[str, str] = {}  # Their text, by path.
        self.warnings: list[Notice] = []

    def function(self, function: Any) -> str:
        """Copy a function or class, and the others that it names. Returns its name."""
        if function.__name__ not in self.functions:
            source = self.functions[function.__name__] = inspect.getsource(function)
            home = vars(sys.modules[function.__module__])
            for name in sorted(
                {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
            ):
                if isinstance(home.get(name), ModuleType):
                    self.imports.add(f"import {name}")
                elif name in home and home[name].__module__.startswith(_PACKAGE):
                    self.function(home[name])
                elif name in home:
                    self.imports.add(f"from {_public_module(home[name])} import {name}")
        return function.__name__

    def module(self, name: str) -> str:
        """Copy a module's file, and those that it imports. Returns an expression for the copy."""
        self.imports.add("from importlib import import_module")
        self._add(name)
        return f"import_module({name_of_copy(name)!a})"

    def files_literal(self) -> str:
        """A dictionary in ASCII, in which the files stay readable."""
        lines = ["{"]
        for path, text in self.files.items():
            escaped = (line.encode("unicode_escape").decode() for line in text.split("\n"))
            lines.append(f"    {path!a}: '''\\\n" + "\n".join(escaped).replace("'''", "\\'" * 3) + "\n''',")
        return "\n".join([*lines, "}"])

    def _add(self, name: str) -> None:
        module = import_module(name)
        is_package = hasattr(module, "__path__")
        path = name_of_copy(name).replace(".", "/") + ("/__init__.py" if is_package else ".py")
        if path in self.files or (is_package and name.startswith(f"{_PACKAGE}.")):
            return
        if name == f"{_PACKAGE}.rules":
            self.files[path], needed = _RULES, list(_FOR_RULES)
        else:
            source = _source_of(module)
            text = re.sub(rf"\b{_PACKAGE}\b", _COPY, source)
            self.files[path], uses = re.subn(
                r"(?<![.\w'\"])__file__\b", lambda _: ascii(module.__file__), text
            )
            if uses:
                message = f"{module.__file__} uses __file__, so the script may need the files beside it."
                self.warnings.append(Notice("needs_files", message))
            needed = list(_imported(module, source))
        for each in needed:
            self._add(each)


def name_of_copy(name: str) -> str:
    """A user's package may be installed too, and would hide its copy."""
    if name.partition(".")[0] == _PACKAGE:
        return _COPY + name.removeprefix(_PACKAGE)
    is_in_package = "." in name or hasattr(sys.modules[name], "__path__")
    return f"{_COPY}.users.{name}" if is_in_package else name


def _source_of(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        raise InputError(
            f"a substitute cannot be written into a script, because the source of {module.__name__} "
            "cannot be read. Define it in a .py file, or leave its op out with --skip."
        ) from None


def _imported(module: ModuleType, source: str) -> Iterator[str]:
    """The modules of etreplay that it imports, and for a user's file its relative imports and neighbours."""
    tree, is_ours = ast.parse(source), module.__name__.partition(".")[0] == _PACKAGE
    for node in tree.body if is_ours else ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names = [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in filter(sys.modules.__contains__, names):
            is_relative = isinstance(node, ast.ImportFrom) and node.level
            if name.partition(".")[0] == _PACKAGE or is_relative or _is_beside(name, module):
                yield name
    if not is_ours and _PACKAGE in source:
        yield from (_PACKAGE, f"{_PACKAGE}.rules")


def _is_beside(name: str, module: ModuleType) -> bool:
    neighbour = Path(module.__file__ or "").with_name(f"{name}.py")
    return not module.__package__ and getattr(sys.modules[name], "__file__", None) == str(neighbour)


def _public_module(value: Any) -> str:
    """Newer Pythons define pathlib.Path, for one, in a private submodule."""
    return re.sub(r"\._\w+$", "", value.__module__)
