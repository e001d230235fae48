"""Which tensors a launch of a hand-written kernel writes, and whether made-up data keeps it within them.

The kernel is followed with the launch's own numbers, and a range for each integer tensor. An address that no
data decides is as valid as it was in the original. Any other must be shown to lie in its tensor.
"""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from etreplay.graph.triton import bounds
from etreplay.graph.triton.bounds import ANY, Range, Sum, within

_MOST_STEPS = 200_000
_MOST_ROUNDS = 4  # Of a loop, for data to pass from one variable to the next.
_UNCHANGED = (
    *("to", "cast", "int", "constexpr", "multiple_of", "max_contiguous", "max_constancy"),
    *("broadcast_to", "expand_dims", "reshape", "view", "trans", "permute"),
)
_LEAVES_MEMORY = ("make_block_ptr", "advance", "make_tensor_descriptor", "static_assert", "static_print")
_FOLDED: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.FloorDiv: operator.floordiv, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt},
    **{ast.GtE: operator.ge, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.RShift: operator.rshift},
}
_BOUNDED: dict[type, Callable[[Sum, Sum], Sum]] = {
    ast.Mult: bounds.product,
    ast.FloorDiv: bounds.quotient,
    ast.Mod: bounds.remainder,
    ast.BitAnd: bounds.bitwise_and,
}
_OUT_OF_BOUNDS = "it takes addresses from the contents of {}, and made-up ones might lie outside a tensor"
_BY_CONTENTS = "how long it runs depends on the exact contents of {}"


class Tensor(NamedTuple):
    extent: int  # In elements, from its first.
    range: Range  # Of what a replay will put there.


@dataclass
class Accesses:
    written: set[str] = field(default_factory=set)
    steering: set[str] = field(default_factory=set)  # Their contents decide an address, a mask or a loop.
    doubts: dict[frozenset[str], str] = field(default_factory=dict)  # By the tensors that would settle each.


class _TooLong(Exception):
    pass


def accesses(module: ast.Module, given: Mapping[str, Any], grid: Sequence[int]) -> Accesses:
    """`module` is a copy that the recorder made. `given` has a Tensor or a number for each parameter."""
    walk = _Walk({name: each for name, each in given.items() if type(each) is Tensor}, grid)
    values = {
        name: Sum(pointers=frozenset([name])) if name in walk.tensors else v for name, v in given.items()
    }
    try:
        for _ in range(2):  # The first pass finds what is written, whose range is then unknown.
            walk.launch(module, values)
    except (_TooLong, RecursionError, ArithmeticError, LookupError, TypeError, ValueError):
        return Accesses(set(walk.tensors), doubts={frozenset(): "its source could not be followed"})
    return walk.found


@dataclass
class _Frame:
    variables: dict[str, Any]  # A Sum, a tuple, a function, or a constant.
    facts: tuple[Sum, ...] = ()
    results: list[Any] = field(default_factory=list)
    has_returned: bool = False

    def branch(self, condition: Sum) -> "_Frame":
        return _Frame(dict(self.variables), self.facts + condition.facts, self.results)


