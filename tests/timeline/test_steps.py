"""The step, its parts and its bound, on profiles whose right answers are known."""

import pytest
import torch
from torch.profiler import ExecutionTraceObserver, profile, schedule

import etreplay
from benchmarks.timeline.made_up import profiles
from etreplay.core.options import Options
from etreplay.jobs.inspect import inspect_job
from etreplay.jobs.timeline import job_accounts
from etreplay.trace.job import open_job
from tests.replaying import codes
from tests.timeline.asking import explained
from tests.trace.test_choosing import PROFILES, inspected


def activity(path):
    return explained(path).activities[0]


def parts(found):
    names = ("compute", "communication", "host", "loading", "latency", "profiler", "unknown")
    times = {name: getattr(found, f"{name}_ms") for name in names}
    assert sum(times.values()) == pytest.approx(found.step_ms, abs=1e-3)
    return {name: round(ms) for name, ms in times.items() if round(ms)}


@pytest.mark.parametrize(
    ("name", "expected", "bound"),
    [
        ("prefetch", {"compute": 20}, "compute"),
        ("unseen-thread", {"compute": 50}, "compute"),
        ("lost-kernels", {"compute": 5, "unknown": 15}, None),
        ("profiler-stall", {"compute": 20, "profiler": 30}, "compute"),
    ],
)
def test_the_known_cases(name, expected, bound):
    found = activity(PROFILES / f"{name}.json")
    assert (parts(found), found.bound) == (expected, bound)
    inspection = inspected(PROFILES / f"{name}.json")
    assert inspection.ranks[0].original.step_ms == pytest.approx(found.step_ms)
    assert ("profiler_stalled" in codes(inspection)) == (name == "profiler-stall")


def test_accumulating_steps_make_a_cycle():
    found = inspected(PROFILES / "accumulation.json.gz")
    assert (found.ranks[0].activity.cycle_steps, found.ranks[0].activity.cycle_updates) == (4, 1)
    assert len(found.ranks[0].chosen) == 4 and "uneven_steps" not in {each.code for each in found.warnings}
    ops = etreplay.replay(PROFILES / "accumulation.json.gz", dry_run=True).ops
    assert {op.step for op in ops if op.phase == "optimizer"} == {found.ranks[0].chosen[-1]}


@pytest.mark.parametrize("step", [3, 4])
def test_a_step_may_end_inside_the_optimizers_closure(step):
    coverage = etreplay.replay(PROFILES / "closure.json.gz", dry_run=True, step=step).coverage
    assert coverage.replayed == coverage.ops > 60


