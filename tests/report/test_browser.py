"""The page's charts and table, on results whose right answers are known."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

import etreplay
from benchmarks.timeline.made_up import profiles
from etreplay.cli.main import main
from etreplay.core.text import printable
from etreplay.report.gate.outputs import outcome_html
from etreplay.report.replay.page import modes_page, result_page
from etreplay.results.explanation import Explanation, SpanRow, Spans
from etreplay.results.file import load_result
from etreplay.results.model import KernelRow
from tests.report.browsing import READY, chart, column, drawn, legend, picture, press, reading, sort_by, texts
from tests.report.test_snapshots import HERE as SNAPSHOTS
from tests.report.test_snapshots import STEPS
from tests.results.build import HOSTILE, layered_result, op, result_of, training_result


def test_the_timeline_names_phases_and_modules_and_zooms_to_name_ops(visit):
    page = visit(result_page(load_result(SNAPSHOTS / "cpu.json.gz")))
    whole = drawn(timeline := chart(page, "Timeline"))
    assert {"original", "replay", "forward", "backward", "layers.0"} <= {text for text, *_ in whole}
    page.mouse.dblclick(*next(place for text, *place in whole if text == "layers.0"))
    assert {"addmm", "linear1"} <= set(texts(timeline))
    page.get_by_role("button", name="Show all").click()
    assert texts(timeline) == [text for text, *_ in whole]


@pytest.mark.parametrize("step", STEPS)
def test_the_navigation_leads_to_each_part_that_has_something(visit, step):
    page = visit(result_page(load_result(SNAPSHOTS / f"{step}.json.gz")))
    titles = page.locator("nav a").all_text_contents()
    assert titles[0] == "Summary" and ("Ranks" in titles) == (step == "distributed")
    page.get_by_role("link", name="Memory").click()
    expect(chart(page, "Tensor memory")).to_be_in_viewport()
    expect(page.locator("nav [aria-current]")).to_have_text("Memory")


def test_the_table_sorts_and_searches(visit):
    ops = [
        op(1, "aten::mm", 9, 1),
        op(2, "aten::add", None, 3),
        op(3, "aten::addmm", 100, 500),
        op(40, "b", 20),
    ]
    page = visit(result_page(result_of(ops)))
    sort_by(page, "Replay µs")
    assert column(page, "Replay µs") == ["100.0", "20.0", "9.0", "-"]
    sort_by(page, "Replay µs")
    assert column(page, "Replay µs") == ["9.0", "20.0", "100.0", "-"]
    sort_by(page, "Operator")
    assert column(page, "Node") == ["2", "3", "1", "40"]
    for words, nodes in [("ADD", ["2", "3"]), ("add mm", ["3"]), ("40", ["40"]), ("(", [])]:
        page.get_by_label("Search All ops").fill(words)
        assert column(page, "Node") == nodes


def test_controls_and_views_agree_after_coming_back(visit, tmp_path):
    page = visit(result_page(training_result(ranks=2)))
    page.get_by_label("Search All ops").fill("relu")
    sort_by(page, "Replay µs")
    page.get_by_label("Ranks to show").select_option("rank 1")
    press(chart(page, "Timeline"), "+")
    before = column(page, "Node"), texts(chart(page, "Timeline"))
    (other := tmp_path / "other.html").write_text("elsewhere")
    page.goto(other.as_uri())
    page.go_back()
    page.wait_for_selector(READY)
    assert (column(page, "Node"), texts(chart(page, "Timeline"))) == before
    assert page.get_by_label("Search All ops").input_value() == "relu"
    assert page.get_by_label("Ranks to show").input_value() == "rank 1"
    assert page.inner_text("th[aria-sort=descending]") == "Replay µs"


def test_the_timeline_answers_the_pointer(visit):
    page = visit(result_page(training_result()))
    timeline = chart(page, "Timeline")
    left, top = next(place for text, *place in drawn(timeline) if text == "host")
    page.mouse.move(left + 14, top)
    assert page.inner_text("#tooltip").startswith("aten::mm\nRow: original, host")
    whole = picture(timeline)
    page.mouse.down()
    page.mouse.move(left + 200, top)
    page.mouse.up()
    assert picture(timeline) != whole and not reading(timeline)
    page.mouse.click(left + 14, top)
    assert reading(timeline)["Shapes"] == "float32[8, 64], float32[64, 64]"


def test_points_lie_at_their_figures(visit):
    ops = [op(1, "aten::mm", 10.0, 20.0, flops=10**7, bytes=10**5), op(2, "aten::relu", 5.0, bytes=1 << 20)]
    for row, mib in zip(ops, (3, 2), strict=True):
        row.live_bytes = mib << 20
    page = visit(result_page(result_of(ops)))
    found = press(roofline := chart(page, "Roofline"), "ArrowRight")
    assert (found["In"], found["Arithmetic intensity"], found["Achieved"]) == (
        "original",
        "100 FLOP/B",
        "500 GFLOP/s",
    )
    assert press(roofline, "ArrowUp")["Achieved"] == "1 TFLOP/s" and legend(roofline) == [
        "original",
        "replay",
    ]
    assert press(chart(page, "Bandwidth"), "Home")["Achieved"] == "210 GB/s"
    assert press(chart(page, "Tensor memory"), "ArrowRight")["Alive after it"] == "3 MiB"


def test_held_work_has_its_place_in_the_replays_lane(visit):
    ops = [op(1, "aten::mm", 10.0, 10.0), op(2, "lib::fused", None, 30.0, status="skipped", held_us=30.0)]
    timeline = chart(visit(result_page(result_of(ops))), "Timeline")
    found = press(timeline, *["ArrowDown"] * 4, "End")
    assert (found["What"], found["Row"], found["Time"]) == (
        "lib::fused",
        "replay, host",
        "30 µs from 10 µs, held",
    )


def test_the_late_rank_stands_out_among_hundreds(visit, tmp_path):
    def program(step, rank):
        return [
            ("work", 1 + 3000 * (rank == 171), "loading"),
            ("kernel", 2000),
            ("all_reduce", 500),
            ("sync",),
        ]

    job, html = tmp_path / "job", tmp_path / "job.html"
    job.mkdir()
    assert (
        main(
            [
                "inspect",
                str(profiles(job, program, ranks=256, steps=3)),
                "--html",
                str(html),
            ]
        )
        == 0
    )
    page = visit(html.read_text())
    assert "rank 171" in page.inner_text("header") and "slowest" not in page.inner_text("main")
    ranks = chart(page, "Each rank's step")
    assert "rank 171 (late)" in texts(ranks)
    assert ranks.bounding_box()["height"] < 550 and "waiting for other ranks" in legend(ranks)
    found = press(ranks, "ArrowRight", "End", "ArrowLeft")
    assert (found["Row"], found["What"], found["Time"]) == ("rank 171 (late)", "loading", "3.00 ms")
    timeline = chart(page, "Timeline")
    assert sum(text.startswith("original, rank") for text in texts(timeline)) == 8
    page.get_by_label("Ranks to show").select_option("rank 171 (late)")
    assert press(timeline, "ArrowDown", "ArrowDown", "Home")["Time"].endswith("on the critical path")


def test_modes_share_one_page_with_their_intervals(visit):
    results = [
        result_of(
            [op(1, "aten::mm", ms * 1e3)],
            [[ms * (1 + at / 200) for at in range(-8, 9)]],
            settings={"mode": mode},
        )
        for mode, ms in (("eager", 10.0), ("pt2", 6.0))
    ]
    page = visit(modes_page(results))
    assert "fastest in pt2" in page.inner_text("h1")
    found = press(chart(page, "Each mode's step"), "ArrowDown", "ArrowDown")
    low, high = (float(each.split()[0]) for each in found["Interval"].split(" to "))
    assert found["Row"] == "pt2" and 5.7 < low < 6 < high < 6.3
    assert {"eager", "pt2"} <= set(texts(chart(page, "Timeline")))


def frame(page, name):
    return page.locator(".frame > label").filter(has=page.locator("b").get_by_text(name, exact=True))


def width(page, name):
    """As a share of the graph's."""
    box = frame(page, name).bounding_box()
    return pytest.approx(
        box["width"] / page.locator(".flame > .frame").bounding_box()["width"] if box else 0, abs=0.01
    )


