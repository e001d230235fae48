import ast
import json
from typing import NamedTuple

import networkx
import pytest
import torch

import etreplay
from benchmarks.timeline.made_up import profiles
from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.cli.main import main
from tests.export.exporting import export
from tests.observe import observe
from tests.replaying import assert_whole

COMP, SEND, RECV, COLLECTIVE = 4, 5, 6, 7
INT32, INT64, UINT64, BOOL, STRING = 7, 9, 13, 27, 29


def varint(data, at):
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def fields(data):
    """By their numbers, straight from the wire, so that no mistake is shared with the product's classes."""
    found, at = {}, 0
    while at < len(data):
        tag, at = varint(data, at)
        value, at = varint(data, at)
        assert tag & 7 in (0, 2)
        if tag & 7:
            value, at = data[at : at + value], at + value
        found.setdefault(tag >> 3, []).append(value)
    return found


def packed(chunks):
    data, at, values = b"".join(chunks), 0, []
    while at < len(data):
        value, at = varint(data, at)
        values.append(value)
    return values


class Node(NamedTuple):
    id: int
    name: str
    type: int
    ctrl_deps: list
    data_deps: list
    duration: int
    inputs: list
    attrs: dict  # Each with the number of its field.


def nodes_of(path):
    data, at, messages = path.read_bytes(), 0, []
    while at < len(data):
        size, at = varint(data, at)
        messages.append(fields(data[at : at + size]))
        at += size
    assert messages[0].keys() <= {1, 2}
    nodes = []
    for each in messages[1:]:
        attrs = {a[1][0].decode(): (max(a), a[max(a)][0]) for a in map(fields, each[10])}
        inputs = [ast.literal_eval(text[0].decode()) for text in fields(each.get(8, [b""])[0]).values()]
        deps = packed(each.get(4, [])), packed(each.get(5, []))
        nodes.append(
            Node(each[1][0], each[2][0].decode(), each[3][0], *deps, each.get(7, [0])[0], inputs, attrs)
        )
    seen = set()
    for node in nodes:
        assert node.id not in seen and seen >= {
            *node.ctrl_deps,
            *node.data_deps,
        }  # So none dangles or cycles.
        seen.add(node.id)
    return nodes


def dag_of(nodes):
    return networkx.DiGraph((dep, node.id) for node in nodes for dep in node.data_deps)


@pytest.fixture(scope="module")
def diamond(tmp_path_factory):
    x = torch.randn(64, 96).t()
    return observe(lambda: x.sin() @ x.cos().t(), tmp_path_factory.mktemp("diamond"), kineto=True)


def test_nodes_have_the_fields_and_true_dependencies(diamond, tmp_path):
    named = {node.name: node for node in nodes_of(export(diamond, "chakra", tmp_path / "step.et"))}
    sin, cos, t, mm = (named[f"aten::{name}"] for name in ("sin", "cos", "t", "mm"))
    assert (sin.data_deps, cos.data_deps, t.data_deps) == ([], [], [cos.id])
    assert set(mm.data_deps) == {sin.id, cos.id, t.id}
    assert sin.type == COMP and sin.inputs[1:] == [[[96, 64]], ["Tensor(float)"]]
    assert sin.attrs["strides"] == (STRING, b"[[1, 96]]") and sin.attrs["is_cpu_op"] == (BOOL, 1)
    assert mm.attrs["num_ops"] == (INT64, 2 * 96 * 64 * 96)
    assert mm.attrs["tensor_size"] == (UINT64, 4 * (2 * 96 * 64 + 96 * 96))
    events = json.loads(diamond.with_name("trace.kineto.json").read_text())["traceEvents"]
    assert mm.duration == round(next(event["dur"] for event in events if event["name"] == "aten::mm"))


def test_durations_from_a_saved_replay(diamond, tmp_path, capsys):
    result = etreplay.replay(diamond, iters=1, warmup=0)
    for row in result.ops:
        row.replay_us = 1000.0 + row.node
    result.save(tmp_path / "replay.json")
    nodes = nodes_of(export(diamond, "chakra", tmp_path / "step.et", "--result", tmp_path / "replay.json"))
    assert [node.duration for node in nodes[1:]] == [1000 + row.node for row in result.ops]

    other = observe(torch.randn(3).sin, tmp_path)
    assert not export(
        other, "chakra", tmp_path / "no.et", "--result", tmp_path / "replay.json", status=2
    ).exists()
    assert "is no replay of these ops" in capsys.readouterr().err
    export(other, "chakra", tmp_path / "zeros.et")
    assert "Every duration is 0" in capsys.readouterr().err


def test_masks_and_odd_scalars_read_back(tmp_path):
    x = torch.randn(6, 5, requires_grad=True)

    def step():
        picked = x[x > 0].sum() + torch.div(x, 3, rounding_mode="floor").sum()
        (picked + x.masked_fill(x > 9, float("-inf")).half().sum()).backward()

    (tmp_path / "out").mkdir()
    export(observe(step, tmp_path), "chakra", tmp_path / "out")
    assert_whole(etreplay.replay(tmp_path / "out", iters=1, warmup=0, verify=True))


