"""A what-if against running the made-up job again with those lengths."""

import json
import random
import subprocess
import sys

import pytest
import torch

import etreplay
from benchmarks.timeline.made_up import profiles, simulate
from etreplay.cli.main import main
from etreplay.timeline.explain import explain
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.job import open_job
from tests.observe import observe
from tests.timeline.asking import explained, predicted_ms

TRAINING = [("work", 20_000, "loading"), *[("kernel", 3000), ("kernel", 1000, "attention")] * 10]


def random_program(rng):
    choices = [
        lambda: [("kernel", rng.uniform(50, 5000))],
        lambda: [("kernel", rng.uniform(50, 5000), "attention")],
        lambda: [("work", rng.uniform(50, 3000))],
        lambda: [("work", rng.uniform(50, 9000), "loading")],
        lambda: [
            ("kernel", 99),
            ("all_reduce", rng.uniform(500, 9000)),
            ("kernel", rng.uniform(50, 5000)),
            ("join",),
            ("kernel", 99),
        ],
        lambda: [rng.choice([("sync",), ("copy", 200)])],
    ]
    pieces = [make() for make in (*choices[:5], *rng.choices(choices, k=8))]
    return [call for piece in rng.sample(pieces, len(pieces)) for call in piece]


@pytest.mark.parametrize("seed", range(25))
def test_any_program_comes_true(tmp_path, seed):
    rng = random.Random(seed)
    program = random_program(rng)
    trace = etreplay.load(profiles(tmp_path, program, ranks=2))
    for part in ("gpu", "host", "network", "loading", "attention"):
        factors = {part: rng.choice([0.2, 0.5, 2, 10])}
        real_ms = simulate(program, ranks=2, factors=factors)[1]
        assert trace.what_if(factors).predicted_ms == pytest.approx(real_ms, rel=0.01), factors


@pytest.mark.parametrize("kernels", [300, 1500], ids=["most block", "nearly all block"])
def test_a_launch_that_blocks_on_a_full_queue_is_a_wait(tmp_path, kernels):
    program, settings = [("kernel", 200)] * kernels, {"depth": 200}
    path = profiles(tmp_path, program, **settings)
    assert predicted_ms(path, {"gpu": 4}) == pytest.approx(
        simulate(program, factors={"gpu": 4}, **settings)[1], rel=0.01
    )
    assert explained(path).activities[0].bound == "compute"


def test_a_queue_that_only_a_slower_gpu_fills_exposes_the_loader(tmp_path):
    program = [("work", 300_000, "loading"), *[("kernel", 10)] * 2500]
    real_ms = simulate(program, steps=3, factors={"gpu": 0.1})[1]
    assert real_ms > 400
    assert predicted_ms(profiles(tmp_path, program, steps=3), {"gpu": 0.1}) == pytest.approx(
        real_ms, rel=0.01
    )


def test_the_savings_are_ranked_and_end_where_the_bound_changes(tmp_path):
    savings = {each.name: round(each.saves_ms) for each in explained(profiles(tmp_path, TRAINING)).savings}
    assert (
        savings == {"gpu": 20, "aten::mm": 20, "lib::attention": 10} and list(savings)[-1] == "lib::attention"
    )


def test_the_profilers_cost_is_taken_out_where_the_host_set_the_pace(tmp_path):
    program = [("work", 100), ("kernel", 50)] * 100
    profile = rank_profile(open_job(profiles(tmp_path, program)).read())
    profile.unprofiled_ms = simulate(program, factors={"host": 1.5})[1]
    found = explain([profile], {"gpu": 0.5}).explanation.what_if
    assert found.step_ms == pytest.approx(profile.unprofiled_ms)
    assert found.predicted_ms == pytest.approx(
        simulate(program, factors={"host": 1.5, "gpu": 0.5})[1], rel=0.02
    )


def test_a_timeline_that_is_off_says_so_and_predicts_nothing(tmp_path, capsys):
    def with_unexplained_waits(events):
        for each in (each for each in events if each["name"] == "gemm"):
            each["ts"], each["dur"] = each["ts"] + 500, each["dur"] - 500
        return events

    path = profiles(tmp_path, [("kernel", 10, "attention"), *TRAINING], with_unexplained_waits)
    assert main(["inspect", str(path), "--what-if", "gpu=2", "--json", str(tmp_path / "found")]) == 0
    found, shown = json.loads((tmp_path / "found").read_text()), capsys.readouterr().out
    assert found["timeline_error"] == pytest.approx(-0.125, abs=0.01)
    assert (found["what_if"]["predicted_ms"], found["savings"]) == (None, []) and "withheld" in shown


def test_the_command_takes_several(tmp_path, capsys):
    path, flags = profiles(tmp_path, TRAINING), ["--what-if", "*ATTENTION*=2", "--what-if", "aten::mm=1.5x"]
    assert main(["inspect", str(path), *flags, "--json", str(tmp_path / "found")]) == 0
    found = json.loads((tmp_path / "found").read_text())["what_if"]
    assert (round(found["step_ms"]), round(found["predicted_ms"])) == (40, 25)
    assert "in place of 40.04 ms (-37.5%)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("asked", "said"),
    [("gpu", "NAME=FACTOR"), ("gpu=0", "above 0"), ("gpu=nan", "above 0"), ("gup=2", "matches no op")],
)
def test_a_mistake_is_named(tmp_path, capsys, asked, said):
    try:
        status = main(["inspect", str(profiles(tmp_path, TRAINING)), "--what-if", asked])
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and said in capsys.readouterr().err


def test_a_part_that_took_no_time_is_named(tmp_path):
    found = etreplay.load(profiles(tmp_path, TRAINING)).what_if(network=2)
    assert found.predicted_ms == pytest.approx(found.step_ms) and "no time for `network`" in found.caveats[0]


def test_a_trace_without_a_profile_has_no_timeline(tmp_path):
    trace = etreplay.load(observe(torch.ones(3).sin, tmp_path))
    for ask in (trace.explain, lambda: trace.what_if(gpu=2)):
        with pytest.raises(etreplay.InputError, match="has no timeline"):
            ask()


def test_python_needs_no_torch_for_it(tmp_path):
    code = f"import sys, etreplay; etreplay.load({str(profiles(tmp_path, TRAINING))!r}).what_if(gpu=2)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
