"""The Triton launches of a step: a node for each, and the sources that a replay will need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from etreplay.recorder.observe.kernel_copies import Copies, given_at_launch
from etreplay.torch_private.launches import ByHand, Generated, kernel_node, watching_launches
from etreplay.trace.et.kernel_files import UNKNOWN, Source, embedded_kernels, file_name

# Called just after a launch's node, with its name, arguments, source, and what else a replay must know.
OnLaunch = Callable[[str, list[Any], Source, dict[str, Any]], None]

_copies = Copies()


def named_launches() -> AbstractContextManager[None]:
    """For profiled steps, whose calls must pair with the trace's. Inductor names its own."""
    return watching_launches(lambda launch: kernel_node(launch.function.__name__, []))


def noted_launches(note: OnLaunch) -> AbstractContextManager[None]:
    @contextmanager
    def around(launch: ByHand) -> Iterator[None]:
        name, given = launch.function.__name__, given_at_launch(launch)
        copy, arguments = _copies.of(launch, given), list(given.values())
        with kernel_node(name, arguments):
            yield
        note(name, arguments, copy, {"grid": launch.grid})

    def after(kernel: Generated) -> None:
        config = {key: value for key, value in kernel.config.items() if isinstance(value, int | float | str)}
        source = _generated_in(kernel.module).get(kernel.variable, UNKNOWN)
        note(kernel.name, list(kernel.arguments), source, {"triton_config": config})

    return watching_launches(around, after)


@cache
def _generated_in(module: str) -> dict[str, Source]:
    with suppress(OSError):
        texts = embedded_kernels(Path(module).read_bytes())
        return {name: Source(file_name(text), text) for name, text in texts.items()}
    return {}
