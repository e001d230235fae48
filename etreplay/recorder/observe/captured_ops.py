"""What a CUDA graph will do at each launch, from an observer that runs while it is captured.

An observer numbers storages by itself. So a mark shows it each of the allocator's blocks as the capture
begins and as it ends. That ties those numbers to addresses, and so to a later trace's numbers.
"""

import itertools
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from etreplay.core.dtypes import dtype_name, is_integral
from etreplay.core.recorded import TensorRef, fingerprint, leaves
from etreplay.operators import traits
from etreplay.recorder.observe.allocations import BLOCKS_MARK, show_blocks, shown_storages
from etreplay.recorder.observe.annotate import NOTE_MARK, SITE_MARK, Note, site_numbers
from etreplay.recorder.observe.notes import CallNotes
from etreplay.recorder.observe.observers import tracing
from etreplay.recorder.observe.sites import SiteTracker
from etreplay.torch_private import graphs
from etreplay.torch_private.graphs import Block, Work
from etreplay.torch_private.recording import custom_ops_observable, has_backward_threads, mark
from etreplay.trace.et.raw import RawNode, RawTrace
from etreplay.trace.model import GROUP_TABLE, MARKER_PREFIX

_SAMPLE_MARK = "etreplay|sample|"
_BLOCK_BYTES = 512  # The allocator rounds each size up to this.
_numbers = itertools.count(1)


@dataclass(eq=False)
class CapturedOps:
    """All ids are the capture's own. A storage keeps one for as long as one allocation lasts."""

    number: int
    notes: dict[int, Note]
    text: bytes = b""  # Its nodes and their marks, compressed. A server keeps thousands of graphs.
    last_id: int = 0
    site_numbers: dict[int, int] = field(default_factory=dict)  # By node id.
    launchers: list[int] = field(default_factory=list)  # The node of each kernel, or 0.
    kernels: list[int] = field(default_factory=list)  # The `fingerprint` of each.
    branches: list[int] = field(default_factory=list)  # A number for the stream that was current.
    memory: list[tuple[int, Block]] = field(default_factory=list)  # Each after the node that it follows.
    inputs: dict[int, Block] = field(default_factory=dict)  # By storage id.
    outputs: dict[int, Block] = field(default_factory=dict)  # What it allocated, and did not free.
    tensors: set[int] = field(default_factory=set)  # The storage ids that its nodes show.
    integers: set[TensorRef] = field(default_factory=set)  # Views of its inputs.


living: weakref.WeakSet[CapturedOps] = weakref.WeakSet()


class _Sample(NamedTuple):
    """How far a capture had come when an op began or ended."""

    has_ended: bool
    nodes: int
    events: int
    stream: int = 0


class CaptureObserver:
    """Make it before the capture begins. `ops` stays None if anything fails, which the program never sees."""

    def __init__(self) -> None:
        self.ops: CapturedOps | None = None
        self._sites = SiteTracker()
        self._samples = [_Sample(False, 0, 0)]
        with suppress(RuntimeError):
            if has_backward_threads():
                self._sites.follow_backward_threads()

    @contextmanager
    def observing(self) -> Iterator[None]:
        observing = ExitStack()
        with suppress(Exception):
            observing.enter_context(self._observed())
        try:
            yield
        finally:
            with suppress(Exception):
                observing.close()
            self._sites.stop()

    @contextmanager
    def _observed(self) -> Iterator[None]:
        graph, device, calls = graphs.GrowingGraph(), torch.cuda.current_device(), CallNotes()

        def sample(has_ended: bool) -> None:
            with suppress(RuntimeError):  # The program has spoilt its capture, and will hear of that.
                new = _Sample(has_ended, len(graph), graphs.allocator_events(device) - first_event)
                if new[1:3] != self._samples[-1][1:3]:
                    mark(f"{_SAMPLE_MARK}{len(self._samples)}")
                    self._samples.append(new._replace(stream=torch.cuda.current_stream().stream_id))

        with tempfile.TemporaryDirectory(prefix="etreplay-") as folder:
            path = Path(folder, "capture.json")
            with calls.open(), tracing(path, False, calls.padding, custom_ops_observable()):
                shown = show_blocks(before := graphs.active_blocks())
                with graphs.allocator_history(device) as events:
                    first_event = graphs.allocator_events(device)
                    with self._sites.following(), calls.launches(), graphs.around_ops(sample):
                        yield
                    sample(has_ended=False)
                alive = graphs.active_blocks()
                after = list({each.address: each for each in (*events, *alive)}.values())
                shown += show_blocks([each._replace(nbytes=abs(each.nbytes)) for each in after])
                work = graph.work()
            trace = RawTrace(path.read_bytes())
        if trace.is_finished:
            ops = CapturedOps(next(_numbers), calls.by_number)
            _Reader(trace, self._samples, events, ops).read(before, after, work)
            self.ops = ops
            living.add(ops)


