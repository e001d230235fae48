"""Opening pages in a real headless Chromium, and reading what they show."""

import shutil

import pytest
from playwright import sync_api

from etreplay.report.html import page_html

READY = "main:not([aria-busy])"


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
    """Opens a Page or HTML offline. Any console message, error, dialog or request fails the test."""
    path, faults = tmp_path / "page.html", []
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800})
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on(
        "request", lambda request: request.url.startswith(tmp_path.as_uri()) or faults.append(request.url)
    )

    def open_page(content):
        path.write_text(html := content if isinstance(content, str) else page_html(content), encoding="utf-8")
        page.goto(path.as_uri(), timeout=120_000)
        if html.lstrip().startswith("<!doctype"):
            page.wait_for_selector(READY)
        return page

    yield open_page
    page.close()
    assert faults == []


def chart(page, title):
    return page.locator("section.chart").filter(has=page.locator("h2", has_text=title))


def reading(section):
    """The chosen mark's facts."""
    return dict(
        zip(*(section.locator(f".reading {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True)
    )


def press(section, *keys):
    for key in keys:
        section.locator("canvas").press(key)
    return reading(section)


def legend(section):
    return section.locator(".legend span").all_text_contents()


def picture(section):
    return section.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def drawn(section):
    """The texts on its canvas, each with its place on the page. No mark is chosen afterwards."""
    section.locator("canvas").scroll_into_view_if_needed()
    return section.locator("canvas").evaluate("""canvas => {
        const box = canvas.getBoundingClientRect(), context = canvas.getContext("2d"), found = [];
        const redraw = () => canvas.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
        context.fillText = (text, x, y) => found.push([text, box.left + x, box.top + y]);
        redraw();
        delete context.fillText;
        redraw();
        return found;
    }""")


def texts(section):
    return [text for text, *_ in drawn(section)]


def column(page, title):
    index = page.locator(".grid th").all_text_contents().index(title)
    return page.locator(f".grid td:nth-child({index + 1})").all_text_contents()


def sort_by(page, title):
    page.get_by_role("button", name=title).click()
