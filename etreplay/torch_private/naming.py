"""Writing operators and their bindings down as text."""

import keyword
from collections.abc import Callable
from typing import Any

import torch

from etreplay.torch_private.dispatcher import Overload

# The public names first.
_HOMES = {
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.Tensor": torch.Tensor,
    **{
        f"torch._C.{name}": getattr(torch._C, name)
        for name in ("_VariableFunctions", "_nn", "TensorBase", "_linalg", "_fft", "_special")
    },
}


def schema_text(overload: Overload) -> str:
    return str(overload._schema)


def binding_path(function: Callable[..., Any]) -> str | None:
    """An expression for one of torch's own functions."""
    name = getattr(function, "__name__", "")
    homes = (path for path, home in _HOMES.items() if getattr(home, name, None) is function)
    home = next(homes, None) if _is_name(name) else None
    return home and f"{home}.{name}"


def overload_path(overload: Overload, builtin: bool = False) -> str:
    """An expression for the overload, or for what `dispatcher.builtin` gives for it."""
    schema, path = overload._schema, "torch.ops"
    for name in (*schema.name.split("::"), schema.overload_name or "default"):
        path = f"{path}.{name}" if _is_name(name) else f"getattr({path}, {name!a})"
    return f"{path}._op" if builtin else path


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
