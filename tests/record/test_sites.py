"""The module and the source line behind each op."""

import inspect
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import etreplay
from etreplay.analysis.breakdown.modules import module_tree
from etreplay.cli.main import main
from etreplay.core.errors import InputError
from tests.replaying import assert_whole, edited, names, recorded, rename

BATCH = 64


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(8, width, bias=False), nn.Linear(width, 8, bias=False)

    def forward(self, x):
        wide = self.up(x)
        gated = wide.sin()
        return self.down(gated)


class Net(nn.Module):
    def __init__(self, *widths, run=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.run = nn.ModuleList(map(Gated, widths)), run

    def forward(self, x):
        for layer in self.layers:
            x = self.run(layer, x)
        return x


def training(model, batch=BATCH):
    x, optimizer = torch.randn(batch, 8, requires_grad=True), torch.optim.SGD(model.parameters(), 0)

    def step():
        optimizer.zero_grad()
        loss = model(x).cos().sum()
        loss.backward()
        optimizer.step()

    return step


def replayed(trace, **options):
    return etreplay.replay(trace, **{"iters": 1, "warmup": 0} | options)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(position for position, line in enumerate(lines) if text in line)


def place(op):
    file, _, line = op.source.rpartition(":")
    return Path(file).name, int(line)


def flops_by_module(result, phase):
    ops = [op for op in result.ops if op.phase == phase and op.name == "aten::mm"]
    return {path: sum(op.flops for op in ops if op.module == path) for path in {op.module for op in ops}}


def known_flops(*widths):
    paths = [(f"layers.{i}.{name}", width) for i, width in enumerate(widths) for name in ("up", "down")]
    return {path: 2 * BATCH * 8 * width for path, width in paths}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return recorded(training(Net(16, 16, 48)), tmp_path_factory.mktemp("sites"))


def test_each_module_gets_its_known_cost_forward_and_backward(folder):
    result, forward = replayed(folder), known_flops(16, 16, 48)
    assert flops_by_module(result, "forward") == forward
    assert flops_by_module(result, "backward") == {path: 2 * flops for path, flops in forward.items()}
    assert {op.module_class for op in result.ops if op.module in forward} == {"Linear"}


def test_an_op_has_the_innermost_line_of_the_users_code(folder):
    ops = replayed(folder).ops
    first = {(op.name, op.phase): op for op in reversed(ops)}
    sine, loss = first["aten::sin", "forward"], first["aten::cos", "forward"]
    assert (sine.module, sine.module_class) == ("layers.0", "Gated")
    assert place(sine) == place(first["aten::cos", "backward"]) == ("test_sites.py", line_of(Gated, ".sin()"))
    assert place(first["aten::mm", "forward"])[1] == line_of(Gated, "self.up(x)")
    assert loss.module is None and place(loss)[1] == line_of(training, ".cos()")
    updates = {(op.module, place(op)[1]) for op in ops if op.phase == "optimizer"}
    assert updates == {(None, line_of(training, "optimizer.step()"))}


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_runs_again_stays_with_its_own_module(reentrant, tmp_path):
    model = Net(
        16, 48, run=lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant, early_stop=reentrant)
    )
    result = replayed(recorded(training(model), tmp_path))
    assert flops_by_module(result, "backward") == {path: 3 * n for path, n in known_flops(16, 48).items()}


def test_equal_layers_are_folded_and_the_tree_adds_up(folder):
    result = replayed(folder)
    tree = module_tree(result)
    layers = {branch.path: branch for branch, _ in tree.walk() if branch.module_class == "Gated"}
    assert {path: branch.count for path, branch in layers.items()} == {"layers.[0-1]": 2, "layers.2": 1}
    own = sum(op.replay_us for op in result.ops if (op.module or "").startswith("layers.2"))
    assert layers["layers.2"].totals["replay_us"] == pytest.approx(own)
    assert tree.totals["replay_us"] == pytest.approx(sum(op.replay_us for op in result.ops))
    assert tree.totals["peak_bytes"] == result.memory.peak_bytes


def test_memory_at_the_peak_belongs_to_the_module_that_made_it(tmp_path):
    first, second = nn.Linear(8, 1000, bias=False), nn.Linear(1000, 3000, bias=False)
    model, x = nn.Sequential(first, second), torch.ones(10, 8)
    memory = replayed(recorded(torch.no_grad()(lambda: model(x)), tmp_path)).memory
    assert memory.by_module["1"] == 4 * (1000 * 3000 + 10 * 3000)
    assert memory.by_module["0"] - 4 * (8 * 1000 + 10 * 1000) in (0, x.nbytes)


