"""Made-up inputs that a real kernel would crash on, or that would give it other work."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import etreplay
from benchmarks.prepared import prepared, tried
from etreplay.cli.main import main
from etreplay.core.recorded import TensorRef
from etreplay.operators.rules import Call
from etreplay.operators.valid_inputs import packed_sequences
from etreplay.program.interpreter import Interpreter
from tests.observe import observe
from tests.replaying import assert_whole, recorded


def checked(offsets, rows):
    bounds = offsets.tolist()
    assert bounds == sorted(bounds) and (bounds[0], bounds[-1]) == (0, len(rows))
    return rows.clone()


@torch.library.custom_op("realistic::attend", mutates_args=())
def attend(q: torch.Tensor, cu_seqlens_q: torch.Tensor) -> torch.Tensor:
    return checked(cu_seqlens_q, q)


@torch.library.custom_op("realistic::pool", mutates_args=())
def pool(rows: torch.Tensor, cuts: torch.Tensor) -> torch.Tensor:
    return checked(cuts, rows)


@pytest.mark.parametrize(("op", "record"), [(attend, recorded), (attend, observe), (pool, recorded)])
def test_offsets_are_known_by_their_name_or_by_their_range(tmp_path, op, record):
    rows, offsets = torch.randn(4096, 8), torch.arange(0, 4097, 512, dtype=torch.int32)
    trace = record(lambda: op(rows, offsets), tmp_path)
    assert [row.name for row in etreplay.replay(trace, iters=1, strict=True).ops] == [op._qualname]


def tensor(*shape, dtype="bfloat16"):
    return TensorRef(1, 1, 0, int(torch.Size(shape).numel()), 2, "cuda:0", dtype, shape, None)


CUTS = tensor(5, dtype="int32")


@pytest.mark.parametrize(
    ("arguments", "totals"),
    [
        (
            {"query": tensor(90, 4, 8), "key": tensor(70, 4, 8), "cum_seq_q": CUTS, "cum_seq_k": CUTS},
            [90, 70],
        ),
        ({"query": tensor(1, 90, 4, 8), "cu_seqlens_q": CUTS, "cu_seqlens_k": None}, [90]),
        ({"qkv": tensor(90, 3, 4, 8), "cu_seqlens": CUTS}, [90]),
        ({"q": tensor(90, 4, 8), "cu_seqlens_q": CUTS, "max_seqlen_q": 20}, [80]),
        ({"k": tensor(9, 256, 4, 8), "cu_seqlens_k": CUTS, "max_seqlen_k": 300, "block_table": CUTS}, [1200]),
        ({"self": tensor(90, 8), "cumulative": CUTS}, []),
    ],
)
def test_the_rows_that_offsets_divide(arguments, totals):
    needs = packed_sequences(Call("any::op", arguments, []))
    assert [(each.total, each.closed) for each in needs.values()] == [(total, True) for total in totals]


def share_of_zero_gradients(trace):
    with tried(trace) as trial:
        trial.inputs.restore()
        interpreter = Interpreter(trial.program.inputs, trial.inputs.tensors)
        for each in trial.program.instructions:
            returned = interpreter.call(each)
            if each.op.phase == "backward" and [(var.ref.dtype, var.ref.shape) for var in each.defines] == [
                LOGITS
            ]:
                return (returned[0] == 0).float().mean().item()
            interpreter.finish(each, returned)


LOGITS = "float16", (64, 8192)


@pytest.mark.parametrize("kind", ["recording", "shared copy", "bare trace"])
def test_a_loss_scale_keeps_float16_gradients_from_vanishing(tmp_path, kind):
    model = nn.Sequential(nn.Embedding(8192, 32), nn.LayerNorm(32), nn.Linear(32, 8192))
    ids, optimizer, scaler = (
        torch.randint(8192, (64,)),
        torch.optim.SGD(model.parameters()),
        torch.amp.GradScaler("cpu"),
    )
    shares = []

    def step(watch=False):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = functional.cross_entropy(logits := model(ids), ids) / 512
        if watch:
            logits.register_hook(lambda gradient: shares.append((gradient == 0).float().mean().item()))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step(watch=True)
    (tmp_path / "trace").mkdir()
    trace = (observe if kind == "bare trace" else recorded)(step, tmp_path / "trace")
    if kind == "shared copy":
        assert main(["share", str(trace), "-o", str(trace := tmp_path / "copy")]) == 0
    assert share_of_zero_gradients(trace) == pytest.approx(shares[0], abs=0.01)


def test_a_lone_float_keeps_its_sign_and_magnitude_and_no_more(tmp_path):
    rate, shift, values = torch.tensor(3e-4), torch.tensor([-700.0], dtype=torch.float64), torch.ones(4)
    trace = recorded(lambda: values * rate + shift, tmp_path)
    assert {2.0**-12, -512.0} <= set(
        json.loads((trace / "rank0.recording.json").read_text())["magnitudes"].values()
    )
    with prepared(trace) as runner:
        assert {each.item() for each in runner.inputs.tensors if each.numel() == 1} == {2.0**-12, -512.0}


def test_only_floats_that_run_away_are_restored_within_a_run(tmp_path):
    growing, summed = torch.ones(8), torch.ones(9)
    with prepared(recorded(lambda: (growing.mul_(1e4), summed.add_(1)), tmp_path)) as runner:
        inputs = runner.inputs
        inputs.rehearse([runner.step] * 11)
        inputs.restore()
        first = [each.clone() for each in inputs.tensors]
        runner.step()
        inputs.keep_valid()
        assert [torch.equal(*pair) for pair in zip(first, inputs.tensors, strict=True)] == [True, False]


def test_a_compiled_scatters_result_is_read_only_after_the_scatter(tmp_path):
    layer, nodes = nn.Linear(16, 16), torch.randn(50, 16)
    source, target = torch.randint(50, (2, 400))

    def step():
        sent = layer(nodes)[source]
        most = torch.zeros_like(nodes).scatter_reduce(0, target[:, None].expand(-1, 16), sent, "amax")
        counts = torch.bincount(target, minlength=50).clamp(min=1)[:, None]
        functional.elu(most.index_add(0, target, sent) / counts).sum().backward()

    assert_whole(etreplay.replay(recorded(step, tmp_path), mode="pt2", verify=True, iters=1, threads=2))
