"""Loading the modules named with --import."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from etreplay.core import switches
from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.core.text import excerpt
from etreplay.operators import rules, traits
from etreplay.torch_private.dispatcher import overloads_of


def has_local_definitions(names: Iterable[str]) -> bool:
    """Whether this process has rules, or operators of these names, that a new one might lack."""
    custom = {name for name in names if not name.startswith(traits.IN_EVERY_TORCH)}
    return bool(rules.names_in_user_rules() or rules.collective_implementations()) or any(
        map(overloads_of, custom)
    )


def set_up_process(options: Options) -> None:
    switches.write(options.callers_switches or {})
    load_modules(options.imports)  # They may set switches too.


def load_modules(names: Iterable[str]) -> None:
    """Import each: a module's name, a Python file, or a shared library of operators."""
    for name in names:
        try:
            load_module(name)
        except Exception as error:  # The user's own code, which may raise anything.
            raise InputError(
                f"--import {name} failed: {type(error).__name__}: {excerpt(error)}. "
                "Name an installed module, a .py file or a shared library that loads by itself."
            ) from error


def load_module(name: str) -> None:
    if name.endswith((".so", ".dll", ".dylib")):
        torch.ops.load_library(name)
    elif name.endswith(".py"):
        _load_file(Path(name).resolve())
    else:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # Last, so that a file that came with a trace shadows nothing.
        importlib.import_module(name)


def _load_file(path: Path) -> None:
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    if str(path) in loaded:
        return
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    try:
        specification.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
