"""Each rule by which work counts as missing or hidden, on a step so small that the answer is known."""

from dataclasses import replace

import pytest

from etreplay.core.options import Options
from etreplay.core.recorded import Kernel, Timing
from etreplay.graph.build import build_graph
from etreplay.graph.coverage import COMPILED_REGION, GRAPH_LAUNCH, LOST_ENDING, OTHER_STEP, find_missing
from etreplay.graph.notices import unused_rules
from etreplay.operators import rules
from etreplay.trace.model import (
    MARKER_PREFIX,
    SCOPE_BACKWARD,
    Baseline,
    Knows,
    Launch,
    Recording,
    Untraced,
)
from tests.graph.by_hand import call, graph_of, label, tensor, trace_of


def neg(id, **fields):
    return call(id, "neg", [tensor(1)], [tensor(id)], timing=Timing(id, 1.0), **fields)


def kernel(name="mine", us=10.0):
    return (Kernel(name, 0.0, us, 7),)


def names(graph):
    return [each.name for each in graph.missing]


def two_steps():
    first = label(10, "ProfilerStep#1", [neg(11), label(12, "layer", [neg(13)])])
    return first, label(20, "ProfilerStep#2", [neg(21), label(22, "layer", [neg(23)])])


@pytest.mark.parametrize("options", [Options(step=1), Options(step=1, subgraph="layer")])
@pytest.mark.parametrize("is_in_end_order", [True, False])
def test_an_op_that_the_selection_lost_is_missing(options, is_in_end_order):
    steps = two_steps()
    if is_in_end_order:  # Only an op with inner calls shows the file's order.
        steps[1].children[0].children = label(21, "", [neg(25)]).children
        steps[1].children[0].children[0].parent = steps[1].children[0]
    trace = trace_of(*steps)
    graph = build_graph(trace, options)
    assert graph.missing == [] and graph.outside == {OTHER_STEP: 3 if options.subgraph else 2}
    graph.ops.pop()
    missing, _ = find_missing(trace, graph, {}, lambda node: node.id == 13)
    assert [each.node for each in missing] == [13]


def test_an_op_that_is_left_out_is_counted_under_its_cause():
    trace = trace_of(*two_steps())
    graph = build_graph(trace, Options(step=1))
    graph.ops.pop()
    found = find_missing(trace, graph, {12: "a cause", 21: "a cause"}, bool)
    assert found == ([], {"a cause": 1, OTHER_STEP: 2})


@pytest.mark.parametrize(
    "lost",
    [label(2, "aten::mm", scope=0), label(2, "record_param_comms"), label(2, "gemm")],
    ids=["no schema", "NCCL's", "Chakra's"],
)
def test_work_that_has_no_schema_cannot_vanish(lost):
    lost.attrs["chakra_type"] = "compute" if lost.name == "gemm" else None
    others = (
        label(3, "aten::label"),
        label(4, "aten::outer", [label(5, "inner")], scope=0),
        label(6, "x", scope=0),
    )
    missing, _ = find_missing(trace_of(lost, *others), graph_of(label(1, "nothing")), {}, bool)
    assert [each.node for each in missing] == [2]


@pytest.mark.parametrize(
    "root, is_whole, expected",
    [
        ("layer", False, [LOST_ENDING]),
        ("layer", True, []),
        ("ProfilerStep#1", False, []),
        ("x|process]", False, []),
    ],
)
def test_a_cut_off_trace_lacks_its_ending(root, is_whole, expected):
    assert names(graph_of(label(1, root, [neg(2)]), knows=Knows(all_calls=is_whole))) == expected


def with_profile(roots, launches=(), untraced=(), options=None, **fields):
    baseline = Baseline("kineto", launches=list(launches), untraced=list(untraced))
    return graph_of(*roots, baseline=baseline, options=options or Options(step=1), **fields)


def test_a_launch_belongs_to_the_step_by_its_label_or_else_by_its_time():
    first, second = steps = two_steps()
    marker = label(1, f"{MARKER_PREFIX}thread]", steps)
    launches = [
        Launch(first, 99, kernel("under the step")),
        Launch(second, 12, kernel("under another")),
        Launch(first.children[0], 11, kernel("an op's own")),
        Launch(None, 12, kernel("during the step")),
        Launch(marker, 13, kernel("also during it")),
        Launch(marker, 30, kernel("after it")),
        Launch(first, 12, kernel("ncclSend")),
        Launch(first, 12, kernel(), is_graph=True),
    ]
    graph = with_profile([marker], launches)
    assert names(graph) == ["during the step", "also during it", "under the step", GRAPH_LAUNCH]
    assert "CUDA graphs" in graph.warnings[0].message
    assert "after it" in names(with_profile([marker], launches, options=Options(step="all")))
    assert "after it" not in names(
        with_profile([marker], launches, options=Options(step="all", subgraph="layer"))
    )
    assert names(with_profile([marker], launches, options=Options(step=1, ops="comms"))) == []


