"""On a GPU, backward runs on a thread of its own, and a shared copy must choose the same kernels."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import etreplay
from benchmarks.zoo import WORKLOADS
from etreplay.analysis.breakdown.modules import module_tree
from etreplay.cli.main import main
from tests.cuda.steps import launches_of, replayed
from tests.record.scripts import run, script
from tests.record.test_sites import Net, flops_by_module, known_flops, training
from tests.replaying import codes, recorded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_ops_have_the_modules_of_their_forward_ops(reentrant, tmp_path):
    def call(layer, x):
        if reentrant is None:
            return layer(x)
        return checkpoint(layer, x, use_reentrant=reentrant, early_stop=reentrant)

    with torch.device("cuda"):
        step = training(Net(16, 48, run=call))
    result, passes = replayed(recorded(step, tmp_path)), 2 if reentrant is None else 3
    assert flops_by_module(result, "backward") == {
        path: passes * n for path, n in known_flops(16, 48).items()
    }
    kernels_us = sum(op.replay_us or 0 for op in result.ops if op.clock == "device")
    assert module_tree(result).totals["replay_us"] == pytest.approx(kernels_us) != 0


@pytest.mark.parametrize("steps", [1, 9])
def test_an_early_trace_leaves_the_gpus_profiler_usable(steps, workplace):
    loop = f"""
        model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
        with torch.no_grad():
            for _ in range({steps}): model(x)
    """
    assert run(*script(loop, "import torch")) == 0
    result = replayed("out")
    assert (
        ("kernels" in result.verification.checks) == ("short_recording" not in codes(result)) == (steps > 1)
    )


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_a_shared_copy_launches_the_same_kernels(name, tmp_path):
    original, copy = recorded(WORKLOADS[name].build("cuda"), tmp_path / "original"), tmp_path / "copy"
    assert main(["share", str(original), "-o", str(copy)]) == 0
    assert "kernels" in replayed(copy).verification.checks
    before, after = (
        [(each["name"], each["args"].get("grid")) for each in launches_of(trace, tmp_path)]
        for trace in (original, copy)
    )
    assert before == after != []


def test_triton_kernels_are_not_shared_but_an_uncompiled_recording_needs_none(tmp_path, capsys):
    x = torch.ones(64, 64, device="cuda")
    step = torch.compile(lambda: (x @ x).sin().cos())
    assert main(["share", str(recorded(step, tmp_path / "compiled")), "-o", str(tmp_path / "copy")]) == 0
    assert "--uncompiled" in capsys.readouterr().out
    assert not any(b"_sin" in path.read_bytes() for path in (tmp_path / "copy").iterdir())
    (skip,) = etreplay.replay(tmp_path / "copy", iters=1, trust_kernels=True).coverage.skipped
    assert skip.name.startswith("triton_poi_")

    with etreplay.record(tmp_path / "uncompiled", iters=1, uncompiled=True) as recorder:
        while not recorder.done:
            step()
            recorder.step()
    assert main(["share", str(tmp_path / "uncompiled"), "-o", str(tmp_path / "copy")]) == 0
    result = etreplay.replay(tmp_path / "copy", iters=1, strict=True)
    assert result.settings["mode"] == "pt2" and len(result.ops) == 3
