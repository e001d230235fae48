import io
import re

import pytest
from rich.console import Console

from etreplay.core.text import printable
from etreplay.report.inspection import inspection_document
from etreplay.report.replay.modes import modes_document
from etreplay.report.replay.summary import brief_document, full_document, next_command
from etreplay.report.terminal import print_document, print_warnings
from etreplay.report.units import duration, percent, size
from etreplay.results.inspection import Inspection, Obstacle, RankInspection
from etreplay.results.model import Original, StepTime, WholeStep
from tests.results.build import HOSTILE, op, result_of, training_result


def print_result(result, console):
    print_document(brief_document(result), console)


def print_full(result, console):
    print_document(full_document(result), console)


def print_modes(results, console):
    print_document(modes_document(results), console)


def print_inspection(inspection, console):
    print_document(inspection_document(inspection), console)


def shown(printer, value, **options):
    console = Console(file=io.StringIO(), **{"width": 200} | options)
    printer(value, console)
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("original", "answer"),
    [
        (Original(), "toy replays in 10.00 ms"),
        (Original(8, "unprofiled"), "toy replays in 10.00 ms, 1.25 ± 0.03 times the original's 8.000 ms"),
        (Original(40, "kineto+observer"), "0.250 ± 0.006 times the original's 40.00 ms under the observer"),
        (
            Original(1, "kineto", device="A100"),
            "10.0 ± 0.2 times the original's 1.000 ms on other hardware",
        ),
    ],
)
def test_the_first_line_is_the_answer(original, answer):
    assert shown(print_result, result_of(original=original)).splitlines()[0].endswith(answer)


def test_a_job_shows_its_slowest_rank_and_collectives_within_80_columns():
    text = shown(print_full, training_result(ranks=2), width=80, force_terminal=True, color_system=None)
    assert max(map(len, text.splitlines())) <= 80
    assert "rank 1" in text and re.search(r"exposed communication +0.60 ms", text)
    assert re.search(r"all_reduce +2 +1.00 MiB +6 +800 µs", text)


def test_a_dry_run_shows_no_time_and_groups_its_skipped_ops():
    ops = [op(1), op(2, "lib::scan", status="skipped"), op(3, "lib::scan", status="skipped")]
    text = shown(print_result, result_of(ops, [], settings={"dry_run": True}))
    assert text.startswith("toy: 1 of 3 ops can be replayed (dry run")
    assert "lib::scan (2 ops, first at node 2): not registered" in text
    assert " ms" not in text


def test_modes_are_measured_against_eager():
    compiled = result_of(settings={"mode": "pt2"}, step=StepTime(5, [[5, 5, 5]], setup_s=12.0))
    text = shown(print_modes, [compiled, result_of()])
    assert re.search(r"pt2 +5.000 ms .* 2.00 ± 0.06 .* 100 MiB +12.0 s", text)
    assert re.search(r"eager +10.00 ms ± 2.5% +1 ", text)


def test_an_inspection_lists_every_obstacle():
    obstacles = [Obstacle(f"lib::op{n}", 2, n, "not registered") for n in range(40)]
    ranks = [RankInspection(rank, 500, 100, obstacles=obstacles, steps=[3, 4], step=4) for rank in range(2)]
    text = shown(print_inspection, Inspection("job", "1.1.1", 2, ranks))
    assert text.startswith("job: 160 of 200 ops would be skipped") and "step 4 is chosen" in text
    assert all(f"lib::op{n} (4 ops, first at rank 0 node {n})" in text for n in range(40))


def test_a_trace_cannot_control_the_terminal(hostile):
    rank = RankInspection(
        0, devices=[HOSTILE], op_mix={HOSTILE: 1}, obstacles=[Obstacle(HOSTILE, 1, 1, HOSTILE)]
    )
    inspection = Inspection(HOSTILE, HOSTILE, 1, [rank], [HOSTILE])
    views = {
        print_result: hostile,
        print_full: hostile,
        print_modes: [hostile],
        print_warnings: hostile.warnings,
    }
    for printer, value in (views | {print_inspection: inspection}).items():
        text = shown(printer, value, force_terminal=True, color_system="standard")
        assert re.sub(r"\x1b\[[\d;]*m|\n", "", text).isprintable()
        assert "[bold red]" in text


