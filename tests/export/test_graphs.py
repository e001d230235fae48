import shutil
import subprocess
from xml.etree import ElementTree

import networkx
import pytest
import torch

import etreplay
from tests.export.exporting import export
from tests.observe import observe
from tests.replaying import edited

ODD_NAME = 'a"b\\N<c>&amp;\x01\n]; x -> y'
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    x = torch.randn(8, 8)

    def step():
        y = x.sin()
        with torch.profiler.record_function("inner"):
            y.mm(y), y.cos_()

    return observe(step, tmp_path_factory.mktemp("graphs"), kineto=True)


def rendered(path):
    svg = subprocess.run(["dot", "-Tsvg", path], capture_output=True, check=True, timeout=300)
    assert not svg.stderr
    groups = list(ElementTree.fromstring(svg.stdout).iterfind(".//{*}g"))
    texts = [[text.text for text in g.iterfind("{*}text")] for g in groups if g.get("class") == "node"]
    return texts, sum(g.get("class") == "edge" for g in groups)


def test_networkx_reads_the_graphml(trace, tmp_path):
    dag = networkx.read_graphml(export(trace, "graphml", tmp_path / "g.graphml"), node_type=int)
    own = etreplay.load(trace).graph().to_networkx()
    assert set(dag.edges(data="hazard")) == set(own.edges(data="hazard")) != set()
    assert dict(dag.nodes(data="duration_us")) == dict(own.nodes(data="original_us"))
    assert [node.get("flops") for node in dag.nodes.values()] == [None, 1024, None]


def test_a_selection_with_the_times_of_a_replay(trace, tmp_path):
    result = etreplay.replay(trace, iters=1, warmup=0)
    result.save(tmp_path / "replay.json")
    flags = ["--subgraph", "inner", "--result", tmp_path / "replay.json"]
    dag = networkx.read_graphml(export(trace, "graphml", tmp_path / "g.graphml", *flags), node_type=int)
    assert dict(dag.nodes(data="duration_us")) == {row.node: row.replay_us for row in result.ops[1:]}


def test_ranks_stay_apart(tmp_path, request):
    dag = networkx.read_graphml(
        export(request.config.rootpath / "traces/ddp", "graphml", tmp_path / "g.graphml")
    )
    assert set(dict(dag.nodes(data="rank")).values()) == {0, 1} and networkx.is_directed_acyclic_graph(dag)
    assert all(dag.nodes[tail]["rank"] == dag.nodes[head]["rank"] for tail, head in dag.edges)


@needs_graphviz
def test_graphviz_renders_a_whole_job(tmp_path, request):
    job = request.config.rootpath / "traces/ddp"
    dag = networkx.read_graphml(export(job, "graphml", tmp_path / "g.graphml"))
    texts, edges = rendered(export(job, "dot", tmp_path / "g.dot"))
    assert (len(texts), edges) == (len(dag), len(dag.edges))
    assert all(lines[-1].endswith(" us") for lines in texts)


@needs_graphviz
def test_odd_names_stay_text(trace, tmp_path):
    odd = edited(trace, lambda node: node.update(name=ODD_NAME) if node["name"] == "aten::sin" else None)
    shown = ODD_NAME.replace("\x01", "\\x01").replace("\n", "\\n")
    texts, _ = rendered(export(odd, "dot", tmp_path / "g.dot"))
    assert len(texts) == 3 and texts[0][0].startswith(shown)
    dag = networkx.read_graphml(export(odd, "graphml", tmp_path / "g.graphml"))
    assert shown in dict(dag.nodes(data="name")).values()
