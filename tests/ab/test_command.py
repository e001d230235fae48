"""`etreplay ab` with real workers. Only differences of many times are asserted, so load cannot fail them."""

import json
import subprocess
import sys
from itertools import groupby
from random import Random

import psutil
import pytest
import torch

from etreplay.cli.main import main
from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.jobs import usage
from etreplay.jobs.ab import rounds
from etreplay.jobs.usage import Watchdog
from tests.observe import observe

# Loaded into each worker. It notes every step, and misbehaves as the side's environment asks.
PLUGIN = """
import os, pathlib, signal, threading
from etreplay.core.errors import InputError
from etreplay.measure import loop

side, fault, times_ms = os.environ["SIDE"], os.environ.get("FAULT"), loop.times_ms

def note(event):
    with pathlib.Path(__file__).with_name("events").open("a") as events:
        print(event, side, os.getpid(), file=events)

def noted_step(*arguments):
    note("step")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return times_ms(*arguments)

def spin():
    while True:
        sum(range(1000))

note("start")
loop.times_ms = noted_step
if fault == "spin":
    threading.Thread(target=spin, daemon=True).start()
if fault == "full":
    from etreplay.memory import peak
    peak.free_memory = lambda device: 0
if fault == "refuse":
    raise InputError("no luck")
if fault == "loop":
    spin()
if fault == "hang":
    threading.Event().wait()
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    small, large = torch.randn(8, 8), torch.randn(500, 500)
    light = observe(lambda: small.relu(), tmp_path_factory.mktemp("light"), "light")
    heavy = observe(lambda: (small.relu(), large @ large), tmp_path_factory.mktemp("heavy"), "heavy")
    return str(light), str(heavy)


class Watch:
    def __init__(self, folder):
        self.folder, self.plugin = folder, folder / "plugin.py"
        self.plugin.write_text(PLUGIN)
        self.flags = ["--import", str(self.plugin), "--base-env", "SIDE=base", "--new-env", "SIDE=new"]

    def setups(self, trace, **faults):
        options = Options(threads=1, imports=(str(self.plugin),))
        return [
            rounds.Setup(trace, options, env={"SIDE": side, "FAULT": faults.get(side, "")})
            for side in ("base", "new")
        ]

    def events(self):
        return [line.split() for line in (self.folder / "events").read_text().splitlines()]

    def left_running(self):
        return [pid for _, _, pid in self.events() if psutil.pid_exists(int(pid))]


@pytest.fixture
def watch(tmp_path):
    return Watch(tmp_path)


def test_a_slower_trace_fails_the_gate_and_names_its_op(traces, watch, tmp_path):
    outputs = {name: tmp_path / f"out.{name}" for name in ("json", "markdown", "junit", "html")}
    arguments = [*traces, *watch.flags, "--iters", "3", "--repeats", "8", "--budget", "1000"]
    arguments += ["--base-env", "OMP_NUM_THREADS=3", "--new-env", "OMP_NUM_THREADS=1"]
    arguments += [part for name, path in outputs.items() for part in (f"--{name}", str(path))]
    script = "import sys; sys.modules['torch'] = None; from etreplay.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", script, "ab", *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.startswith("REGRESSION"), done.stderr
    outcome = json.loads(outputs["json"].read_text())
    assert outcome["time_verdict"] == "regression"
    assert (outcome["ops"][0]["name"], outcome["ops"][0]["status"]) in {
        ("aten::mm", "added"),
        ("aten::matmul", "added"),
    }
    differences = {row["name"]: (row["base"], row["new"]) for row in outcome["differences"]}
    assert differences["env.SIDE"] == ("base", "new") and differences["environment.threads"] == (3, 1)
    assert all("heavy" in path.read_text() for path in outputs.values())

    # Each round starts two fresh processes, and only then do they take turns.
    phases = [list(events) for _, events in groupby(watch.events(), key=lambda event: event[0])]
    assert len(phases) == 2 * int(outcome["method"].split()[0]) >= 6
    for starts, steps in zip(phases[::2], phases[1::2], strict=True):
        assert sorted(side for _, side, _ in starts) == ["base", "new"]
        assert {pid for _, _, pid in steps} == {pid for _, _, pid in starts}
        assert len(list(groupby(steps))) >= 9
    assert not watch.left_running()


def test_without_room_for_two_they_run_one_at_a_time_until_the_budget_ends(
    traces, watch, monkeypatch, capsys
):
    monkeypatch.setattr(usage, "free_memory", lambda: 1 << 20)
    saved = watch.folder / "out.json"
    flags = ["--threads", "1", "--iters", "2", "--budget", "0.1", "--threshold", "0", "--json", str(saved)]
    status = main(["ab", traces[0], *watch.flags, *flags])
    outcome = json.loads(saved.read_text())
    assert status == (not outcome["passed"]) and not outcome["failures"]
    assert outcome["method"].startswith("3 rounds") and len(outcome["new"]["process_ms"]) == 3
    assert "two do not fit in memory" in " ".join(capsys.readouterr().err.split())
    visits = [pid for pid, _ in groupby(pid for _, _, pid in watch.events())]
    assert len(visits) == len(set(visits)) == 7  # The first one showed that there is no room.


def test_a_crash_is_exit_3_and_names_its_side(traces, watch, capsys):
    saved = watch.folder / "out.json"
    assert main(["ab", traces[0], *watch.flags, "--new-env", "FAULT=crash", "--json", str(saved)]) == 3
    printed = capsys.readouterr()
    assert "on the new side" in printed.err and "SIGKILL" in printed.err and "while timing" in printed.err
    assert not printed.out and not json.loads(saved.read_text())["passed"] and not watch.left_running()


def test_an_interpreter_that_dies_at_once_is_exit_3(traces, capsys):
    assert main(["ab", traces[0], "--base-python", "false"]) == 3
    assert "on the base side" in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "reason"), [("spin", "kept the CPU busy"), ("full", "do not fit")])
def test_workers_that_cannot_share_the_machine_are_noticed(traces, watch, monkeypatch, fault, reason):
    monkeypatch.setattr(usage, "_HELPER_START_SECONDS", 0.1)
    monkeypatch.setattr(rounds, "_BUSY_SECONDS", 0.0)
    setups = watch.setups(traces[1], new=fault)
    with pytest.raises(rounds.CannotShareError, match=reason):
        rounds.side_by_side(setups, 8, Random(0), lambda pair: False, True, Watchdog(1000))
    assert not watch.left_running()


def test_one_side_failing_does_not_wait_for_the_other(traces, watch):
    setups = watch.setups(traces[0], base="hang", new="refuse")
    with pytest.raises(InputError, match=r"on the new side.*no luck"):
        rounds.side_by_side(setups, 1, Random(0), lambda pair: False, True, Watchdog(1000))
    assert not watch.left_running()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["absent.json"], "absent.json does not exist"),
        (["--new-python", "absent/python"], "--new-python"),
        (["--new-env", "NO_VALUE"], "NAME=VALUE"),
        (["--base-mode", "fast"], "--base-mode"),
        (["--new-device", "tpu"], "'tpu'"),
        (["--budget", "nan"], "--budget"),
        (["--repeats", "2"], "--repeats"),
        (["--iters", "0"], "--iters"),
        (["--threshold", "much"], "threshold"),
    ],
)
def test_bad_usage_is_exit_2_before_any_worker_starts(traces, capsys, monkeypatch, flags, named):
    monkeypatch.setattr(rounds, "ReplayWorker", None)
    try:
        status = main(["ab", traces[0], *flags])
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2 and named in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "state"), [("hang", "did nothing"), ("loop", "did not answer")])
def test_the_budget_ends_a_hung_worker(fault, state, traces, watch, capsys, monkeypatch):
    monkeypatch.setattr(usage, "_IDLE_SECONDS", 2)
    monkeypatch.setattr(usage, "_FIRST_CALL_SECONDS", 60 if fault == "hang" else 10)
    flags = ["--budget", "0.1", "--base-env", f"FAULT={fault}", "--markdown", str(watch.folder / "gate.md")]
    assert main(["ab", traces[0], *watch.flags, *flags]) == 3
    assert f"on the base side, the worker {state} while setting up" in capsys.readouterr().err
    assert state in (watch.folder / "gate.md").read_text()
    assert not watch.left_running()