@pytest.mark.parametrize("name", ["gpt2", "expert_routing", "kv_sampling"])
def test_it_reads_back_and_replays_whole(tmp_path, name):
    trace = record_plain(WORKLOADS[name].build(), tmp_path / "in")
    path = export(trace, "chakra", tmp_path / "step.et")
    nodes_of(path)
    before, after = (etreplay.replay(each, iters=1, warmup=0, verify=True) for each in (trace, path))
    assert_whole(after)
    rows = [[(op.node, op.name, op.shapes, sorted(op.after)) for op in each.ops] for each in (before, after)]
    assert rows[0] == rows[1]


def test_a_job_has_a_file_per_rank_and_replays(tmp_path, request):
    trace = request.config.rootpath / "traces/ddp"
    export(trace, "chakra", tmp_path / "job.et")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.0.et", "job.1.et", "job.json"]
    expected = etreplay.replay(trace, dry_run=True)
    nodes = nodes_of(tmp_path / "job.1.et")
    transfers = [node for node in nodes if node.type == COLLECTIVE]
    sizes = [row.bytes for row in expected.collectives if row.rank == 1]
    assert [node.attrs["comm_size"] for node in transfers] == [(INT64, size) for size in sizes] != []
    dag = dag_of(nodes)
    for node in transfers:
        assert (node.attrs["comm_type"], node.attrs["is_cpu_op"]) == ((INT64, 0), (BOOL, 0))
        assert len(networkx.ancestors(dag, node.id)) > 1 and dag.out_degree(node.id)
    saved = tmp_path / "result.json"
    assert (
        main(["run", str(tmp_path), "--iters", "1", "--warmup", "0", "--strict", "--json", str(saved)]) == 0
    )
    result = etreplay.Result.load(saved)
    assert result.coverage.replayed == expected.coverage.replayed
    assert all(row.replay_us for row in result.collectives) and len(result.collectives) == 2 * len(sizes)


@pytest.mark.parametrize("name", ["ddp.1.et", "ddp.json"])
def test_only_an_earlier_export_is_replaced_under_a_name_that_was_not_given(tmp_path, request, name):
    trace, theirs = request.config.rootpath / "traces/ddp", '{"1": [0, 1]}'
    (tmp_path / name).write_text(theirs)
    for _ in range(2):
        export(trace, "chakra", tmp_path, status=2 if name.endswith(".et") else 0)
        assert (tmp_path / name).read_text() == theirs


def test_sends_name_their_peers(tmp_path, request):
    export(request.config.rootpath / "tests/recordings/deepspeed_pipeline", "chakra", tmp_path)
    first, second = (nodes_of(tmp_path / f"deepspeed_pipeline.{rank}.et") for rank in range(2))
    keys = ("comm_src", "comm_dst", "comm_size")
    sent = [[node.attrs[key] for key in keys] for node in first if node.type == SEND]
    assert sent == [[node.attrs[key] for key in keys] for node in second if node.type == RECV]
    assert sent[0][:2] == [(INT32, 0), (INT32, 1)]


def test_kernels_wait_for_kernels_and_the_host_runs_ahead(corpus, tmp_path):
    path = export(corpus / "linear", "chakra", tmp_path / "step.et")
    nodes = nodes_of(path)
    kernels = {node.id for node in nodes if node.attrs["is_cpu_op"] == (BOOL, 0)}
    assert any(kernels & set(node.data_deps) for node in nodes if node.id in kernels)
    assert not any(kernels & set(node.data_deps) for node in nodes if node.name == "aten::t")
    before, after = (etreplay.replay(each, dry_run=True).ops for each in (corpus / "linear", path))
    assert [op.original_us or 0 for op in after] == pytest.approx([op.original_us for op in before], abs=0.5)


def test_a_trace_of_sizes_alone_stays_one(corpus, tmp_path):
    trace = corpus / "chakra-synthetic/all_gather"
    export(trace, "chakra", tmp_path)
    before, after = (etreplay.replay(each, dry_run=True).collectives for each in (trace, tmp_path))
    assert [(c.rank, c.kind, c.bytes) for c in after] == [(c.rank, c.kind, c.bytes) for c in before] != []


def simulated_us(nodes):
    """As ASTRA-sim replays one rank: a node at a time on the host, and one on the GPU."""
    ends, free = {}, {}
    for node in nodes:
        device = node.attrs["is_cpu_op"]
        start = max([free.get(device, 0), *(ends[each] for each in (*node.ctrl_deps, *node.data_deps))])
        ends[node.id] = free[device] = start + node.duration
    return max(ends.values())


@pytest.mark.parametrize("wait", [("copy", 10), ("sync",)])
def test_a_wait_for_the_gpu_counts_once_and_the_hosts_work_is_kept(tmp_path, wait):
    def with_shapes(events):
        for each in (each for each in events if each["cat"] == "cpu_op"):
            each["args"] = {"Input Dims": [[4, 4], [4, 4]], "Input type": ["float", "float"]}
        return events

    program = [("kernel", 300_000), wait, ("work", 8000), ("kernel", 200_000), ("sync",)]
    nodes = nodes_of(export(profiles(tmp_path, program, with_shapes), "chakra", tmp_path / "step.et"))
    assert simulated_us(nodes) == pytest.approx(508_000, rel=0.001)
    assert all(
        {"num_ops", "tensor_size"} <= node.attrs.keys() for node in nodes if not node.attrs["is_cpu_op"][1]
    )
