"""Loops whose steps differ: how many are traced, and what a replay makes of them."""

import itertools
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

import etreplay
from etreplay.cli.main import main
from etreplay.core.variation import MOST_STEPS, StepSize, repeats_after
from etreplay.recorder import variation
from etreplay.recorder.step_times import faults_in_a_round, in_rounds, slow_period
from tests.record.scripts import TORCHRUN, run, script
from tests.replaying import assert_whole, codes, host_pauses

pytestmark = pytest.mark.usefixtures("workplace", "one_thread")

MM_FLOPS = 2 * 64**3


def recorded(step, most=200, **plan):
    """`step` gets its number. Returns how many were made."""
    with etreplay.record("out", **plan) as recorder:
        for number in range(most):
            step(number)
            recorder.step()
            if recorder.done:
                break
    return number + 1


def products(count_of):
    x = torch.ones(64, 64)
    return lambda number: [x @ x for _ in range(count_of(number))]


def of_length(length_of):
    weight = torch.ones(64, 64)
    return lambda number: (torch.ones(length_of(number), 64) @ weight).relu()


def replayed(path="out", **options):
    result = etreplay.replay(path, **{"iters": 2, "warmup": 0, "verify": True} | options)
    assert_whole(result)
    return result


def flops(result):
    return sum(op.flops or 0 for op in result.ops) / (len(result.trace.steps) or 1)


def test_steps_that_are_alike_take_no_more_steps_and_give_one():
    assert recorded(products(lambda _: 3), warmup=1, iters=2) == 1 + 2 + 3 + 2
    result = replayed()
    assert (result.trace.steps, result.kinds, result.trace.varies) == ([], [], False)
    assert Path("out/rank0.kineto.json").read_text().count('"ProfilerStep#') == 3


def test_one_round_of_a_cycle_is_traced_and_the_step_is_its_mean(capsys):
    recorded(products(lambda number: 41 if number % 4 == 3 else 1))
    result = replayed()
    assert len(result.trace.steps) == 4 and not result.trace.varies and flops(result) == 11 * MM_FLOPS
    rare, usual = sorted(result.kinds, key=lambda kind: len(kind.steps))
    assert (rare.flops, usual.flops, rare.steps[0] % 4) == (41 * MM_FLOPS, MM_FLOPS, 3)
    assert rare.replay_ms > usual.replay_ms and rare.original_ms > usual.original_ms
    assert (rare.replay_ms + 3 * usual.replay_ms) / 4 == pytest.approx(result.whole_step.median_ms)
    assert (rare.original_ms + 3 * usual.original_ms) / 4 == pytest.approx(result.original.step_ms)
    assert result.memory.peak_bytes == result.original.peak_bytes == 42 * 64 * 64 * 4
    assert result.original.linked == 1 and not codes(result) & {"uneven_steps", "shapes_vary"}
    assert main(["out", "--iters", "1"]) == 0 and "Kinds of step" in capsys.readouterr().out


def test_step_picks_one_of_the_traced_steps():
    recorded(products(lambda number: 41 if number % 4 == 3 else 1))
    [number] = [each for each in replayed().trace.steps if each % 4 == 3]
    result = replayed(step=number)
    assert (flops(result), result.original.source, result.trace.steps) == (41 * MM_FLOPS, "kineto", [])


def test_a_slow_step_that_the_profile_missed_is_found_by_its_time():
    x = torch.ones(64, 64)
    recorded(lambda number: (time.sleep(0.06 if number % 4 == 1 else 0.02), x @ x))
    assert len(replayed().trace.steps) == 4
    assert sorted(round(ms / 20) for _, ms in host_pauses("out")) == [1, 1, 1, 3]


def test_a_rhythm_is_named_although_the_program_ends_before_its_steps_are_traced():
    x = torch.ones(64, 64)
    with etreplay.record("out") as recorder:
        for number in range(40):
            time.sleep(0.06 if number % 4 == 1 else 0.02), x @ x
            recorder.step()
    assert (result := replayed()).trace.varies and "uneven_steps" in codes(result)


def test_batches_that_never_repeat_give_a_sample():
    lengths = random.Random(0).sample(range(8, 400), 200)
    recorded(of_length(lengths.__getitem__))
    result = replayed()
    assert len(result.trace.steps) == MOST_STEPS and result.trace.varies and "shapes_vary" in codes(result)
    assert [kind.flops for kind in result.kinds] == [2 * 64 * 64 * lengths[n] for n in result.trace.steps]


def test_a_single_event_in_the_profile_is_no_cycle():
    recorded(products(lambda number: 41 if number == 11 else 1))
    assert flops(result := replayed()) == MM_FLOPS and not result.trace.steps and not result.trace.varies


@pytest.mark.parametrize("steps, is_sample", [(3, False), (2, True)])
def test_steps_sets_how_many_are_traced(steps, is_sample):
    assert recorded(of_length(lambda number: 10 + 50 * (number % 3)), steps=steps) == 14 + steps
    result = replayed()
    assert (len(result.trace.steps), result.trace.varies) == (steps, is_sample)


@pytest.mark.parametrize("most", [15, 20, 33])
def test_a_program_that_ends_meanwhile_keeps_its_first_recording(most):
    recorded(of_length(lambda number: 10 + 7 * number), most)
    result = replayed()
    assert result.trace.step == 14 and result.trace.varies and "uneven_steps" in codes(result)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        f"rank0.{part}.json" for part in ("et", "kineto", "recording")
    ]


