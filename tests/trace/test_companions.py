"""The files that go with a trace, as users compress, rename and half-fetch them."""

import bz2
import gzip
import json
import lzma
import shutil
import zipfile

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core.errors import InputError
from etreplay.trace.job import open_job

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
FAULTS = {
    "Git LFS pointer": lambda content: LFS,
    "empty": lambda content: b"",
    "zstd": lambda content: b"\x28\xb5\x2f\xfd" + content[:50],
    "cut off": lambda content: lzma.compress(content)[:40],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, table, ids = tmp_path_factory.mktemp("original"), torch.ones(9, 4), torch.tensor([7, 2, 5])
    with etreplay.record(folder, warmup=0, iters=2, profiled=1, save_data=True) as recorder:
        while not recorder.done:
            (table.index_select(0, ids) * 1e-9).sum()
            recorder.step()
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "t")


def answer(path):
    result = etreplay.replay(path, dry_run=True)
    assert result.original.source == "unprofiled" and result.inputs.recorded == 1
    return result.original, result.inputs, result.warnings


def warnings_of(path):
    job = open_job(path)
    return " ".join(notice.message for notice in [*job.warnings, *job.read(job.ranks[0]).warnings])


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_recording_gives_the_same_answer(suffix, module, folder, original):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        path.with_name(f"{path.name}.{suffix}").write_bytes(module.compress(path.read_bytes()))
        path.unlink()
    assert answer(folder) == answer(folder / f"rank0.et.json.{suffix}") == answer(original)


def test_notes_are_found_after_renaming_or_zipping(folder, original):
    (folder / "rank0.recording.json").rename(folder / "rank0.recording (1).json")
    assert answer(folder) == answer(original)
    with zipfile.ZipFile(folder / "rank0.recording.json.zip", "w") as archive:
        archive.write(folder / "rank0.recording (1).json", "rank0.recording.json")
    (folder / "rank0.recording (1).json").unlink()
    assert answer(folder) == answer(folder / "rank0.et.json") == answer(original)


def test_notes_may_spell_whole_numbers_with_a_point(folder, original):
    notes = folder / "rank0.recording.json"
    notes.write_text(json.dumps(json.loads(notes.read_text(), parse_int=float)))
    assert answer(folder) == answer(original)


def test_notes_that_go_with_no_trace_are_reported(folder):
    (folder / "rank0.recording.json").unlink()
    (folder / "old.recording.json").write_text('{"format": 1, "pid": 1, "step_ms": [1.0]}')
    assert "old.recording.json: no trace here goes with these notes" in warnings_of(folder)


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("name", ["rank0.kineto.json", "rank0.recording.json"])
def test_a_companion_that_cannot_be_used_is_named_with_the_cause(name, cause, folder):
    (folder / name).write_bytes(FAULTS[cause]((folder / name).read_bytes()))
    for path in (folder, folder / "rank0.et.json"):
        assert name in warnings_of(path) and cause in warnings_of(path)


@pytest.mark.parametrize("name", ["rank0.kineto.json", "rank0.recording.json"])
def test_a_cut_archive_or_a_dead_link_is_named(name, folder):
    packed = gzip.compress((folder / name).read_bytes())
    (folder / name).write_bytes(packed[: len(packed) // 2])
    assert name in warnings_of(folder) and "compressed data is cut off" in warnings_of(folder)
    (folder / name).unlink()
    (folder / name).symlink_to("annex/absent")
    assert f"{name}: it is a link to a file that is not there" in warnings_of(folder)


def test_other_files_beside_a_trace_are_not_reported(folder):
    (folder / "settings.json").touch()
    (folder / "train.log").touch()
    assert warnings_of(folder / "rank0.et.json") == ""
    assert "train.log" not in warnings_of(folder)


@pytest.mark.parametrize("cause", FAULTS)
def test_a_folder_without_a_readable_trace_names_the_cause(cause, folder):
    trace = folder / "rank0.et.json"
    trace.write_bytes(FAULTS[cause](trace.read_bytes()))
    for path in (folder, trace, folder / "rank0.kineto.json"):
        with pytest.raises(InputError, match=cause):
            open_job(path)


def test_a_rank_that_is_missing_is_traced_to_its_file(tmp_path, capsys, request):
    folder = shutil.copytree(request.config.rootpath / "traces/ddp", tmp_path / "ddp")
    (folder / "rank1.et.json.gz").write_bytes(LFS)
    assert main([str(folder), "--dry-run"]) == 2
    assert "rank1.et.json.gz: it is a Git LFS pointer" in capsys.readouterr().err
