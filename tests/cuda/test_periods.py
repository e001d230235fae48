"""A step is a period: neither the recorder nor the replay adds a wait to the loop, or drops one."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch

import etreplay
from benchmarks.loops.measure import measure
from benchmarks.loops.train import last_loss, poll, prefetching
from benchmarks.prepared import prepared
from etreplay.cli.main import main
from tests.cuda.steps import keep_busy, recorded_step_ms, replay_in_process
from tests.distributed.launching import Command
from tests.replaying import codes

pytestmark = pytest.mark.gpu
known_times = pytest.mark.skipif("NULL_GPU" not in os.environ, reason="the kernels' lengths must be known")

KERNEL_MS, LOADING_MS = 20, 50  # A lost or an added wait then stands out, however busy the machine is.
WITH_A_WAIT = Path(__file__).parents[1] / "recordings" / "format1_gpu"


def load():
    time.sleep(LOADING_MS / 1e3)


@pytest.fixture
def compute(kernel_us):
    """Four kernels."""
    kernel_us(KERNEL_MS * 1000)
    values = torch.ones(8, device="cuda")
    return lambda inputs=values: inputs.sin().cos().tan().sum()


def recorded(step, folder, steps=0, traced=None, **plan):
    """With `steps`, the loop goes on after the recording is done, as a script's does."""
    with etreplay.record(folder, **{"iters": 3, "steps": traced} | plan) as recorder:
        number = 0
        while not recorder.done or number < steps:
            step(number)
            recorder.step()
            number += 1
    return folder


def assert_takes(trace, time_ms, **options):
    result = replay_in_process(trace, **{"iters": 3, "warmup": 0} | options)
    assert result.original.step_ms == pytest.approx(time_ms, abs=KERNEL_MS / 2)
    assert result.whole_step.median_ms == pytest.approx(time_ms, abs=KERNEL_MS / 2)
    return result


@known_times
@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_loading_hides_behind_the_step_before(tmp_path, compute, mode):
    result = assert_takes(recorded(lambda _: (load(), compute()), tmp_path), 4 * KERNEL_MS, mode=mode)
    assert result.original.profiled_step_ms == pytest.approx(4 * KERNEL_MS, abs=1)
    assert result.step.restore_ms is None and not result.original.waited


@known_times
@pytest.mark.parametrize("mode", ["cuda-graph", "pt2"])
def test_a_wait_between_two_ops_ends_a_graph_or_a_region(tmp_path, kernel_us, mode):
    kernel_us(KERNEL_MS * 1000)
    square = torch.ones(8, 8, device="cuda")

    def step(_):
        first = square @ square
        torch.cuda.synchronize()
        load()
        return first @ square

    result = assert_takes(recorded(step, tmp_path), 2 * KERNEL_MS + LOADING_MS, mode=mode)
    assert ["waited for the GPU" in each["reason"] for each in result.plan["breaks"]] == [True]


@known_times
@pytest.mark.parametrize(
    "wait",
    [
        lambda: torch.cuda.current_stream().record_event().synchronize(),
        lambda: poll(torch.cuda.current_stream().record_event()),
        lambda: torch.cuda.current_stream().synchronize(),
        torch.cuda.synchronize,
    ],
    ids=["event", "polling", "stream", "device"],
)
def test_a_wait_is_made_again(tmp_path, compute, wait):
    trace = recorded(lambda _: (compute(), wait(), load(), compute()), tmp_path / "trace")
    assert_takes(trace, 8 * KERNEL_MS + LOADING_MS)


@known_times
def test_a_wait_is_for_the_work_before_its_event_and_no_later(tmp_path, compute):
    def step(_):
        compute()
        done = torch.cuda.current_stream().record_event()
        torch.ones(1, device="cuda")
        done.synchronize()
        load()

    trace = recorded(step, tmp_path / "trace")
    assert main(["share", str(trace), "-o", str(tmp_path / "copy")]) == 0
    for each in (trace, tmp_path / "copy"):
        assert_takes(each, 4 * KERNEL_MS + LOADING_MS)