def test_the_limit_on_calls_bounds_the_trace(monkeypatch):
    monkeypatch.setattr(variation, "MOST_CALLS", 50)
    recorded(of_length(lambda number: 10 + 7 * number))
    assert 1 < len(replayed().trace.steps) < 8


def test_a_shared_copy_an_export_and_the_benchmark_of_ops_keep_all_the_steps(capsys):
    recorded(products(lambda number: 41 if number % 4 == 3 else 1))
    assert main(["share", "out", "-o", "copy"]) == 0
    assert flops(replayed("copy")) == 11 * MM_FLOPS and etreplay.compare("out", "copy").change == 0
    assert main(["export", "out", "--to", "python", "-o", "step.py"]) == 0
    assert "steps=4" in Path("step.py").read_text()
    assert subprocess.run([sys.executable, "step.py", "--iters", "1"]).returncode == 0
    assert main(["ops", "out", "--iters", "1"]) == 0 and "in all 4 steps" in capsys.readouterr().out


def test_a_profiles_steps_are_used_likewise():
    step = of_length(lambda number: (100, 300)[number % 2])
    with profile(record_shapes=True, schedule=lambda _: torch.profiler.ProfilerAction.RECORD) as profiler:
        for number in range(6):
            step(number)
            profiler.step()
    profiler.export_chrome_trace("profile.json")
    result = replayed("profile.json")
    assert len(result.trace.steps) == 2 and flops(result) == 2 * 64 * 64 * 200
    assert all(kind.original_ms and kind.replay_ms for kind in result.kinds)


def test_a_profiles_steps_are_alike_however_many_documents_the_loader_cuts_out():
    tokens, step = torch.ones(1000), of_length(lambda _: 100)
    with profile(record_shapes=True, schedule=lambda _: torch.profiler.ProfilerAction.RECORD) as profiler:
        for number in range(6):
            _ = (
                [tokens[at].item() for at in range(7 if number in (2, 5) else 0)],
                [step(number) for _ in range(200)],
            )
            profiler.step()
    profiler.export_chrome_trace("profile.json")
    assert not etreplay.replay("profile.json", dry_run=True).trace.steps


def test_all_ranks_trace_the_same_steps_although_only_one_ranks_differ(capfd):
    loop = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for number in range(200):
            train(torch.ones(2 + 500 * (number % 2) * torch.distributed.get_rank(), 4))
    """
    python, name = script(loop)
    assert run(python, *TORCHRUN, name, options=["--stop"]) == 0
    said = capfd.readouterr().err
    assert "repeat after 2" in said and said.count("recorded.") == 1
    result = replayed()
    assert len(result.trace.steps) == 2 and len(result.collectives) == 2 * 2


def test_the_command_says_why_it_traced_only_one(capfd):
    assert run(*script("for n in range(18): train(torch.ones(100 + 50 * n, 4))"), options=[]) == 0
    assert "only one was traced, since it ended too soon" in capfd.readouterr().err
    assert json.loads(Path("out/rank0.recording.json").read_text())["variation"] == {"period": None}


def size_of(*calls):
    size = StepSize()
    for call in calls:
        size.add(*call)
    return size


def test_logging_and_tokens_for_other_experts_leave_steps_alike():
    usual = [("mm", "[40, 64], [64, 64]"), ("mm", "[56, 64], [64, 64]")]
    assert size_of(*usual).is_like(size_of(("mm", "[70, 64], [64, 64]"), ("mm", "[26, 64], [64, 64]")))
    assert size_of(*usual).is_like(size_of(*usual, ("item", "[]", 12)))
    assert not size_of(*usual).is_like(size_of(*usual, ("item", "[]", 13)))
    assert not size_of(*usual).is_like(size_of(*usual, ("sort", "[400]")))


def test_a_longer_batch_shows_beside_far_larger_weights():
    short, long = (size_of(("add_", "[4096, 4096]", 100), ("gelu", f"[{n}, 64]", 100)) for n in (10, 20))
    assert not short.is_like(long)


def test_a_cycle_must_be_seen_to_repeat():
    sizes = {n: size_of(("mm", f"[{100 * (1 + n % 3)}]")) for n in range(6)}
    assert [period for period in range(1, 7) if repeats_after(sizes, period)] == [3]


@pytest.mark.parametrize(
    "slow, period", [((3, 7, 11, 15), 4), ((3, 7, 15), 0), ((3, 5, 7, 11, 15), 4), (range(8, 16), 0), ((), 0)]
)
def test_slow_steps_make_a_cycle_only_if_each_one_came(slow, period):
    assert slow_period({n: 30.0 if n in slow else 10.0 for n in range(16)}, 3) == period


def test_times_are_kept_in_whole_rounds():
    assert in_rounds(dict(zip(range(3, 10), itertools.count(3), strict=False)), 14, 3) == [5, 3, 4, 8, 6, 7]


def test_page_faults_are_those_of_a_whole_round_after_the_first():
    counts = {number: 9000 if number == 3 else 400 * (number % 4 == 3) for number in range(3, 10)}
    assert [faults_in_a_round(counts, period) for period in (4, 8, None)] == [100, None, None]
