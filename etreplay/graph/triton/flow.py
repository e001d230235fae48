"""Following the data through a Triton kernel's source: which inputs it copies, and which are its indices."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

_NOTHING: frozenset[str] = frozenset()
_INDEX_CHECK = "index out of bounds: "  # Inductor's assertion, which goes on as in "0 <= tmp8 < 50".
_WIDE_TYPES = ("tl.float16", "tl.bfloat16", "tl.float32", "tl.float64", "tl.int32", "tl.int64")
_NEED_POSITIVE = ("sqrt", "sqrt_rn", "rsqrt", "log", "log2", "log10")


class Change(IntEnum):
    """What has happened to loaded values."""

    COPIED = 0  # At most cast, or replaced by constants.
    CLAMPED = 1
    COMPUTED = 2


class Flow(NamedTuple):
    """What one of a kernel's variables holds."""

    change: Change = Change.COMPUTED
    sources: frozenset[str] = _NOTHING  # The pointers that it was loaded from.
    constants: frozenset[float] = frozenset()  # What a copy may hold besides.
    signs: frozenset[str] = _NOTHING  # The pointers whose values must be positive for it to be.


class IndexUse(NamedTuple):
    change: Change
    limit: str | None  # A number or a parameter. None if the kernel does not check the index.


@dataclass
class KernelFlow:
    """Each by the name of a pointer."""

    stores: dict[str, Flow] = field(default_factory=dict)
    scattered: set[str] = field(default_factory=set)  # Data decides where these are written.
    indices: dict[str, set[IndexUse]] = field(default_factory=dict)
    positive: set[str] = field(default_factory=set)  # A root or a logarithm is taken of these.


def kernel_flow(function: ast.FunctionDef, pointers: Iterable[str]) -> KernelFlow:
    walk = _Walk(set(pointers))
    walk.run(function.body)
    return walk.found


class _Walk:
    def __init__(self, pointers: set[str]) -> None:
        self.found = KernelFlow()
        self._pointers = pointers
        self._loaded: set[str] = set()
        self._variables: dict[str, Flow] = {}
        self._sign_tests: dict[str, str] = {}  # For each variable that holds `x < 0`, that x.

    def run(self, statements: list[ast.stmt], may_not_run: bool = False) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(
                    [ast.Name(name)], ast.Compare(ast.Name(tested), [ast.Lt()], [ast.Constant(0)])
                ):
                    self._variables[name], self._sign_tests[name] = Flow(), tested
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    self._assign(name, self._flow(value), may_not_run)
                case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                    for name in _names(target):
                        self._assign(name, _computed([self._flow(value)]), may_not_run=True)
                case ast.For(body=body) | ast.While(body=body):
                    # A round may use what the one before assigned.
                    self.run(body if may_not_run else body * 2, may_not_run=True)
                case ast.If(body=body, orelse=other):
                    self.run(body + other, may_not_run=True)
                case ast.Expr(value):
                    self._flow(value)

    def _assign(self, name: str, flow: Flow, may_not_run: bool) -> None:
        kept = [self._variables[name]] if may_not_run and name in self._variables else []
        self._variables[name] = _either([flow, *kept])

    def _flow(self, node: ast.AST) -> Flow:
        match node:
            case ast.Name(name):
                return self._variables.get(name, Flow())
            case ast.Constant(int(number) | float(number)):
                return Flow(Change.COPIED, constants=frozenset([number]))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return Flow(Change.COPIED, constants=frozenset([-number]))
            case ast.Subscript(value):
                return self._flow(value)
            case ast.Call(ast.Attribute(owner, name), arguments, keywords):
                given = arguments if isinstance(owner, ast.Name) and owner.id == "tl" else [owner, *arguments]
                return self._call(name, given, {each.arg: each.value for each in keywords})
        parts = list(map(self._flow, ast.iter_child_nodes(node)))
        match node:
            case ast.Compare():
                return Flow()
            case ast.BinOp(op=ast.Mod()):
                return _computed(parts)._replace(change=Change.CLAMPED)
            case ast.BinOp(left, ast.Add() | ast.Mult() | ast.Div(), right) if ast.dump(left) != ast.dump(
                right
            ):
                return _computed(parts)._replace(signs=_either(parts).signs)
        return _computed(parts)

    def _call(self, name: str, arguments: list[ast.expr], keywords: dict[str | None, ast.expr]) -> Flow:
        flows = list(map(self._flow, arguments))
        match name, flows:
            case "load", [_, *_]:
                self._note_address(arguments[0])
                pointers = self._pointers_in(arguments[0])
                self._loaded |= pointers or self._pointers  # A variable may hold the address.
                other = [self._flow(keywords["other"])] if "other" in keywords else []
                loaded = Flow(Change.COPIED if pointers else Change.COMPUTED, pointers, signs=pointers)
                return _either([loaded, *other])
            case _, [address, value, *_] if name == "store" or name.startswith("atomic_"):
                self._note_address(arguments[0])
                self._loaded |= self._pointers_in(arguments[0]) if name != "store" else _NOTHING
                self._note_store(arguments[0], value if name == "store" else Flow(), bool(address.sources))
            case "device_assert", [_, _]:
                self._note_check(arguments[1])
            case "to", [value, _] if ast.unparse(arguments[1]) in _WIDE_TYPES:
                return value
            case ("broadcast_to", [value, *_]) | ("full", [_, value, *_]):
                return value
            case "where", [_, first, second]:
                # Inductor adds the size to an index that is negative, as made-up ones never are.
                tested = self._sign_tests.get(ast.unparse(arguments[0]))
                return second if tested == ast.unparse(arguments[2]) else _either([first, second])
            case "minimum" | "maximum", _:
                return _computed(flows)._replace(change=Change.CLAMPED)
            case _ if name in _NEED_POSITIVE:
                self.found.positive |= _either(flows).signs
        return _computed(flows)

    def _pointers_in(self, address: ast.expr) -> frozenset[str]:
        return frozenset(self._pointers.intersection(_names(address)))

    def _note_address(self, address: ast.expr) -> None:
        for name in _names(address):
            self._note_index(self._variables.get(name, Flow()), None)

    def _note_store(self, address: ast.expr, value: Flow, is_scattered: bool) -> None:
        for pointer in self._pointers_in(address):
            self.found.stores[pointer] = _either([value, self.found.stores.get(pointer, value)])
            self.found.scattered |= {pointer} if is_scattered else set()

    def _note_check(self, message: ast.expr) -> None:
        text = getattr(message, "value", None)
        if isinstance(text, str) and text.startswith(_INDEX_CHECK):
            index, _, limit = text.removeprefix(_INDEX_CHECK).removeprefix("0 <= ").partition(" < ")
            with suppress(SyntaxError):
                flow = self._flow(ast.parse(index, mode="eval").body)
                # If it cannot be followed back, it may come from anything that was read.
                unknown = Flow(Change.COPIED, frozenset(self._loaded))
                self._note_index(flow if flow.sources else unknown, limit)

    def _note_index(self, index: Flow, limit: str | None) -> None:
        for pointer in index.sources:
            self.found.indices.setdefault(pointer, set()).add(IndexUse(index.change, limit))


def _names(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def _either(flows: list[Flow]) -> Flow:
    changes, *sets = zip(*flows, strict=True)
    return Flow(max(changes), *(frozenset().union(*each) for each in sets))


def _computed(flows: list[Flow]) -> Flow:
    return Flow(Change.COMPUTED, _NOTHING.union(*(each.sources for each in flows)))
