"""What is known about the contents of each storage as the step goes on.

This decides whether a tensor provably suits the op that reads it, or can be made to by choosing the step's
inputs well. If neither, the op gets a prepared tensor instead. Memory that the step allocates and
reads, but that no replayed op fills, becomes an input too.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from etreplay.core.dtypes import is_inexact
from etreplay.core.recorded import leaves
from etreplay.graph.model import COLLECTIVE, Buffer, Graph, Op, Value
from etreplay.graph.work import uses_contents
from etreplay.operators import traits
from etreplay.operators.domains import Between, Domain, Normal, Preferably, Saved, contains, hull, intersect
from etreplay.operators.output_bounds import HAS_BOUNDS, output_bounds
from etreplay.operators.rules import Call
from etreplay.program.instructions import Storage, Var

_NOTHING: frozenset[Storage] = frozenset()
_MOST_TRACKED = 16
_WIDE_INTEGERS = ("int32", "int64")


class Content(NamedTuple):
    exact: bool = False  # It is what the original computed.
    copies: frozenset[Storage] | None = None  # Each element is from one of these inputs, or within `bounds`.
    bounds: Between | None = None
    signs: frozenset[Storage] = _NOTHING  # Inputs that must be positive for it to be.


UNKNOWN, EXACT, BLANK = Content(), Content(exact=True), Content(True, _NOTHING)


class Contents:
    def __init__(self) -> None:
        self._of: dict[Storage, Content] = {}

    def __getitem__(self, storage: Storage) -> Content:
        content = self._of.get(storage)
        if content is None:
            own = frozenset((storage,))
            exact = isinstance(storage.need, Saved)
            content = self._of[storage] = Content(exact, own, None, own) if storage.is_input else UNKNOWN
        return content

    def forget(self, storage: Storage) -> None:
        self._of[storage] = UNKNOWN

    def satisfy(self, var: Var, domain: Domain) -> bool:
        """Narrow the step's inputs so that `var` lies in `domain`. False if that cannot be done."""
        content = self[var.storage]
        if isinstance(domain, Preferably):
            _prefer(content, domain.domain)
            return True
        if content.exact or not var.ref.numel:
            return True
        if not isinstance(domain, Between) or content.copies is None:
            return False
        if content.bounds and not contains(domain, content.bounds):
            return False
        narrowed = {source: _narrowed(source.need, domain) for source in content.copies}
        if None in narrowed.values():
            return False
        for source, need in narrowed.items():
            source.need = need
        return True

    def update(self, op: Op, variables: Mapping[Value, Var], made: Mapping[Value, Var], exact: bool) -> bool:
        """Account for a call, given its arguments and new storages. Returns whether it is exact."""
        name = op.operator.name
        reads = op.reads[1:] if name in traits.IGNORES_FIRST_CONTENTS else op.reads
        replaces_all = _replaces_all(op, variables)
        if replaces_all:
            reads = [value for value in reads if value not in op.writes or reads.count(value) > 1]
        exact = exact and not op.operator.random
        exact = exact and all(self[variables[value].storage].exact for value in reads if value.numel)
        if not made and not op.writes:
            return exact
        call = op.call()
        bounds = _bounds(call)
        outputs = leaves(op.results, Value) or list(op.writes)
        updates = []
        for position, value in enumerate(outputs):
            if var := made.get(value) or (variables.get(value) if value in op.writes else None):
                content = self._produced(call, position, value, variables, bounds.get(position))
                content = content if content.exact == exact else content._replace(exact=exact)
                updates.append((var, content, replaces_all or value in made))
        listed = set(outputs)
        updates += [(variables[value], Content(exact), False) for value in op.writes if value not in listed]
        for each in updates:
            self.write(*each)
        return exact

    def write(self, var: Var, content: Content, replaces: bool) -> None:
        self._of[var.storage] = content if replaces else _joined(self[var.storage], content)

    def copy_of(self, sources: Iterable[Var], constants: Collection[float], target: Var) -> Content:
        """The contents of `target`, if each of its elements is from one of the others."""
        content = Content(False, _NOTHING, Between(min(constants), max(constants)) if constants else None)
        return self._with_copies(content, sources, target.ref.dtype)

    def _with_copies(self, content: Content, sources: Iterable[Var], dtype: str) -> Content:
        for var in sources:
            content = _joined(content, self[var.storage] if _keeps_values(var.ref.dtype, dtype) else UNKNOWN)
        return content

    def _produced(
        self, call: Call, position: int, result: Value, variables: Mapping[Value, Var], bounds: Between | None
    ) -> Content:
        if call.name in traits.ALLOCATES:
            return BLANK
        if bounds or result.dtype == "bool":
            return Content(False, _NOTHING, bounds or Between(0, 1))
        if call.name in traits.COPIES_FROM:
            sources = _operands(call, traits.COPIES_FROM[call.name], position)
            return self._with_copies(_fillers(call), map(variables.__getitem__, sources), result.dtype)
        operands = _operands(call, traits.KEEPS_SIGN.get(traits.base_name(call.name), ()), position)
        if not operands or (len(operands) == 2 and operands[0] is operands[1]):
            return UNKNOWN
        signs = _NOTHING.union(*(self[variables[value].storage].signs for value in operands))
        return Content(signs=signs if len(signs) <= _MOST_TRACKED else _NOTHING)