@pytest.mark.parametrize("us, is_hidden", [(1.9, False), (2.1, True)])
def test_kernels_outside_ops_matter_from_a_fiftieth(us, is_hidden):
    own = call(11, "neg", [tensor(1)], [tensor(2)], timing=Timing(11, 1, 100 - us, kernel(us=100 - us)))
    step = label(10, "ProfilerStep#1", [own])
    assert with_profile([step], [Launch(step, 11, kernel(us=us))]).has_hidden_work == is_hidden


@pytest.mark.parametrize("scope, expected", [(SCOPE_BACKWARD, "mine::op (backward)"), (0, "mine")])
def test_a_custom_ops_backward_is_named_after_it(scope, expected):
    custom = neg(11, sequence=5)
    custom.name, backward = "mine::op", label(13, "GeneratedBackward", scope=scope, sequence=5)
    step = label(10, "ProfilerStep#1", [custom, neg(12, sequence=6), backward])
    assert names(with_profile([step], [Launch(backward, 13, kernel())])) == [expected]


@pytest.mark.parametrize(
    "name, kernels, raised, is_missing",
    [
        ("aten::mm", (), False, True),
        ("aten::mm", (), True, False),  # An op that raised leaves no node.
        ("aten::mm", kernel(), True, True),
        ("aten::view", (), False, False),
        ("profiler::_record_function_exit", (), False, False),
        ("aten::abs", (), False, False),  # It has a node, which was not linked.
        ("aten::neg", (), False, True),
    ],
)
def test_a_call_that_only_the_profile_shows(name, kernels, raised, is_missing):
    step = label(10, "ProfilerStep#1", [neg(11), call(12, "abs", [tensor(1)], [tensor(2)])])
    other = label(20, "ProfilerStep#2")
    untraced = [
        Untraced(step, (name,), Timing(11, 1, kernels=kernels)),
        Untraced(other, ("aten::mm",), Timing(21, 1)),
    ]
    graph = with_profile([step, other], untraced=untraced, recording=Recording(may_have_raised=raised))
    assert names(graph) == [name] * is_missing


def product(id):
    return call(id, "mm.out", [tensor(1), tensor(2), tensor(3)], [tensor(3)], timing=Timing(id, 4.0))


@pytest.mark.parametrize(
    "region, expected",
    [
        (label(1, "## Call CompiledFxGraph x ##", [neg(2)]), [1]),
        (label(1, "## Call CompiledFxGraph x ##", [neg(2)], timing=Timing(0, 9, 10, kernel())), []),
        (label(1, "Torch-Compiled Region: 0/0", [neg(2)]), []),  # Another backend's.
        (label(1, "Torch-Compiled Region: 0/0", [neg(2), product(3)]), [1]),
        (label(1, "Torch-Compiled Region: 0/0"), [1]),
        (label(1, "Torch-Compiled Region: 0/0", [label(2, "CompiledFunction", [product(3)])]), [2]),
    ],
)
def test_inductors_fused_kernels(region, expected):
    graph = graph_of(region)
    assert [each.node for each in graph.missing if each.name == COMPILED_REGION] == expected
    assert graph.has_hidden_work == bool(expected)


def test_a_regions_own_time_is_without_its_ops():
    inner = [product(2), label(3, "fused", timing=Timing(3, 2.0)), call(4, "neg", [tensor(1)], [tensor(5)])]
    [missing] = graph_of(label(1, "## Call CompiledFxGraph x ##", inner, timing=Timing(1, 9.0))).missing
    assert missing.original_time == (5.0, "host")


@pytest.mark.parametrize("numel, is_hidden", [(1024, False), (1025, True)])
def test_a_large_tensor_that_no_op_wrote(numel, is_hidden):
    blank = call(1, "empty_like", [tensor(1, numel), *[None] * 5], [tensor(2, numel)])
    nodes = (
        blank,
        call(2, "neg", [tensor(2, numel)], [tensor(3, numel)]),
        call(3, "abs", [tensor(1)], [tensor(4)]),
    )
    assert graph_of(*nodes).has_hidden_work == is_hidden
    assert not graph_of(*nodes, options=Options(skip=("aten::abs",))).has_hidden_work
    profile = Baseline("kineto", launches=[Launch(nodes[1], 2, kernel())])  # It would show who wrote it.
    assert not graph_of(*nodes, baseline=profile).has_hidden_work


def lost_from(trace, options=None, excluded=None, by_optimizer=lambda node: False, **fields):
    """The ids of what is missing, if the selection had found no op at all."""
    graph = replace(build_graph(trace, options or Options()), ops=[], **fields)
    return [each.node for each in find_missing(trace, graph, excluded or {}, by_optimizer)[0]]


def test_an_op_is_lost_whole_unless_a_part_of_it_was_chosen_or_left_out():
    trace = trace_of(neg(1, children=[neg(2), neg(3)]))
    assert (lost_from(trace), lost_from(trace, excluded={2: "a cause"})) == ([1], [3])
    graph = replace(build_graph(trace, Options()), ops=[])
    assert find_missing(trace, graph, {1: "a cause", 2: "another"}, bool) == ([], {"a cause": 1})


