"""torch's global switches, between the recorder and a replay."""

import pytest
import torch

import etreplay
from etreplay import switches
from etreplay.runtime.eager import Eager
from tests.cuda.steps import recorded, rewrite


@pytest.fixture
def seen(monkeypatch):
    """The switches during each replayed step."""
    states, step = [], Eager.step
    monkeypatch.setattr(Eager, "step", lambda runner: (states.append(switches.current()), step(runner))[1])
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
