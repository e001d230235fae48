"""Each rule by which memory is accounted, on a step so small that the answer is known."""

from dataclasses import astuple, replace

import pytest
import torch

from etreplay.core.errors import DoesNotFitError
from etreplay.core.options import Options
from etreplay.core.recorded import Allocation, CallSite, DeviceMemory, Module
from etreplay.graph.allocations import kinds_of_buffers
from etreplay.measure.describe import op_rows
from etreplay.memory import peak
from etreplay.memory.parts import estimate_memory, with_measured_peak
from etreplay.program.lowering.lower import lower
from etreplay.program.placement import CPU, Placement
from etreplay.torch_private.profiler import peak_cpu_allocation
from etreplay.trace.model import ACCUMULATES_GRADIENT, EVALUATE_LABEL, Recording
from tests.graph.by_hand import call, graph_of, label, tensor

K = 1024
INPUT = Allocation(K, None, None, storage=1)
RESULTS = Allocation(K, 10, 20), Allocation(K, 20, 30), Allocation(K, 30, None)


def chain(device="cpu"):
    """Ops 10, 20 and 30, each of which reads the one before. Storage 1 is the input."""
    return [
        call(10 * n, "neg", [tensor(n, device=device)], [tensor(n + 1, device=device)]) for n in (1, 2, 3)
    ]


def recorded(*allocations, nodes=None, device="cpu", unknown=0, **fields):
    memory = {device: DeviceMemory(10 * K, unknown, allocations)}
    return graph_of(*nodes or chain(device), recording=Recording(memory=memory), **fields)


def program_of(graph):
    return lower(graph, Placement(graph.devices, CPU))


@pytest.mark.parametrize(
    "block, is_taken",
    [
        (INPUT, True),
        (replace(INPUT, nbytes=9 * K), True),  # It is known by its id, whatever its size.
        (replace(INPUT, freed_at=5), False),
        (replace(INPUT, storage=7), False),
        (Allocation(K, None, None), True),  # Only C++ held it.
        (Allocation(2 * K + 512, None, None), True),
        (Allocation(2 * K + 513, None, None), False),
        (Allocation(K, None, 5), False),
        (Allocation(K, 5, None), True),  # No op made it.
        (Allocation(K, 25, None), False),
    ],
)
def test_the_block_behind_an_input(block, is_taken):
    graph = recorded(*RESULTS, block)
    assert (graph.ops[0].reads[0].buffer.allocation is block) == is_taken
    assert graph.memory.peak_bytes == (10 if is_taken else 11) * K


def test_a_result_takes_the_smallest_block_that_lives_long_enough():
    scratch, large = Allocation(K, 10, 11), Allocation(2 * K, 10, None)
    graph = recorded(INPUT, scratch, large, *RESULTS)
    assert [op.results[0].buffer.allocation for op in graph.ops] == list(RESULTS)
    assert graph.memory.allocations == [INPUT, large, *RESULTS]


def test_a_result_that_has_no_block_gets_none_of_another_op():
    assert recorded(INPUT, Allocation(K, None, None)).ops[0].results[0].buffer.allocation is None


def test_a_block_that_is_freed_within_its_op_counts_only_if_it_is_the_result():
    result, older = Allocation(K, 30, 31), Allocation(8 * K, None, 5)
    assert recorded(INPUT, older, Allocation(64, 30, 31), result).memory.allocations == [INPUT, older, result]


def test_a_block_stands_behind_one_input_only():
    nodes = [call(10, "mul.Tensor", [tensor(1), tensor(2)], [tensor(3)])]
    assert recorded(Allocation(K, 5, None), nodes=nodes).memory.peak_bytes == 11 * K


@pytest.mark.parametrize("other", [tensor(5, numel=0), tensor(0), tensor(5, device="meta")])
def test_tensors_without_memory_here_need_no_block(other):
    nodes = [*chain(), call(40, "neg", [other], [other._replace(id=9)])]
    assert recorded(INPUT, *RESULTS, nodes=nodes).memory.allocations == [INPUT, *RESULTS]


@pytest.mark.parametrize("unknown, added", [(3 * K, [K, 2 * K]), (K, [K])])
def test_a_gpus_allocator_knows_of_more_than_was_seen(unknown, added):
    memory = recorded(*RESULTS, device="cuda:0", unknown=unknown).memory
    assert memory.peak_bytes == 10 * K and [each.nbytes for each in memory.allocations[3:]] == added


