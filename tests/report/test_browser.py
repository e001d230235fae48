"""The pages, in a real headless Chromium."""

import shutil
from dataclasses import replace

import pytest

from etreplay import compare
from etreplay.core.text import printable
from etreplay.report.gate.outputs import outcome_html
from etreplay.report.html import result_fragment, result_page
from etreplay.results.file import load_result
from tests.report.test_snapshots import HERE as SNAPSHOTS
from tests.report.test_snapshots import STEPS
from tests.results.build import HOSTILE, layered_result, op, result_of, training_result

sync_api = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def browser():
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("no Chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML offline, and fails the test on any console message, error, dialog or further request."""
    path, faults = tmp_path / "page.html", []
    page = browser.new_page(offline=True)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri(), timeout=120_000)
        return page

    yield open_page
    page.close()
    assert faults == []


def column(page, title):
    index = page.locator("#ops th").all_text_contents().index(title)
    return page.locator(f"#ops td:nth-child({index + 1})").all_text_contents()


def sort_by(page, title):
    page.get_by_role("button", name=title).click()


def picture(page, canvas):
    return page.locator(canvas).evaluate("canvas => canvas.toDataURL()")


def drawn_texts(page):
    """Those of the timeline, each with its place on the page."""
    page.locator("#timeline").scroll_into_view_if_needed()
    return page.evaluate("""() => {
        const canvas = document.getElementById("timeline"), box = canvas.getBoundingClientRect(), texts = [];
        canvas.getContext("2d").fillText = (text, x, y) => texts.push([text, box.left + x, box.top + y]);
        dispatchEvent(new Event("resize"));
        delete canvas.getContext("2d").fillText;
        dispatchEvent(new Event("resize"));
        return texts;
    }""")


def point_at_first_op(page):
    left, top = next(place for text, *place in drawn_texts(page) if text == "ops, host")
    page.mouse.move(left + 14, top)
    return left + 14, top


def test_the_timeline_names_phases_and_modules_and_zooms_to_name_ops(visit):
    page = visit(result_page(load_result(SNAPSHOTS / "cpu.json.gz")))
    texts = drawn_texts(page)
    assert {"original", "replay", "forward", "backward", "layers.0"} <= {text for text, *_ in texts}
    page.mouse.click(*next(place for text, *place in texts if text == "layers.0"))
    assert {"addmm", "linear1"} <= {text for text, *_ in drawn_texts(page)}
    page.get_by_role("button", name="Show all").click()
    assert [text for text, *_ in drawn_texts(page)] == [text for text, *_ in texts]


@pytest.mark.parametrize("step", STEPS)
def test_the_navigation_leads_to_each_part_that_has_something(visit, step):
    page = visit(result_page(load_result(SNAPSHOTS / f"{step}.json.gz")))
    titles = page.locator("nav a").all_text_contents()
    assert titles[:2] == ["Summary", "Time"] and ("Communication" in titles) == (step == "distributed")
    page.get_by_role("link", name="Memory").click()
    sync_api.expect(page.locator("#memory")).to_be_in_viewport()
    sync_api.expect(page.locator("nav [aria-current]")).to_have_text("Memory")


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
        page.fill("#search", words)
        assert column(page, "Node") == nodes


def test_the_charts_answer_the_pointer(visit):
    page = visit(result_page(training_result(ranks=2)))
    assert page.input_value("#rank") == "1"
    left, top = point_at_first_op(page)
    assert page.inner_text("#tooltip").startswith("aten::mm (rank 1, node 0)")
    whole = picture(page, "#timeline")
    page.mouse.down()
    page.mouse.move(left + 200, top)
    page.mouse.up()
    assert picture(page, "#timeline") != whole
    page.dblclick("#timeline", position={"x": 5, "y": 5})
    assert picture(page, "#timeline") == whole
    page.select_option("#rank", "0")
    assert "40 MiB, after aten::mm (rank 0, node 30)" in page.inner_text("#memory-note")
    assert page.is_visible("#scatter")


def frame(page, name):
    return page.locator(".frame > label").filter(has=page.locator("b").get_by_text(name, exact=True))


def width(page, name):
    """As a share of the graph's."""
    box = frame(page, name).bounding_box()
    return pytest.approx(
        box["width"] / page.locator(".flame > .frame").bounding_box()["width"] if box else 0, abs=0.01
    )


@pytest.mark.parametrize("view", [result_page, result_fragment], ids=["page", "notebook"])
def test_the_flame_graph_is_to_scale_and_zooms(visit, view):
    page = visit(view(layered_result()))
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


def test_two_flame_graphs_in_a_notebook_zoom_apart(visit):
    page = visit(result_fragment(layered_result()) * 2)
    frame(page, "mlp").first.click()
    assert [each.is_visible() for each in frame(page, "attention").all()] == [False, True]


def test_100_000_ops_can_be_sorted_searched_and_paged(visit):
    result = training_result(100_000)
    result.ops[77_777].name, result.ops[88_888].replay_us = "lib::needle", 1e6
    page = visit(result_page(result))
    assert page.locator("*").count() < 3000
    sort_by(page, "Difference µs")
    assert column(page, "Node")[0] == "88888"
    page.click("#next")
    assert page.inner_text("#count") == "51 to 100 of 100,000"
    page.fill("#search", "needle")
    assert column(page, "Node") == ["77777"]


def test_trace_text_stays_text(visit, hostile):
    page = visit(result_page(hostile))
    point_at_first_op(page)
    assert printable(HOSTILE) in page.inner_text("#tooltip")
    assert column(page, "Operator")[0] == printable(HOSTILE)
    assert printable(HOSTILE) in page.inner_text(".flame")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    page = visit(outcome_html(compare(hostile, hostile)))
    assert printable(HOSTILE) in page.inner_text("h1") and page.locator("img, script").count() == 0
    hostile.ops.append(op(1, HOSTILE, status="skipped"))
    more = replace(hostile, ops=[replace(row, flops=10**9) for row in hostile.ops])
    page = visit(outcome_html(compare(hostile, more, by="work")))
    assert printable(HOSTILE) in page.inner_text("table") and page.locator("img, script").count() == 0


@pytest.mark.parametrize("ops", [[], [op(1)]], ids=["no ops", "dry run"])
def test_a_result_without_times_shows_no_empty_chart(visit, ops):
    page = visit(result_page(result_of(ops, [])))
    assert page.locator("canvas:visible").count() == 0
    assert page.is_visible("#ops") == bool(ops)
