"""The rule book: how to make an op's inputs, and what to run in its place.

Built-in rules and modules loaded with --import register here alike; the later registration wins.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from etreplay.operators.domains import Domain

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call(Mapping[str, Any]):
    """One recorded call, as a mapping from argument names to values.

    Tensors in it have `shape`, `dtype` (a name such as "int64"), `strides` and `numel`, but no contents.
    """

    name: str
    _arguments: Mapping[str, Any]
    outputs: Sequence[Any]

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._arguments.get(name, default)

    def items(self) -> Any:
        return self._arguments.items()

    def __iter__(self) -> Any:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)


InputRule = Callable[[Call], "Mapping[str, Domain | Sequence[Domain | None] | None]"]


@dataclass(frozen=True)
class Substitute:
    function: Callable[..., Any]
    by: str
    on: str | None
    when: Callable[[Call], bool] | None
    turn: int = field(default_factory=count().__next__)  # Rises with each registration.


@dataclass(frozen=True)
class DeclaredCollective:
    kind: str
    input: str
    output: str | None
    group: Callable[[Call], Sequence[int] | str] | None
    reduce_op: str


_declared_collectives: dict[str, DeclaredCollective] = {}
_collective_implementations: dict[str, Callable[..., Any]] = {}
_input_rules: dict[str, InputRule] = {}
_substitutes: dict[str, list[Substitute]] = {}
_by_origin: dict[tuple[str, str, int], Callable[..., Any]] = {}  # See `origin_of`.


def inputs(*names: str) -> Callable[[Function], Function]:
    """Register a function from a Call to what each of its tensor arguments must hold."""
    _check_names(names)

    def register(rule: Function) -> Function:
        for overload in [known for known in _input_rules if known.partition(".")[0] in names]:
            del _input_rules[overload]
        _input_rules.update(dict.fromkeys(names, rule))
        return rule

    return register


def substitute(
    *names: str, on: str | None = None, by: str | None = None, when: Callable[[Call], bool] | None = None
) -> Callable[[Function], Function]:
    """Register a function to call in place of the named ops: always, or only `on` one type of device."""
    _check_names(names)
    if on not in (None, "cpu", "cuda"):
        raise ValueError(f"`on` cannot be {on!r}; use 'cpu' or 'cuda'")

    module = sys._getframe(1).f_globals.get("__name__", "")

    def register(function: Function) -> Function:
        rule = Substitute(function, by or function.__name__, on, when)
        note_origin(function, module, f"{rule.by} for {names[0]}")
        for name in names:
            _substitutes.setdefault(name, []).insert(0, rule)
        return function

    return register


def collective(
    name: str,
    kind: str,
    *,
    input: str,
    output: str | None = None,
    group: Callable[[Call], Sequence[int] | str] | None = None,
    reduce_op: str = "sum",
) -> None:
    """Declare that a custom op is a collective, so that torch.distributed's can stand in for it.

    `input` and `output` name its arguments. Without `output` the result is what the op returns, or else
    `input` itself. `group` gives the global ranks or the group's name; by default all ranks take part.
    """
    _check_names([name])
    _check_kind(kind)
    _declared_collectives[name] = DeclaredCollective(kind, input, output, group, reduce_op)


def implementation(kind: str) -> Callable[[Function], Function]:
    """Register `function(input, output, group)`, to be checked against torch.distributed's and timed."""
    _check_kind(kind)

    def register(function: Function) -> Function:
        _collective_implementations[kind] = function
        return function

    return register


def _check_names(names: Sequence[object]) -> None:
    """A rule that no op can match would be ignored without a word."""
    if not names or not all(isinstance(name, str) and "::" in name for name in names):
        raise ValueError(f"a rule takes the names of ops, such as 'lib::op', not {list(names)}")


def _check_kind(kind: str) -> None:
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    if kind not in kinds:
        raise ValueError(f"unknown collective {kind!r}; use one of {', '.join(kinds)}")


def is_built_in(rule: Callable[..., Any]) -> bool:
    return (getattr(rule, "__module__", None) or "").startswith("etreplay.")


def names_in_user_rules() -> set[str]:
    """The operators that users' rules name. Some names end in an overload."""
    names = {name for name, rule in _input_rules.items() if not is_built_in(rule)}
    names |= {name for name, own in _substitutes.items() if not all(is_built_in(s.function) for s in own)}
    return names | _declared_collectives.keys()


def declared_collectives() -> Mapping[str, DeclaredCollective]:
    return _declared_collectives


def collective_implementations() -> Mapping[str, Callable[..., Any]]:
    return _collective_implementations


def input_rule(name: str, overload: str) -> InputRule | None:
    return _input_rules.get(f"{name}.{overload or 'default'}") or _input_rules.get(name)


def substitutes_for(name: str, overload: str, has_out: bool) -> list[Substitute]:
    """The candidates, latest first. A bare name leaves out= overloads alone: they take other arguments."""
    own = _substitutes.get(f"{name}.{overload or 'default'}", [])
    shared = [] if has_out else _substitutes.get(name, [])
    return sorted(own + shared, key=lambda rule: -rule.turn) if own and shared else own or shared


def note_origin(function: Callable[..., Any], module: str, what: str) -> None:
    _by_origin[module, what, sum(key[:2] == (module, what) for key in _by_origin)] = function


def origin_of(function: Callable[..., Any]) -> tuple[str, str, int]:
    """The module that registered a substitute, its name and op, and how many like it came before."""
    return next(origin for origin, known in _by_origin.items() if known == function)


def with_origin(module: str, what: str, number: int) -> Callable[..., Any]:
    """An exported script finds its substitutes through this, once it has imported their files."""
    if (module, what, number) not in _by_origin:
        sys.exit(f"error: {module} did not register the substitute {what}, as it did during the export.")
    return _by_origin[module, what, number]
