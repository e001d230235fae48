"""The key with which the recorder signs Triton kernels."""

import multiprocessing
import stat

import pytest

from etreplay.core import trust


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(trust.VARIABLE, str(tmp_path / "state"))
    return tmp_path / "state"


def make_when_all_are_ready(barrier, keys):
    barrier.wait()
    keys.put(trust.make_key())


def test_ranks_that_start_together_get_one_key_that_only_the_user_can_read(folder):
    context = multiprocessing.get_context("fork")
    barrier, keys = context.Barrier(8), context.SimpleQueue()
    ranks = [context.Process(target=make_when_all_are_ready, args=(barrier, keys)) for _ in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    assert {keys.get() for _ in ranks} == {trust.read_key()}
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in folder.iterdir()] == [("key", 0o600)]


def test_a_key_that_others_can_read_or_that_is_cut_short_is_not_used(folder):
    trust.make_key()
    (folder / "key").chmod(0o640)
    with pytest.raises(OSError, match="mode 600"):
        trust.read_key()
    (folder / "key").chmod(0o600)
    (folder / "key").write_text("")
    with pytest.raises(OSError, match="too short"):
        trust.make_key()


def test_it_lies_in_the_users_state_folder_by_default(tmp_path, monkeypatch):
    monkeypatch.delenv(trust.VARIABLE)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert trust.key_file() == tmp_path / ".local/state/etreplay/key"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    assert trust.key_file() == tmp_path / "other/etreplay/key"
