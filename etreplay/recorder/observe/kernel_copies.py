"""A hand-written Triton kernel as a file that stands alone: the kernel, what it calls, and its constants.

It is the user's code, so nothing else of its module is taken, and neither comments nor docstrings.
"""

import ast
import builtins
import hashlib
import inspect
import sys
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import torch

from etreplay.torch_private.launches import ByHand, Definition, constant_parameters, definition_of
from etreplay.trace.et.kernel_files import UNKNOWN, Source, file_name

# Wherever a kernel can run, these can be imported.
_INSTALLED = ("triton.language.", "triton.tools.", "torch._inductor.runtime.", "math.")
_LITERALS = (type(None), bool, int, str)
USERS_KERNEL = b"custom_kernel=True"  # In Inductor's source for a kernel that the user wrote.


class _NotCopyable(Exception):
    pass


def given_at_launch(launch: ByHand) -> dict[str, Any]:
    """The arguments that a trace can hold. The others are written into the copy."""
    constants = constant_parameters(launch.function)
    return {
        name: value
        for name, value in launch.arguments.items()
        if name not in constants and (isinstance(value, torch.Tensor | float) or _is_int64(value))
    }


def _is_int64(value: Any) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63


class Copies:
    """Each kernel is copied once for each set of constants."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Source] = {}

    def of(self, launch: ByHand, given: dict[str, Any]) -> Source:
        constants = {name: value for name, value in launch.arguments.items() if name not in given}
        constants |= {name: value for name, value in launch.options.items() if name not in launch.arguments}
        key = launch.function.fn, *((name, _key(value)) for name, value in constants.items())
        if key not in self._made:
            self._made[key] = _copy(launch.function, list(given), constants)
        return self._made[key]


def _key(value: Any) -> Any:
    """It keeps no tensor alive, and tells 1 from True."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return kind, *map(_key, value)
    return (kind, value) if isinstance(value, Hashable) and not isinstance(value, torch.Tensor) else kind


def _copy(function: Any, parameters: list[str], constants: dict[str, Any]) -> Source:
    module = _Module()
    try:
        kernel = module.expression(function)
        keywords = [f"{name}={name}" for name in parameters]
        keywords += [f"{name}={module.expression(value)}" for name, value in constants.items()]
    except (_NotCopyable, SyntaxError, RecursionError):
        return UNKNOWN
    call = f"{kernel}[_grid]({', '.join(keywords)})"
    launcher = f"def _launch({', '.join([*parameters, '_grid'])}):\n    {call}\n"
    text = "\n\n".join(["\n".join(module.imports), *module.statements, launcher]).encode()
    return Source(f"{hashlib.sha256(text).hexdigest()[:24]}.py", text, tuple(module.functions))


class _Module:
    """The file under construction. Whatever a function names is defined before it."""

    def __init__(self) -> None:
        self.imports = ["import triton"]
        self.statements: list[str] = []
        self.functions: list[str] = []
        self._named: dict[str, Any] = {"triton": sys.modules["triton"], "_launch": self, "_grid": self}

    def expression(self, value: Any) -> str:
        language, kind = sys.modules["triton.language"], type(value)
        if kind in _LITERALS:
            return repr(value)
        if kind is float:
            return repr(value) if abs(value) < float("inf") else f"float('{value}')"
        if kind in (tuple, list):
            items = "".join(f"{self.expression(each)}, " for each in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is language.constexpr:
            return f"triton.language.constexpr({self.expression(value.value)})"
        if kind is language.dtype:
            return f"triton.language.dtype({value.name!r})"
        if not (callable(value) and isinstance(name := getattr(value, "__name__", None), str)):
            raise _NotCopyable
        return self.name_for(value, name)

    def name_for(self, value: Any, wanted: str, taken: frozenset[str] = frozenset()) -> str:
        """A global that holds the value. It has the wanted name, unless something else does."""
        name = wanted
        while name in taken or self._named.get(name, value) is not value:
            name += "_"
        if name not in self._named:
            self._named[name] = value
            self._define(name, value)
        return name

    def _define(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            if not _is_installed(value.__name__):
                raise _NotCopyable
            self.imports.append(f"import {value.__name__} as {name}")
        elif not callable(value) or type(value) is sys.modules["triton.language"].constexpr:
            self.statements.append(f"{name} = {self.expression(value)}")
        elif _is_importable(value):
            self.imports.append(f"from {value.__module__} import {value.__name__} as {name}")
        elif definition := definition_of(value):
            self.functions.append(value.__name__)
            self.statements.append(self._function(name, definition))
        else:
            raise _NotCopyable

    def _function(self, name: str, definition: Definition) -> str:
        function = ast.parse(definition.source).body[0]
        assert isinstance(function, ast.FunctionDef)
        function.name, function.decorator_list = name, []
        _drop_docstring(function)
        own = {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}
        names = (each for each in ast.walk(function) if isinstance(each, ast.Name))
        own |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
        renamed = _Globals(self, definition.scope, frozenset(own)).visit(function)
        return f"@{definition.decorator}\n{ast.unparse(renamed)}"


class _Globals(ast.NodeTransformer):
    """Gives each global that a function uses a name in the copy. `helpers.f` becomes `f`."""

    def __init__(self, module: _Module, scope: dict[str, Any], own: frozenset[str]) -> None:
        self._module, self._scope, self._own = module, scope, own

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._own or node.id not in self._scope:
            return node
        return ast.Name(self._module.name_for(self._scope[node.id], node.id, self._own))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (owner := self._users_namespace(node.value)) is None:
            return self.generic_visit(node)
        value = inspect.getattr_static(owner, node.attr, None)
        return ast.Name(self._module.name_for(value, node.attr, self._own.union(dir(builtins))))

    def _users_namespace(self, node: ast.expr) -> Any:
        """The module or class that the expression names, unless it comes with Triton."""
        found = None
        if isinstance(node, ast.Name) and node.id not in self._own:
            found = self._scope.get(node.id)
        elif isinstance(node, ast.Attribute) and (owner := self._users_namespace(node.value)):
            found = inspect.getattr_static(owner, node.attr, None)
        if isinstance(found, ModuleType):
            return None if _is_installed(found.__name__) else found
        return found if isinstance(found, type) and not _is_importable(found) else None


def from_inductor(text: bytes) -> Source:
    """A kernel that the user's compiled code calls keeps its own source within Inductor's."""
    if USERS_KERNEL not in text:
        return Source(file_name(text), text)
    module = ast.parse(text)
    functions = [each for each in module.body if isinstance(each, ast.FunctionDef)]
    for function in functions:
        _drop_docstring(function)
    return Source(file_name(text), ast.unparse(module).encode(), tuple(each.name for each in functions))


def _drop_docstring(function: ast.FunctionDef) -> None:
    if ast.get_docstring(function) is not None:
        function.body = function.body[1:] or [ast.Pass()]


def _is_installed(module: str) -> bool:
    return module == "triton" or f"{module}.".startswith(_INSTALLED)


def _is_importable(value: Any) -> bool:
    module, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
    is_part = _is_installed(module) or module in ("builtins", "triton.runtime.jit")
    return is_part and getattr(sys.modules.get(module), name, None) is value
