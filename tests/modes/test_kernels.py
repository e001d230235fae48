"""Traces of compiled models."""

import json

import pytest

import etreplay
from etreplay.core.options import Options
from etreplay.core.recorded import Kernel
from etreplay.graph.build import build_graph
from etreplay.operators.domains import Between
from etreplay.trace.job import open_job
from etreplay.trace.model import Baseline, Launch
from tests.modes.preparing import cuda_program

NAME = "triton_poi_fused_add_cos_neg_sin_0"
SOURCE = f"""
open({{marker!r}}, "w").close()

@triton_heuristics.pointwise(inductor_meta={{{{{{meta}}, 'mutated_arg_names': ['in_out_ptr0']}}}})
@triton.jit
def {NAME}(in_out_ptr0, in_ptr0, out_ptr0, out_ptr1, xnumel, XBLOCK : tl.constexpr):
    tmp0 = tl.load(in_ptr0 + x0, xmask)
    tl.device_assert((0 <= tmp4) & (tmp4 < 50), "index out of bounds: 0 <= tmp4 < 50")
"""


@pytest.fixture
def with_source(corpus, tmp_path):
    """The public trace, with a kernel file that leaves a marker if it is ever run."""

    def make(meta="'grid_type': 'Grid1D'", text=SOURCE, integers=False):
        trace = json.loads((corpus / "triton/pt2_et.json").read_text())
        (tmp_path / "pt2_et_resources").mkdir()
        for node in (node for node in trace["nodes"] if node["name"] == NAME):
            file = next(attr["value"] for attr in node["attrs"] if attr["name"] == "kernel_file")
            (tmp_path / "pt2_et_resources" / file).write_text(
                text.format(marker=str(tmp_path / "ran"), meta=meta)
            )
            if integers:
                node["inputs"]["types"][1] = "Tensor(int)"
        (tmp_path / "pt2_et.json").write_text(json.dumps(trace))
        return tmp_path / "pt2_et.json"

    yield make
    assert not (tmp_path / "ran").exists()


def reasons(path, **options):
    return [skip.reason for skip in etreplay.replay(path, dry_run=True, **options).coverage.skipped]


def test_without_its_source_a_kernel_is_skipped(corpus):
    [reason] = reasons(corpus / "triton", device="cuda", trust_kernels=True)
    assert "lacks its source" in reason


def test_a_kernel_needs_consent_and_a_gpu(with_source):
    trace = with_source()
    assert "--trust-kernels" in reasons(trace, device="cuda")[0]
    assert "needs a GPU" in reasons(trace, device="cpu", trust_kernels=True)[0]
    assert reasons(trace, device="cuda", trust_kernels=True) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"meta": "'kernel_name': 'old'"}, "2.6 or older"),
        ({"meta": "'grid_type': 'FixedGrid'"}, "more arguments"),
        ({"text": "def ("}, "holds no kernel"),
    ],
)
def test_a_source_that_cannot_be_launched(with_source, change, cause):
    assert cause in reasons(with_source(**change), device="cuda", trust_kernels=True)[0]


def test_a_launch_drops_the_recorded_stream_and_gets_valid_indices(with_source):
    launch = cuda_program(with_source(integers=True), trust_kernels=True).instructions[-1]
    assert launch.args[4:] == [16]
    assert launch.writes == [launch.args[0], *launch.args[2:4]]
    assert launch.args[1].storage.need == Between(0, 49)


def codes(graph):
    return [warning.code for warning in graph.warnings]


def test_triton_nodes_hide_nothing_but_a_graph_launch_does(corpus):
    trace = open_job(corpus / "triton").read(0)
    assert codes(build_graph(trace, Options())) == []
    trace.baseline = Baseline("kineto", launches=[Launch(None, 0, (Kernel("in a graph", 0, 88, 7),), True)])
    graph = build_graph(trace, Options(step="all"))
    assert "CUDA graphs" in graph.warnings[0].message
    assert [(each.name, each.original_time) for each in graph.missing] == [
        ("CUDA graph launch", (88, "device"))
    ]
