"""`compare` of two profiles, whose true changes are known from the model that made them."""

import json
import subprocess
import sys

import pytest

import etreplay
from benchmarks.timeline.made_up import profiles
from etreplay.analysis.diff.pairs import FUSED, pair_up
from etreplay.cli.main import main
from etreplay.results.costs import Cost

STEP = [("kernel", 4000), ("kernel", 1000, "norm"), ("sync",)]
BUCKET = [
    ("kernel", 2000),
    ("all_reduce", 3000),
    ("kernel", 4000, "norm"),
    ("join",),
    ("kernel", 500, "sgd"),
    ("sync",),
]


@pytest.fixture
def sides(tmp_path):
    def write(base, new, **settings):
        folders = [tmp_path / name for name in ("base", "new")]
        for folder in folders:
            folder.mkdir()
        return [profiles(folder, each, **settings) for folder, each in zip(folders, (base, new), strict=True)]

    return write


def assert_explained(found, part, name, change_us):
    parts = {key: each.critical_us for key, each in found.parts.items()}
    assert sum(parts.values()) == pytest.approx((found.new.step_ms - found.base.step_ms) * 1e3)
    assert parts[part] == pytest.approx(change_us, abs=40) and sum(parts.values()) == pytest.approx(
        change_us, abs=60
    )
    assert (found.causes[0].part, found.causes[0].name, found.causes[0].significant) == (part, name, True)


@pytest.mark.parametrize(
    "new, part, name, change_us",
    [
        ([("kernel", 6000), *STEP[1:]], "kernels", "aten::mm", 2000),
        ([("kernel", 1500, "cast"), *STEP], "work", "lib::cast", 1500),
        ([("work", 3000, "loading"), *STEP], "loading", "loading", 3000),
        ([("work", 3000), *STEP], "host", "before aten::mm", 3000),
        ([STEP[0], STEP[2]], "work", "lib::norm", -1000),
    ],
)
def test_the_change_is_in_its_part_and_named_first(sides, new, part, name, change_us):
    found = etreplay.compare(*sides(STEP, new))
    assert_explained(found, part, name, change_us)
    assert (found.verdict, found.times) == ("regression" if change_us > 0 else "improvement", "recorded")


def test_a_new_wait_for_the_gpu_is_lost_overlap(sides):
    base = [("kernel", 4000), ("work", 3000), ("kernel", 1000, "norm"), ("sync",)]
    found = etreplay.compare(*sides(base, [base[0], ("sync",), *base[1:]]))
    assert_explained(found, "overlap", "device sync", 3000)
    assert "device sync now waits for the GPU" in str(found)


def test_what_other_work_hides_is_listed_but_is_not_on_the_path(sides):
    found = etreplay.compare(*sides(*([("kernel", us), ("work", 9000)] for us in (2000, 5000))))
    assert found.parts["kernels"].total_us == pytest.approx(3000) and abs(found.change) < 0.001
    assert (found.operators[0].delta_us, found.operators[0].critical_us) == pytest.approx((3000, 0), abs=1)


@pytest.mark.parametrize(
    "new, part, change_us",
    [
        ([*BUCKET[:2], ("join",), *BUCKET[2:]], "overlap", 3000),
        ([BUCKET[0], ("all_reduce", 9000), *BUCKET[2:]], "transfer", 5000),
    ],
)
def test_a_collective_that_is_no_longer_hidden(sides, new, part, change_us):
    found = etreplay.compare(*sides(BUCKET, new, ranks=2))
    assert (found.causes[0].part, found.causes[0].name) == (part, "c10d::allreduce_")
    assert (found.new.step_ms - found.base.step_ms) * 1e3 == pytest.approx(change_us, abs=40)


def test_waiting_is_named_after_the_late_rank_and_its_work(sides):
    def program(late_us):
        return lambda step, rank: [("work", late_us * (rank == 2) + 1, "loading"), *BUCKET[:2], ("sync",)]

    assert_explained(
        etreplay.compare(*sides(program(0), program(4000), ranks=4)), "waiting", "rank 2: loading", 4000
    )


