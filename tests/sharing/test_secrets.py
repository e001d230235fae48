"""Nothing that was planted in the original is in any byte of the shared copy, or of what is made from it."""

import json
import re
import shutil
import struct
import sys
import time

import pytest
from torch.profiler import profile

import etreplay
from etreplay.cli.main import main
from etreplay.report.replay.summary import subject
from tests.observe import observe
from tests.replaying import replayed_calls
from tests.sharing import planted

HOST = "SECRET-host"
INTEGERS = ("TOKEN", "LOWEST", "HIGHEST", "ROW", "PADDING", "COUNT", "FIRST")
# A date in words, or as a time since 1970. Kineto's counts from up to three months ago.
LATELY = "|".join(str(time.time() - days * 86400)[:3] for days in (0, 100))
DATE = rf"{time.strftime('%Y')}-\d\d-\d\d|(?<![\d.])({LATELY})\d{{7}}"
MARKS = {
    "text": re.compile(b"SECR"),
    "source": re.compile(rb"planted\.py|make_step"),
    "path": re.compile(b"|".join(re.escape(each.encode()) for each in ("/pytest-", sys.prefix))),
    "date": re.compile(DATE.encode()),
    "RATE": re.compile(rb"0\.002468"),
    "LOSS": re.compile(rb"(?<![\d.])97\.5318"),
    "FILL": re.compile(rb"(?<![\d.])8642\.875(0*[,\]\"]|\))(?!\d)"),
    **{
        name: re.compile(
            rb"(?<![\d.])%d(?!\d)|%b" % (value := getattr(planted, name), re.escape(struct.pack("<q", value)))
        )
        for name in INTEGERS
    },
}


def marks_in(folder):
    content = b"\n".join(
        bytes(path.relative_to(folder)) + b"\n" + path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    )
    return {name for name, mark in MARKS.items() if mark.search(content)}


def name_the_host(kineto):
    kineto.write_text(json.dumps(json.loads(kineto.read_text()) | {"host_name": HOST}))


def from_the_recorder(step, folder):
    with etreplay.record(folder, warmup=1, iters=1, profiled=2, save_data=True) as recorder:
        while not recorder.done:
            step()
            recorder.step()
    name_the_host(folder / "rank0.kineto.json")
    (folder / "rank0.et_resources" / "kernel.py").write_text("def SECRET_kernel(): ...")
    return set(MARKS) - {"path"}


def from_the_observer(step, folder):
    observe(step, folder, "SECRET", kineto=True)
    name_the_host(folder / "SECRET.kineto.json")
    return {"text", "path", "date", "ROW", "COUNT", "FIRST", "PADDING", "RATE", "LOSS", "FILL"}


def from_the_profiler(step, folder, shapes=True):
    with profile(record_shapes=shapes, with_stack=True, profile_memory=True) as profiler:
        step()
    profiler.export_chrome_trace(str(folder / "SECRET.json"))
    name_the_host(folder / "SECRET.json")
    return {"text", "source", "path", "date", *(("ROW", "FIRST", "PADDING", "RATE") if shapes else ())}


def from_chakra(step, folder):
    from_the_recorder(step, folder / "recording")
    assert main(["export", str(folder / "recording"), "--to", "chakra", "-o", str(folder / "SECRET.et")]) == 0
    shutil.rmtree(folder / "recording")
    return {"text", "TOKEN", "ROW", "COUNT", "RATE"}


@pytest.fixture(scope="module")
def step():
    step = planted.make_step()
    step()
    return step


@pytest.fixture(scope="module", params=[from_the_recorder, from_the_observer, from_the_profiler, from_chakra])
def pair(request, step, tmp_path_factory):
    original, copy = tmp_path_factory.mktemp("SECRET"), tmp_path_factory.mktemp("copy")
    expected = request.param(step, original)
    assert marks_in(original) >= expected
    assert main(["share", str(original), "-o", str(copy)]) == 0
    return original, copy


def test_the_copy_has_no_mark(pair):
    assert marks_in(pair[1]) == set()


def test_nor_have_its_exports(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pair[1], "copy")
    for kind in ("python", "chakra", "graphml", "dot"):
        assert main(["export", "copy", "--to", kind, "-o", f"step.{kind}"]) == 0
    assert len(list(tmp_path.glob("step.*"))) == 4
    assert marks_in(tmp_path) == set()


def test_the_copy_replays_the_same_kernels(pair):
    original, copy = map(replayed_calls, pair)
    assert copy == original and len(copy) > 100


def test_the_copy_has_the_same_ops_and_keeps_the_times(pair):
    original, copy = (etreplay.replay(each, iters=1, warmup=0, verify=True) for each in pair)
    assert copy.coverage.replayed == original.coverage.replayed and copy.verification.mismatches == []
    for each in ("name", "shapes", "phase"):
        assert [getattr(op, each) for op in copy.ops] == [getattr(op, each) for op in original.ops]
    assert [op.original_us for op in copy.ops] == pytest.approx(
        [op.original_us for op in original.ops], abs=0.01
    )
    assert copy.trace.shared and not original.trace.shared and "a shared copy" in subject(copy)


def test_a_profile_without_shapes_can_be_shared_too(step, tmp_path):
    (tmp_path / "SECRET").mkdir()
    assert marks_in(tmp_path / "SECRET") <= from_the_profiler(step, tmp_path / "SECRET", shapes=False)
    assert main(["share", str(tmp_path / "SECRET"), "-o", str(tmp_path / "copy")]) == 0
    assert marks_in(tmp_path / "copy") == set()