def test_an_ascii_stream_gets_ascii():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    print_result(result_of([op(1, "größe", 5)], [[0.005]]), Console(file=stream))
    assert b"5.0 us" in stream.buffer.getvalue()


def test_printable_keeps_ordinary_text():
    assert printable("größe [1] 模型") == "größe [1] 模型"
    assert printable("a\n\u202e\udc80") == "a\\n\\u202e\\udc80"


def test_units():
    assert [percent(share) for share in (1, 0.99999, 1e-6, 0, None)] == ["100%", "99.9%", "<0.1%", "0%", "-"]
    assert [size(count) for count in (0, 1023, 1024, 3 << 30)] == ["-", "1,023 B", "1.00 KiB", "3.00 GiB"]
    assert [duration(time_us) for time_us in (0.5, 999, 1500, 2e6)] == [
        "0.500 µs",
        "999 µs",
        "1.50 ms",
        "2.00 s",
    ]


def with_whole_step(step_ms, whole_ms, mode="eager", **parts):
    whole = WholeStep(whole_ms, [[whole_ms]], **parts)
    fields = {"whole_step": whole, "settings": {"mode": mode}, "original": Original(20, "unprofiled")}
    return result_of(samples=[[step_ms]], **fields)


def test_the_whole_step_is_the_answer_and_its_parts_add_up():
    document = brief_document(with_whole_step(10, 19.5, host_ms=6, page_fault_ms=3))
    assert document.headline == "toy replays in 19.50 ms, 0.975 times the original's 20.00 ms"
    assert document.tone == "good"
    assert [row[:2] for row in document.sections[0].rows] == [
        ["ops, not timed one by one", "10.50 ms"],
        ["host, between the ops", "9.00 ms"],
        ["Step", "19.50 ms"],
    ]


def test_one_screen_names_what_did_not_run_and_where_to_look():
    ops = [op(node, f"lib::op{node}", status="skipped") for node in range(30)]
    text = shown(print_result, result := result_of([*ops, op(99, "mm", 5)]))
    assert "lib::op0 (1 op, at node 0): not registered" in text and "and 27 more" in text
    assert (
        next_command(result, "my-model").startswith("etreplay inspect my-model")
        and len(text.splitlines()) <= 21
    )


def test_modes_are_ranked_by_the_whole_step_or_say_that_they_cannot_be():
    results = [with_whole_step(10, 20), with_whole_step(11, 12.5, "pt2")]
    for result in results:
        for step in (result.step, result.whole_step):
            step.samples_ms = [[step.median_ms] * 8]
    headline = "toy is fastest in pt2, at 12.50 ms: 1.60 ± 0.03 times the speed of eager"
    assert modes_document(results).headline == headline
    for result in results:
        result.whole_step, result.original.no_host_time = None, "there is no profile"
    text = shown(print_modes, results)
    assert "fastest in eager" in text and "operators alone" in text and "there is no profile" in text


def test_a_mode_is_fastest_only_if_the_intervals_allow_it():
    drift = [10.0, 10.0, 11.0, 12.0, 14.0, 16.0, 16.0, 16.0]
    results = [
        result_of(samples=[[each * share for each in drift]], settings={"mode": mode})
        for mode, share in (("eager", 1.0), ("pt2", 0.9))
    ]
    assert modes_document(results).headline.startswith("toy is fastest in pt2, at 11.70 ms: 1.11 ± 0.02")
    apart = modes_document(results, in_turns=False)
    assert apart.headline == "toy takes 11.70 ms at best, and the timings cannot tell pt2 and eager apart"
    assert "one after another" in apart.sections[0].note
