"""What goes into CUDA graphs, planned without a GPU."""

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core.errors import ReplayError
from etreplay.core.recorded import leaves
from etreplay.graph.gpu_profile import STREAM_ORDER
from etreplay.graph.model import Value
from etreplay.program.instructions import CALL, ISSUE, WAIT
from etreplay.program.passes import MODES, captures, run_passes
from tests.modes.preparing import cuda_program, graph_of, on_cuda, staged
from tests.observe import observe

TRACES = ["simple-add", "linear", "resnet-1.0.1", "resnet-1.1.0-rank1of2", "dlrm-8-ranks"]


def captured(graph):
    return run_passes(on_cuda(graph), MODES["cuda-graph"])


def graphs_in(program):
    return [each.body.instructions for each in program.instructions if each.body]


def recorded_below(node):
    yield node
    for child in node.children:
        yield from recorded_below(child)


@pytest.mark.parametrize("name", TRACES)
def test_no_graph_holds_what_cannot_be_captured(corpus, name):
    """Judged by what the recording shows each op to have done."""
    dag = graph_of(corpus / name)
    ops, graphs = {op.id: op for op in dag.ops}, graphs_in(captured(dag))
    assert graphs
    for graph in graphs:
        issued = {step.results[0] for step in graph if step.role == ISSUE}
        assert issued == {step.args[0] for step in graph if step.role == WAIT}
        for op in (ops[step.op.id] for step in graph if step.role == CALL):
            values = [*op.reads, *leaves(op.results, Value)]
            assert all(value.ref.device != "cpu" for value in values if value.shape and value.numel), op
            assert any(value.ref.device != "cpu" for value in values), op
            assert "aten::nonzero" not in {node.name for node in recorded_below(op.node)}
            assert op.name != "aten::item"
            kernels = op.node.timing.kernels if op.node.timing else ()
            assert not [each for each in kernels if "HtoD" in each.name or "DtoH" in each.name], op


def test_hoisting_keeps_every_hazard_of_the_dag(corpus):
    graph = graph_of(corpus / "dlrm-8-ranks")
    ops = {op.id: op for op in graph.ops}
    work = [
        each for each in captured(graph).walk() if each.role in (CALL, ISSUE) or each.function is torch.clone
    ]
    # A host read takes its copy where the recording read.
    position = {ops[each.op.id]: index for index, each in reversed(list(enumerate(work)))}
    assert list(position)[::-1] != sorted(position, key=lambda op: op.id)
    hazards = [(earlier, op) for op in position for earlier, why in op.after.items() if why != STREAM_ORDER]
    edges = [edge for edge in hazards if edge[0] in position]
    assert len(edges) > 100
    assert [edge for edge in edges if position[edge[0]] > position[edge[1]]] == []


def test_nccl_collectives_are_captured(corpus):
    [graph] = graphs_in(captured(graph_of(corpus / "resnet-1.1.0-rank1of2")))
    assert sum(step.role == ISSUE for step in graph) == 7


def test_host_reads_are_lifted_and_masks_split(tmp_path):
    values, mask = torch.randn(8), torch.arange(8) < 3

    def step():
        loss = (values + torch.rand(8)).sum()
        loss.item()
        loss.mul_(loss)
        values.sin()[mask].cos()

    plan = etreplay.replay(observe(step, tmp_path), mode="cuda-graph", dry_run=True).plan
    assert [row["name"] for row in plan["breaks"]] == ["aten::item", "aten::index"]
    assert (plan["graphs"], plan["captured_share"]) == (2, pytest.approx(6 / 8))


@pytest.mark.parametrize("mode", ["cuda-graph", "pt2-cuda-graph"])
def test_without_a_gpu_there_is_only_the_plan(tmp_path, capsys, monkeypatch, mode):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    trace = str(observe(torch.ones(4).sin, tmp_path))
    assert main([trace, "--mode", mode]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert main([trace, "--mode", mode, "--dry-run"]) == 0
    assert "100.0% of ops captured" in capsys.readouterr().out


def test_a_failed_capture_names_the_op(tmp_path, tape, monkeypatch):
    monkeypatch.setattr(captures, "uncapturable", lambda work: {})
    values = torch.ones(4)
    trace = observe(lambda: values.sum().item(), tmp_path)
    with pytest.raises(ReplayError, match=r"aten::item.* could not be captured"), staged(trace, "cuda-graph"):
        pass


def test_a_tensor_that_is_resized_and_read_outside_stays_out_of_graphs(tmp_path):
    values = torch.randn(8)

    def step():
        copy = values.clone()
        copy[copy > 0] = 0
        copy.resize_(100).zero_()

    program = run_passes(cuda_program(observe(step, tmp_path)), MODES["cuda-graph"])
    assert {"aten::clone", "aten::resize_"} <= {each["name"] for each in program.plan["breaks"]}


def test_a_dry_run_of_an_lstm_for_a_gpu_does_not_abort(tmp_path):
    lstm, values = torch.nn.LSTM(4, 4), torch.randn(3, 2, 4)
    trace = observe(lambda: lstm(values)[0].sum().backward(), tmp_path)
    assert main([str(trace), "--dry-run", "--device", "cuda", "--strict"]) == 0
