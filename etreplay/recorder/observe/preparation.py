"""What a program compiles and captures long before the traced step, and that step's trace will need."""

from collections.abc import Iterator
from contextlib import contextmanager

from etreplay.recorder.observe import captures
from etreplay.recorder.observe.graph_launches import observe_capture
from etreplay.torch_private.origins import noting_origins


@contextmanager
def watching_preparation() -> Iterator[None]:
    """It costs nothing until the program does either."""
    captures.watch()
    captures.observers.append(observe_capture)
    try:
        with noting_origins():
            yield
    finally:
        captures.observers.remove(observe_capture)
