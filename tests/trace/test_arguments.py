import json
import math
import os

import pytest
import torch
from torch.profiler import ExecutionTraceObserver

from etreplay.core.dtypes import dtype_name
from etreplay.core.errors import InputError
from etreplay.core.recorded import Exact, Opaque
from tests.observe import observe
from tests.trace.reading import codes, named, read, read_bytes


def test_arguments_decode_by_their_types(clean_path):
    trace = read(clean_path)
    transposed = named(trace, "aten::t").outputs[0]
    assert (transposed.shape, transposed.strides, transposed.dtype) == ((6, 4), (1, 6), "float32")
    assert named(trace, "aten::masked_fill").inputs[2] == -math.inf
    _, low, high = named(trace, "aten::clamp").inputs
    assert (math.copysign(1, low), high) == (-1, None)
    undefined, index = named(trace, "aten::index").inputs[1]
    assert (undefined, index.dtype) == (None, "int64")
    assert named(trace, "aten::gelu").inputs[1] == "tanh"


def test_strings_devices_and_opaque_values(tmp_path):
    def step():
        torch.ops.aten._assert_async.msg(torch.tensor(True), "größe 大")
        torch.rand(2, generator=torch.Generator(), device="cpu")

    trace = read(observe(step, tmp_path))
    assert named(trace, "aten::_assert_async").inputs[1] == "größe 大"
    assert named(trace, "aten::rand").inputs[:2] == [[2], Opaque("Generator")]
    assert "cpu" in named(trace, "aten::rand").inputs


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_gets_torchs_name(tmp_path):
    names = (
        "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex32"
    )
    names = [
        *names.split(),
        "complex64",
        "complex128",
        "float8_e4m3fn",
        "float8_e5m2fnuz",
        "float4_e2m1fn_x2",
    ]
    trace = read(observe(lambda: [torch.empty(1, dtype=getattr(torch, name)) for name in names], tmp_path))
    assert [node.outputs[0].dtype for node in trace.nodes if node.schema] == names
    spellings = ["__int64", "struct c10::Half", "Novel"]
    assert list(map(dtype_name, spellings)) == ["int64", "float16", "Novel"]


def one_node(folder, parent=1, **inputs):
    root = {"id": 1, "name": "[pytorch|profiler|execution_trace|process]", "ctrl_deps": 1}
    node = {"id": 7, "name": "op\x1b[2J", "ctrl_deps": parent, "inputs": inputs}
    return read_bytes(json.dumps({"schema": "1.0.1", "nodes": [node, root]}).encode(), folder).nodes[1]


TENSOR = [5, 6, 0, 4, 4, "cpu"]


@pytest.mark.parametrize(
    ("values", "shapes", "types", "strides"),
    [
        ([1, 2], [[]], ["Int"], None),
        (["x"], [[]], ["Int"], None),
        ([1.5], [[]], ["Int"], None),
        ([1 << 63 + 1], [[]], ["Int"], None),
        (["os.system"], [[]], ["Double"], None),
        ([[1]], [[[], []]], ["GenericList[Int,Int]"], None),
        ([TENSOR], [[5]], ["Tensor(float)"], None),
        ([TENSOR], [[-2, -2]], ["Tensor(float)"], None),
        ([TENSOR], [[4]], ["Tensor(float)"], [[-1]]),
        ([TENSOR], [[4]], ["Tensor(float)"], [[1 << 60]]),
        ([[5, 6, 0, 1 << 60, 4, "cpu"]], [[1 << 30, 1 << 30]], ["Tensor(float)"], None),
        ([[5, 6, -1, 4, 4, "cpu"]], [[4]], ["Tensor(float)"], None),
        ([[]], [[]], ["GenericList[" * 5000 + "]" * 5000], None),
        (None, None, None, None),
    ],
)
def test_malformed_arguments_name_the_file_and_the_node(values, shapes, types, strides, tmp_path):
    node = one_node(tmp_path, values=values, shapes=shapes, types=types, strides=strides)
    with pytest.raises(InputError, match=r"trace\.json: node 7") as raised:
        _ = node.inputs
    assert str(raised.value).isprintable()