class _Walk:
    def __init__(self, tensors: dict[str, Tensor], grid: Sequence[int]) -> None:
        self.found, self.tensors = Accesses(), tensors
        self._grid = [*grid, 1, 1, 1][:3]
        self._programs = [within((0, size - 1)) for size in self._grid]
        self._globals: dict[str, Any] = {}
        self._steps = self._trials = 0  # Within a trial of a loop, its variables are not yet right.

    def launch(self, module: ast.Module, values: dict[str, Any]) -> None:
        self._run(module.body, _Frame(self._globals))
        self._run(self._globals["_launch"].body, _Frame(dict(values)))

    def _run(self, statements: list[ast.stmt], frame: _Frame) -> None:
        for statement in statements:
            match statement:
                case _ if frame.has_returned:
                    return
                case ast.FunctionDef(name):
                    frame.variables[name] = statement
                case ast.Assign(targets, value):
                    result = self._value(value, frame)
                    for target in targets:
                        _assign(target, result, frame)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    _assign(target, self._value(value, frame), frame)
                case ast.AugAssign(target, op, value):
                    _assign(target, _binary(op, self._value(target, frame), self._value(value, frame)), frame)
                case ast.Expr(value):
                    self._value(value, frame)
                case ast.Return(value):
                    frame.results.append(value and self._value(value, frame))
                    frame.has_returned = True
                case ast.If(test, body, other):
                    self._branch(self._value(test, frame), body, other, frame)
                case ast.For(target, ast.Call(args=limits), body):
                    self._count(target, [_sum(self._value(each, frame)) for each in limits[:3]], body, frame)
                case ast.While():
                    self._loop(statement.body, frame, within((0, ANY[1])), statement.test)
                case ast.With(body=body):
                    self._run(body, frame)
                case ast.For():
                    raise _TooLong

    def _branch(self, test: Any, body: list[ast.stmt], other: list[ast.stmt], frame: _Frame) -> None:
        if type(test) is not Sum:
            self._run(body if test else other, frame)
            return
        sides = [frame.branch(test), frame.branch(bounds.negated(test))]
        for statements, side in zip((body, other), sides, strict=True):
            self._run(statements, side)
        sides = [side for side in sides if not side.has_returned]
        frame.has_returned, frame.facts = not sides, sides[0].facts if len(sides) == 1 else frame.facts
        for name in {name for side in sides for name in side.variables}:
            frame.variables[name] = _either([s.variables[name] for s in sides if name in s.variables], test)

    def _count(self, target: ast.expr, limits: list[Sum], body: list[ast.stmt], frame: _Frame) -> None:
        start, stop, step = [*([Sum()] if len(limits) == 1 else []), *limits, Sum(constant=1)][:3]
        length = stop.plus(start, -1)
        self._steered_by(length)
        if step.terms or step.constant <= 0:
            rounds, index = within((0, ANY[1]), limits), within(bounds.hull(map(Sum.range, limits)), limits)
        else:
            rounds = within(
                (0, bounds.quotient(within((0, max(length.highest() - 1, 0))), step).highest()), limits
            )
            index = start.plus(rounds, step.constant)
            frame = _Frame(
                frame.variables, frame.facts + bounds.at_most(index, stop, True).facts, frame.results
            )
        _assign(target, index, frame)
        self._loop(body, frame, rounds)

    def _loop(self, body: list[ast.stmt], frame: _Frame, rounds: Sum, test: ast.expr | None = None) -> None:
        """A variable that moves by a constant in each round is known. Any other that changes is not."""
        before = {name: frame.variables[name] for name in _assigned(body) if name in frame.variables}
        carried = {name: within(ANY, _sums(value)) for name, value in before.items()}
        self._trials += 1
        for _ in range(_MOST_ROUNDS):
            self._run(body, trial := _Frame(frame.variables | carried, frame.facts))
            moves = {name: _sum(trial.variables[name]).plus(own, -1) for name, own in carried.items()}
            grown = {name: within(ANY, [own, moves[name]]) for name, own in carried.items()}
            if list(map(_origins, carried.values())) == list(map(_origins, grown.values())):
                break
            carried = grown
        self._trials -= 1
        for name, move in moves.items():
            is_steady = not move.terms and type(before[name]) in (Sum, int)
            steady = _sum(before[name]).plus(rounds, move.constant).plus(Sum(sources=move.sources))
            frame.variables[name] = steady if is_steady else grown[name]
        condition = _sum(self._value(test, frame) if test else 1)
        # A lock or a counter starts from its one value. With any other, the loop might never end.
        if varying := frozenset(n for n in condition.sources if len(set(self.tensors[n].range)) > 1):
            self._doubt(varying, _BY_CONTENTS)
        self._steered_by(condition)
        self._run(body, inner := frame.branch(condition))
        for name in _assigned(body):
            values = [each.variables[name] for each in (frame, inner) if name in each.variables]
            frame.variables[name] = _either(values, rounds.plus(condition)) if values else None

    def _value(self, node: ast.expr, frame: _Frame) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _TooLong
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return frame.variables.get(name, self._globals.get(name, within(ANY)))
            case ast.Call():
                return self._call(node, frame)
        parts = [
            self._value(each, frame) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)
        ]
        match node, parts:
            case ast.Tuple() | ast.List(), _:
                return tuple(parts)
            case ast.Subscript(), [tuple(items), int(index)]:
                return items[index]
            case ast.Subscript(), [Sum() as tensor, _]:
                return tensor
            case ast.Attribute(attr="value"), [constant]:
                return constant
            case ast.Attribute(attr="dtype" | "shape" | "type" | "numel"), _:
                return within(ANY)
            case (ast.BinOp(op=op) | ast.Compare(ops=[op]), [left, right]):
                return _binary(op, left, right)
            case ast.UnaryOp(ast.USub()), [value]:
                return _binary(ast.Sub(), 0, value)
            case ast.UnaryOp(ast.Not()), [value]:
                return bounds.negated(value) if type(value) is Sum else not value
            case ast.BoolOp(op), _ if Sum not in map(type, parts):
                return all(parts) if type(op) is ast.And else any(parts)
            case ast.IfExp(), [test, first, second]:
                return _either([first, second], test) if type(test) is Sum else first if test else second
        return within(ANY, _sums(parts))

    def _call(self, node: ast.Call, frame: _Frame) -> Any:
        callee = node.func.value if isinstance(node.func, ast.Subscript) else node.func  # As in kernel[grid].
        args = [self._value(each, frame) for each in node.args]
        keywords = {each.arg or "": self._value(each.value, frame) for each in node.keywords}
        if isinstance(callee, ast.Attribute):
            owner = self._value(callee.value, frame)
            is_method = _root(callee) in frame.variables or _root(callee) is None
            return self._builtin(callee.attr, [owner, *args] if is_method else args, keywords, frame)
        if isinstance(function := self._value(callee, frame), ast.FunctionDef):
            return self._inline(function, args, keywords, frame)
        name = getattr(callee, "id", "")
        return self._builtin({"min": "minimum", "max": "maximum"}.get(name, name), args, keywords, frame)

    def _inline(
        self, function: ast.FunctionDef, args: list[Any], keywords: dict[str, Any], caller: _Frame
    ) -> Any:
        names = [each.arg for each in function.args.args]
        defaults = [self._value(each, _Frame({})) for each in function.args.defaults]
        variables = dict(zip(names[::-1], defaults[::-1], strict=False)) | dict(
            zip(names, args, strict=False)
        )
        self._run(function.body, frame := _Frame(variables | keywords, caller.facts))
        return _either(frame.results, Sum()) if frame.results else None

    def _builtin(self, name: str, args: list[Any], keywords: dict[str, Any], frame: _Frame) -> Any:
        given = [*args, *keywords.values()]
        match name, given:
            case "program_id", [int(axis)]:
                return self._programs[axis]
            case "num_programs", [int(axis)]:
                return self._grid[axis]
            case "arange", [int(start), int(end)]:
                return within((start, end - 1))
            case "zeros" | "zeros_like", _:
                return Sum()
            case "full", [_, value, *_]:
                return value
            case _, [value, *_] if name in _UNCHANGED:
                return value
            case "cdiv", [left, right]:
                return _binary(ast.FloorDiv(), _binary(ast.Add(), left, _binary(ast.Sub(), right, 1)), right)
            case "minimum" | "maximum", [left, right]:
                return bounds.extreme(_sum(left), _sum(right), name == "minimum")
            case "min" | "max", [value, *_] if "return_indices" not in keywords:  # Along an axis.
                return within(_sum(value).range(), _sums(value))
            case "where", [test, first, second]:
                sides = (first, _sum(test)), (second, bounds.negated(_sum(test)))
                found = bounds.hull(_sum(value).range(frame.facts + own.facts) for value, own in sides)
                return within(found, _sums(given))
            case _ if name in ("load", "store") or name.startswith("atomic_"):
                return self._access(name, args, keywords, frame)
        if name not in _LEAVES_MEMORY:
            self.found.written.update(*(each.pointers for each in _sums(given)))
        return within(ANY, _sums(given))

    def _access(self, name: str, args: list[Any], keywords: dict[str, Any], frame: _Frame) -> Sum:
        names = {"load": ["mask", "other"], "atomic_cas": ["cmp", "val"]}.get(name, ["value", "mask"])
        given = dict(zip(["pointer", *names], args, strict=False)) | keywords
        pointer, mask = _sum(given.get("pointer")), given.get("mask")
        # A descriptor's methods take a list of offsets.
        offsets = _sums([each for each in args[1:2] if type(each) is tuple])
        mask = Sum() if mask is None else within(ANY, offsets) if offsets else _sum(mask)
        if name != "load":
            self.found.written |= pointer.pointers
        for each in (pointer, *mask.facts, mask, *offsets):
            self._steered_by(each)
        sources = frozenset().union(*(each.sources for each in (pointer, mask, *offsets)))
        tensors = {each: self.tensors[each] for each in pointer.pointers}
        if not tensors:
            self._doubt(frozenset(), "it makes a pointer from a number, which is no address here")
        elif sources:
            low, high = pointer.range(frame.facts + mask.facts)
            if low < 0 or high >= min(each.extent for each in tensors.values()):
                self._doubt(sources, _OUT_OF_BOUNDS)
        ranges = [ANY if each in self.found.written else own.range for each, own in tensors.items()]
        ranges += [_sum(given.get("other", 0)).range()] if given.get("mask") is not None else []
        return within(bounds.hull(ranges or [ANY]), [Sum(sources=sources)], pointer.pointers)

    def _steered_by(self, value: Sum) -> None:
        """The difference of two elements is a length, and made-up ones are in no order."""
        self.found.steering |= value.sources
        rising, falling = (
            frozenset().union(
                *(each.loaded_from for each, factor in value.terms.items() if sign * factor > 0)
            )
            for sign in (1, -1)
        )
        if rising & falling:
            self._doubt(rising & falling, _BY_CONTENTS)

    def _doubt(self, sources: frozenset[str], text: str) -> None:
        if not self._trials:
            self.found.doubts.setdefault(sources, text.format(" and ".join(sorted(sources))))


