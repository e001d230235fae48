"""The calls that order CUDA streams, played on fake tensors against a model of streams and events."""

import random
import re
from pathlib import Path

import networkx
import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core.recorded import leaves
from etreplay.graph.gpu_profile import STREAM_ORDER
from etreplay.program.instructions import HELPER, Expected
from etreplay.program.library import Streams
from etreplay.program.passes import streams
from tests.modes.preparing import cuda_program, graph_of, on_cuda


class Device:
    """Whatever is put on a stream becomes a node, with edges from all that it must follow."""

    def __init__(self, monkeypatch):
        self.order, self.held = networkx.DiGraph(), set()
        self.main = self.current = Stream(self)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(self))
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: setattr(self, "current", stream))


class Stream:
    def __init__(self, device):
        self.device, self.last = device, object()

    def put(self, node, *after):
        self.device.order.add_edges_from((earlier, node) for earlier in (self.last, *after))
        self.last = node

    def wait_event(self, event):
        self.put(object(), event.after)

    def wait_stream(self, other):
        self.put(object(), other.last)


class Event:
    def record(self, stream):
        self.after = stream.last


class Memory:
    def __init__(self, device, storage):
        self.record_stream = lambda stream: device.held.add((storage, stream))


def play(program, monkeypatch):
    device, ran_on = Device(monkeypatch), {}
    device.main.put("start")
    for each in streams.assign_streams(program).instructions:
        if isinstance(getattr(each.function, "__self__", None), Streams):
            each.function(*(Memory(device, arg.storage) if arg in each.reads else arg for arg in each.args))
        elif each.role != HELPER and not only_aliases(each.op):
            ran_on[each] = device.current
            device.current.put(each)
    device.current.put("end")
    return device, ran_on


def only_aliases(op):
    return op.operator.view and not any(result.is_new for result in leaves(op.results, Expected))


def on_gpu(variables):
    return {var.storage for var in variables if var.storage.device.type == "cuda"}


def races(device, ran_on):
    found, history = [], {}
    for later in ran_on:
        writes = on_gpu([*later.writes, *later.defines])
        for storage in on_gpu(later.reads) | writes:
            for earlier, wrote in history.setdefault(storage, []):
                if (wrote or storage in writes) and not networkx.has_path(device.order, earlier, later):
                    found.append((earlier.op, later.op))
            history[storage].append((later, storage in writes))
    return found


@pytest.fixture(scope="module")
def dlrm(corpus):
    return cuda_program(corpus / "dlrm-8-ranks")


@pytest.fixture(scope="module", params=range(3))
def scattered(request):
    """A training step whose ops are dealt out to three streams at random."""
    graph, chance = graph_of(Path(__file__).parents[2] / "traces/resnet"), random.Random(request.param)
    for op in graph.ops:
        op.stream = chance.choice([7, 20, 21])
    return on_cuda(graph)


def test_every_cross_stream_hazard_has_an_event(scattered, monkeypatch):
    device, ran_on = play(scattered, monkeypatch)
    assert len(set(ran_on.values())) == 3
    assert races(device, ran_on) == []
    assert device.current is device.main
    assert set(ran_on) <= networkx.ancestors(device.order, "end") & networkx.descendants(
        device.order, "start"
    )


def test_without_the_events_there_would_be_races(scattered, monkeypatch):
    monkeypatch.setattr(streams, "_event_waits", lambda *args: {})
    assert races(*play(scattered, monkeypatch))


def test_ops_share_a_stream_where_they_did(dlrm, monkeypatch):
    _, ran_on = play(dlrm, monkeypatch)
    pairs = {
        (each.op.stream, stream) for each, stream in ran_on.items() if each.op.stream and each.role == "call"
    }
    assert len(pairs) == len(dict(pairs)) == 3


def test_memory_is_held_for_every_other_stream_that_uses_it(scattered, monkeypatch):
    device, ran_on = play(scattered, monkeypatch)
    owner, borrowed = {}, set()
    for each, stream in ran_on.items():
        borrowed |= {(used, stream) for used in on_gpu(each.reads) if owner.get(used, stream) is not stream}
        owner = {made: stream for made in on_gpu(each.defines) if not made.is_input} | owner
    assert borrowed
    assert borrowed <= device.held


@pytest.mark.parametrize(("name", "ordered"), [("dlrm-8-ranks", True), ("linear", False)])
def test_stream_order_is_an_edge_only_with_several_streams(corpus, name, ordered):
    graph = graph_of(corpus / name)
    edges = [(earlier, op) for op in graph.ops for earlier, why in op.after.items() if why == STREAM_ORDER]
    assert bool(edges) == ordered
    assert all(earlier.stream == op.stream and earlier.id < op.id for earlier, op in edges)


def test_unknown_streams_are_said_to_be(corpus):
    plan = etreplay.replay(corpus / "triton", device="cuda", dry_run=True).plan
    assert plan["recorded_streams"] is None
    assert "unknown" in plan["summary"][0]


def test_an_exported_script_orders_its_streams_too(corpus, tmp_path):
    script = tmp_path / "step.py"
    flags = ["--rank", "0", "--device", "cuda", "--dry-run", "--to", "python", "-o", str(script)]
    assert main(["export", str(corpus / "dlrm-8-ranks"), *flags]) == 0
    source = script.read_text()
    compile(source, script, "exec")
    calls = re.findall(r"^ +streams\.(\w+)\((?:\d(?:, (\w+))?)?\)  #", source, re.MULTILINE)
    assert (calls[0][0], calls[-1][0]) == ("fork", "join")
    assert source.count("streams.switch(") >= 4
