"""torch's global switches, between the recorder and a replay."""

import subprocess
import sys

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core import switches
from etreplay.runtime.runner import Runner
from tests.cuda.steps import rewrite
from tests.replaying import assert_whole, recorded


@pytest.fixture
def seen(monkeypatch):
    """The switches during each replayed step."""
    states, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda runner: (states.append(switches.current()), step(runner))[1])
    return states


@pytest.mark.parametrize("name", [name for name, value in switches.current().items() if type(value) is bool])
def test_each_is_saved_set_and_put_back(tmp_path, seen, name):
    before = switches.current()
    with switches.set_to({name: not before[name]}):
        recorded(torch.ones(4).sin, tmp_path)
    etreplay.replay(tmp_path, iters=1, warmup=0)
    assert seen[0][name] is not before[name]
    assert switches.current() == before


def test_values_that_no_switch_takes_are_ignored(tmp_path, seen):
    nonsense = {"blas": "other", "deterministic": 1, "tf32": [], "mkldnn_matmul": True}
    sidecar = recorded(torch.ones(4).sin, tmp_path) / "rank0.recording.json"
    rewrite(sidecar, lambda notes: notes["environment"].update(nonsense))
    etreplay.replay(tmp_path, iters=1, warmup=0)
    assert seen[0] == switches.current()


def test_the_callers_matmul_precision_survives(tmp_path, seen):
    recorded(torch.ones(4).sin, tmp_path)
    with switches.set_to({}):
        torch.set_float32_matmul_precision("medium")
        etreplay.replay(tmp_path, iters=1, warmup=0)
        assert torch.get_float32_matmul_precision() == "medium"
    assert (seen[0]["tf32"], torch.get_float32_matmul_precision()) == (False, "highest")


def test_denormals_are_flushed_on_every_thread_and_only_meanwhile(tmp_path):
    tiny, threads = torch.full((1 << 20,), 1e-20), torch.get_num_threads()
    torch.set_num_threads(2)
    with switches.set_to({"flush_denormal": True}):
        flushed = tiny * 1e-20
    kept = tiny * 1e-20
    torch.set_num_threads(threads)
    assert (flushed.count_nonzero(), kept.count_nonzero()) == (0, tiny.numel())


def test_the_default_dtype_is_the_originals(tmp_path):
    counts = torch.arange(4)
    with switches.set_to({"default_dtype": "float64"}):
        recorded(lambda: (counts / 2).sin(), tmp_path)
    assert_whole(etreplay.replay(tmp_path, iters=1, verify=True))
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu"), lambda: torch.device("meta"), torch.inference_mode]
)
def test_the_callers_contexts_do_not_leak_in(tmp_path, monkeypatch, context):
    def state():
        return torch.is_autocast_enabled("cpu"), torch.empty(0).is_meta, torch.is_inference_mode_enabled()

    square, during, step = torch.randn(4, 4), [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda runner: (during.append(state()), step(runner))[1])
    recorded(lambda: square @ square, tmp_path)
    with context():
        assert_whole(etreplay.replay(tmp_path, iters=1, verify=True))
        assert any(state())
    assert set(during) == {(False, False, False)}


@pytest.mark.parametrize("plain_calls", [1, 9], ids=["mostly switched", "mostly not"])
def test_one_that_the_step_changes_for_a_while_chooses_the_same_kernels(tmp_path, plain_calls):
    convolution, images = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 16, 16)

    def step():
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            loss = convolution(images).sum()
        (loss + sum(convolution(images).sum() for _ in range(plain_calls))).backward()

    folder = recorded(step, tmp_path / "recording")
    assert main(["share", str(folder), "-o", str(tmp_path / "copy")]) == 0
    for each in (folder, tmp_path / "copy"):
        assert_whole(etreplay.replay(each, iters=1, verify=True))
    assert torch.backends.mkldnn.enabled
    script = tmp_path / "step.py"
    assert main(["export", str(folder), "--to", "python", "-o", str(script)]) == 0
    assert "Switched({'mkldnn_enabled'" in script.read_text()
    subprocess.run([sys.executable, script, "--iters", "1"], check=True)
