import os
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import psutil
import pytest
import torch

import etreplay
from etreplay.core.options import Options
from etreplay.jobs.worker import ReplayWorker
from tests.observe import observe

NOISY_PLUGIN = """
import os, pathlib, sys
print('{"value": "noise"}', flush=True)
os.write(1, b"\\xff\\x00")
pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").write_text(os.environ.get("EXTRA", ""))
"""


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    matrix = torch.randn(8, 8)
    return observe(lambda: (matrix @ matrix).relu(), tmp_path_factory.mktemp("trace"))


def plugin(folder, text):
    (folder / "plugin.py").write_text(text)
    return Options(imports=(str(folder / "plugin.py"),), threads=1)


def test_each_repeat_has_a_process_of_its_own(trace, tmp_path, capfdbinary):
    result = etreplay.replay(trace, repeats=2, iters=3, imports=plugin(tmp_path, NOISY_PLUGIN).imports)
    assert [len(samples) for samples in result.step.samples_ms] == [3, 3]
    pids = {int(path.stem) for path in tmp_path.glob("*.pid")}
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    assert capfdbinary.readouterr().out == b""


def test_another_interpreter_needs_only_torch(trace, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    packages = next((tmp_path / "other").glob("lib/*/site-packages"))
    python = tmp_path / "other/bin/python"
    with ReplayWorker(trace, None, Options(), python) as worker:
        with pytest.raises(etreplay.InputError, match="No module named 'torch'"):
            worker.prepare()
        with pytest.raises(etreplay.ReplayError, match="has stopped"):
            worker.time(1)
    hidden = ("etreplay", "orjson", "psutil", "tqdm", "scipy", "rich", "pytest")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.suffix != ".pth" and not path.name.startswith(hidden):
            (packages / path.name).symlink_to(path)
    leak = "import importlib.util; assert not importlib.util.find_spec('rich')\n"
    with ReplayWorker(
        trace, None, plugin(tmp_path, leak + NOISY_PLUGIN), python, {"EXTRA": "given"}
    ) as worker:
        assert worker.prepare() >= 2 * 8 * 8 * 4
        worker.warm_up(1)
        samples = worker.time(2) + worker.time(1)
        assert worker.result().step.samples_ms == [samples]
    assert (tmp_path / f"{worker.pid}.pid").read_text() == "given"


def test_a_crash_is_a_replay_error(trace, tmp_path):
    options = plugin(tmp_path, "import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    with (
        ReplayWorker(trace, None, options) as worker,
        pytest.raises(etreplay.ReplayError, match="killed by SIGTERM"),
    ):
        worker.prepare()


def test_a_missing_interpreter_is_bad_input(trace, tmp_path):
    with pytest.raises(etreplay.InputError, match="cannot run"):
        ReplayWorker(trace, None, Options(), tmp_path / "python")


def test_a_worker_dies_with_a_parent_that_never_imported_torch(trace, tmp_path):
    options = plugin(tmp_path, NOISY_PLUGIN + "import time; time.sleep(1000)")
    script = (
        "import sys; from etreplay.jobs.worker import ReplayWorker, Options\n"
        "assert 'torch' not in sys.modules\n"
        f"ReplayWorker({str(trace)!r}, None, Options(imports={options.imports!r})).prepare()"
    )
    parent = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
    while not (marks := list(tmp_path.glob("*.pid"))):
        assert parent.poll() is None
        time.sleep(0.05)
    worker = psutil.Process(int(marks[0].stem))
    os.kill(parent.pid, signal.SIGKILL)
    parent.wait()
    for _ in range(600):
        if is_over(worker):
            return
        time.sleep(0.05)
    worker.kill()
    pytest.fail("the worker outlived its parent")


def is_over(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