def test_a_node_that_the_observer_gave_up_on_keeps_what_it_has(tmp_path):
    node = one_node(tmp_path, parent=0, values=[3], shapes=[[], [2]], types=["Int", "Tensor(float)", "Int"])
    assert node.inputs == [3]


def test_ranges_and_only_sound_dumps_reach_their_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("ENABLE_PYTORCH_EXECUTION_TRACE_SAVE_INTEGRAL_TENSOR_RANGE", "1")
    monkeypatch.setenv("ENABLE_PYTORCH_EXECUTION_TRACE_SAVE_INTEGRAL_TENSOR_DATA", "aten::index")
    x, numbers = torch.randn(2, 16), torch.arange(16)
    indices = [torch.tensor([9, 2, 5]), numbers[4:8], numbers[::2]]
    (tmp_path / "t_resources").mkdir()
    observer = ExecutionTraceObserver().register_callback(str(tmp_path / "t.json"))
    observer.start()
    for index in indices:
        x[:, index]
    observer.stop()
    observer.unregister_callback()
    seen = [node.inputs[1][1] for node in read(tmp_path).nodes if node.name == "aten::index"]
    assert [tensor.range for tensor in seen] == [(2, 9), (4, 7), (0, 14)]
    assert seen[0].data() == indices[0].numpy().tobytes()
    assert (seen[1].data, seen[2].data) == (None, None)


@pytest.fixture
def with_notes(tmp_path):
    x, index = torch.randn(4), torch.tensor([1, 2])
    path = observe(lambda: (x.clamp(min=1e-9) * 3)[index], tmp_path)
    ids = {node.name: str(node.id) for node in read(path).nodes}
    (tmp_path / "trace.et_resources").mkdir(exist_ok=True)
    (tmp_path / "trace.et_resources/index.bin").write_bytes(index.numpy().tobytes())
    notes = {
        "format": 1,
        "pid": os.getpid(),
        "rank": 2,
        "world_size": 4,
        "step_ms": [1.5],
        "groups": [{"name": "1", "description": "tp", "ranks": [2, 3], "backend": "gloo"}],
        "nodes": {
            ids["aten::clamp"]: {"scalars": {"1": 1e-9}, "pg_name": "1", "reduce_op": "max"},
            ids["aten::mul"]: {"numbers": {"1": 3}},
            ids["aten::index"]: {"data": {"1": "index.bin"}},
        },
    }

    def read_with(**changes):
        (tmp_path / "trace.recording.json").write_text(json.dumps(notes | changes))
        return read(path)

    return read_with


def test_the_recorders_notes_restore_what_the_observer_lost(with_notes):
    trace = with_notes()
    clamp = named(trace, "aten::clamp")
    assert (clamp.inputs[1], type(clamp.inputs[1])) == (1e-9, Exact)
    assert clamp.attrs == {"pg_name": "1", "reduce_op": "max"}
    assert named(trace, "aten::mul").inputs[1].number == 3
    assert named(trace, "aten::index").inputs[1][0].data() == torch.tensor([1, 2]).numpy().tobytes()
    assert (trace.rank, trace.world_size, trace.recording.step_ms) == (2, 4, [1.5])
    assert trace.groups[-1].ranks == (2, 3)


def test_notes_of_another_process_are_ignored(with_notes):
    trace = with_notes(pid=os.getpid() + 1)
    assert (trace.recording, trace.rank, named(trace, "aten::clamp").inputs[1]) == (None, None, 0)
    assert codes(trace) == {"recording_other_run"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 2}, "Upgrade"), ({"step_ms": ["x"]}, "step_ms"), ({"nodes": {"a": 1}}, "nodes")],
)
def test_unusable_notes_are_refused(with_notes, change, cause):
    with pytest.raises(InputError, match=rf"recording\.json.*{cause}"):
        with_notes(**change)
