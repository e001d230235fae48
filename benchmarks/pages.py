"""The size of large pages, and how soon they can be used: `python -m benchmarks.pages`. It needs Chromium."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

from benchmarks.speed.cost import BLOCKS
from benchmarks.timeline.made_up import profiles

_MOST_BYTES, _MOST_S = 10e6, 2.0


def etreplay(*words: object) -> str:
    command = [sys.executable, "-m", "etreplay", *map(str, words)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def long_step(folder: Path, page: Path) -> str:
    etreplay("record", "--stop", "-o", folder / "step", "--", sys.executable, BLOCKS, 5000)
    report = etreplay(folder / "step", "--iters", 2, "--html", page)
    return next(line.split()[1] for line in report.splitlines() if "Coverage" in line) + " ops, replayed"


def many_ranks(folder: Path, page: Path) -> str:
    def program(step: int, rank: int) -> list[tuple]:
        layers = [("kernel", 40 + (7 * at + rank) % 50, f"layer{at % 20}") for at in range(100)]
        return [
            ("work", 1 + 9000 * (rank == 171), "loading"),
            *[*layers, ("all_reduce", 800)] * 10,
            ("sync",),
        ]

    etreplay("inspect", profiles(folder, program, ranks=256, steps=3), "--html", page)
    return "256 ranks of 1,010 kernels, inspected"


def seconds_until_used(browser: Browser, path: Path) -> float:
    """Until a key has chosen a bar of the timeline, and that has been painted."""
    with browser.new_page() as page:
        start_s = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("main:not([aria-busy])")
        page.press("[aria-label=Timeline] canvas", "ArrowRight")
        page.wait_for_selector("[aria-label=Timeline] .reading dd")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - start_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the pages")
    keep, missed = parser.parse_args().keep, False
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for make in (long_step, many_ranks):
            with tempfile.TemporaryDirectory() as scratch:
                page = (keep or Path(scratch)).absolute() / f"{make.__name__}.html"
                what = make(Path(scratch), page)
                size, seconds = (
                    page.stat().st_size,
                    median(seconds_until_used(browser, page) for _ in range(5)),
                )
            missed |= size > _MOST_BYTES or seconds > _MOST_S
            print(f"{what:40}{size / 1e6:6.2f} MB, usable after {seconds:.2f} s", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
