import networkx
import numpy
import pytest
import torch
from torch.profiler import ExecutionTraceObserver, profile, record_function, schedule

import etreplay
from tests.observe import observe
from tests.replaying import with_recycled_address


def dag_of(step, folder, **selection):
    return etreplay.load(observe(step, folder)).graph(**selection).to_networkx()


def named_edges(dag):
    name = {node: data["name"].removeprefix("aten::") for node, data in dag.nodes(data=True)}
    return {(name[first], name[second]): data["hazard"] for first, second, data in dag.edges(data=True)}


def names(dag):
    return [name.removeprefix("aten::") for _, name in dag.nodes(data="name")]


def test_edges_are_the_hazards_on_storage(tmp_path):
    a, b = torch.randn(4, 4), torch.randn(4, 4)

    def step():
        x = a.exp()
        x.sin()
        b.cos()
        x.t().neg_()
        x.sum()

    assert named_edges(dag_of(step, tmp_path)) == {
        ("exp", "sin"): "read after write",
        ("exp", "t"): "read after write",
        ("exp", "neg_"): "read after write",
        ("t", "neg_"): "read after write",
        ("sin", "neg_"): "write after read",
        ("exp", "sum"): "read after write",
        ("neg_", "sum"): "read after write",
    }


def test_a_recycled_address_links_nothing(tmp_path):
    def step():
        for _ in range(20):
            torch.ones(8).sin()
            torch.zeros(4, dtype=torch.long).neg()

    dag = dag_of(step, tmp_path)
    assert networkx.number_weakly_connected_components(dag) == 40


@pytest.mark.parametrize("maker", ["aten::clone", "aten::lift_fresh"])
def test_a_new_tensor_at_the_address_of_a_composites_temporary_does_not_open_it(maker, tmp_path):
    x, weight = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)

    def step():
        torch.pairwise_distance(x, x)
        torch.from_numpy(numpy.ones(4, "float32"))
        torch.nn.functional.silu(weight + 1, inplace=True).sum().backward()  # It clones its input for this.

    trace = with_recycled_address(observe(step, tmp_path), "aten::sub", maker)
    assert names(etreplay.load(trace).graph().to_networkx())[0] == "pairwise_distance"


def test_batch_norm_writes_its_running_statistics(tmp_path):
    x, mean, variance = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    dag = dag_of(
        lambda: (torch.nn.functional.batch_norm(x, mean, variance, training=True), mean.sum()), tmp_path
    )
    assert named_edges(dag) == {("batch_norm", "sum"): "read after write"}


def test_a_long_chain_needs_no_recursion(tmp_path):
    x = torch.zeros(1)
    dag = dag_of(lambda: [x.neg_() for _ in range(5000)], tmp_path)
    assert networkx.dag_longest_path_length(dag) == 4999


@pytest.fixture
def three_steps(tmp_path):
    """Steps 1 and 2 are alike; step 3 does more."""
    path, x = tmp_path / "trace.json", torch.randn(4)
    observer = ExecutionTraceObserver().register_callback(str(path))
    with profile(
        schedule=schedule(wait=0, warmup=1, active=3, repeat=1), execution_trace_observer=observer
    ) as profiler:
        for number in range(4):
            with record_function("## head ##"):
                y = x.sin()
            y.cos()
            if number == 3:
                y.tan()
            profiler.step()
    return etreplay.load(path)


def test_one_typical_step_by_default(three_steps):
    assert names(three_steps.graph().to_networkx()) == ["sin", "cos"]
    assert names(three_steps.graph(step=3).to_networkx()) == ["sin", "cos", "tan"]
    assert len(three_steps.graph(step="all")) == 7
    with pytest.raises(etreplay.InputError, match="Its steps are 1, 2, 3"):
        three_steps.graph(step=9)


def test_subgraph_and_skip(three_steps):
    assert names(three_steps.graph(subgraph="head").to_networkx()) == ["sin"]
    assert names(three_steps.graph(skip=["aten::s*"]).to_networkx()) == ["cos"]
    with pytest.raises(etreplay.InputError, match=r"It has: .*## head ##"):
        three_steps.graph(subgraph="tail")


def test_skip_reaches_inside_a_composite(tmp_path):
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    assert names(dag_of(lambda: layer(x), tmp_path, skip=["aten::addmm"])) == ["t"]


def test_steps_without_labels_are_found_from_the_optimizer(tmp_path):
    weight = torch.randn(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()

    assert names(dag_of(train, tmp_path)).count("sin") == 1


def test_a_step_holds_its_backward_thread(corpus):
    dag = etreplay.load(corpus / "resnet-1.1.1").graph().to_networkx()
    assert networkx.is_directed_acyclic_graph(dag)
    assert names(dag).count("conv2d") == names(dag).count("convolution_backward") == 53


@pytest.mark.parametrize("name", ["linear", "triton"])
def test_nodes_say_what_the_rows_of_a_result_say(corpus, name):
    trace = etreplay.load(corpus / name)
    dag, rows = trace.graph().to_networkx(), etreplay.replay(trace, dry_run=True).ops
    for key in ("name", "shapes", "phase", "kind", "original_us"):
        assert dict(dag.nodes(data=key)) == {row.node: getattr(row, key) for row in rows}
