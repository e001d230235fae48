"""The Triton launches of a step: a node for each, and the sources that a replay will need."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from etreplay.recorder.observe.kernel_copies import Copies, Copy, given_at_launch
from etreplay.torch_private.launches import (
    ByHand,
    Generated,
    generated_modules,
    kernel_node,
    watching_launches,
)
from etreplay.trace.et.kernel_files import embedded_kernels

Source = Copy | Path  # Or else a file in Inductor's cache.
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
        note(kernel.name, list(kernel.arguments), Path(kernel.file), {"triton_config": config})

    return watching_launches(around, after)


def file_name(source: Source) -> str:
    return source.name if isinstance(source, Path) else source.file


def read_sources(sources: Iterable[Source]) -> dict[str, bytes]:
    """By file name. A kernel from a remote cache has no file, but is in the module that calls it."""
    found = {file_name(each): _read(each) if isinstance(each, Path) else each.text for each in set(sources)}
    for module in generated_modules() if None in found.values() else ():
        embedded = embedded_kernels(_read(Path(module)) or b"")
        found = {name: text or embedded.get(name) for name, text in found.items()}
    return {name: text for name, text in found.items() if text}


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None