def test_the_flame_graph_is_to_scale_and_zooms(visit):
    page = visit(result_page(layered_result()))
    assert page.locator(".flame .legend span").all_text_contents()[-2:] == ["MLP", "Attention"]
    assert [width(page, name) for name in ("[0-2]", "mlp", "(optimizer)")] == [12 / 16, 9 / 16, 4 / 16]
    assert "blocks.[0-2].mlp, 3 x MLP, model.py:20" in frame(page, "mlp").get_attribute("title")
    frame(page, "[0-2]").click()
    assert [width(page, name) for name in ("[0-2]", "mlp", "(optimizer)")] == [1, 3 / 4, 0]
    page.get_by_label("Memory at the peak", exact=True).check()
    assert [width(page, name) for name in ("attention", "mlp")] == [3 / 4, 1 / 4]
    assert frame(page, "mlp").inner_text() == "mlp 30.0 MiB 3 x MLP"
    frame(page, "all ops").click()
    page.get_by_label("Original's op time", exact=True).check()
    assert width(page, "(optimizer)") == 1 / 25


def test_a_notebook_has_the_same_page_in_a_frame(visit):
    page = visit(etreplay.Result(**vars(layered_result()))._repr_html_())
    page.get_by_text("The whole page").click()
    inner = page.frame_locator("iframe")
    inner.get_by_role("link", name="Timeline").click()
    assert press(chart(inner, "Timeline"), "+", "ArrowRight", "End")["What"] == "optimizer"
    inner.get_by_label("Search All ops").fill("add_")
    assert column(inner, "Operator") == ["aten::add_"]


