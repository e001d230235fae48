import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests import warm_start

pytest.register_assert_rewrite("tests.replaying")
# Every trace, every graph and the program after every pass is checked, in child processes too.
os.environ["ETREPLAY_CHECK"] = "1"
# Tests share the cores, and OpenMP threads that spin while they wait then slow a step down tenfold.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_sessionstart(session):
    # A shell starts its background jobs with Ctrl-C ignored, which children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    state = tempfile.TemporaryDirectory(prefix="etreplay-state-")  # For the key that signs kernels.
    os.environ["ETREPLAY_STATE_DIR"] = state.name
    session.config.add_cleanup(state.cleanup)
    if not session.config.pluginmanager.has_plugin("dsession"):  # That process only hands tests out.
        warm_start.install()


@pytest.fixture(autouse=True)
def _small_heap():
    """Each recording scans every object of the process, and what earlier tests imported is most of them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _cold_start(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setenv(warm_start.COLD, "1")


@pytest.fixture(scope="session")
def corpus():
    """The folder of public traces."""
    folder = os.environ.get("ETREPLAY_CORPUS")
    if not folder:
        pytest.skip("ETREPLAY_CORPUS does not name the folder of public traces")
    return Path(folder)


@pytest.fixture
def one_thread():
    """For comparing whole recordings: a parallel loop's workers add nodes, in no fixed order."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """For tests that run scripts: their own folder, one thread, and this checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def kernel_us():
    """A function that sets the length of the null GPU's kernels for this test. A real GPU ignores it."""
    import torch

    with pytest.MonkeyPatch.context() as patch:

        def set_to(time_us, **variables):
            for name, value in {"NULL_GPU_KERNEL_US": str(time_us), **variables}.items():
                patch.setenv(name, value)
            torch.cuda.synchronize()  # It reads its settings then.

        yield set_to
    torch.cuda.synchronize()


@pytest.fixture(scope="session")
def production(corpus):
    """The folder of real jobs' profiles."""
    if not (folder := corpus.parent / "production-profiles").is_dir():
        pytest.skip("there are no production profiles")
    return folder