class _Reader:
    """Fills `ops` from the observer's file."""

    def __init__(
        self, trace: RawTrace, samples: list[_Sample], events: list[Block], ops: CapturedOps
    ) -> None:
        self._trace, self._samples, self._events, self._ops = trace, samples, events, ops
        self._renewed: dict[int, int] = {}  # For each address's id, that of its latest allocation.

    def read(self, before: list[Block], after: list[Block], work: list[Work | None]) -> None:
        """`after` has the last event at each address, or its block if that is still in use."""
        ops, trace, shown = self._ops, self._trace, shown_storages(self._trace, BLOCKS_MARK)
        ops.last_id = max(
            *trace.nodes, *shown, *(max(r[:2]) for n in trace.nodes.values() for r in trace.tensors(n)), 0
        )
        old = dict(zip(shown, before, strict=False))
        ids = {block.address: id for id, block in zip(shown, [*before, *after], strict=True)}
        launchers, due = self._follow_samples()
        ops.launchers = list(itertools.compress(launchers, work))
        ops.kernels = [fingerprint(*each) for each in work if each]
        streams = [b.stream for a, b in itertools.pairwise(self._samples) for _ in range(a.nodes, b.nodes)]
        ops.branches = list(map(list(dict.fromkeys(streams)).index, itertools.compress(streams, work)))
        texts, dropped = [trace.header], self._not_in_graph()
        for node in trace.in_end_order:
            for event in due.get(node.id, ()):
                if event.nbytes > 0:
                    ops.last_id = self._renewed[ids[event.address]] = ops.last_id + 1
            if node.id not in dropped:
                self._note_inputs(node, old)
                parent = node.parent if node.parent in trace.nodes and node.parent not in dropped else 0
                texts.append(trace.text_of(node, node.id, parent, {"rf_id": 0}, self._new_ids))
        ops.launchers = [id if id in trace.nodes and id not in dropped else 0 for id in ops.launchers]
        marks = {
            node for node in trace.nodes.values() if node.id in dropped or node.name.startswith(NOTE_MARK)
        }
        ops.site_numbers = site_numbers(trace, marks)
        ops.text = zlib.compress(b"".join(texts), 1)
        for id, block in zip(shown[len(before) :], after, strict=True):
            if block.nbytes > 0 and (id in self._renewed or id not in old):
                ops.outputs[self._renewed.get(id, id)] = block

    def _new_ids(self, tensor: int, storage: int) -> tuple[int, int]:
        self._ops.tensors.add(storage := self._renewed.get(storage, storage))
        return tensor, storage

    def _note_inputs(self, node: RawNode, old: dict[int, Block]) -> None:
        for ref in leaves(self._trace.inputs(node), TensorRef):
            if ref.storage in old and ref.storage not in self._renewed:
                self._ops.inputs[ref.storage] = old[ref.storage]
                if ref.numel and is_integral(element_type(ref)):
                    self._ops.integers.add(ref._replace(id=0))

    def _follow_samples(self) -> tuple[list[int], dict[int, list[Block]]]:
        """The op that added each of the graph's nodes, and by node the events from before it was written.

        The mark for an op's start lies within the op, and that for its end comes right after it.
        """
        trace, launchers = self._trace, list[int]()
        due: dict[int, list[Block]] = {}
        latest: dict[int, RawNode] = {}  # By thread.
        for node in trace.in_end_order:
            if not node.name.startswith(_SAMPLE_MARK):
                if not node.name.startswith(SITE_MARK):
                    latest[node.thread] = node
                continue
            earlier, sample = (
                self._samples[int(node.name.removeprefix(_SAMPLE_MARK)) + at] for at in (-1, 0)
            )
            begun = trace.nodes.get(node.parent)
            if sample.has_ended:
                launcher = written = latest[node.thread].id
                place = node.id
            else:
                is_op = begun is not None and not begun.name.startswith(MARKER_PREFIX)
                launcher, written = begun.parent if begun and is_op else 0, node.id
                place = node.parent - 1 if is_op else node.id
            launchers += [launcher] * (sample.nodes - earlier.nodes)
            events = [_rounded(each) for each in self._events[earlier.events : sample.events]]
            due.setdefault(written, []).extend(events)
            self._ops.memory += [(place, each) for each in events]
        return launchers, due

    def _not_in_graph(self) -> set[int]:
        """Ops on the CPU ran once and for all, and other threads' ops have nothing to do with the graph."""
        nodes, dropped, on_cpu = self._trace.nodes, set[int](), set[int]()
        threads = {
            node.thread for node in nodes.values() if node.name.startswith((BLOCKS_MARK, _SAMPLE_MARK))
        }
        in_op = set[int]()
        for node in nodes.values():
            is_op = node.name.startswith(traits.ATEN)
            if node.parent in on_cpu or (is_op and node.parent not in in_op and self._is_on_cpu(node)):
                on_cpu.add(node.id)
            if is_op or node.parent in in_op:
                in_op.add(node.id)
            if node.thread not in threads or node.name.startswith(
                (MARKER_PREFIX, GROUP_TABLE, BLOCKS_MARK, SITE_MARK, _SAMPLE_MARK)
            ):
                dropped.add(node.id)
        return dropped | on_cpu

    def _is_on_cpu(self, node: RawNode) -> bool:
        return not any(ref.device.startswith("cuda") for ref in self._trace.tensors(node))


def element_type(ref: TensorRef) -> str:
    """torch's name, from the observer's. It is empty for a tensor within a list."""
    return dtype_name(ref.dtype.removeprefix("Tensor(").removesuffix(")"))


def _rounded(event: Block) -> Block:
    nbytes = -(-abs(event.nbytes) // _BLOCK_BYTES) * _BLOCK_BYTES
    return event._replace(nbytes=nbytes if event.nbytes > 0 else -nbytes)