def test_a_part_of_the_step_has_no_recorded_memory():
    nodes = [label(5, "layer", chain()), call(40, "abs", [tensor(4)], [tensor(5)])]
    assert recorded(INPUT, nodes=nodes).memory is not None
    for options in (Options(subgraph="layer"), Options(skip=("aten::abs",)), Options(ops="comms")):
        assert recorded(INPUT, nodes=nodes, options=options).memory is None
    assert recorded(INPUT, nodes=chain("cuda:0")).memory is None


def training():
    def add(id, to, what):
        return call(id, "add_.Tensor", [tensor(to), tensor(what), 1], [tensor(to)])

    accumulate = label(24, ACCUMULATES_GRADIENT, [add(25, 8, 7)])
    backward = [call(21, "neg", [tensor(3)], [tensor(5)]), call(22, "neg", [tensor(5)], [tensor(6)])]
    backward += [call(23, "neg", [tensor(5)], [tensor(7)]), accumulate, add(26, 9, 5)]
    update = [add(31, 10, 6), add(32, 2, 10), add(33, 2, 3), call(34, "neg", [tensor(8)], [tensor(11)])]
    return [
        call(10, "prelu", [tensor(1), tensor(12)], [tensor(4)]),
        call(11, "mul.Tensor", [tensor(4), tensor(2)], [tensor(3)]),
        label(20, f"{EVALUATE_LABEL}: MulBackward0", backward),
        label(30, "Optimizer.step#SGD.step", update),
    ]


def kinds(graph):
    by_buffer = kinds_of_buffers(graph)
    return {value.ref.storage: by_buffer[value.buffer] for op in graph.ops for value in op.tensors}


def test_what_a_buffer_is_for_follows_from_the_phases_that_use_it():
    assert kinds(graph_of(*training())) == {
        **dict.fromkeys((2, 12), "parameters"),
        **dict.fromkeys((6, 7, 8), "gradients"),
        10: "optimizer state",
        **dict.fromkeys((3, 4, 5), "activations"),
        **dict.fromkeys((1, 9, 11), "other"),
    }


def test_the_recorder_knows_better_unless_it_says_other():
    blocks = replace(INPUT, kind="gradients"), replace(INPUT, storage=2, kind="other")
    found = kinds(recorded(*blocks, nodes=training()))
    assert (found[1], found[2]) == ("gradients", "parameters")


