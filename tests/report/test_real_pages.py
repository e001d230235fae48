"""The pages of real GPU profiles, a real job, modes and a comparison, as the commands write them."""

import json
import re
from functools import cache
from pathlib import Path

import pytest

from etreplay.cli.main import main
from tests.report.browsing import chart, column, legend, press, reading, texts

ROOT = Path(__file__).parents[2]
PAGES = ("profile", "job", "inspected", "modes", "comparison")


@pytest.fixture(scope="module")
def written(production, tmp_path_factory):
    """By name, the path of a page."""
    folder, dry = tmp_path_factory.mktemp("pages"), ("--dry-run", "--device=cuda")
    commands = {
        "profile": [production / "sglang-prefill.json.gz", *dry, "--json", folder / "profile.json"],
        "job": [ROOT / "traces/ddp", "--iters=2", "--json", folder / "job.json"],
        "inspected": ["inspect", production / "mi300-qwen1.5-0.5b.json.gz"],
        "modes": [ROOT / "tests/recordings/format1", "--mode=eager,pt2", "--iters=8"],
        "comparison": ["compare", *(production / f"loader-workers-{count}" for count in (0, 4))],
    }

    @cache
    def write(name):
        assert main([*map(str, commands[name]), "--html", str(folder / f"{name}.html")]) == 0
        return folder / f"{name}.html"

    return write


@pytest.mark.parametrize("name", PAGES)
def test_it_fits_and_can_be_read_in_any_window_and_scheme(visit, written, name):
    page, pictures = visit(written(name).read_text()), set()
    for width, scheme in ((1280, "light"), (1280, "dark"), (400, "dark"), (400, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.querySelectorAll('canvas')].every(c => c.width === c.clientWidth)")
        pictures.add(page.locator("canvas").first.evaluate("canvas => canvas.toDataURL()"))
        if width == 1280:
            numbers = page.locator("th.number").evaluate_all(
                "all => all.map(th => th.getBoundingClientRect().right)"
            )
            assert max(numbers) < width
    assert len(pictures) == 4


@pytest.mark.parametrize("name", PAGES)
def test_the_keyboard_reaches_and_reads_every_chart(visit, written, name):
    page = visit(written(name).read_text())
    stops = page.evaluate("""() => [...document.querySelectorAll("canvas")].map(canvas => canvas.tabIndex)""")
    assert stops and set(stops) == {0}
    while page.evaluate("document.activeElement.tagName") != "CANVAS":
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    assert reading(page.locator("section.chart").first)
    for section in page.locator("section.chart:has(canvas)").all():
        assert press(section, "ArrowRight", "ArrowDown", "End")["What"]


def test_the_first_screen_answers(visit, written):
    page = visit(written("job").read_text())
    assert page.locator("article").first.bounding_box()["height"] < 760
    for words in (
        "Where the step went",
        "Bound by",
        "Coverage",
        "Where the time goes",
        "What would gain most",
    ):
        assert words in page.inner_text("article")
    assert {"compute", "host work"} <= set(legend(chart(page, "Where the step went")))


def test_a_gpu_profiles_span_has_its_op_shapes_module_line_and_whole_kernel(visit, written):
    page = visit(written("profile").read_text())
    timeline = chart(page, "Timeline")
    assert {"thread 251", "stream 3"} <= set(texts(timeline))
    page.get_by_label("Find in the timeline").fill("FmhaBatchPrefill")
    kernel = press(timeline, *["ArrowDown"] * 8, "ArrowRight")
    assert kernel["What"].startswith("void ck_tile::kentry<2, ck_tile::Fmha") and len(kernel["What"]) > 3000
    assert kernel["Module"].endswith("RadixAttention_0") and kernel["Line"].endswith("models/qwen3.py:263")
    assert kernel["Time"].endswith("on the critical path") and "bfloat16[" in kernel["Shapes"]
    call = press(timeline, "ArrowUp", "ArrowUp", "Home", "ArrowRight")
    assert call["What"] == kernel["Op"] and kernel["What"] in call["Kernels"]
    assert "critical path" in legend(timeline)


def test_a_long_name_is_all_in_the_page_and_opens_on_demand(visit, written):
    page = visit(written("profile").read_text())
    cell = page.locator("td .long", has_text="FmhaBatchPrefill").first
    folded = cell.bounding_box()["height"]
    cell.focus()
    assert cell.bounding_box()["height"] > 5 * folded and cell.inner_text().endswith(")")
    assert not re.search(r"\b_ZN|torch_guard|\b0 B\b|TRACE", page.inner_text("main"))


def test_a_gpu_profiles_roofline_and_lines(visit, written):
    page = visit(written("profile").read_text())
    assert re.fullmatch(r"[45]\d\d TFLOP/s", press(chart(page, "Roofline"), "ArrowRight")["Achieved"])
    assert page.inner_text("section:has(> h2:text-is('By source line')) td").endswith("models/qwen2.py:94")
    page.get_by_label("Search All ops").fill("aiter::")
    assert all("/models/" in line for line in column(page, "Source"))


def test_the_terminal_has_long_names_in_full_on_request(written, capsys):
    result = str(written("profile").with_suffix(".json"))
    for flags in ([], ["--verbose"]):
        assert main(["report", result, *flags]) == 0
        assert any(len(line) > 3000 for line in capsys.readouterr().out.splitlines()) == bool(flags)


def test_what_ddp_does_after_the_all_reduce_is_backward(written):
    ops = json.loads(written("job").with_suffix(".json").read_text())["ops"]
    assert {op["phase"] for op in ops if op["name"] == "aten::as_strided"} == {"backward"}


def test_a_comparison_draws_its_interval_and_its_parts(visit, written):
    page = visit(written("comparison").read_text())
    assert press(chart(page, "Change in step time"), "Home")["What"] == "-18.2%"
    assert {"Loading", "-31.72 ms"} <= set(texts(chart(page, "What each part added")))