def _bounds(call: Call) -> dict[int, Between]:
    try:
        return output_bounds(call) if call.name in HAS_BOUNDS else {}
    except (LookupError, TypeError, AttributeError):  # They fit no such op; the trial run will say so.
        return {}


def _replaces_all(op: Op, variables: Mapping[Value, Var]) -> bool:
    """Whether nothing of what it writes to survives, other than through the op itself."""
    if not op.writes or op.operator.name not in traits.OVERWRITES_WHOLE:
        return False
    return all(
        var.covers_storage and not var.storage.is_input for var in map(variables.__getitem__, op.writes)
    )


def _operands(call: Call, names: tuple[str, ...], position: int) -> list[Value]:
    arguments = [call.get(name) for name in names]
    if traits.ON_LISTS in call.name:
        arguments = [a[position : position + 1] if type(a) is list else a for a in arguments]
    return leaves(arguments, Value)


def _fillers(call: Call) -> Content:
    """The elements of a copy that come from none of its tensors."""
    if call.name not in traits.COPIES_AND_FILLS:
        return BLANK
    operands = (call.get(name, 0) for name in traits.COPIES_AND_FILLS[call.name])
    bounds = None
    for operand in operands:
        if type(operand) is not Value:
            if not isinstance(operand or 0, int | float):
                return UNKNOWN
            bounds = hull(bounds, Between(operand or 0, operand or 0))
    return Content(True, _NOTHING, bounds)


def _keeps_values(source: str, target: str) -> bool:
    wide = source in _WIDE_INTEGERS and target in _WIDE_INTEGERS
    return source in (target, "bool") or wide or (is_inexact(source) and is_inexact(target))


def _joined(first: Content, second: Content) -> Content:
    copies = None if first.copies is None or second.copies is None else first.copies | second.copies
    signs = first.signs | second.signs
    return Content(
        first.exact and second.exact,
        copies if copies is not None and len(copies) <= _MOST_TRACKED else None,
        hull(first.bounds, second.bounds),
        signs if len(signs) <= _MOST_TRACKED else first.signs,
    )


def _narrowed(need: Domain | None, domain: Between) -> Domain | None:
    if need is None:
        return domain
    return intersect(need, domain) if isinstance(need, Between) else None


def _prefer(content: Content, preferred: Between | Normal) -> None:
    if isinstance(preferred, Between):
        for source in content.signs:
            if not isinstance(source.preferred, Between):
                source.preferred = preferred
    else:
        for source in content.copies or ():
            source.preferred = source.preferred or preferred


def read_before_written(graph: Graph, runs: Callable[[Op], bool]) -> set[Buffer]:
    """The buffers that no op fills, as after `torch.tensor(data)` or a skipped kernel.

    Each needs an input in its place.
    """
    blank: set[Buffer] = set()
    found: set[Buffer] = set()
    for op in graph.ops:
        touched = [value for value in op.reads if value.buffer in blank] if blank else ()
        if touched and uses_contents(op):
            for value in touched:
                if not (runs(op) and _initialises(op, value)):
                    found.add(value.buffer)
            blank -= {value.buffer for value in touched}
        if op.operator.name in traits.LEAVES_BLANK:
            blank |= {v.buffer for v in leaves(op.results, Value) if v.numel and op.allocates(v)}
    return found


def _initialises(op: Op, value: Value) -> bool:
    if value not in op.writes:
        return False
    if op.kind == COLLECTIVE:
        return value not in op.args[0]
    # Nothing says whether a custom op reads what it writes, but no program hands it garbage to read.
    return op.operator.has_out or op.name in traits.OVERWRITES or not op.name.startswith(traits.ATEN)