def _binary(op: ast.AST, left: Any, right: Any) -> Any:
    kind = type(op)
    if kind in (ast.Is, ast.IsNot) and None in (left, right):
        return (left is right) == (kind is ast.Is)
    are_constants = all(type(each) in (int, bool) and abs(each) < 2**64 for each in (left, right))
    if kind in _FOLDED and (
        are_constants or (kind in (ast.Eq, ast.NotEq) and Sum not in map(type, (left, right)))
    ):
        return _FOLDED[kind](left, right)
    left, right = _sum(left), _sum(right)
    match op:
        case ast.Add() | ast.Sub():
            return left.plus(right, 1 if kind is ast.Add else -1)
        case ast.Lt() | ast.LtE():
            return bounds.at_most(left, right, kind is ast.Lt)
        case ast.Gt() | ast.GtE():
            return bounds.at_most(right, left, kind is ast.Gt)
        case ast.cmpop():
            return within((0, 1), [Sum(sources=left.sources | right.sources)])
        case ast.LShift() | ast.RShift() if not right.terms and 0 <= right.constant < 64:
            return _binary(
                ast.Mult() if kind is ast.LShift else ast.FloorDiv(), left, 2 ** int(right.constant)
            )
    return _BOUNDED[kind](left, right) if kind in _BOUNDED else within(ANY, (left, right))


