"""The launches of the CUDA graphs whose capture was observed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from etreplay.core.recorded import TensorRef
from etreplay.recorder.observe import captures
from etreplay.recorder.observe.allocations import BLOCKS_MARK, InGraphs, show_blocks, shown_storages
from etreplay.recorder.observe.annotate import Note
from etreplay.recorder.observe.captured_ops import CapturedOps, CaptureObserver, element_type, living
from etreplay.recorder.observe.splicing import GraphMemory, Ranges, Splicer
from etreplay.torch_private import graphs
from etreplay.torch_private.graphs import Block, Context
from etreplay.torch_private.recording import RangeOf, close_label, open_label, set_observed
from etreplay.trace.et.raw import RawTrace
from etreplay.trace.model import GRAPH_LABEL

_on_launch: list[Callable[[CapturedOps], None]] = []  # Launches get a label only while there is one.


def observe_capture(graph: object) -> Context:
    """For `captures.observers`."""
    observer = CaptureObserver()

    @contextmanager
    def inside() -> Iterator[None]:
        with observer.observing():
            yield
        if ops := observer.ops:
            captures.around_its_launches(
                lambda: _Labelled(ops) if _on_launch else nullcontext(), is_innermost=True
            )

    return inside()


class _Labelled:
    """A generator would spend more time outside the label, which passes for the program's."""

    def __init__(self, ops: CapturedOps) -> None:
        _on_launch[-1](ops)
        self._label = open_label(f"{GRAPH_LABEL}{ops.number}")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        close_label(self._label)


@contextmanager
def labelled_launches(callback: Callable[[CapturedOps], None] = lambda ops: None) -> Iterator[None]:
    _on_launch.append(callback)
    try:
        yield
    finally:
        _on_launch.remove(callback)


class GraphLaunches:
    """Those of the traced step."""

    def __init__(self, range_of: RangeOf) -> None:
        self._range_of = range_of
        self._ranges: dict[str, tuple[CapturedOps, Ranges]] = {}  # By label, as at its first launch.
        blocks = [
            block for side in ("outputs", "inputs") for ops in living for block in getattr(ops, side).values()
        ]
        self._blocks = list({block[:2]: block for block in blocks}.values())
        self._active = graphs.active_blocks() if self._blocks else []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it once the observer runs, and before that sees a tensor. Inductor makes new storages for its
        graphs' memory in every step, and these give them their ids."""
        shown = show_blocks(self._blocks)
        with labelled_launches(self._before_launch):
            yield
        del shown

    def _before_launch(self, ops: CapturedOps) -> None:
        if (label := f"{GRAPH_LABEL}{ops.number}") not in self._ranges:
            set_observed(False)
            try:
                self._ranges[label] = (
                    ops,
                    {ref: self._range(ref, ops.inputs[ref.storage]) for ref in ops.integers},
                )
            finally:
                set_observed(True)

    def _range(self, ref: TensorRef, block: Block) -> tuple[int, int]:
        """During a capture no tensor can be read, but at a launch the graph's inputs can."""
        empty = torch.empty(0, dtype=getattr(torch, element_type(ref)), device=ref.device)
        low, high = self._range_of(
            empty.set_(graphs.storage_at(block), ref.offset, ref.shape, ref.strides or ())
        )
        return int(low), int(high)

    @property
    def notes(self) -> dict[int, Note]:
        return {number: note for ops, _ in self._ranges.values() for number, note in ops.notes.items()}

    def open_in(self, path: Path) -> "Opened":
        """Rewrites the observer's file."""
        if not self._ranges:
            return Opened({}, {}, InGraphs([], []))
        trace = RawTrace(path.read_bytes())
        ids = dict(zip(self._blocks, shown_storages(trace, BLOCKS_MARK), strict=False))
        splicer = Splicer(trace, self._ranges, memory := GraphMemory(ids, self._active))
        with path.open("wb") as file:
            file.writelines(splicer.texts())
        return Opened(splicer.entries, splicer.site_numbers, memory.outcome())


class Opened(NamedTuple):
    entries: dict[int, dict[str, Any]]  # For the sidecar, by the id of each launch's label.
    site_numbers: dict[int, int]
    memory: InGraphs
