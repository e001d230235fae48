"""Finding the operator in this process for a recorded schema, which may come from another torch version."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder

import torch

from etreplay.core.recorded import Library, Parameter
from etreplay.core.text import excerpt
from etreplay.operators import equivalents, rules, traits  # noqa: F401 - importing fills their table.
from etreplay.operators.equivalents.table import CONTEXT_LENGTHS, EQUIVALENTS, Equivalent
from etreplay.torch_private import dispatcher
from etreplay.torch_private.dispatcher import Overload, Signature

_MAX_SCHEMA_LENGTH = 20_000
_IO_OPS = {"aten::save", "aten::from_file", "aten::_print", "debugprims::load_tensor"}
_PATH_OR_ADDRESS = re.compile(
    r"file|path|dir(?!ect)|directory|folder|url|uri|host|addr|socket|^src$", re.IGNORECASE
)
_ATTENDS_TO_A_CACHE = re.compile("(paged|unified)_attention|with_kvcache")
_PACKAGES = {"fbgemm": "fbgemm_gpu", "torchvision": "torchvision", "xformers": "xformers.ops"}


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """A recorded schema, and what it resolves to here."""

    name: str
    overload_name: str
    recorded: tuple[Parameter, ...]  # In the order of the trace's arguments.
    live: Signature | None = None  # Its schema in this process.
    handle: Overload | None = None  # None: it cannot be called here, for the reason in `problem`.
    problem: str | None = None
    refused: bool = False  # It does file, terminal or network I/O, so no flag may make it run.
    composite: bool = False
    takes_numbers: bool = False  # A Python number may be passed for one of its tensors.
    view: bool = False
    reshapes_in_place: bool = False  # Changes a tensor's sizes or storage, but none of its contents.
    random: bool = False
    dynamic_shape: bool = False  # The shape of its output can depend on the contents of its inputs.
    reads_on_host: bool = False  # It returns a Python value that depends on a tensor's contents.
    written: tuple[int, ...] = ()  # Positions in `recorded`.
    has_out: bool = False
    equivalent: Equivalent | None = None  # It runs instead. The parameters are then those of its row.
    names: list[str] = field(init=False)  # Of `recorded`.

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", [parameter.name for parameter in self.recorded])


class Operators(dict[str, Operator]):
    """Operators by recorded schema. Make a new one after importing a library that may register more."""

    def __init__(self, libraries: Mapping[str, Library] | None = None) -> None:
        self._libraries = libraries or {}

    def __missing__(self, schema: str) -> Operator:
        operator = self[schema] = _resolve(schema, self._libraries)
        return operator


def _resolve(schema: str, libraries: Mapping[str, Library]) -> Operator:
    recorded = dispatcher.parse_signature(schema) if len(schema) < _MAX_SCHEMA_LENGTH else None
    name, _, overload = schema.partition("(")[0].strip().partition(".")
    candidates = dispatcher.overloads_of(name)
    handle = candidates.get(overload) or _renamed(recorded, candidates)
    live = dispatcher.signature_of(handle) if handle else None
    parameters = recorded.parameters if recorded else live.parameters if live else ()
    written = tuple(position for position, parameter in enumerate(parameters) if parameter.written)
    has_out = any(parameter.is_out for parameter in parameters)
    if _does_io(name, parameters + (live.parameters if live else ())):
        problem = "it touches files or the terminal, which a trace is never allowed to do"
        return Operator(name, overload, parameters, problem=problem, refused=True, written=written)
    # A collective's own kernel would need memory that the ranks have set up together.
    is_collective = name in EQUIVALENTS and EQUIVALENTS[name].collective
    if (is_collective or not candidates) and (stand_in := _with_equivalent(name, recorded)):
        return stand_in
    if handle is None or live is None:
        problem = _why_unknown(name, overload, bool(candidates), libraries.get(name))
        return Operator(name, overload, parameters, problem=problem, written=written, has_out=has_out)
    tensors = sum(parameter.type == "Tensor" and not parameter.is_out for parameter in parameters)
    return Operator(
        name,
        live.overload,
        parameters,
        live,
        handle,
        composite=dispatcher.is_composite(handle) and name not in traits.COMPOSITE_ONLY_AS_FALLBACK,
        takes_numbers=tensors > 1 and dispatcher.takes_numbers(name),
        view=live.returns_view,
        reshapes_in_place=torch.Tag.inplace_view in handle.tags or name == "aten::requires_grad_",
        random=torch.Tag.nondeterministic_seeded in handle.tags,
        dynamic_shape=torch.Tag.dynamic_output_shape in handle.tags,
        reads_on_host=torch.Tag.data_dependent_output in handle.tags or name == "aten::is_nonzero",
        written=written,
        has_out=has_out,
    )


def equivalent_for(name: str) -> Equivalent | None:
    """None if the user has a rule of their own for the op."""
    found = EQUIVALENTS.get(name)
    return (
        found
        if found and name not in {each.partition(".")[0] for each in rules.names_in_user_rules()}
        else None
    )


def _with_equivalent(name: str, recorded: Signature | None) -> Operator | None:
    """None if the recorded schema is of a release with other arguments."""
    if not (
        (equivalent := equivalent_for(name))
        and recorded
        and (own := dispatcher.parse_signature(equivalent.schema))
    ):
        return None
    pairs = [
        pair for pair in zip(own.parameters, recorded.parameters, strict=False) if pair[0].name[0] != "_"
    ]
    absent = [each for each in own.parameters[len(recorded.parameters) :] if each.name[0] != "_"]
    if any(("Tensor" in ours.type) != ("Tensor" in theirs.type) for ours, theirs in pairs) or not all(
        each.has_default for each in absent
    ):
        return None
    parameters = tuple(
        each._replace(has_default=each.has_default or each.name[0] == "_") for each in own.parameters
    )
    written = tuple(at for at, each in enumerate(parameters) if each.written)
    problem = _why_unknown(name, "", False, None)
    return Operator(
        name,
        "",
        parameters,
        own._replace(parameters=parameters),
        problem=problem,
        written=written,
        equivalent=equivalent,
    )


def _renamed(recorded: Signature | None, candidates: dict[str, Overload]) -> Overload | None:
    """An overload that has another name now, but begins with the recorded arguments."""
    if recorded is None:
        return None
    wanted = [(parameter.name, parameter.type) for parameter in recorded.parameters]
    for handle in candidates.values():
        live = dispatcher.signature_of(handle).parameters
        start = [(parameter.name, parameter.type) for parameter in live[: len(wanted)]]
        if start == wanted and all(parameter.has_default for parameter in live[len(wanted) :]):
            return handle
    return None


def _does_io(name: str, parameters: tuple[Parameter, ...]) -> bool:
    return name in _IO_OPS or any(
        "str" in parameter.type and _PATH_OR_ADDRESS.search(parameter.name) for parameter in parameters
    )


def _why_unknown(name: str, overload: str, has_other_overloads: bool, library: Library | None) -> str:
    namespace = name.partition("::")[0]
    if has_other_overloads:
        return f"it has no overload '{overload or 'default'}' here; use the version that recorded the trace"
    if library is None and _ATTENDS_TO_A_CACHE.search(name):
        return f"its library is absent, and {CONTEXT_LENGTHS}"
    if namespace == "aten":
        return (
            f"torch {torch.__version__} has no such operator; use the version that recorded the trace, "
            "or supply a substitute with --import MODULE"
        )
    if library and library.module in ("__main__", "__mp_main__"):
        script = f" ({excerpt(library.file)})" if library.file else ""
        return (
            f"no such operator is registered; the recorded script itself defines it{script}. Move that "
            "code to a file of its own, and load it with --import FILE"
        )
    what = (library and _import_argument(library)) or _PACKAGES.get(namespace, "MODULE")
    return f"no such operator is registered; load its library with --import {what}"


def _import_argument(library: Library) -> str | None:
    """The module's name, unless it would not be found from here and its file would. Nothing is imported."""
    package = (library.module or "").partition(".")[0]
    is_found = package.isidentifier() and PathFinder.find_spec(package, [*sys.path, os.getcwd()]) is not None
    takes_file = library.file and (not library.module or (not is_found and os.path.isfile(library.file)))
    chosen = library.file if takes_file else library.module
    return shlex.quote(excerpt(chosen)) if chosen else None
