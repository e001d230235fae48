"""The package as users install it, run away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's package, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "etreplay", folder / "etreplay", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "commit",
        "-qm",
        "test",
        cwd=folder,
    )
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_records_and_replays_outside_the_checkout(source, origin, tmp_path):
    # Without isolation the build needs no package index, so this test also runs offline.
    pip, flags = (sys.executable, "-m", "pip"), ("-q", "--no-deps", "--no-build-isolation")
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(*pip, "wheel", *flags, "-w", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
    run(*pip, "install", *flags, "--target", tmp_path / "site", requirement)
    shutil.copy(ROOT / "benchmarks/speed/blocks.py", tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}

    assert str(tmp_path) in run(sys.executable, "-c", "import etreplay; print(etreplay.__file__)", **options)
    program = tmp_path / "site/bin/etreplay"
    run(program, "record", "-o", "blocks", "--stop", "--", sys.executable, "blocks.py", 2, **options)
    summary = run(program, "blocks", "--iters", "2", "--html", "report.html", **options)
    assert "(100%)" in summary
    assert "<script" in (tmp_path / "report.html").read_text()
    packaged = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site/etreplay").rglob("*")}
    assert {path.relative_to(source) for path in (source / "etreplay").rglob("*")} <= packaged
