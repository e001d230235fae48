"""Trace, Graph and Program: each stands alone, stays as it was built, and notices when it is broken."""

import dataclasses
import gc
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import etreplay
from benchmarks.prepared import prepared
from etreplay.cli.main import main
from etreplay.core.errors import InvariantError
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.graph.model import Graph, Op, Value
from etreplay.pipeline import replay
from etreplay.program.instructions import WAIT
from etreplay.program.passes import MODES, run_passes
from etreplay.trace.job import open_job
from etreplay.trace.model import Node, Trace
from tests.modes.preparing import cuda_program, graph_of, on_cuda
from tests.observe import observe

TRACES = Path(__file__).parents[1] / "golden/traces"
every_trace = pytest.mark.parametrize("path", sorted(TRACES.iterdir()), ids=lambda path: path.name)
CONTAINERS = (list, tuple, dict, set, frozenset)


def reachable(value):
    """The containers and the objects of etreplay's that `value` holds, at any depth."""
    found, pending = {}, [value]
    while pending:
        each = pending.pop()
        is_data = isinstance(each, CONTAINERS) or type(each).__module__.startswith("etreplay.")
        if is_data and id(each) not in found:
            found[id(each)] = each
            pending += gc.get_referents(each)
    return list(found.values())


def state(objects):
    """What each holds, by identity. A node's arguments and a trace's digest are computed on first use."""

    def fields(each):
        if isinstance(each, CONTAINERS):
            return list(each.items() if isinstance(each, dict) else each)
        if isinstance(each, Node):
            return [each.parent, each.children, each.timing, each.inputs, each.outputs, each.attrs]
        return (
            [getattr(each, f.name) for f in dataclasses.fields(each)]
            if dataclasses.is_dataclass(each)
            else []
        )

    return [[item if type(item) is tuple else id(item) for item in fields(each)] for each in objects]


@every_trace
def test_no_pass_changes_its_program_nor_lowering_its_graph(path):
    graph = graph_of(path)
    ops = [each for op in graph.ops for each in (op, op.args, op.reads, op.after, *op.tensors)]
    before = state(ops)
    program = on_cuda(graph)
    assert state(ops) == before
    parts = [each for each in reachable(program) if not isinstance(each, dict)]
    before = state(parts)
    for passes in MODES.values():
        run_passes(program, passes)
    assert state(parts) == before


@every_trace
def test_a_program_holds_nothing_of_its_graph_or_trace(path):
    graph = graph_of(path)
    assert not [each for each in reachable(graph) if isinstance(each, Trace)]
    held = {type(each) for each in reachable(run_passes(on_cuda(graph), MODES["pt2-cuda-graph"]))}
    assert len(held) > 10 and not held & {Trace, Node, Graph, Op, Value}


def test_a_replay_leaves_its_trace_alone_even_where_it_restores_an_op(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    batch = torch.randn(2, 4, requires_grad=True)
    job = open_job(observe(lambda: checkpoint(layers, batch, use_reentrant=False).sum().backward(), tmp_path))
    trace = job.read()
    parts = [trace, trace.nodes, trace.roots, *trace.nodes, *(node.children for node in trace.nodes)]
    before, ids = state(parts), {node.id for node in trace.nodes}
    result = replay(job, None, Options(iters=1, warmup=0))
    assert [op.name for op in result.ops if op.node not in ids] == ["aten::native_layer_norm"]
    assert job.read() is trace and state(parts) == before


def changed(program, position, **fields):
    instructions = list(program.instructions)
    instructions[position] = replace(instructions[position], **fields)
    return replace(program, instructions=instructions)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: replace(p, instructions=p.instructions[1:]), "is not defined"),
        (
            lambda p: replace(p, instructions=[each for each in p.instructions if each.role != WAIT]),
            "nothing waits",
        ),
        (lambda p: changed(p, 0, frees=p.instructions[0].defines), "or was freed"),
        (lambda p: changed(p, 0, reads=[]), "`reads` lacks"),
        (lambda p: changed(p, 0, frees=p.instructions[-1].defines), "is not alive"),
        (lambda p: replace(p, outputs=p.instructions[0].defines), "an output is not alive"),
        (lambda p: replace(p, skipped={p.instructions[0].op.id: "why"}), "skipped, but runs"),
    ],
)
def test_a_broken_program_fails_its_check(spoil, message):
    program = cuda_program(TRACES / "cuda_all_reduce")
    with pytest.raises(InvariantError, match=message):
        spoil(program).check()


