"""Triton kernels of the user's or a library's."""

import importlib.util
import sys
from collections import Counter

import pytest
import torch

from benchmarks.gpu_check.profiles import last_step
from etreplay.operators.domains import Between
from etreplay.program.inputs import domain_of
from tests.cuda.steps import launches_of, replay_in_process, replayed
from tests.modes.preparing import cuda_program
from tests.replaying import recorded

pytestmark = pytest.mark.gpu

HELPERS = """
import triton, triton.language as tl
SCALE = tl.constexpr(3.0)

@triton.jit
def scaled(x):
    return x * SCALE

@triton.jit
def secret_other_kernel(x):
    return x
"""
KERNELS = """
import triton, triton.language as tl
import own_helpers
from own_helpers import scaled as renamed
PASSWORD = "secret"

@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["count"])})
@triton.jit(do_not_specialize=["count"])
def apply(x, y, count, shift, unused, FUNCTION: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    "A secret docstring."
    at = tl.arange(0, BLOCK)  # A secret comment.
    value = FUNCTION(tl.load(x + at, at < count)) + renamed(shift) + own_helpers.scaled(1.0)
    tl.store(y + at, value.to(TYPE), at < count)

@triton.jit
def sum_bags(x, offsets, y):
    total = 0.0
    start = tl.load(offsets + tl.program_id(0))
    for at in range(tl.load(offsets + tl.program_id(0) + 1) - start):
        total += tl.load(x + start + at)
    tl.store(y + tl.program_id(0), total)

@triton.jit
def fill(addresses, y):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)), 1.0)
    tl.store(y, 1.0)

@triton.jit
def gather(table, unused, stride, rows, y, count, BLOCK: tl.constexpr):
    "A secret docstring."
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # A secret comment.
    tl.store(y + at, tl.load(table + tl.load(rows + at, at < count) * stride, at < count), at < count)

tuned_gather = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], [])(gather)
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    for name, source in {"own_helpers": HELPERS, "own_kernels": KERNELS}.items():
        (path := folder / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    return sys.modules["own_kernels"]


def assert_same_launches(trace, folder):
    def counted(events):
        return Counter(
            (each["name"], str(each["args"].get("grid")), str(each["args"].get("block"))) for each in events
        )

    assert counted(launches_of(trace, folder)) == counted(last_step(trace / "rank0.kineto.json"))


def test_a_kernel_is_copied_with_what_it_calls_and_nothing_else(own, tmp_path):
    x, y = torch.randn(2, 100, device="cuda")

    def step():
        own.apply[(1,)](x, y, 100, 1e-9, None, own.renamed, own.tl.float32, num_warps=2)
        return y.sum()

    trace = recorded(step, tmp_path / "trace")
    [copy] = [path.read_text() for path in (trace / "rank0.et_resources").iterdir()]
    assert "secret" not in copy and "sum_bags" not in copy and "SCALE" in copy
    assert_same_launches(trace, tmp_path)
    [launch] = [each for each in cuda_program(trace).instructions if each.op.name == "apply" and each.writes]
    assert 1e-9 in launch.args and [var.ref.offset for var in launch.writes] == [100]


def test_a_tuned_kernel_in_an_autograd_function_keeps_its_configuration_and_its_dataflow(tmp_path):
    from benchmarks.compiled.kernels import Gated

    layer, x = torch.nn.Linear(64, 64).cuda(), torch.randn(32, 64, device="cuda")
    trace = recorded(lambda: (layer.zero_grad(), Gated.apply(layer(x)).sum().backward()), tmp_path / "trace")
    assert [op.phase for op in replayed(trace).ops if op.name == "gated"] == ["forward", "backward"]
    assert_same_launches(trace, tmp_path)
    by_name = {each.op.name: each for each in reversed(cuda_program(trace).instructions)}
    assert by_name["gated"].args[0].storage is by_name["aten::linear"].defines[0].storage
    assert by_name["gated"].writes[0].storage is by_name["aten::sum"].reads[0].storage


def test_indices_stay_within_their_table(tmp_path):
    from benchmarks.compiled.kernels import rows_of

    table, rows = torch.randn(50, 128, device="cuda"), torch.arange(50, device="cuda")
    trace = recorded(lambda: rows_of(table, rows), tmp_path)
    [indices] = [var for var in cuda_program(trace).inputs if var.ref.dtype == "int64"]
    domain = domain_of(indices.storage, 50)
    assert type(domain) is Between and 0 <= domain.low <= domain.high < 50
    replayed(trace)


@pytest.mark.parametrize("save_data", [False, True])
def test_offsets_cannot_be_made_up_but_can_be_saved(own, tmp_path, save_data):
    x, y = torch.randn(64, device="cuda"), torch.empty(4, device="cuda")
    offsets = torch.arange(0, 65, 16, device="cuda")
    trace = recorded(lambda: (own.sum_bags[(4,)](x, offsets, y), y.sin()), tmp_path, save_data=save_data)
    result = replay_in_process(trace, iters=1, warmup=0)
    reasons = [each.reason for each in result.coverage.skipped]
    assert len(reasons) == len([op for op in result.ops if op.held_us]) == (not save_data)
    assert all("offsets" in reason and reason.endswith("--save-data") for reason in reasons)


@pytest.mark.parametrize("wrap", [lambda step: step, torch.compile], ids=["direct", "compiled"])
def test_an_address_in_a_tensor_is_never_followed(own, tmp_path, wrap):
    x = torch.zeros(1, device="cuda")
    addresses = torch.tensor([x.data_ptr()], device="cuda")

    def step():
        own.fill[(1,)](addresses, y := torch.empty_like(x))
        return y.sin()

    trace = recorded(wrap(step), tmp_path, save_data=True)
    [skip] = replay_in_process(trace, iters=1, warmup=0).coverage.skipped
    assert "pointer from a number" in skip.reason


@pytest.mark.parametrize("how", ["compiled", "tuned and compiled", "warmed up"])
def test_other_ways_to_launch_are_followed_and_copied_alike(own, tmp_path, how):
    table, rows = torch.randn(50, device="cuda"), torch.arange(50, device="cuda")

    def step():
        given = table, None, 1, rows, (y := torch.empty_like(table)), 50
        if how == "warmed up":
            own.gather.warmup(*given, 32, num_warps=2, grid=(1,))[(2, 1, 1)](*given, 32)
        elif how == "compiled":
            own.gather[(2,)](*given, 32)
        else:
            own.tuned_gather[lambda meta: (-(-50 // meta["BLOCK"]),)](*given)
        return y

    trace = recorded(torch.compile(step) if "compiled" in how else step, tmp_path / "trace")
    [copy] = [path.read_text() for path in (trace / "rank0.et_resources").iterdir()]
    assert "secret" not in copy
    assert_same_launches(trace, tmp_path)
    [launch] = [each for each in cuda_program(trace).instructions if each.writes]
    assert launch.needs_valid_data and [var.ref.dtype for var in launch.writes] == ["float32"]