def test_100_000_ops_can_be_sorted_searched_and_paged(visit):
    result = training_result(100_000)
    result.ops[77_777].name, result.ops[88_888].replay_us = "lib::needle", 1e6
    page = visit(result_page(result))
    assert page.locator("*").count() < 3000
    sort_by(page, "Difference µs")
    assert column(page, "Node")[0] == "88888"
    page.get_by_role("button", name="Next").click()
    assert page.get_by_role("status").inner_text() == "31 to 60 of 100,000"
    page.get_by_label("Search All ops").fill("needle")
    assert column(page, "Node") == ["77777"]


def test_trace_text_stays_text(visit, hostile):
    hostile.timeline = Explanation(
        spans=Spans.of([SpanRow(0, 0.0, 9.0, *[HOSTILE] * 9), SpanRow(1, 0.0, 9.0, "a", "op")])
    )
    hostile.kernels = [KernelRow(0, HOSTILE, HOSTILE, 1, 5.0, flops, 1e9) for flops in (1e9, None)]
    hostile.ops.append(op(1, HOSTILE, status="skipped"))
    more = replace(hostile, ops=[replace(row, flops=10**9) for row in hostile.ops])
    outcomes = etreplay.compare(hostile, hostile), etreplay.compare(hostile, more, by="work")
    for content in (*map(outcome_html, outcomes), modes_page([hostile]), result_page(hostile)):
        page = visit(content)
        for section in page.locator("section.chart:has(canvas)").all():
            assert press(section, "ArrowDown", "ArrowDown", "Home")
        assert printable(HOSTILE) in page.inner_text("h1")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert reading(chart(page, "Timeline"))["What"] == column(page, "Operator")[0] == printable(HOSTILE)
    assert printable(HOSTILE) in page.inner_text(".flame")
    page = visit(etreplay.Result(**vars(hostile))._repr_html_())
    page.get_by_text("The whole page").click()
    expect(page.frame_locator("iframe").locator(READY)).to_be_visible()
    assert page.locator("img, script").count() == page.frame_locator("iframe").locator("img").count() == 0


@pytest.mark.parametrize("ops", [[], [op(1)]], ids=["no ops", "dry run"])
def test_a_result_without_times_shows_no_empty_chart(visit, ops):
    page = visit(result_page(result_of(ops, [])))
    assert page.locator("canvas").count() == 0
    assert page.is_visible(".grid") == bool(ops)