def test_two_models_keep_their_paths_apart(tmp_path):
    teacher, student, x = Net(16), Net(16), torch.ones(2, 8)
    result = replayed(recorded(lambda: teacher(x) - student(x), tmp_path))
    assert [op.module for op in result.ops if op.name == "aten::sin"] == ["Net.layers.0", "Net_2.layers.0"]


def test_a_module_that_is_made_on_the_spot_counts_as_its_caller(tmp_path):
    model = Net(16, run=lambda layer, x: nn.Tanh()(layer(x)))
    result = replayed(recorded(training(model), tmp_path))
    assert {op.module_class for op in result.ops if "tanh" in op.name} == {"Net"}


def test_layers_that_no_model_holds_go_under_their_caller(tmp_path):
    class Tanh(nn.Tanh):
        forward = torch.enable_grad()(nn.Tanh.forward)

    loose = [Tanh(), Tanh()]
    model = Net(16, run=lambda layer, x: loose[1](loose[0](layer(x))))
    result = replayed(recorded(training(model), tmp_path))
    assert [op.module for op in result.ops if op.name == "aten::tanh"] == ["Net.Tanh", "Net.Tanh_2"]
    assert [row.path for row in result.modules if row.parent is None] == ["Net"]


@pytest.mark.parametrize(
    "pattern, modules",
    [
        ("layers.1", {"layers.1", "layers.1.up", "layers.1.down"}),
        ("layers.*.up", {"layers.0.up", "layers.1.up", "layers.2.up"}),
        ("down", {"layers.0.down", "layers.1.down", "layers.2.down"}),
    ],
)
def test_subgraph_takes_a_module_with_its_backward_pass(folder, pattern, modules):
    part = replayed(folder, subgraph=pattern, verify=True)
    assert_whole(part)
    assert [op.node for op in part.ops] == [op.node for op in replayed(folder).ops if op.module in modules]
    assert {op.phase for op in part.ops} == {"forward", "backward"}


def test_a_misspelt_module_gets_suggestions(folder):
    with pytest.raises(InputError, match=r"closest modules are: \W?layers\.1\.up"):
        replayed(folder, subgraph="layer.1.up")


def test_a_skipped_op_is_named_by_its_module_and_line(tmp_path, capsys):
    trace = recorded(training(Net(16)), tmp_path) / "rank0.et.json"
    edited(trace, rename("aten::sin", "absent::sin")).replace(trace)
    where = rf"layers\.0.{{,40}}test_sites\.py:{line_of(Gated, '.sin()')}"
    for command in (["run", "--iters", "1"], ["inspect"]):
        assert main([*command, str(tmp_path)]) == 0
        assert re.search(rf"absent::sin.{{,80}}{where}", " ".join(capsys.readouterr().out.split()))
    with pytest.raises(etreplay.ReplayError, match=where):
        replayed(tmp_path, strict=True)


def test_a_profile_with_stacks_gives_modules_by_class(tmp_path):
    step = training(Net(16, 48))
    step()
    with profile(record_shapes=True, with_stack=True) as profiler:
        step()
    profiler.export_chrome_trace(str(tmp_path / "profile.json"))
    result = replayed(tmp_path / "profile.json")
    expected = {
        f"Gated_{i}.Linear_{j}": 2 * BATCH * 8 * width for i, width in enumerate((16, 48)) for j in (0, 1)
    }
    assert flops_by_module(result, "forward") == expected
    assert flops_by_module(result, "backward") == {path: 2 * flops for path, flops in expected.items()}
    sine = result.ops[names(result).index("sin")]
    assert place(sine) == ("test_sites.py", line_of(Gated, "def forward"))


def test_only_the_traced_step_is_followed(tmp_path):
    def debugger(frame, event, argument):
        return None

    step, tracers, before = training(Net(16)), [], sys.gettrace()
    sys.settrace(debugger)
    try:
        recorded(lambda: (step(), tracers.append(sys.gettrace())), tmp_path)
        assert sys.gettrace() is debugger and threading.gettrace() is None
    finally:
        sys.settrace(before)
    assert [each is debugger for each in tracers] == [True] * (len(tracers) - 1) + [False]
