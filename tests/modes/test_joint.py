"""A compiled model replays with what its compiler saved for backward, and not what eager mode saves."""

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import etreplay
from etreplay.runtime import joint
from tests.replaying import assert_whole, recorded

JOINTLY = "compiled with their backward"


@pytest.fixture(autouse=True)
def _partitioned(monkeypatch):
    """Inductor's choice of what to save, with no kernel to compile. The recorder takes it for Inductor."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *a, **kw: compile_(*a, **kw, backend="aot_eager_decomp_partition")
    )
    monkeypatch.setattr("etreplay.recorder.phases.compiled_mode", lambda: "pt2")
    yield
    torch.compiler.reset()


def training(forward, loss=torch.sum):
    model, inputs = nn.Linear(16, 16), torch.randn(32, 16)
    compiled = torch.compile(lambda: forward(model, inputs))

    def step():
        model.zero_grad()
        loss(compiled()).backward()

    step()
    return step


def replayed(step, folder, **options):
    result = etreplay.replay(recorded(step, folder), iters=1, warmup=0, verify=True, **options)
    assert_whole(result)
    return result.plan["summary"][0]


def test_cheap_ops_are_computed_again_as_in_the_model(tmp_path):
    step = training(lambda model, inputs: model(inputs).cos().cos().cos())
    with profile(acc_events=True) as profiler:
        step()
    own = sum(event.name == "aten::cos" for event in profiler.events())
    assert JOINTLY in replayed(step, tmp_path / "trace", profile=str(tmp_path / "profile.json"))
    assert (tmp_path / "profile.json").read_text().count('"aten::cos"') == own > 3


def with_a_break(model, inputs):
    hidden = model(inputs).tanh()
    hidden = torch.compiler.disable(torch.sin)(hidden)
    return model(hidden).tanh()


@pytest.mark.parametrize(
    "forward, loss, pairs",
    [
        (with_a_break, torch.sum, 2),
        (lambda model, x: (model(x).relu(), model(x).argmax(1)), lambda pair: pair[0].square().mean(), 1),
        (lambda model, x: nn.functional.batch_norm(model(x), None, None, training=True).t(), torch.norm, 1),
    ],
    ids=["two regions", "an integer result", "a view"],
)
def test_the_values_are_eager_modes(tmp_path, forward, loss, pairs):
    assert f"{pairs} forward region(s) {JOINTLY}" in replayed(training(forward, loss), tmp_path)


def test_a_checkpoint_keeps_its_second_forward_pass(tmp_path):
    def forward(model, inputs):
        return checkpoint(lambda x: model(model(x).tanh()).cos(), inputs, use_reentrant=False).sin()

    step = training(forward)
    summary = replayed(step, tmp_path)
    assert "in 2 region(s)" in summary and JOINTLY not in summary


def test_regions_that_fail_together_are_compiled_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(joint, "_differentiable", lambda pair: lambda tensors: tensors[0].view(7))
    summary = replayed(training(lambda model, inputs: model(inputs).cos()), tmp_path)
    assert "in 2 region(s)" in summary and JOINTLY not in summary
