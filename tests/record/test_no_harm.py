"""The recorder harms neither the job that it watches nor an earlier recording."""

import os
import resource
import signal

import pytest
import torch

import etreplay
from tests.record.files import files_of, listing
from tests.record.scripts import run, script
from tests.record.test_command import TRACED_STEP
from tests.replaying import codes

pytestmark = pytest.mark.usefixtures("workplace")

LAYOUTS = """
import threading, warnings
warnings.simplefilter("ignore")
dense = torch.eye(4)
sparse = [dense.to_sparse_csr(), dense.to_sparse_csc()]
blocks = [dense.to_sparse_bsr(2), dense.to_sparse_bsc(2)]
nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])
jagged = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)

def use_them():
    for matrix in sparse:
        (matrix @ model(dense)).sum().backward()
    for matrix in (*blocks, dense.to_sparse(), dense.to_mkldnn()):
        matrix.to_dense()
    (nested * 2).to_padded_tensor(0.0)
    jagged.sin().values()

for step in range(9):
    if step >= FIRST:
        use_them()
        thread = threading.Thread(target=lambda: sparse[0] @ dense)
        thread.start()
        thread.join()
    train()
print("finished")
"""


@pytest.mark.parametrize("first", [0, TRACED_STEP], ids=["in every step", "only in the traced step"])
def test_tensors_of_every_layout_leave_the_script_alive_and_the_rest_replays(first, capfd):
    assert run(*script(LAYOUTS.replace("FIRST", str(first)))) == 0
    assert capfd.readouterr() == ("finished\n", "etreplay: recorded. Replay it with: etreplay out\n")
    result = etreplay.replay("out", iters=1, warmup=0)
    reasons = {skip.reason for skip in result.coverage.skipped if skip.name == "aten::mm"}
    assert len(reasons) == 1 and "CSR" in reasons.pop()
    assert {op.status for op in result.ops if op.phase == "optimizer"} == {"replayed"}


@pytest.mark.parametrize("step", [0, 4])
def test_death_by_a_signal_is_reported_as_that(step, capfd):
    body = f"[train() for _ in range({step})]\nos.kill(os.getpid(), {signal.SIGSEGV:d})"
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    try:
        assert run(*script(body)) == 128 + signal.SIGSEGV
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)
    message = capfd.readouterr().err
    assert "was killed by SIGSEGV" in message and "more steps" not in message


def record(folder, interrupted=False):
    with etreplay.record(folder, warmup=0, iters=1, profiled=1) as recorder:
        for step in range(4):
            torch.ones(2).neg()
            if interrupted and step == 3:
                raise KeyboardInterrupt
            recorder.step()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("rank*.json")}


def test_an_interrupted_recording_leaves_a_complete_one_alone(tmp_path):
    record(out := tmp_path / "out")
    before = contents(out)
    with pytest.raises(KeyboardInterrupt):
        record(out, interrupted=True)
    assert contents(out) == before and listing(out) == files_of(0)


@pytest.mark.parametrize("old_ranks", [1, 2, 3])
def test_a_recording_gives_way_only_once_every_rank_has_a_new_one(old_ranks, tmp_path, monkeypatch):
    def record_as(rank, world_size, **options):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        record(out, **options)

    out = tmp_path / "out"
    for rank in range(old_ranks):
        record_as(rank, old_ranks)
    before = contents(out)
    record_as(0, 2)
    with pytest.raises(KeyboardInterrupt):
        record_as(1, 2, interrupted=True)
    assert contents(out) == before
    assert "older_recording" in codes(etreplay.replay(out, dry_run=True))
    record_as(1, 2)
    assert listing(out) == files_of(0, 1) and not before.items() & contents(out).items()


def test_a_new_recording_keeps_permissions_and_removes_compressed_files(tmp_path):
    record(out := tmp_path / "out")
    (out / "rank0.et.json").chmod(0o600)
    (out / "rank0.recording.json").rename(out / "rank0.recording.json.xz")
    record(out)
    assert listing(out) == files_of(0) and (out / "rank0.et.json").stat().st_mode & 0o777 == 0o600


def test_a_pipe_in_the_folder_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "rank0.et.json")
    with pytest.raises(etreplay.InputError, match="is not from `etreplay record`"):
        record(tmp_path)


def test_a_failed_write_keeps_the_old_recording_and_the_script_runs_on(tmp_path, capfd):
    record(out := tmp_path / "out")
    before = contents(out)
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        print(len([train() for _ in range(9)]), "steps", file=open("done", "w"))
    """
    with pytest.raises(etreplay.InputError, match="File too large"):
        run(*script(body))
    assert (tmp_path / "done").read_text() == "9 steps\n"
    assert contents(out) == before and listing(out) == files_of(0)
