"""What `etreplay record` may replace in its folder."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core.errors import InputError
from tests.observe import observe
from tests.record.files import files_of, listing
from tests.record.scripts import run, script
from tests.replaying import recorded

pytestmark = pytest.mark.usefixtures("workplace")
EARLIER = Path(__file__).parents[1] / "recordings/format1"


def step():
    return torch.ones(2).relu()


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def assert_refused(name):
    before = contents()
    with pytest.raises(InputError, match=f"it holds {name}"):
        run(*script("open('started', 'w')", prelude=""))
    with pytest.raises(InputError, match=f"it holds {name}"), etreplay.record("out"):
        Path("started").touch()
    assert contents() == before and not Path("started").exists()


@pytest.mark.parametrize(
    "name", ["rank0.et.json", "rank7.et.json.gz", "rank1.kineto.json", "rank0.recording.json"]
)
def test_another_tools_file_is_refused_before_the_script_starts(name):
    os.mkdir("out")
    Path("out", name).write_text('{"schema": "1.1.1-chakra.0.0.4", "pid": 7, "nodes": []}')
    assert_refused(name)


@pytest.mark.parametrize("name", ["rank0.et.json", "rank0.kineto.json"])
def test_a_sidecar_proves_nothing_about_a_file_of_another_process(name):
    shutil.copytree(EARLIER, "out")
    observe(step, Path(), "rank0", kineto=True)
    shutil.move(name, "out")
    assert_refused(name)


def test_a_shared_copy_is_no_earlier_recording():
    assert main(["share", str(EARLIER), "-o", "out"]) == 0
    assert_refused("rank0.et.json")


def test_an_earlier_recording_is_replaced_however_it_is_compressed_and_other_files_stay():
    shutil.copytree(EARLIER, "out")
    sidecar = Path("out/rank0.recording.json")
    Path(f"{sidecar}.gz").write_bytes(gzip.compress(sidecar.read_bytes()))
    sidecar.unlink()
    Path("out/ranking.txt").write_text("mine")
    recorded(step, Path("out"))
    assert listing(Path("out")) == [*files_of(0), "ranking.txt"]


def test_what_the_program_writes_there_meanwhile_stays():
    with pytest.raises(InputError, match=r"it holds rank0\.kineto\.json"), etreplay.record("out") as recorder:
        for number in range(20):
            step()
            if number == 14:
                Path("out/rank0.kineto.json").write_text("mine")
            recorder.step()
    assert list(contents().values()) == [b"mine"]
