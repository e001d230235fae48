"""Cutting a step into regions and graphs must not change what it computes."""

import tempfile
from dataclasses import replace
from itertools import takewhile

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import etreplay
from etreplay.program.interpreter import Interpreter
from etreplay.program.passes.inductor import masked
from tests.modes.preparing import mismatches, staged
from tests.observe import observe
from tests.replay.test_dataflow_property import ACTIONS
from tests.replaying import assert_whole, replay

# It has no fake kernel, so it cannot be traced.
LIBRARY = torch.library.Library("etreplay_modes", "DEF")
LIBRARY.define("opaque(Tensor values) -> Tensor")
LIBRARY.impl("opaque", lambda values: values + 1, "CPU")
opaque = torch.ops.etreplay_modes.opaque

BREAKS = [
    lambda live, x, n: opaque(x),
    lambda live, x, n: x[torch.arange(len(x)) % 2 == 0],
    lambda live, x, n: x.add_(torch.randint(3, x.shape, dtype=x.dtype)),
]
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(ACTIONS + BREAKS * 2), st.integers(0, 9), st.integers(0, 5)),
    min_size=10,
    max_size=30,
)


def examples(count):
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(
        phases=[Phase.generate],
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=checks,
    )


def check(program, mode):
    bucket = torch.randn(8, 4)
    inputs = [bucket[:4], bucket[2:6], bucket[4:], bucket]

    def step():
        live = list(inputs)
        for action, which, number in program:
            result = action(live, live[which % len(live)], number)
            if isinstance(result, torch.Tensor):
                live.append(result)
            del result
        for tensor in live:
            tensor.clone()

    with tempfile.TemporaryDirectory() as folder, staged(observe(step, folder), mode) as runner:
        assert not [row for row in runner.plan["breaks"] if "failed to compile" in row["reason"]], runner.plan
        runner.inputs.restore()
        runner.step()
        assert mismatches(runner) == []


@examples(5)
@given(PROGRAMS)
def test_random_programs_in_regions(without_inductor, program):
    check(program, "pt2")


@examples(40)
@given(PROGRAMS)
def test_random_programs_in_graphs(tape, program):
    check(program, "cuda-graph")


@examples(15)
@given(PROGRAMS)
def test_random_programs_in_regions_in_graphs(tape, monkeypatch, program):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    check(program, "pt2-cuda-graph")


def test_each_break_has_its_reason(tmp_path, without_inductor):
    values = torch.randn(6)

    def step():
        opaque(values.sin()).cos().nonzero()
        values.exp()

    result = replay(step, tmp_path, mode="pt2")
    assert_whole(result)
    assert [row["name"] for row in result.plan["breaks"]] == ["etreplay_modes::opaque", "aten::nonzero"]
    assert "depends on data" in result.plan["breaks"][1]["reason"]
    assert (result.plan["regions"], result.plan["compiled_share"]) == (3, pytest.approx(3 / 5))
    dry = etreplay.replay(tmp_path / "trace.et.json", mode="pt2", dry_run=True)
    assert (dry.plan["regions"], dry.plan["breaks"]) == (3, result.plan["breaks"])


def test_a_step_with_nothing_to_compile_says_so(tmp_path):
    values = torch.randn(6)
    result = replay(lambda: opaque(values), tmp_path, mode="pt2")
    assert result.plan["compiled_share"] == 0
    assert "nothing_compiled" in {warning.code for warning in result.warnings}


def test_a_recompile_is_a_warning(tmp_path, without_inductor):
    values = torch.randn(6)
    with staged(observe(values.sin, tmp_path), "pt2") as runner:
        runner.step()
        assert runner.warnings == []
        runner.inputs.tensors[0] = torch.randn(7)
        runner.step()
        assert [warning.code for warning in runner.warnings] == ["recompiled"]


@pytest.mark.parametrize(
    ("ending", "changes"), [(lambda x: x.relu(), True), (lambda x: x.view(2, -1), False)]
)
def test_convolutions_go_channels_last_unless_a_view_forbids_it(tmp_path, without_inductor, ending, changes):
    convolution, images = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 6, 6)
    trace = observe(lambda: ending(convolution(images)).square().sum().backward(), tmp_path)
    with staged(trace, "pt2") as runner:
        assert runner.plan["breaks"] == []
        assert mismatches(runner) == []
        assert ("torch.channels_last" in str(runner.program)) == changes


def test_regions_do_not_count_as_recompiles_of_one_another(tmp_path, without_inductor):
    rows = [torch.randn(length) for length in range(2, 12)]
    result = replay(lambda: [opaque(row.sin()) for row in rows], tmp_path, mode="pt2")
    assert result.plan["regions"] == len(rows)


def training_with_dropout():
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Dropout(0.25))
    optimizer, inputs = torch.optim.SGD(model.parameters()), torch.randn(64, 64)
    return lambda: (optimizer.zero_grad(), model(inputs).square().sum().backward(), optimizer.step())


def test_the_step_is_cut_where_torch_compile_would_cut_it(tmp_path, without_inductor):
    with staged(observe(training_with_dropout(), tmp_path), "pt2") as runner:
        regions = [each.body.instructions for each in runner.program.instructions if each.body]
        phases = [{each.op.phase for each in region if each.role == "call"} for region in regions]
        assert phases == [{"forward"}, {"backward"}, {"optimizer"}]
        assert runner.plan["breaks"] == [] and mismatches(runner) == []


def test_dropout_saves_a_mask_of_bools_and_keeps_its_rate_and_scale(tmp_path, without_inductor):
    with staged(observe(training_with_dropout(), tmp_path), "pt2") as runner:
        forward = next(each.body for each in runner.program.instructions if each.body)
        interpreter = Interpreter(runner.program.inputs, runner.inputs.tensors)
        for each in takewhile(lambda each: each.function is not masked, forward.instructions):
            interpreter.run(replace(each, frees=[]))
        products = [each for each in runner.program.walk() if each.function is masked]
        values, mask, scale = interpreter.lookup(products[0].args)
    assert len(products) == 2 and mask.dtype == torch.bool
    assert mask.float().mean() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(masked(values, mask, scale), values * (mask / 0.75))
