"""Transfer, waiting and the late rank, and the files that show them to other tools."""

import json

import pytest

import etreplay
from benchmarks.timeline.jobs import record
from benchmarks.timeline.made_up import profiles
from etreplay.cli.main import main
from etreplay.report.replay.summary import brief_document
from tests.export.exporting import export
from tests.export.test_chakra import COLLECTIVE, nodes_of
from tests.timeline.asking import explained


def job(late, part="host", late_us=20_000, steps=range(9)):
    def program(step, rank):
        delay_us = late_us * (rank == late and step in steps)
        return [("work", 100 + delay_us, part), ("kernel", 10_000), ("all_reduce", 5000), ("sync",)]

    return program


@pytest.mark.parametrize(
    ("late", "part", "what"), [(0, "loading", "loading"), (2, "host", "host work before aten::mm")]
)
def test_waiting_is_told_from_transfer_whatever_the_clocks_say(tmp_path, late, part, what):
    found = explained(profiles(tmp_path, job(late, part), ranks=4))
    times = [(round(each.transfer_ms), round(each.waiting_ms)) for each in found.activities]
    assert times == [(5, 0 if rank == late else 20) for rank in range(4)]
    assert {each.bound for each in found.activities} == {"host"}
    assert (found.late_rank, round(found.late_by_ms)) == (late, 20)
    assert [(each.what, round(each.extra_ms)) for each in found.late_work] == [(what, 20)]


@pytest.mark.parametrize(
    ("program", "late"),
    [
        (job(None), None),
        (job(1, late_us=600), None),
        (job(1, late_us=1500), 1),
        (job(1, steps=[2, 3, 4]), None),
    ],
)
def test_a_small_or_passing_delay_names_no_rank(tmp_path, program, late):
    assert explained(profiles(tmp_path, program, ranks=2)).late_rank == late


def test_a_slower_gpu_is_late_all_through_the_step(tmp_path):
    def program(_, rank):
        return [
            *(("kernel", 1000 + 200 * rank, f"k{at}") for at in range(10)),
            ("all_reduce", 500),
            ("sync",),
        ]

    found = explained(profiles(tmp_path, program, ranks=2))
    assert (found.late_rank, found.late_work[0].what) == (1, "kernels all through the step")
    assert found.activities[0].bound == "compute"


def test_one_ranks_file_does_not_guess(tmp_path, capsys):
    path = profiles(tmp_path, job(1), ranks=2) / "rank0.json"
    (tmp_path / "rank1.json").unlink()
    found = explained(path, network=2)
    [own] = found.activities
    assert (own.transfer_ms, own.waiting_ms, found.late_rank) == (None, None, None)
    assert round(own.communication_ms) == 25 and "includes waiting" in found.what_if.caveats[0]
    assert main(["inspect", str(path)]) == 0
    assert "transfer cannot be told from waiting" in capsys.readouterr().out


def test_perfetto_gets_all_ranks_on_one_clock(tmp_path):
    (folder := tmp_path / "job").mkdir()
    path = export(profiles(folder, job(1), ranks=2), "perfetto", folder / "timeline.json")
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [(tracks[e["pid"], e["tid"]], e) for e in events if e["ph"] == "X"]
    ends = [
        [
            round(e["ts"] + e["dur"])
            for track, e in slices
            if (e["pid"], e["cat"], track) == (rank, "transfer", "stream 20")
        ]
        for rank in range(2)
    ]
    assert ends[0] == ends[1] and len(ends[0]) == 5
    marked = {(e["pid"], e["args"]["critical"]) for track, e in slices if track == "stream 7"}
    assert marked == {(0, False), (1, True)}
    path_us = sum(e["dur"] for track, e in slices if track == "critical path")
    assert path_us == pytest.approx(5 * 35_100, rel=0.01)
    assert explained(folder).late_rank == 1  # The export is not taken for a profile of the job.


@pytest.fixture(scope="module")
def late_on_gloo(tmp_path_factory):
    return record("ddp --device cpu --late 1 forward 100", 2, tmp_path_factory.mktemp("late"))


def test_a_real_job_names_the_module_and_the_line(late_on_gloo, tmp_path):
    assert main(["share", str(late_on_gloo), "-o", str(tmp_path / "copy")]) == 0
    found, shared = (etreplay.load(each).explain() for each in (late_on_gloo, tmp_path / "copy"))
    work = found.late_work[0]
    assert (found.late_rank, work.phase) == (1, "forward") and work.extra_ms == pytest.approx(100, rel=0.2)
    assert work.module.endswith("2.down") and work.source.startswith("train.py:")
    assert (
        found.to_pandas().waiting_ms[0] > 50
        and "rank 1, with" in found._repr_html_()
        and "Late rank" in str(found)
    )
    assert shared.late_rank == 1
    assert shared.activities[0].waiting_ms == pytest.approx(found.activities[0].waiting_ms, abs=0.01)


def test_a_what_if_can_name_a_module(late_on_gloo):
    trace = etreplay.load(late_on_gloo)
    some, more = (trace.what_if({glob: 0.01}) for glob in ("*.2.up", "Linear"))
    assert some.step_ms < some.predicted_ms < more.predicted_ms


def test_a_replay_gives_the_host_work_to_the_rank_that_did_it(late_on_gloo, tmp_path):
    result = etreplay.replay(late_on_gloo, iters=1, warmup=0, threads=1, profile=tmp_path / "replay.json")
    assert (result.timeline.late_rank, result.whole_step.rank) == (1, 1)
    assert brief_document(result).sections[0].title.endswith("on rank 1")
    assert "Late rank" in dict(brief_document(result).facts)
    [events] = [json.loads(path.read_text())["traceEvents"] for path in tmp_path.glob("replay*1*.json")]
    assert max(each["dur"] for each in events if each["name"] == "host work") > 80_000
    assert any(each["name"].startswith("Optimizer.step#") for each in events)


def test_chakra_durations_are_work_and_not_waiting(late_on_gloo, tmp_path):
    export(late_on_gloo, "chakra", tmp_path / "job.et")
    early, late = (nodes_of(tmp_path / f"job.{rank}.et") for rank in range(2))
    assert max(node.duration for node in early if node.type == COLLECTIVE) < 50_000
    longest = [max(node.duration for node in own if node.name == "host work") for own in (early, late)]
    assert longest[0] < 50_000 and longest[1] > 95_000


def test_a_dry_run_of_a_public_job_shows_who_waited(corpus):
    activities = etreplay.replay(corpus / "dlrm-8-ranks", dry_run=True, ops="comms").timeline.activities
    assert [each.rank for each in activities] == list(range(8))
    assert all(
        each.transfer_ms + each.waiting_ms == pytest.approx(each.communication_ms) for each in activities
    )
    assert max(each.waiting_ms for each in activities) > 0