def _sum(value: Any) -> Sum:
    if type(value) is Sum:
        return value
    return Sum(constant=value) if isinstance(value, int) else within(ANY, _sums(value))


def _sums(value: Any) -> list[Sum]:
    if isinstance(value, tuple | list):
        return [each for item in value for each in _sums(item)]
    return [value] if type(value) is Sum else []


def _origins(value: Sum) -> tuple[frozenset[str], frozenset[str]]:
    return value.pointers, value.sources


def _either(values: list[Any], chosen_by: Sum) -> Any:
    if all(each is values[0] for each in values):
        return values[0]
    if all(type(each) is tuple and len(each) == len(values[0]) for each in values):
        return tuple(_either(list(each), chosen_by) for each in zip(*values, strict=True))
    sums = list(map(_sum, values))
    return within(bounds.hull(each.range() for each in sums), [*sums, Sum(sources=chosen_by.sources)])


def _assign(target: ast.expr, value: Any, frame: _Frame) -> None:
    if isinstance(target, ast.Name):
        frame.variables[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        is_whole = type(value) is tuple and len(value) == len(target.elts)
        for at, each in enumerate(target.elts):
            _assign(each, value[at] if is_whole else within(ANY, _sums(value)), frame)


def _assigned(body: list[ast.stmt]) -> Iterator[str]:
    nodes = (node for statement in body for node in ast.walk(statement))
    return iter(
        {node.id: None for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
    )


def _root(node: ast.expr) -> str | None:
    """The name that a chain of attributes starts from."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
