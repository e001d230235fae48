"""The Triton launches of a step: a node for each, and the sources that a replay will need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from etreplay.recorder.observe.kernel_copies import USERS_KERNEL, Copies, from_inductor, given_at_launch
from etreplay.torch_private.launches import ByHand, Generated, kernel_node, watching_launches
from etreplay.trace.et.kernel_files import UNKNOWN, Source, embedded_kernels, file_name


class Launch(NamedTuple):
    name: str
    arguments: list[Any]
    parameters: list[str]
    source: Source
    attrs: dict[str, Any]  # What else a replay must know.


_copies = Copies()


def named_launches() -> AbstractContextManager[None]:
    """For profiled steps, whose calls must pair with the trace's. Inductor names its own."""
    return watching_launches(lambda launch: kernel_node(launch.function.__name__, []))


def noted_launches(note: Callable[[Launch], None]) -> AbstractContextManager[None]:
    """`note` is called just after each launch's node."""

    @contextmanager
    def around(launch: ByHand) -> Iterator[None]:
        name, given = launch.function.__name__, given_at_launch(launch)
        copy, arguments = _copies.of(launch, given), list(given.values())
        with kernel_node(name, arguments):
            yield
        note(Launch(name, arguments, list(given), copy, {"grid": launch.grid}))

    def after(kernel: Generated) -> None:
        config = {key: value for key, value in kernel.config.items() if isinstance(value, int | float | str)}
        source = _generated_in(kernel.module).get(kernel.variable, UNKNOWN)
        note(
            Launch(kernel.name, list(kernel.arguments), kernel.parameters, source, {"triton_config": config})
        )

    return watching_launches(around, after)


@cache
def _generated_in(module: str) -> dict[str, Source]:
    with suppress(OSError):
        texts = embedded_kernels(Path(module).read_bytes())
        return {name: from_inductor(_as_compiled(text, Path(module))) for name, text in texts.items()}
    return {}


def _as_compiled(text: bytes, module: Path) -> bytes:
    """The module of torch 2.16 gives a user's kernel another name than its own file, which is what runs."""
    own = module.parents[1] / (name := file_name(text))[1:3] / name
    return own.read_bytes() if USERS_KERNEL in text and own.is_file() else text
