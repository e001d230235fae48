"""Looking operators up in the dispatcher, the cheapest ways to call them, and their names in source code."""

import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from etreplay.core.recorded import Parameter

Overload = torch._ops.OpOverload
_UNNAMED_WRITE = re.compile(r"\(\$(\d+)! -> \)")  # torch prints `Tensor!` so, but cannot read that back.
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")  # An `out=` tensor says all of these.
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


class Signature(NamedTuple):
    name: str
    overload: str
    parameters: tuple[Parameter, ...]
    returns: int
    returns_view: bool


def parse_signature(text: str) -> Signature | None:
    """The parsed schema, or None if it is none or names a class that is not registered here."""
    try:
        return _signature(torch._C.parse_schema(_UNNAMED_WRITE.sub(r"(unnamed\1!)", text)))
    except (RuntimeError, ValueError, TypeError, IndexError):
        return None


def signature_of(overload: Overload) -> Signature:
    return _signature(overload._schema)


def _signature(schema: Any) -> Signature:
    parameters = tuple(
        Parameter(
            argument.name,
            str(argument.real_type),
            argument.kwarg_only,
            argument.alias_info is not None and argument.alias_info.is_write,
            argument.is_out,
            argument.has_default_value(),
            argument.default_value,
        )
        for argument in schema.arguments
    )
    returns_view = any(r.alias_info is not None and not r.alias_info.is_write for r in schema.returns)
    return Signature(schema.name, schema.overload_name, parameters, len(schema.returns), returns_view)


def overloads_of(name: str) -> dict[str, Overload]:
    """The dispatcher's overloads of `name`. TorchScript-only ops, such as aten::save, are not among them."""
    namespace, _, base = name.partition("::")
    if not (name.isascii() and namespace.isidentifier() and base.isidentifier()):
        return {}
    found = {}
    for schema in torch._C._jit_get_schemas_for_operator(name):
        overload = schema.overload_name
        if torch._C._dispatch_has_kernel(f"{name}.{overload}" if overload else name):
            found[overload] = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    return found


def is_view(name: str) -> bool:
    return any(signature_of(overload).returns_view for overload in overloads_of(name).values())


def is_composite(overload: Overload) -> bool:
    """Whether it runs above autograd, where it can see requires_grad and save its inner results."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CompositeImplicitAutograd")


def is_backward_function(name: str) -> bool:
    """Whether it is one of torch's own, such as TanhBackward0."""
    return "Backward" in name and name in vars(torch._C._functions)  # type: ignore[attr-defined]


def backward(end: torch.Tensor, gradient: torch.Tensor) -> None:
    """Like `end.backward(gradient)`, whose check of the shapes spends 0.25 s importing SymPy."""
    torch.autograd.graph._engine_run_backward(
        (end,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def saved_by_autograd(backward: str) -> set[str]:
    """The names of the tensors that a backward function, such as TanhBackward0, keeps from its forward op."""
    members = dir(getattr(torch._C._functions, backward, None))  # type: ignore[attr-defined]
    return {name.removeprefix("_raw_saved_") for name in members if name.startswith("_raw_saved_")}


def is_pointwise(overload: Overload) -> bool:
    return torch.Tag.pointwise in overload.tags


def has_kernel(overload: Overload, device_type: str) -> bool:
    key = {"cpu": "CPU", "cuda": "CUDA"}[device_type]
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), key)


def takes_numbers(name: str) -> bool:
    """Whether a Python number may stand in its Tensor arguments."""
    namespace, _, base = name.partition("::")
    return namespace == "aten" and torch._C._should_allow_numbers_as_tensors(base)


def builtin(overload: Overload) -> Callable[..., Any]:
    """The overload without its Python wrapper."""
    # In newer releases `_op` of a custom op is a shortcut that profilers miss.
    return getattr(overload, "_cpp_dispatch_handle", overload._op)


def writing_into(overload: Overload) -> Callable[..., Any] | None:
    """Its `out=` form, which takes that tensor first. None where it would copy or resize the result."""

    def given(each: Overload) -> list[tuple[str, str]]:
        parameters = signature_of(each).parameters
        return [(p.name, p.type) for p in parameters if not (p.is_out or p.name in _TENSOR_OPTIONS)]

    for form in overloads_of(overload._schema.name).values():
        parameters = signature_of(form).parameters
        outs = [each.name for each in parameters if each.is_out]
        is_direct = (
            torch.Tag.generated not in form.tags and torch.Tag.dynamic_output_shape not in overload.tags
        )
        if len(outs) == 1 and is_direct and given(form) == given(overload):
            break
    else:
        return None
    call, names = builtin(form), {each.name for each in parameters}
    return lambda result, *args, **kwargs: call(
        *args, **{name: value for name, value in kwargs.items() if name in names}, **{outs[0]: result}
    )


def bindings(name: str) -> Iterator[Callable[..., Any]]:
    """torch's own Python functions of that name. Which overload each reaches depends on the arguments."""
    namespace, _, base = name.partition("::")
    if namespace != "aten":
        return
    native: Any = torch._C
    homes = (
        native._VariableFunctions,
        native._nn,
        native.TensorBase,
        native._linalg,
        native._fft,
        native._special,
    )
    for home in homes:
        function = getattr(home, base, None)
        if callable(function):
            yield function


class _ReachedError(Exception):
    pass


class _StopAtDispatcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping means importing Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _ReachedError(func, args, kwargs or {})


def call_reached(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Overload, tuple, dict] | None:
    """The first overload that the call dispatches to, and its arguments less the defaults. No kernel runs."""
    try:
        # Without autograd's dispatch keys, composite ops arrive whole.
        with torch.inference_mode(), _StopAtDispatcher():
            function(*args, **kwargs)
    except _ReachedError as reached:
        return reached.args
    except Exception:  # The binding takes other arguments than the schema, whatever it raises to say so.
        return None
    return None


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
