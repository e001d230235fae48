import ast
import builtins
import dis
import json
import os
import runpy
import socket
import subprocess
import sys
from types import CodeType, SimpleNamespace

import pytest
import torch
from torch.profiler import profile

from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.export.bundle import Bundle
from etreplay.export.statements import Statements
from etreplay.jobs.source import JobSource
from etreplay.operators import rules
from etreplay.options import Options
from etreplay.runtime.session import Session
from tests.export.exporting import WITHOUT_ETREPLAY, export, run_alone
from tests.observe import observe
from tests.replaying import edited, rename, schema_of


def built(script):
    """The script's inputs and step, made as it makes them."""
    names = runpy.run_path(str(script))
    placement = names["lib_placement"].Placement([], torch.device("cpu"))
    variables, step = names["rank_0"](placement, 60)
    storages = list(dict.fromkeys(var.storage for var in variables))
    program = SimpleNamespace(inputs=variables, input_storages=storages, placement=placement)
    return names["lib_inputs"].Inputs(program, 0), step


def calls_of(inputs, step):
    inputs.restore()
    with torch.no_grad(), profile(record_shapes=True) as profiler:
        step()
    outermost = (event for event in profiler.events() if event.cpu_parent is None)
    return [(event.name, event.input_shapes, event.concrete_inputs) for event in outermost]


@pytest.mark.parametrize("name", ["gpt2", "lstm", "expert_routing", "embedding_bags"])
def test_the_script_makes_the_calls_of_a_replay_on_the_same_values(tmp_path, name):
    trace = record_plain(WORKLOADS[name].build(), tmp_path, kineto=False)
    inputs, step = built(export(trace, "python", tmp_path / "step.py"))
    with Session(JobSource(trace).read(0), Options()).prepared() as session:
        assert calls_of(inputs, lambda: step(inputs.tensors)) == calls_of(session.inputs, session.runner.step)
    for own, replays in zip(inputs.tensors, session.inputs.tensors, strict=True):
        torch.testing.assert_close(own, replays, rtol=0, atol=0, check_stride=True)


def test_the_script_needs_only_torch_and_times_itself(tmp_path, request):
    script = export(request.config.rootpath / "traces/resnet", "python", tmp_path / "step.py", "--threads", 1)
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}
    assert len(run_alone(script)) == 2


def test_ddp_runs_on_two_ranks(tmp_path, request):
    script = export(request.config.rootpath / "traces/ddp", "python", tmp_path / "step.py", "--threads", 1)
    assert "= all_reduce_" in script.read_text()
    (tmp_path / "blocked.py").write_text(WITHOUT_ETREPLAY)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *torchrun.split(), *["blocked.py", "step.py", "--iters", "2", "--warmup", "0"]]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of 2 steps, 2 rank(s)") == 1


def test_a_job_started_alone_says_how_to_start_it(tmp_path, request, monkeypatch, capsys):
    script = export(request.config.rootpath / "traces/ddp", "python", tmp_path / "step.py", "--ops", "comms")
    monkeypatch.setattr(sys, "argv", [str(script)])
    with pytest.raises(SystemExit):
        runpy.run_path(str(script), run_name="__main__")
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err


def test_every_built_in_substitute_can_be_copied():
    functions = {rule.function for found in rules._substitutes.values() for rule in found}
    functions = [function for function in functions if function.__module__.startswith("etreplay.")]
    bundle = Bundle()
    paths = list(map(Statements(None, bundle).value, functions))
    names = {"SimpleNamespace": SimpleNamespace, "torch": torch}
    exec(f"from __future__ import annotations\n{bundle.source()}", names)
    assert len(functions) > 30
    for function, path in zip(functions, paths, strict=True):
        assert eval(path, names).__code__.co_varnames == function.__code__.co_varnames
    # A name that no section provides would be looked up among the script's globals.
    looked_up = global_names(compile(f"from __future__ import annotations\n{bundle.source()}", "", "exec"))
    assert looked_up - set(dir(builtins)) <= names.keys()


def global_names(code):
    inner = (global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*inner)