@known_times
def test_reading_the_last_steps_loss_keeps_the_host_one_step_ahead(tmp_path, compute):
    after_step = last_loss(torch.cuda.Event.synchronize)
    assert_takes(recorded(lambda number: (load(), after_step(number, compute())), tmp_path), 5 * KERNEL_MS)


@known_times
def test_an_upload_on_a_side_stream_overlaps_the_step_before(tmp_path, compute):
    upload = prefetching(torch.ones(8, device="cuda"))
    assert_takes(recorded(lambda _: compute(upload()), tmp_path), 4 * KERNEL_MS)


@known_times
def test_a_side_stream_overlaps_the_next_step(tmp_path, compute):
    side, kept = torch.cuda.Stream(), torch.ones(8, device="cuda")

    def step(_):
        loss = compute()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            kept.add(loss).neg()

    assert_takes(recorded(step, tmp_path), 4 * KERNEL_MS)


def test_a_stream_that_no_step_joins_is_timed_too(tmp_path):
    side = torch.cuda.Stream()

    def step():
        with torch.cuda.stream(side):
            keep_busy(20)

    assert recorded_step_ms(step, tmp_path) == pytest.approx(20, rel=0.2)


@known_times
@pytest.mark.parametrize("phase, traced", [(0, 1), (2, 1), (0, None)])  # With 2, the traced step waits.
def test_a_wait_in_every_fourth_step_counts_for_a_fourth(tmp_path, compute, phase, traced):
    losses = [compute()]

    def step(number):
        if number % 4 == phase:
            losses[0].item()
        load()
        losses[0] = compute()

    trace = recorded(step, tmp_path, steps=36, traced=traced, iters=3, warmup=3 if phase else 4)
    result = replay_in_process(trace, iters=4, warmup=0)
    assert (result.original.cycle_steps or len(result.trace.steps)) == 4 and "uneven_steps" not in codes(
        result
    )
    assert result.original.step_ms == pytest.approx(4 * KERNEL_MS + (KERNEL_MS + LOADING_MS) / 4, abs=5)
    assert result.whole_step.median_ms == pytest.approx(result.original.step_ms, abs=KERNEL_MS / 4 + 3)


@known_times
@pytest.mark.parametrize("steps, kernels", [(15, 4), (36, (4 + 4 + 8) / 3)])
def test_slow_steps_that_the_replay_lacks_are_named(tmp_path, compute, steps, kernels):
    """The longer loop shows that the slow step returns, so its time is the mean of the timed steps."""
    trace = recorded(lambda number: [compute() for _ in range(1 + (number % 6 == 5))], tmp_path, steps=steps)
    result = replay_in_process(trace, iters=1, warmup=0)
    assert "uneven_steps" in codes(result)
    assert result.original.step_ms == pytest.approx(kernels * KERNEL_MS, abs=KERNEL_MS / 4)
    assert result.whole_step.median_ms == pytest.approx(4 * KERNEL_MS, abs=KERNEL_MS / 4)


@known_times
@pytest.mark.parametrize("phase, kernels", [(0, 24), (2, 4)])  # In the first, the traced step is a prefill.
def test_prefills_and_decodes_are_no_part_of_each_others_time(tmp_path, compute, phase, kernels):
    values = torch.ones(8, device="cuda")

    def step(number):
        return compute() if number % 5 != phase else [values.neg().sum().item() for _ in range(8)]

    result = replay_in_process(recorded(step, tmp_path, steps=45, traced=1), iters=2, warmup=0)
    assert "uneven_steps" in codes(result)
    for time_ms in (result.original.step_ms, result.whole_step.median_ms):
        assert time_ms == pytest.approx(kernels * KERNEL_MS, rel=0.05)