def test_a_cold_first_step_and_one_slow_step_do_not_count(sides):
    def new(step, rank):
        return [("work", 90_000 * (step in (0, 3))), *STEP]

    found = etreplay.compare(*sides(STEP, new, steps=8))
    assert found.verdict == "unchanged" and not any(row.significant for row in found.causes)


def test_a_small_change_on_the_host_may_be_the_process(sides):
    found = etreplay.compare(*sides(*([("work", us), *STEP] for us in (20_000, 22_000))))
    assert found.verdict == "inconclusive" and found.causes[0].part == "host"


def test_other_kernels_and_another_device_are_shown(sides):
    base, new = sides(STEP, [("kernel", 6000), *STEP[1:]])
    for path, device in ((base, "H100"), (new, "MI300X")):
        content = json.loads(path.read_text().replace('"gemm"', f'"{device}_gemm"'))
        path.write_text(json.dumps({"deviceProperties": [{"id": 0, "name": device}]} | content))
    found = etreplay.compare(base, new)
    assert (found.causes[0].base_kernels, found.causes[0].new_kernels) == (["H100_gemm"], ["MI300X_gemm"])
    assert "other_device" in {each.code for each in found.warnings} and "H100_gemm" in str(found)


def test_the_command_writes_the_gates_files_and_imports_no_torch(sides, tmp_path):
    base, new = sides(STEP, [("kernel", 6000), *STEP[1:]])
    outputs = [f"--{name}={tmp_path / name}" for name in ("json", "markdown", "junit", "html")]
    code = "import sys; from etreplay.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-I", "-c", code, "compare", base, new, *outputs], capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == "1 False"
    assert json.loads((tmp_path / "json").read_text())["causes"][0]["name"] == "aten::mm"
    assert all("aten::mm" in (tmp_path / name).read_text() for name in ("markdown", "junit", "html"))


def test_no_output_replaces_a_side(sides, capsys):
    base, new = sides(STEP, STEP)
    before = new.read_bytes()
    assert main(["compare", str(base), str(new), "--html", str(new)]) == 2 and new.read_bytes() == before


def test_a_result_stands_for_its_original():
    result = etreplay.replay("traces/gpt2", dry_run=True)
    for pair in (("traces/gpt2", result), (result, etreplay.load("traces/gpt2"))):
        found = etreplay.compare(*pair)
        assert found.change == pytest.approx(0, abs=1e-9) and not any(row.significant for row in found.causes)
    assert etreplay.compare(result, "traces/gpt2", by="work", threshold=0).same_work


def test_a_trace_without_times_is_refused_by_time_with_advice():
    with pytest.raises(etreplay.InputError, match=r"no timeline.*--by work"):
        etreplay.compare("tests/golden/traces/cpu_three_ops", "traces/gpt2")


def op(name, shapes="", module="", us=10.0, **fields):
    return Cost("op", name, us, us, shapes, module=module, **fields)


@pytest.mark.parametrize(
    "new, is_same_work",
    [
        (op("aten::cudnn_convolution", "float32[8, 3]", "renamed.0"), True),
        (op("aten::miopen_convolution", "float32[8, 3]", "stem"), True),
        (op("aten::conv2d", "float32[8, 3]", "stem", inner="aten::miopen_convolution"), True),
        (op("aten::cudnn_convolution", "float32[8, 6]", "stem"), False),
    ],
)
def test_ops_are_matched_across_modules_vendors_and_shapes(new, is_same_work):
    [pair] = pair_up([op("aten::cudnn_convolution", "float32[8, 3]", "stem")], [new])
    assert pair.base and pair.new and pair.is_same_work == is_same_work


def test_eager_ops_are_matched_with_the_kernel_that_fuses_them():
    eager = [op(name, module=f"{block}.act") for block in ("a", "b") for name in ("aten::mul", "aten::tanh")]
    compiled = [op("triton_poi_fused_0", module="a.act", us=6.0, is_fused=True), *eager[2:]]
    changed = [pair for pair in pair_up(eager, compiled) if pair.delta_us]
    assert [(pair.call.name, pair.call.module, pair.delta_us) for pair in changed] == [(FUSED, "a", -14.0)]
