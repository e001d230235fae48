"""Finding the module that registered each custom operator, so that a replay can say what to import."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

from etreplay.core.files import mapped
from etreplay.core.recorded import Library
from etreplay.operators.traits import is_custom
from etreplay.torch_private.recording import registration_of

_NEVER_DEFINE_ANY = {*sys.stdlib_module_names, "torch", "etreplay"}


def libraries_of(operators: Iterable[str]) -> dict[str, Library]:
    """By operator. A shared library that was loaded by path has no module."""
    custom = sorted(filter(is_custom, operators))
    files = _module_files() if custom else {}
    found = {name: _library_of(name, files) for name in custom}
    return {name: Library(each[0], _relative(each[1])) for name, each in found.items() if each}


def _relative(file: str | None) -> str | None:
    """To the script's folder, or else its bare name: the folders above may name the user."""
    if file is None:
        return None
    path, folder = Path(file).absolute(), Path(sys.path[0]).absolute()
    return str(path.relative_to(folder)) if path.is_relative_to(folder) and folder.name else path.name


def _module_files() -> dict[str, str]:
    # Asking a lazy module for an attribute could import more.
    namespaces = ((name, getattr(module, "__dict__", {})) for name, module in list(sys.modules.items()))
    return {
        name: os.path.abspath(file) for name, own in namespaces if type(file := own.get("__file__")) is str
    }


def _library_of(operator: str, files: dict[str, str]) -> tuple[str | None, str | None] | None:
    module, places = registration_of(operator)
    if module is not None:
        return module, files.get(module)
    if not places:  # A label such as FSDP::all_gather, for which searching every library would take minutes.
        return None
    others = {name: file for name, file in files.items() if name.partition(".")[0] not in _NEVER_DEFINE_ANY}
    for place in map(os.path.abspath, places):
        if name := next((name for name, file in others.items() if file == place), None):
            return name, place
    # torch names only its own file for `torch.library.define`, and a C++ source for an extension.
    if any(place.endswith(".py") for place in places[:1]):
        sources = ((name, file) for name, file in reversed(others.items()) if file.endswith(".py"))
        return next((each for each in sources if _mentions(each[1], operator, "define")), None)
    return next(
        (each for each in _shared_libraries(others) if _mentions(each[1], *operator.split("::"))), None
    )


def _shared_libraries(files: dict[str, str]) -> Iterator[tuple[str | None, str]]:
    """The loaded libraries, each with its package, whose import also registers its Python ops."""
    packages = {
        Path(file).parent: name
        for name, file in files.items()
        if "." not in name and Path(file).stem == "__init__"
    }
    for library in sorted(torch.ops.loaded_libraries):
        yield next(filter(None, map(packages.get, Path(library).parents)), None), library
    for name, file in files.items():
        if file.endswith(tuple(EXTENSION_SUFFIXES)):
            yield name, file


def _mentions(file: str, *words: str) -> bool:
    return all(_has_word(file, word) for word in words)


@cache  # A library can be very large, and most operators share a namespace.
def _has_word(file: str, word: str) -> bool:
    with suppress(OSError, ValueError), mapped(Path(file)) as content:  # An empty file cannot be mapped.
        return content.find(word.encode()) >= 0
    return False