def test_a_wait_of_unknown_frequency_is_named(tmp_path, compute):
    trace = recorded(lambda number: (compute(), number == 7 and torch.cuda.synchronize()), tmp_path)
    assert "uneven_steps" in codes(replay_in_process(trace, iters=1, warmup=0))


@known_times
def test_a_wait_between_two_calls_of_a_model_is_kept(tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(f"""
import time, torch
class Model(torch.nn.Module):
    def forward(self, x):
        time.sleep({LOADING_MS / 1e3})
        return x.sin().cos().tan()
with torch.no_grad():
    model, x = Model(), torch.ones(8, device="cuda")
    for _ in range(16):
        model(x)
        torch.cuda.synchronize()
""")
    slow = {"NULL_GPU_KERNEL_US": str(KERNEL_MS * 1000)}
    python = Command("-m", "etreplay", "record", "-o", tmp_path / "t", "--", sys.executable, script, **slow)
    assert python.finish().status == 0, python.stderr
    Command("-m", "etreplay", tmp_path / "t", "--iters", 3, "--json", tmp_path / "r.json", **slow).finish()
    result = etreplay.Result.load(tmp_path / "r.json")
    for time_ms in (result.original.step_ms, result.whole_step.median_ms):
        assert time_ms == pytest.approx(LOADING_MS + 3 * KERNEL_MS, abs=KERNEL_MS / 2)


@known_times
def test_two_ranks_of_which_one_logs(tmp_path):
    assert measure("tenth_on_rank_0 --loading-ms 30", 2, 4000, tmp_path).errors == pytest.approx(
        (0, 0), abs=0.03
    )


@known_times
def test_an_earlier_releases_time_is_named_as_taken_with_a_wait(kernel_us):
    kernel_us(10_000)
    result = replay_in_process(WITH_A_WAIT, iters=3)
    assert result.original.waited and result.original.step_ms == pytest.approx(101, abs=1)
    assert result.whole_step.median_ms == pytest.approx(70, abs=5)


@known_times
@pytest.mark.parametrize("caller", ["shell", "python"])
def test_steps_are_timed_in_a_process_that_has_never_profiled(tmp_path, monkeypatch, caller):
    values = torch.ones(8, device="cuda")
    trace = recorded(lambda _: values.sin().cos(), tmp_path / "trace")
    monkeypatch.setenv("NULL_GPU_CUPTI_US", "50000")  # For the processes that start from here on.
    if caller == "shell":
        Command("-m", "etreplay", trace, "--iters", 3, "--json", tmp_path / "r.json").finish()
    else:
        etreplay.replay(trace, iters=3).save(tmp_path / "r.json")
    result = etreplay.Result.load(tmp_path / "r.json")
    assert max(result.step.median_ms, result.whole_step.median_ms) < 50
    assert "profiler_attached" not in codes(result) and all(op.replay_us for op in result.ops)


def test_an_operator_that_only_the_caller_has_keeps_the_replay_in_its_process(tmp_path):
    @torch.library.custom_op("periods::own", mutates_args=())
    def own(values: torch.Tensor) -> torch.Tensor:
        time.sleep(0.05)
        return values.sin()

    values = torch.ones(8, device="cuda")
    result = etreplay.replay(recorded(lambda _: own(values), tmp_path), iters=1, strict=True)
    assert [op.name for op in result.ops] == ["periods::own"] and "profiler_attached" in codes(result)
    assert result.whole_step.host_ms < 25  # The op's own time is no host work.


def test_an_index_that_the_step_advances_is_restored_within_a_run_without_a_wait(tmp_path):
    table, position = torch.ones(64, 8, device="cuda"), torch.zeros(4, dtype=torch.int64, device="cuda")
    trace = recorded(lambda _: (table.index_select(0, position), position.add_(1)), tmp_path)
    assert replay_in_process(trace, iters=3).step.restore_ms > 0
    with prepared(trace) as runner:
        runner.inputs.restore()
        keep_busy(300)
        busy = torch.cuda.current_stream().record_event()
        runner.inputs.keep_valid()
        assert not busy.query()