def test_a_gpu_trace_becomes_a_script_with_substitutes(corpus, tmp_path):
    trace = corpus / "resnet-1.1.1"
    flags = ["--device", "cpu", "--dry-run"]
    text = export(trace, "python", tmp_path / "cpu.py", *flags).read_text()
    assert "substituted by" in text and "lib_batch_norm." in text
    text = export(trace, "python", tmp_path / "gpu.py", "--device", "cuda", "--dry-run").read_text()
    assert "substituted by" not in text and "device='cuda:0'" in text
    compile(text, "gpu.py", "exec")


def test_a_failing_op_is_left_out_as_in_a_replay(tmp_path, capsys):
    x = torch.randn(4, 4)

    def break_dim(node):
        if node["name"] == "aten::cumsum":
            node["inputs"]["values"][1] = 7

    trace = edited(observe(lambda: x.cumsum(1).sin(), tmp_path), break_dim)
    script = export(trace, "python", tmp_path / "step.py")
    inputs, step = built(script)
    assert [name for name, *_ in calls_of(inputs, lambda: step(inputs.tensors))] == ["aten::sin"]
    assert "aten::cumsum: it failed here" in script.read_text()
    assert "leaves out aten::cumsum" in capsys.readouterr().err


ODD_TEXTS = [
    "x\nMARK = 1",
    "x\rMARK = 1",
    "x\u2028MARK = 1\x0c\x00",
    "');MARK = 1;('",
    '"""\nMARK = 1\n"""',
    "coding: utf-7 +AAo-MARK = 1 \\",
]


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_no_text_of_the_trace_becomes_code(tmp_path, text):
    x = torch.randn(4)
    name = f"lib::text_{ODD_TEXTS.index(text)}"
    rules.substitute(name, by=text)(takes_anything)

    def change(node):
        if node["name"] == "aten::gelu":
            node["inputs"]["values"][1] = text
            schema_of(node)["value"] = f"{name}(Tensor self, *, str MARK) -> Tensor"
        rename("aten::cos", f"lib::{text}")(node)
        if node["name"] == "aten::sin":
            node["name"] = text

    trace = edited(observe(lambda: torch.nn.functional.gelu(x).sin().cos(), tmp_path), change)
    trace = trace.rename(trace.with_name("coding=utf-7 MARK.json"))
    source = export(trace, "python", tmp_path / "step.py").read_bytes()
    tree = ast.parse(source)
    assert source.isascii() and b"coding" not in b"".join(source.splitlines()[:2])
    assert "MARK" not in {
        getattr(node, key, None) for node in ast.walk(tree) for key in ("id", "arg", "attr")
    }
    assert text in {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}


def takes_anything(x, **_):
    return x.clone()


def test_a_substitute_keeps_what_it_captured(tmp_path):
    x, power = torch.randn(4), 7

    @rules.substitute("lib::by_a_closure")
    def raised(x):
        return torch.pow(x, power)

    trace = edited(observe(x.sin, tmp_path), rename("aten::sin", "lib::by_a_closure"))
    inputs, step = built(export(trace, "python", tmp_path / "step.py"))
    assert calls_of(inputs, lambda: step(inputs.tensors)) == [("aten::pow", [[4], []], [None, 7])]


def test_a_substitute_that_cannot_be_copied_is_refused(tmp_path, capsys):
    x = torch.randn(4)
    rules.substitute("lib::by_a_lambda")(lambda x: x + 1)
    trace = edited(observe(x.sin, tmp_path), rename("aten::sin", "lib::by_a_lambda"))
    assert not export(trace, "python", tmp_path / "step.py", status=2).exists()
    assert "--skip 'lib::by_a_lambda'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("form", "flags", "message"),
    [
        ("python", ["--result", "r.json"], "--result"),
        ("dot", ["--iters", "3"], "only for --to python"),
    ],
)
def test_flags_of_another_format_are_refused(tmp_path, capsys, form, flags, message):
    export(tmp_path, form, tmp_path / "out", *flags, status=2)
    assert message in capsys.readouterr().err


def test_the_trace_is_never_overwritten(tmp_path):
    trace = observe(torch.randn(4).sin, tmp_path)
    export(tmp_path, "python", trace, status=2)
    assert json.loads(trace.read_text())["nodes"]


def test_a_sparse_input_is_stood_in_for(tmp_path):
    edges, features = torch.eye(30).to_sparse(), torch.randn(30, 4)
    trace = observe(lambda: torch.sparse.mm(edges, features), tmp_path)
    assert len(run_alone(export(trace, "python", tmp_path / "step.py"))) == 2
