"""Each of torch's and Triton's private parts that the recorder relies on, so that a failure names it."""

from contextlib import nullcontext

import pytest
import torch

from etreplay.recorder.observe import captures
from etreplay.torch_private import graphs, launches, origins
from etreplay.torch_private.dispatcher import writing_into
from etreplay.torch_private.frames import stack
from etreplay.trace.et.kernel_files import embedded_kernels

pytestmark = pytest.mark.gpu


def test_captures_and_launches_pass_through_the_graphs_methods():
    captures.watch()
    graph, values, seen = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda"), []
    with torch.cuda.graph(graph):
        values.sin()
        assert captures.around_its_launches(lambda: nullcontext(seen.append("launch")))
    graph.replay()
    assert seen == ["launch"] and not captures.any_is_open()


def test_the_driver_tells_a_growing_graphs_nodes():
    values = torch.ones(8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        before = len(graph := graphs.GrowingGraph())
        values.sin().clone()
        kernel, copy = graph.work()[before:]
    assert "sin_kernel" in kernel.name and "at::native" in kernel.name and kernel.grid[:3] == (1, 1, 1)
    assert copy == graphs.Work()


def test_a_callback_runs_at_the_start_and_the_end_of_each_op():
    values, seen = torch.ones(8), []
    with graphs.around_ops(seen.append):
        values.sin()
    values.sin()
    assert seen[-1:] == [True] and seen.count(True) == 1 and len(seen) <= 2


def test_the_allocator_tells_its_blocks_and_their_history():
    with graphs.allocator_history(device := torch.cuda.current_device()) as events:
        before = graphs.allocator_events(device)
        values = torch.empty(1024, dtype=torch.uint8, device="cuda")
        block = graphs.Block(device, values.data_ptr(), 1024)
        assert block in graphs.active_blocks() and graphs.storage_at(block).data_ptr() == block.address
        graphs.give_back(values.untyped_storage())
        assert block not in graphs.active_blocks() and values.data_ptr() == block.address
        assert graphs.allocator_events(device) == before + 2
    assert events == [block, block._replace(nbytes=-1024)]


def test_an_op_can_write_where_its_first_result_lies():
    values, result = torch.ones(2, 8, device="cuda")
    assert writing_into(torch.ops.aten.sin.default)(result, values) is result
    assert writing_into(torch.ops.aten.clone.default) is None


def test_a_hand_written_launch_is_seen_as_its_tuner_chose():
    from benchmarks.compiled.kernels import Gated

    values, seen = torch.ones(2048, device="cuda"), []
    Gated.apply(values)
    with launches.watching_launches(lambda launch: nullcontext(seen.append(launch))):
        Gated.apply(values)
    [launch] = seen
    assert launch.grid == [2048 // launch.arguments["BLOCK"]] and launch.options["num_warps"] == 2
    assert launches.constant_parameters(launch.function) == {"BLOCK"}
    definition = launches.definition_of(launch.function)
    assert definition.source.startswith("def gated(") and "_sigmoid" in definition.scope


def test_inductors_launch_is_seen_with_its_source_and_its_origin():
    model, values = torch.nn.Sequential(torch.nn.Softsign()), torch.ones(77, device="cuda")
    seen, callers = [], []

    def after(kernel):
        seen.append(kernel)
        callers.extend((frame, frame.f_lineno) for frame in stack())

    with origins.noting_origins():
        (compiled := torch.compile(model))(values)
    with launches.watching_launches(lambda launch: nullcontext(), after):
        compiled(values)
    [kernel] = seen
    assert kernel.arguments[2] == 77 and kernel.parameters[2] == "xnumel" and "XBLOCK" in kernel.config
    with open(kernel.module, "rb") as module:
        assert f"def {kernel.name}(".encode() in embedded_kernels(module.read())[kernel.variable]
    line = next(line for frame, line in callers if frame.f_code.co_filename == kernel.module)
    assert origins.origins_in(kernel.module)[line].modules[-1].rstrip("')").endswith("0")
    assert any(origins.calls_compiled_code(frame) for frame, _ in callers)
