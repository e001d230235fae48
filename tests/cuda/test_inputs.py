"""Pinned memory, and the state that kernels keep for themselves."""

import json
import threading

import pytest
import torch
from torch import nn
from torch.utils.data._utils.pin_memory import pin_memory

import etreplay
from benchmarks.prepared import prepared
from benchmarks.zoo import record_plain
from etreplay.program.interpreter import Interpreter
from tests.cuda.steps import launches_of, replayed, rewrite
from tests.export.exporting import export, run_alone
from tests.observe import observe
from tests.ops.benchmarking import ops
from tests.replaying import names, recorded

pytestmark = pytest.mark.gpu
COPIES = ["HtoD (Pinned -> Device)", "HtoD (Pageable -> Device)", "DtoH (Device -> Pinned)"]


def copying_step():
    pinned, pageable, target = torch.randn(64).pin_memory(), torch.randn(64), torch.empty(64).pin_memory()
    return lambda: target.copy_(pinned.cuda(non_blocking=True) + pageable.cuda(), non_blocking=True)


def copies(trace, folder):
    return [
        each["name"].removeprefix("Memcpy ")
        for each in launches_of(trace, folder)
        if "Memcpy" in each["name"]
    ]


def test_the_profile_tells_which_inputs_were_pinned(tmp_path):
    assert copies(record_plain(copying_step(), tmp_path / "trace"), tmp_path) == COPIES


def test_so_does_the_recorder_and_it_leaves_no_op_of_its_own(tmp_path):
    trace = recorded(copying_step(), tmp_path / "trace")
    (trace / "rank0.kineto.json").unlink()
    assert copies(trace, tmp_path) == COPIES
    assert "is_pinned" not in (trace / "rank0.et.json").read_text()


def test_an_input_that_was_pinned_already_is_not_pinned_again(tmp_path):
    batch = torch.randn(64).pin_memory()
    replayed(observe(lambda: batch.pin_memory().cuda(non_blocking=True), tmp_path))


@pytest.mark.parametrize("mode", ["eager", "cuda-graph", "pt2"])
@pytest.mark.parametrize("download", [True, False])
def test_the_host_waits_for_a_copy_before_it_uses_the_memory(tmp_path, monkeypatch, mode, download):
    monkeypatch.setenv("NULL_GPU_KERNEL_US", "20000")  # About what the product takes on a real GPU.
    large, on_host = torch.randn(8192, 8192, device="cuda"), torch.zeros(8192).pin_memory()

    def step():
        row = (large @ large)[0]
        on_host.copy_(row, non_blocking=True) if download else row.copy_(on_host, non_blocking=True)
        torch.cuda.synchronize()
        on_host[:4096].view(64, 64).addmm_(torch.ones(64, 64), torch.ones(64, 64))

    trace = recorded(step, tmp_path / "trace")
    [copy] = [each for each in launches_of(trace, tmp_path, mode=mode) if "Pinned" in each["name"]]
    events = json.loads((tmp_path / "replayed.json").read_text())["traceEvents"]
    assert (
        max(each["ts"] for each in events if each["name"].startswith(("aten::addmm", "aten::mm")))
        > copy["ts"]
    )
    replayed(trace, mode=mode)
    assert etreplay.replay(trace, mode=mode, dry_run=True).coverage.skipped == []
    if mode == "eager" and download:
        assert len(run_alone(export(trace, "python", tmp_path / "step.py"))) == 2


def test_an_exported_script_pins_them_too(tmp_path):
    script = export(recorded(copying_step(), tmp_path / "trace"), "python", tmp_path / "step.py")
    assert script.read_text().count("pin_memory=True") == 2 and len(run_alone(script)) == 2


@pytest.mark.parametrize("uploads", [False, True])
def test_a_thread_that_only_pins_batches_is_no_part_of_the_step(tmp_path, uploads):
    batch, weights = {"images": torch.randn(64)}, torch.randn(64, device="cuda")

    def load():
        pinned = pin_memory(batch)
        return uploads and pinned["images"].cuda()

    def step():
        thread = threading.Thread(target=load)
        thread.start()
        thread.join()
        weights.sin()

    trace = recorded(step, tmp_path)
    assert "aten::pin_memory" in (trace / "rank0.et.json").read_text()
    found = names(etreplay.replay(trace, iters=1))
    assert ("pin_memory" in found) == uploads and "sin" in found


def training(module, *shape):
    module, inputs = module.cuda(), torch.randn(shape, device="cuda", requires_grad=True)
    return lambda: (module.zero_grad(), module(inputs)[0].sum().backward())


def resize_bytes(size):
    """As if another GPU or release had recorded it, where every buffer of bytes had `size`."""

    def change(trace):
        for side in (node[side] for node in trace["nodes"] for side in ("inputs", "outputs")):
            for value, shape, kind in zip(side["values"], side["shapes"], side["types"], strict=True):
                if kind == "Tensor(unsigned char)" and value[3]:
                    value[3], shape[:] = size, [size]

    return change


@pytest.mark.parametrize(
    ("make_step", "name", "position"),
    [
        (lambda: training(nn.LSTM(8, 8, 2, dropout=0.5), 4, 2, 8), "aten::_cudnn_rnn", 20),
        (lambda: training(nn.BatchNorm2d(8), 4, 8, 2, 2), "aten::cudnn_batch_norm", 8),
    ],
    ids=["rnn", "batch_norm"],
)
def test_backward_gets_the_reserve_space_that_forward_made_here(tmp_path, make_step, name, position):
    path = record_plain(make_step(), tmp_path, kineto=False)
    rewrite(path, resize_bytes(24))
    replayed(path)
    ops(path, tmp_path, "--strict")

    with prepared(path) as runner:
        interpreter, seen = Interpreter(runner.program.inputs, runner.inputs.tensors), {}
        for each in runner.program.instructions:
            seen[each.op.name] = interpreter.lookup(each.args), (returned := interpreter.call(each))
            interpreter.finish(each, returned)
    forward = seen.get(name) or seen["aten::_batch_norm_impl_index"]
    assert seen[f"{name}_backward"][0][position] is forward[1][3]
    if name == "aten::_cudnn_rnn":
        own = torch._cudnn_init_dropout_state(0.5, True, 0, dtype=torch.uint8, device="cuda")
        assert forward[0][-1].shape == own.shape


def test_saved_contents_do_not_replace_attentions_random_state(tmp_path):
    heads = torch.randn(3, 2, 2, 16, 32, device="cuda", requires_grad=True)
    with etreplay.record(tmp_path, warmup=1, iters=1, profiled=1, save_data=True) as recorder:
        while not recorder.done:
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
                nn.functional.scaled_dot_product_attention(*heads, dropout_p=0.5).sum().backward()
            recorder.step()
    assert any(
        "data" in node
        for node in json.loads((tmp_path / "rank0.recording.json").read_text())["nodes"].values()
    )
    assert replayed(tmp_path).inputs.recorded == 0
