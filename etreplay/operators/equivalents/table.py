"""The table of equivalents.

A row gives an op's first arguments in the library's order, under the names of its family's parameters.
An argument that the family does not take must be absent or off in a call, or the op does not run. One whose
name begins with an underscore makes no difference to the work. So do any numbers after the last.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etreplay.operators import rules
from etreplay.operators.rules import Call, DeclaredCollective, Function, InputRule, Substitute

Shape = tuple[int, ...]
# From the shapes of an op's arguments, and the dtypes and shapes that the calls inside and after it show,
# it gives the arguments that a profile leaves out: a number, or for a tensor its shape.
Completion = Callable[[Mapping[str, Shape], Sequence[tuple[str | None, Shape]]], Mapping[str, int | Shape]]


@dataclass(frozen=True)
class Equivalent:
    schema: str
    names: list[str]
    taken: frozenset[str]
    substitute: Substitute
    needs: InputRule | None
    objection: Callable[[Call], str | None] | None
    complete: Completion | None
    collective: DeclaredCollective | None

    def refusal(self, call: Call, further_tensors: bool) -> str | None:
        """Why this call has no equivalent, although the op does."""
        used = [name for name, value in call.items() if name[0] != "_" and name not in self.taken and value]
        if used or (further_tensors and self.names[-1] != "_rest"):
            what = f"its argument '{used[0]}'" if used else "an argument"
            return f"its library is absent, and torch's equivalent lacks {what}; load it with --import"
        return self.objection(call) if self.objection else None


CONTEXT_LENGTHS = "its work depends on the lengths of its contexts, which the trace lacks"
EQUIVALENTS: dict[str, Equivalent] = {}


def equivalent(
    by: str,
    rows: Mapping[str, str],
    needs: InputRule | None = None,
    objection: Callable[[Call], str | None] | None = None,
    complete: Completion | None = None,
    is_collective: bool = False,
) -> Callable[[Function], Function]:
    """`rows` has a signature for each op, or for several whose names are joined by spaces.

    For a collective, `by` is its kind.
    """

    def register(family: Function) -> Function:
        taken = frozenset(inspect.signature(family).parameters)
        for ops, signature in rows.items():
            arguments, _, returns = signature.rpartition(") ->")
            names = [each.partition("=")[0].split()[-1] for each in arguments.split(",")]
            function = _by_position(family, names, taken, returns.strip() != "()")
            rules.note_origin(function, family.__module__, f"{by} for {ops.split()[0]}")
            output = "out" if "out" in names else None
            collective = DeclaredCollective(by, "input", output, _group, "sum") if is_collective else None
            for op in ops.split():
                substitute = Substitute(function, by, None, None)
                EQUIVALENTS[op] = Equivalent(
                    op + signature, names, taken, substitute, needs, objection, complete, collective
                )
        return family

    return register


def _group(call: Call) -> str:
    """A profile shows no strings, so there any group may be meant."""
    return name if type(name := call.get("_group")) is str else ""


def _by_position(
    family: Callable[..., Any], names: list[str], taken: frozenset[str], returns: bool
) -> Callable[..., Any]:
    positions = {name: at for at, name in enumerate(names) if name in taken}

    def call(*arguments: Any) -> Any:
        result = family(
            **{name: arguments[at] for name, at in positions.items() if arguments[at] is not None}
        )
        return result if returns else None

    call.__name__ = family.__name__
    return call
