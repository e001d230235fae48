"""pt2 through the real Inductor."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.profiler import profile

from etreplay.program.instructions import replace_each
from etreplay.program.passes import MODES
from tests.modes.preparing import mismatches, staged
from tests.observe import observe
from tests.replaying import assert_whole, replay


def calls_in_a_step(runner):
    runner.inputs.restore()
    with profile(acc_events=True) as profiler:
        runner.step()
    return Counter(event.name for event in profiler.events())


def test_a_training_step_is_three_regions_and_is_cached(tmp_path):
    # A weight gradient that meets its SGD update is also what Inductor would fold wrongly.
    model, inputs = torch.nn.Linear(8, 8, bias=False), torch.randn(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)

    def step():
        optimizer.zero_grad()
        loss = model(inputs).square().sum()
        loss.backward()
        loss.item()
        optimizer.step()

    first, second = replay(step, tmp_path, mode="pt2"), replay(step, tmp_path, mode="pt2")
    assert_whole(first)
    assert (first.plan["regions"], first.plan["breaks"], first.plan["values_compared"]) == (3, [], 2)
    assert first.plan["compiled_share"] == 1 - 1 / first.coverage.ops
    assert 0 < first.plan["compile_s"] < first.step.setup_s
    assert second.plan["cached_regions"] == 3
    assert "recompiled" not in {warning.code for warning in second.warnings}


def test_no_product_is_deleted_though_nothing_reads_it(tmp_path):
    left, right, out = torch.randn(3, 32, 32).unbind()

    def step():
        left @ right
        left @ right
        torch.ones_like(right @ left)
        for _ in range(2):
            torch.mm(left, left, out=out)

    with staged(observe(step, tmp_path), "pt2") as runner:
        assert calls_in_a_step(runner)["aten::mm"] == 5
        assert ["overwrites" in row["reason"] for row in runner.plan["breaks"]] == [True]


def test_pointwise_ops_fuse_and_dropout_is_verified(tmp_path):
    values = torch.randn(64)
    with staged(observe(lambda: functional.dropout(values.sin(), 0.5).cos(), tmp_path), "pt2") as runner:
        assert not {"aten::sin", "aten::cos", "aten::bernoulli_"} & calls_in_a_step(runner).keys()
        assert mismatches(runner) == []


def test_an_op_that_inductor_rejects_runs_eagerly(tmp_path, monkeypatch):
    from torch._inductor import config, lowering

    def refuse(*args, **kwargs):
        raise NotImplementedError("no lowering today")

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.erf.default, refuse)
    square = torch.randn(8, 8)
    with config.patch(fx_graph_cache=False):
        result = replay(lambda: (square @ square).erf() @ square, tmp_path, mode="pt2")
    assert_whole(result)
    [row] = result.plan["breaks"]
    assert (row["name"], result.plan["regions"]) == ("aten::erf", 2)
    assert "no lowering today" in row["reason"]


@pytest.mark.parametrize("wrong", [torch.cos, lambda x: x.sin() * 1.001, lambda x: x.sin().half().float()])
def test_verify_catches_a_wrong_op(tmp_path, monkeypatch, without_inductor, wrong):
    def spoil(program):
        def spoilt(each):
            return replace(each, function=wrong) if each.overload is torch.ops.aten.sin.default else each

        return replace(program, instructions=replace_each(program.instructions, spoilt))

    monkeypatch.setitem(MODES, "pt2", [*MODES["pt2"], spoil])
    values, total = torch.randn(64), torch.zeros(64)
    result = replay(lambda: total.copy_(functional.dropout(values.sin(), 0.5)), tmp_path, mode="pt2")
    assert [(each.name, each.what) for each in result.verification.mismatches] == [("aten::copy_", "value")]


def test_a_missing_compiler_is_named(tmp_path):
    trace = observe(lambda: torch.ones(2).sin(), tmp_path)
    command = [sys.executable, "-m", "etreplay", str(trace), "--mode", "pt2", "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | {"CXX": "no-such-c++"}, capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs a C++ compiler" in done.stderr
    assert "no-such-c++" in done.stderr