def test_the_peak_without_a_recording_has_each_tensor_until_its_last_use():
    views = [
        call(11, "alias", [tensor(2)], [tensor(2, id=7)]),
        call(12, "alias", [tensor(1)], [tensor(1, id=8)]),
    ]
    first, second, third = chain()
    third.inputs = [tensor(2, id=7)]
    graph = graph_of(first, *views, second, third, call(40, "neg", [tensor(1, id=8)], [tensor(5)]))
    rows = op_rows(graph)
    memory = estimate_memory(program_of(graph), rows)
    assert (memory.estimated_peak_bytes, memory.input_bytes, memory.lower_bound) == (3 * K, K, True)
    assert [row.live_bytes // K for row in rows] == [2, 2, 2, 3, 3, 2]
    assert [each.node for each in memory.largest] == [None, 10, 20]


@pytest.mark.parametrize(
    "block, parts",
    [
        (Allocation(8 * K, None, None, kind="parameters"), (8, 0, 0, 2, 1)),
        (Allocation(8 * K, None, None), (0, 0, 0, 2, 9)),
        (Allocation(8 * K, 10, 35), (0, 0, 0, 10, 1)),  # An op of the forward pass made it.
        (Allocation(8 * K, None, 5), (0, 0, 0, 2, 1)),  # It was gone before the first op.
    ],
)
def test_a_block_that_no_op_shows_is_held_as_long_as_it_lived(block, parts):
    memory = estimate_memory(program_of(recorded(INPUT, *RESULTS, block)))
    assert astuple(memory.parts) == tuple(K * each for each in parts) and not memory.lower_bound
    assert memory.estimated_peak_bytes == K * sum(parts) and all(each.node != 0 for each in memory.largest)


def test_what_the_optimizer_holds_is_no_activation():
    nodes = [label(5, "Optimizer.step#SGD.step", chain())]
    memory = estimate_memory(program_of(recorded(INPUT, *RESULTS, Allocation(8 * K, 10, 35), nodes=nodes)))
    assert memory.parts.activation_bytes == 0


def test_an_input_that_the_original_freed_counts_only_until_then():
    nodes = [call(10, "prelu", [tensor(1), tensor(6)], [tensor(2)]), *chain()[1:]]
    graph = recorded(INPUT, Allocation(K, None, 15, storage=6), *RESULTS, nodes=nodes)
    rows = op_rows(graph)
    memory = estimate_memory(program_of(graph), rows)
    assert memory.estimated_peak_bytes == 3 * K and memory.parts.parameter_bytes == K
    assert [row.kept_bytes for row in rows] == [0, 0, K]


@pytest.mark.parametrize("has_blocks", [True, False])
def test_memory_belongs_to_the_module_that_made_it(has_blocks):
    nodes = chain()
    for node, name in zip(nodes, "abc", strict=True):
        node.site = CallSite(Module(name, "Layer"))
    graph = recorded(INPUT, *RESULTS, nodes=nodes) if has_blocks else graph_of(*nodes)
    assert estimate_memory(program_of(graph)).by_module == {"a": K, "b": K}


def test_a_tensor_of_which_ops_see_a_part_is_listed_whole():
    part = tensor(1)._replace(offset=256)
    memory = estimate_memory(program_of(graph_of(call(10, "neg", [part], [tensor(2)]))))
    assert [each.shape for each in memory.largest] == ["float32[512]", "float32[256]"]


def test_a_measured_peak_adds_to_the_other_part_unless_a_compiler_decides():
    estimate = estimate_memory(program_of(graph_of(*chain())))
    assert with_measured_peak(estimate, 5 * K, False).parts.other_bytes == 3 * K
    assert with_measured_peak(estimate, 5 * K, True).parts is None
    assert with_measured_peak(replace(estimate, parts=None), 5 * K, False).peak_bytes == 5 * K


def test_a_program_must_fit_for_every_process_that_shares_the_memory(monkeypatch):
    monkeypatch.setattr(peak, "free_memory", {CPU: 6 * K}.__getitem__)
    meta = call(40, "neg", [tensor(5, device="meta")], [tensor(6, device="meta")])
    program = program_of(graph_of(*chain(), meta))
    peak.check_fits(program, sharers=2)
    with pytest.raises(DoesNotFitError):
        peak.check_fits(program, sharers=3)


@pytest.mark.parametrize("free, allocates", [(11.2, 10), (11.1, 2)])
def test_blocks_that_do_not_fit_here_are_added_on_paper(free, allocates, monkeypatch):
    allocated = []
    monkeypatch.setattr(peak, "free_memory", lambda device: free * K)
    monkeypatch.setattr(
        peak, "peak_cpu_allocation", lambda run: allocated.append(peak_cpu_allocation(run)) or allocated[0]
    )
    program = program_of(recorded(INPUT, *RESULTS, Allocation(8 * K, None, None)))
    assert peak.peak_beyond_inputs(program, [torch.ones(256)]) == 10 * K and allocated == [allocates * K]


def test_an_input_on_another_device_has_no_block_and_no_part_in_the_peak():
    nodes = [call(10, "mul.Tensor", [tensor(1), tensor(7, device="meta")], [tensor(2, device="meta")])]
    graph = recorded(INPUT, nodes=nodes)
    assert estimate_memory(program_of(graph)).estimated_peak_bytes == K


def test_a_weight_may_be_absent():
    norm = call(
        10, "native_layer_norm", [tensor(1), [256], None, None, 1e-5], [tensor(2), tensor(3), tensor(4)]
    )
    assert kinds(graph_of(norm))[1] == "other"


def test_dropping_a_view_of_an_input_frees_nothing():
    view = call(5, "alias", [tensor(1)], [tensor(1, id=8)])
    first, *rest = chain()
    first.inputs = [tensor(1, id=8)]
    assert estimate_memory(program_of(graph_of(view, first, *rest))).estimated_peak_bytes == 3 * K


def test_a_label_without_ops_has_no_memory():
    assert recorded(INPUT, nodes=[label(1, "nothing")]).memory is None