def test_so_it_may_in_an_execution_trace(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    observer = ExecutionTraceObserver().register_callback(str(tmp_path / "trace.json"))
    with profile(
        schedule=schedule(wait=0, warmup=1, active=4), execution_trace_observer=observer
    ) as profiler:
        for _ in range(5):
            optimizer.step(lambda: (model(torch.ones(4)).sum().backward(), profiler.step()))
    result = etreplay.replay(tmp_path / "trace.json", dry_run=True, step=3)
    assert not result.coverage.skipped and {"aten::addmm", "aten::add_"} <= {op.name for op in result.ops}


@pytest.mark.parametrize(
    ("program", "expected", "bound"),
    [
        ([("work", 30_000, "loading"), ("kernel", 70_000)], {"compute": 70}, "compute"),
        ([("work", 30_000, "loading"), ("kernel", 10_000)], {"compute": 10, "loading": 20}, "host"),
        ([("work", 3000), ("kernel", 9000), ("sync",)], {"compute": 9, "host": 3}, "compute"),
        ([("work", 9000), ("kernel", 3000), ("sync",)], {"compute": 3, "host": 9}, "host"),
        ([("kernel", 40_000), ("copy", 10), ("work", 2000)], {"compute": 40, "host": 2}, "compute"),
    ],
)
def test_the_parts_add_up_and_the_path_gives_the_bound(tmp_path, program, expected, bound):
    found = activity(profiles(tmp_path, program))
    assert (parts(found), found.bound) == (expected, bound)


@pytest.mark.parametrize(
    ("extra", "cycle", "step_ms"),
    [({1, 3, 5}, 2, 12.5), ({2, 5}, 3, 35 / 3), ({3}, None, 10), ({0}, None, 10), ({5}, None, 10)],
)
def test_only_a_pattern_that_comes_twice_is_a_cycle(tmp_path, extra, cycle, step_ms):
    found = activity(profiles(tmp_path, lambda step, _: [("kernel", 5000)] * (2 + (step in extra)), steps=6))
    assert (found.cycle_steps, found.step_ms) == (cycle, pytest.approx(step_ms, rel=0.002))


def test_a_slow_last_label_is_neither_the_step_nor_replayed(tmp_path):
    path = profiles(tmp_path, lambda step, _: [("kernel", 1000), ("work", 90_000 if step == 4 else 5000)])
    [rank] = inspected(path).ranks
    assert (rank.step, round(rank.original.step_ms), round(max(rank.activity.periods_ms))) == (3, 5, 90)
    assert round(inspected_step(path, 4).original.step_ms) == 90


def inspected_step(path, step):
    return inspect_job(open_job(path), Options(step=step)).ranks[0]


def without_first(kernels, launches):
    """As if the profile had begun after these."""

    def edit(events):
        def is_kept(each):
            id = each["args"].get("correlation", 10**6)
            return id > (kernels if each["cat"] == "kernel" else launches)

        return list(filter(is_kept, events))

    return edit


@pytest.mark.parametrize("shown", [True, False])
def test_work_from_before_the_profile_is_no_part_of_its_step(tmp_path, shown):
    program = [("kernel", 400_000), ("copy", 10), ("kernel", 9000)]
    if shown:  # It takes a launch that the profile does show, to tell which kernels are older.
        program.insert(1, ("kernel", 10))
    found = activity(profiles(tmp_path, program, without_first(0 if shown else 1, 1), steps=1))
    assert (parts(found), found.bound) == ({"compute": 9}, "compute")


def test_a_queued_graph_whose_kernels_are_missing_keeps_the_gpu_busy(tmp_path):
    def as_graph(events):
        launches = (each for each in events if each["cat"] == "cuda_runtime")
        for each in launches:
            each["name"] = "cudaGraphLaunch"
        for each in (each for each in events if each["cat"] == "kernel"):
            each["ts"], each["dur"] = each["ts"] + 9000, 1000
        return events

    found = explained(profiles(tmp_path, [("work", 50), ("kernel", 10_000)], as_graph), gpu=2)
    assert (parts(found.activities[0]), found.activities[0].bound) == (
        {"compute": 1, "unknown": 9},
        "compute",
    )
    assert round(found.what_if.predicted_ms) == 5 and "lacks some kernels" in found.what_if.caveats[0]


def test_a_profile_of_the_gpu_alone_cannot_say_why_it_idles(tmp_path):
    program = [("work", 9000), ("kernel", 1000)]
    found = activity(profiles(tmp_path, program, lambda all: [e for e in all if e["cat"] == "kernel"]))
    assert (parts(found), found.bound) == ({"compute": 5, "unknown": 32}, None)


@pytest.mark.parametrize(("size", "bound"), [(4096, "compute"), (32, "memory")])
def test_a_kernels_flops_and_bytes_tell_compute_from_memory(tmp_path, size, bound):
    def with_shapes(events):
        for each in (each for each in events if each["name"] == "aten::mm"):
            each["args"] = {"Input Dims": [[size, 4096], [4096, 4096]], "Input type": ["float", "float"]}
        return events

    [rank] = inspected(profiles(tmp_path, [("kernel", 1000)], with_shapes)).ranks
    assert rank.activity.bound == bound
    assert rank.kernels[0].bytes_per_s == pytest.approx(4 * 4096 * (2 * size + 4096) * 1e3)


def test_a_servers_capture_is_not_its_job(tmp_path):
    (capture := tmp_path / "capture_traces").mkdir()
    profiles(capture, [("kernel", 10)] * 9)
    job = open_job(profiles(tmp_path, [("kernel", 10)]).parent)
    assert (job.files[0].source.path.parent, job.warnings) == (tmp_path, [])


def test_a_timeline_prints_and_checks(tmp_path):
    [account] = job_accounts(open_job(profiles(tmp_path, [("kernel", 100), ("sync",)], steps=1)))
    assert "rank 0 stream 7, 16 to 116: kernel gemm  # after" in str(account.timeline)
    account.timeline.spans.reverse()
    del account.timeline.positions
    with pytest.raises(Exception, match="does not point forward"):
        account.timeline.check()


PRODUCTION = {
    "a100-prefetch-rank0of16.json.gz": 216,
    "a100-recommender-rank3of8.json.gz": 77,
    "loader-workers-4": 122,
    "sglang-decode": 10.5,
}


@pytest.mark.parametrize("name", PRODUCTION)
def test_a_production_profile_gives_its_step_back(corpus, name):
    if not (path := corpus.with_name("production-profiles") / name).exists():
        pytest.skip("the production profiles do not lie beside the public traces")
    found = explained(path)
    assert abs(found.timeline_error) < 0.01
    assert found.activities[0].step_ms == pytest.approx(PRODUCTION[name], rel=0.02)
