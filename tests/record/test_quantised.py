"""Quantised layers, whose weights are C++ objects that the recorder has to describe."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.profiler import profile

import etreplay
from etreplay.cli.main import main
from tests.observe import observe
from tests.replaying import assert_whole, recorded, replayed_calls

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)


def dynamic(layer, *shape, spec=None, **options):
    model = quantization.quantize_dynamic(nn.Sequential(layer), spec and {type(layer): spec}, **options)
    return model, torch.randn(shape)


def static(layer, *shape):
    return layer, torch.quantize_per_tensor(torch.randn(shape), 0.1, 64, torch.quint8)


def table(kind):
    return dynamic(kind(50, 16), spec=quantization.float_qparams_weight_only_qconfig)[0]


LAYERS = {
    "linear": lambda: dynamic(nn.Linear(16, 24), 4, 16),
    "per channel": lambda: dynamic(
        nn.Linear(16, 24, bias=False), 4, 16, spec=quantization.per_channel_dynamic_qconfig
    ),
    "float16": lambda: dynamic(nn.Linear(16, 24), 4, 16, dtype=torch.float16),
    "lstm": lambda: dynamic(nn.LSTM(16, 8, 2, bidirectional=True), 3, 2, 16),
    "gru": lambda: dynamic(nn.GRU(16, 8), 3, 2, 16),
    "static linear": lambda: static(quantized.Linear(16, 24), 4, 16),
    "convolution": lambda: static(quantized.Conv2d(4, 8, 3, stride=2, padding=1, groups=2), 1, 4, 9, 9),
    "convolution 1d": lambda: static(quantized.Conv1d(4, 8, 3, stride=2), 1, 4, 9),
    "embedding": lambda: (table(nn.Embedding), torch.tensor([1, 49, 7])),
}


def quantised_calls(calls):
    return [name for name, _ in calls if "quantized" in name and "pack" not in name]


@pytest.mark.parametrize("kind", LAYERS)
def test_a_quantised_layer_replays_whole_and_so_does_its_copy(kind, tmp_path):
    model, x = LAYERS[kind]()
    step = torch.no_grad()(lambda: model(x))
    folder = recorded(step, tmp_path / "recording")
    assert_whole(etreplay.replay(folder, iters=1, warmup=0, verify=True))
    with profile() as profiler:
        step()
    original = quantised_calls((event.name, None) for event in profiler.events())
    assert quantised_calls(replayed_calls(folder)) == original != []

    assert main(["share", str(folder), "-o", str(tmp_path / "copy")]) == 0
    assert quantised_calls(replayed_calls(tmp_path / "copy")) == original


def test_an_exported_script_packs_their_weights_itself(tmp_path, capsys):
    layers = [make() for make in LAYERS.values()]
    folder = recorded(torch.no_grad()(lambda: [model(x) for model, x in layers]), tmp_path / "recording")
    assert main(["export", str(folder), "--to", "python", "-o", str(tmp_path / "step.py")]) == 0
    assert "warning" not in capsys.readouterr().err
    assert "ms median" in subprocess.check_output([sys.executable, tmp_path / "step.py"], text=True)


def test_their_values_can_be_checked_in_a_compiled_mode(tmp_path):
    model, x = LAYERS["linear"]()
    folder = recorded(lambda: model(x).relu(), tmp_path)
    assert_whole(etreplay.replay(folder, mode="pt2", iters=1, warmup=0, verify=True))


def test_a_bare_trace_says_that_the_recorder_would_do(tmp_path):
    model, x = LAYERS["linear"]()
    result = etreplay.replay(observe(lambda: model(x).relu(), tmp_path), iters=1, warmup=0)
    (skip,) = result.coverage.skipped
    assert skip.name == "quantized::linear_dynamic" and "etreplay record" in skip.reason


def test_the_operator_benchmark_and_the_dry_run_take_them(tmp_path, capsys):
    model, x = LAYERS["linear"]()
    folder = str(recorded(lambda: model(x).relu(), tmp_path))
    assert main(["ops", folder]) == 0
    assert "quantized::linear_dynamic" in capsys.readouterr().out
    assert main([folder, "--dry-run", "--strict"]) == 0