def test_a_pass_that_breaks_its_program_is_caught_at_once():
    with pytest.raises(InvariantError):
        run_passes(cuda_program(TRACES / "cpu_three_ops"), [lambda program: replace(program, inputs=[])])


def test_a_broken_graph_or_trace_fails_its_check():
    trace = open_job(TRACES / "cpu_three_ops").read()
    graph = build_graph(trace, Options())
    with pytest.raises(InvariantError, match="does not point forward"):
        replace(graph, ops=graph.ops[::-1]).check()
    with pytest.raises(InvariantError, match="the list"):
        replace(trace, nodes=trace.nodes[:-1]).check()


def test_a_users_graph_prints_its_ops():
    assert "aten::relu_(%3) -> %3" in str(etreplay.load(TRACES / "cpu_three_ops").graph())


def test_a_traceback_shows_the_line_of_the_op():
    with prepared(TRACES / "cpu_three_ops") as runner, pytest.raises(RuntimeError) as raised:
        runner.inputs.tensors[1] = torch.ones(3, 3)
        runner.step()
    del runner
    gc.collect()
    assert "t3 = torch.mm(x1, x2)" in "".join(traceback.format_exception(raised.value))


def test_the_command_names_an_op_that_fails_late_and_can_show_its_line(tmp_path, monkeypatch, capsys):
    calls = []

    @torch.library.custom_op("etreplay_program::tires", mutates_args=())
    def tires(values: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        assert len(calls) < 3, "worn out"
        return torch.from_numpy(values.numpy().copy())

    values = torch.ones(2)
    trace = observe(lambda: tires(values), tmp_path)
    monkeypatch.setenv("ETREPLAY_DEBUG", "1")
    assert main([str(trace)]) == 3
    errors = capsys.readouterr().err
    assert "etreplay_program_tires(x1)" in errors and "(etreplay_program::tires) of" in errors


def failing_from_call(number, name, folder):
    calls = []

    @torch.library.custom_op(f"etreplay_program::{name}", mutates_args=())
    def op(values: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        assert not recorded or len(calls) < number, "worn out"
        return torch.from_numpy(values.numpy().copy())

    recorded, values = False, torch.ones(2)
    trace = observe(lambda: op(values), folder)
    recorded, calls[:] = True, []
    return str(trace), op


def test_debugging_shows_an_op_that_failed_in_the_trial_run(tmp_path, monkeypatch, capsys):
    trace, _op = failing_from_call(1, "at_once", tmp_path)
    monkeypatch.setenv("ETREPLAY_DEBUG", "1")
    assert main([trace]) == 0
    errors = capsys.readouterr().err
    assert "AssertionError: worn out" in errors and "etreplay_program_at_once(x1)  # node" in errors


def test_an_op_that_fails_while_single_ops_are_timed_is_named(tmp_path, capsys):
    trace, _op = failing_from_call(3, "third", tmp_path)  # After the trial run and one timed step.
    assert main([trace, "--warmup", "0", "--iters", "1"]) == 3
    assert "(etreplay_program::third) of" in capsys.readouterr().err


def test_a_failed_check_names_the_pass():
    def drop_the_first(program):
        return replace(program, instructions=program.instructions[1:])

    with pytest.raises(InvariantError, match=r"after drop_the_first: .*t3 is not defined"):
        run_passes(cuda_program(TRACES / "cpu_three_ops"), [drop_the_first])
