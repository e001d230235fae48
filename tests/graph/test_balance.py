"""Coverage is a balance of everything in the file and in its profile."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import etreplay
from benchmarks.zoo import record_plain
from etreplay.cli.main import main
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.graph.select import ops as select
from etreplay.graph.select import steps
from etreplay.trace.job import open_job
from tests.cuda.steps import rewrite
from tests.observe import observe
from tests.replaying import assert_whole, codes, names, recorded, replay

TRACES = Path(__file__).parents[2] / "traces"


@pytest.fixture(scope="module", params=["gpt2", "ddp"])
def sample(request):
    return open_job(TRACES / request.param).read(0)


@pytest.mark.parametrize("seed", range(15))
def test_deleting_any_stretch_of_the_selection_shows(sample, monkeypatch, seed):
    whole, chance, chosen = build_graph(sample, Options()), random.Random(seed), select.Selector.select
    start = chance.randrange(len(whole.ops))
    deleted = {op.id for op in whole.ops[start : start + chance.choice([1, 1, 2, 20, 10_000])]}

    def faulty(*arguments):
        return [op for op in chosen(*arguments) if op.id not in deleted]

    monkeypatch.setattr(select.Selector, "select", faulty)
    missing = build_graph(sample, Options()).missing
    assert whole.missing == []
    assert missing and min(each.node for each in missing) <= min(deleted)


def test_a_step_that_is_taken_to_end_early_shows(monkeypatch):
    whole = etreplay.replay(TRACES / "resnet", dry_run=True)
    monkeypatch.setattr(steps, "end_of_step", lambda label, trace: whole.ops[-20].node)
    result = etreplay.replay(TRACES / "resnet", dry_run=True)
    assert [skip.node for skip in result.coverage.skipped] == [op.node for op in whole.ops[-20:]]
    assert result.coverage.ops == whole.coverage.ops
    assert main([str(TRACES / "resnet"), "--dry-run", "--strict"]) == 3


def test_what_lies_outside_the_step_has_a_cause(tmp_path):
    values = torch.ones(4)

    def run():
        for number in range(3):
            with torch.profiler.record_function(f"ProfilerStep#{number}"):
                values.sin().cos()

    coverage = replay(run, tmp_path, skip="aten::cos").coverage
    assert (coverage.ops, coverage.skipped) == (1, [])
    assert coverage.outside == {"they ran outside the replayed step": 4, "--ops or --skip left them out": 1}


def test_every_public_trace_balances(corpus):
    checked = 0
    for folder in (*corpus.iterdir(), *(corpus / "chakra-synthetic").iterdir()):
        if folder.name in ("README.md", "kineto-only", "profiles-with-shapes", "chakra-synthetic"):
            continue
        for path in sorted(folder.glob("*.tar.gz")) if folder.name == "chakra-from-1.0.1" else [folder]:
            source = open_job(path)
            for trace in map(source.read, source.ranks[:2]):
                missing = build_graph(trace, Options()).missing
                # fbgemm's backward and Apex's optimizer really do launch kernels from no operator.
                assert all("no operator launched" in each.reason for each in missing), path
                assert bool(missing) == (folder.name.startswith("dlrm") or folder.name == "chakra-from-1.1.0")
                checked += 1
    assert checked > 20


def test_an_op_that_only_the_profile_has_is_missing(tmp_path):
    values = torch.ones(4)
    path = record_plain(lambda: values.sin().cos().tan(), tmp_path)
    rewrite(path, lambda trace: trace.update(nodes=[n for n in trace["nodes"] if n["name"] != "aten::cos"]))
    coverage = etreplay.replay(path, dry_run=True).coverage
    assert (coverage.ops, [skip.name for skip in coverage.skipped]) == (3, ["aten::cos"])


@pytest.mark.parametrize("last", [nn.Linear(8, 8), nn.LayerNorm(8)], ids=["saves inputs", "saves results"])
@pytest.mark.parametrize("how", ["recorder", "first release", "observer"])
def test_checkpointing_keeps_the_end_of_backward_and_the_optimizer(tmp_path, one_thread, how, last):
    layer, inputs = nn.Sequential(nn.Linear(8, 8), nn.GELU(), last), torch.randn(4, 8, requires_grad=True)
    optimizer = torch.optim.SGD(layer.parameters())

    def step():
        values = inputs
        for _ in range(3):
            values = checkpoint(layer, values, use_reentrant=False)
        values.sum().backward()
        optimizer.step()

    trace = (record_plain if how == "observer" else recorded)(step, tmp_path)
    if how == "first release":
        rewrite(trace / "rank0.recording.json", lambda notes: notes.pop("orphans"))
    result = etreplay.replay(trace, iters=1, verify=True)
    assert_whole(result)
    assert result.original.linked > 0.95
    assert names(result).count("gelu") == 6 and names(result).count("gelu_backward") == 3
    assert sum("layer_norm" in name and "backward" not in name for name in names(result)) == (
        6 if isinstance(last, nn.LayerNorm) else 0
    )
    assert [op.name for op in result.ops if op.phase == "optimizer"] == ["aten::add_"] * 4
    # What backward reads comes from the recomputation, and is not made up.
    assert result.inputs.made_up <= 10


def test_the_copy_that_autograd_takes_under_a_checkpoint_is_replayed(tmp_path):
    inputs = torch.randn(4, requires_grad=True)

    def scaled(values):
        return values.sin().div_(values.cos()).tan()

    result = replay(lambda: checkpoint(scaled, inputs, use_reentrant=False).sum().backward(), tmp_path)
    assert_whole(result)
    assert names(result).count("clone") == 2


def test_another_threads_ops_during_one_long_op_are_replayed(tmp_path):
    large, small, pool = torch.randn(2000, 2000), torch.randn(8, 8), ThreadPoolExecutor(1)

    def aside():
        time.sleep(0.01)
        return [small @ small for _ in range(10)]

    def step():
        pending = pool.submit(aside)
        large @ large
        pending.result()

    assert names(replay(step, tmp_path, dry_run=True)).count("mm") == 11


def test_the_workers_of_a_parallel_loop_are_not(tmp_path):
    images, kernels = torch.randn(8, 3, 64, 64, dtype=torch.float64), torch.randn(4, 3, 3, 3).double()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = replay(lambda: torch.conv2d(images, kernels), tmp_path)
    finally:
        torch.set_num_threads(threads)
    assert names(result) == ["conv2d"] and result.coverage.skipped == []


@pytest.mark.parametrize("dynamic", [True, False])
def test_ops_that_ran_while_compiling_are_left_out(tmp_path, dynamic):
    torch.compiler.reset()
    function = torch.compile(lambda x, w: (x @ w).relu().sum(0), dynamic=dynamic, backend="aot_eager")
    inputs, weights = torch.ones(8, 16), torch.ones(16, 4)
    result = replay(lambda: function(inputs.sin(), weights).cos(), tmp_path)
    assert_whole(result)
    assert names(result) == ["sin", "mm", "relu", "sum", "cos"] and "compile_time" in codes(result)


@pytest.mark.parametrize("profiled", [True, False])
def test_inductors_fused_kernels_lower_a_bare_traces_coverage(tmp_path, profiled):
    square = torch.randn(512, 512)
    function = torch.compile(lambda: (square @ square[:, :64]).sin().cos().sum() + square.tan().exp().sum())
    function()
    result = etreplay.replay(observe(function, tmp_path, kineto=profiled), iters=1)
    assert [skip.name for skip in result.coverage.skipped] == ["compiled region"]
    assert "hidden_work" in codes(result) and bool(result.ops[-1].original_us) == profiled


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_another_backends_region_hides_nothing(tmp_path, backend):
    function = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), backend=backend)
    inputs = torch.ones(2, 4)
    function(inputs)
    assert_whole(replay(lambda: function(inputs), tmp_path))


def test_optimizers_in_a_row_are_one_step_and_unlike_parts_get_a_warning(tmp_path):
    layers, inputs = [nn.Linear(4, 4) for _ in range(3)], torch.ones(2, 4)
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in layers]

    def together():
        nn.Sequential(*layers)(inputs).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    def in_turns():
        for activation, optimizer in zip([torch.sin, torch.cos, torch.cos], optimizers, strict=True):
            activation(layers[0](inputs)).sum().backward()
            optimizer.step()

    assert {op.phase for op in replay(together, tmp_path).ops} == {"forward", "backward", "optimizer"}
    assert "guessed_steps" in codes(replay(in_turns, tmp_path))


def test_a_trace_that_was_cut_off_is_not_the_whole_step(tmp_path):
    values = torch.ones(4)
    path = observe(lambda: [values.sin() for _ in range(20)], tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert [skip.name for skip in etreplay.replay(path, dry_run=True).coverage.skipped] == [
        "the rest of the step"
    ]


def test_a_checkpoint_that_ends_in_a_loss(tmp_path):
    scores, labels = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 0])
    loss = nn.functional.cross_entropy
    result = replay(lambda: checkpoint(loss, scores, labels, use_reentrant=False).backward(), tmp_path)
    assert_whole(result)
    assert names(result).count("nll_loss_forward") == 2


def test_a_layer_under_vmap_runs_its_dense_product(tmp_path):
    layer, inputs = nn.Linear(4, 4), torch.ones(3, 2, 4)
    result = replay(lambda: torch.vmap(layer)(inputs), tmp_path)
    assert_whole(result)
    assert "unknown_layout" not in codes(result)