def test_a_triton_kernel_is_work_and_is_all_that_its_region_did():
    launch = label(2, "triton_poi_fused_0", scope=0)
    launch.attrs.update(kernel_backend="triton", kernel_file="a.py")
    trace = trace_of(label(1, "## Call CompiledFxGraph x ##", [launch]))
    assert lost_from(trace) == [2]


@pytest.mark.parametrize("fields", [{"chosen": {1: 0}}, {"subgraph": "layer"}])
def test_without_a_label_the_caller_bounds_the_selection(fields):
    assert lost_from(trace_of(neg(1), neg(2)), by_optimizer=lambda node: node.id == 2, **fields) == [2]


def test_a_file_that_lost_its_order_is_bounded_by_ids():
    trace = trace_of(*two_steps())
    for node in trace.nodes:
        node.end_order = node.id
    assert lost_from(trace, Options(step=1)) == [11, 13]
    assert lost_from(trace, Options(step=1, subgraph="layer"), by_optimizer=lambda node: node.id == 11) == [
        11
    ]


def test_a_label_that_was_left_out_launches_nothing():
    step = label(10, "ProfilerStep#1", [neg(11), label(12, "layer")])
    trace = trace_of(step, baseline=Baseline("kineto", launches=[Launch(step.children[1], 12, kernel())]))
    assert (lost_from(trace), lost_from(trace, excluded={12: "a cause"})) == ([11, 12], [11])


@pytest.mark.parametrize(
    "forward",
    [
        [("mine::op", 6), ("aten::neg", 7)],
        [("mine::op", 5), ("aten::neg", 7)],
        [("aten::neg", 5), ("aten::neg", 6)],
        [("mine::op", 4), ("aten::neg", 5), ("aten::neg", 6)],
        [("aten::neg", 5), ("aten::neg", 6), ("mine::op", 7)],
    ],
)
def test_a_backward_is_a_custom_ops_only_if_that_used_up_its_number(forward):
    ops = [neg(11 + at, sequence=sequence) for at, (_, sequence) in enumerate(forward)]
    for node, (name, _) in zip(ops, forward, strict=True):
        node.name = name
    backward = label(19, "GeneratedBackward", scope=SCOPE_BACKWARD, sequence=5)
    step = label(10, "ProfilerStep#1", [*ops, backward])
    assert names(with_profile([step], [Launch(backward, 19, kernel())])) == ["mine"]


def test_missing_work_that_launched_nothing_hides_no_kernel():
    own = call(11, "neg", [tensor(1)], [tensor(2)], timing=Timing(11, 1, 5, kernel(us=5)))
    step = label(10, "ProfilerStep#1", [own, label(12, "aten::mm")])
    untraced = [Untraced(step, ("aten::mm",), Timing(12, 1))]
    graph = with_profile(
        [step], [Launch(own, 11, kernel())], untraced, recording=Recording(may_have_raised=False)
    )
    assert names(graph) == ["aten::mm"] and not graph.has_hidden_work


BLANK = tensor(2, 2048)


@pytest.mark.parametrize(
    "name, inputs, outputs, is_hidden",
    [
        ("zeros_like", [BLANK, *[None] * 5], [tensor(4, 2048)], True),  # It is still blank for the next op.
        ("neg_", [BLANK], [BLANK], False),
        ("clone", [BLANK, None], [tensor(4, 2048)], False),
        ("addmv", [BLANK, tensor(5), tensor(6), 0, 1], [tensor(4, 2048)], False),
        ("abs", [BLANK], [tensor(4, 2048)], False),  # Renamed below: a custom op may write it unsaid.
    ],
)
def test_who_may_touch_a_blank_tensor_first(name, inputs, outputs, is_hidden):
    first = call(2, name, inputs, outputs)
    first.name = first.name.replace("aten::abs", "mine::op")
    blank = call(1, "empty_like", [tensor(1, 2048), *[None] * 5], [BLANK])
    graph = graph_of(blank, first, call(3, "neg", [BLANK], [tensor(3, 2048)]), baseline=Baseline("kineto"))
    assert graph.has_hidden_work == is_hidden and all("node 3" in each.message for each in graph.warnings)


@pytest.mark.parametrize(
    "rule, imports, expected",
    [
        ("mine::scales", (), "Did you mean mine::scale?"),
        ("mine::other", (), None),  # It may be left from other work in a notebook.
        ("mine::other", ("rules.py",), "Check its spelling."),
        ("mine::scale", ("rules.py",), None),
    ],
)
def test_a_rule_that_matches_no_op(rule, imports, expected, monkeypatch):
    monkeypatch.setattr(rules, "names_in_user_rules", lambda: {rule})
    trace = trace_of(label(1, "mine::scale", schema="mine::scale(Tensor x) -> Tensor"))
    found = [notice.message.rpartition("has. ")[2] for notice in unused_rules(trace, bool(imports))]
    assert found == [expected] * bool(expected)
