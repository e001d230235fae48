import ast
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.profiler import profile

from benchmarks.prepared import prepared
from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.export import harness
from etreplay.export.copies import Copies, name_of_copy
from etreplay.operators import rules
from etreplay.program import library
from tests.export.exporting import WITHOUT_ETREPLAY, export, run_alone
from tests.observe import observe
from tests.replaying import edited, rename, schema_of


def built(script):
    """The script's first inputs and its step, made as it makes them."""
    names = runpy.run_path(str(script))
    inputs, step, _ = names["rank_0"](torch.device("cpu"), 60)
    return next(inputs), step


def calls_of(step):
    torch.manual_seed(0)
    with torch.no_grad(), profile(record_shapes=True) as profiler:
        step()
    outermost = (event for event in profiler.events() if event.cpu_parent is None)
    return [(event.name, event.input_shapes, event.concrete_inputs) for event in outermost]


def with_plugin(folder, name, text):
    """The script for a trace of `lib::NAME`, for which `text` registers a substitute."""
    (folder / f"{name}.py").write_text(f"import torch\nfrom etreplay import rules\n{text}")
    trace = edited(observe(torch.randn(4).sin, folder), rename("aten::sin", f"lib::{name}"))
    script = export(trace, "python", folder / "step.py", "--import", folder / f"{name}.py")
    (folder / f"{name}.py").unlink()
    return script


@pytest.mark.parametrize("name", ["gpt2", "lstm", "expert_routing", "embedding_bags"])
def test_the_script_makes_the_calls_of_a_replay_on_the_same_values(tmp_path, name):
    trace = record_plain(WORKLOADS[name].build(), tmp_path, kineto=False)
    inputs, step = built(export(trace, "python", tmp_path / "step.py"))
    with prepared(trace) as runner:
        runner.inputs.restore()
        assert calls_of(lambda: step(inputs)) == calls_of(runner.step)
        printed = textwrap.indent(str(runner.program), "    ")
    assert printed in (tmp_path / "step.py").read_text()
    for own, replays in zip(inputs, runner.inputs.tensors, strict=True):
        torch.testing.assert_close(own, replays, rtol=0, atol=0, check_stride=True)


@pytest.mark.cold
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


def test_three_ops_make_a_short_script(tmp_path, request):
    script = export(
        request.config.rootpath / "tests/golden/traces/cpu_three_ops", "python", tmp_path / "step.py"
    )
    assert len(script.read_text().splitlines()) < 200
    assert len(run_alone(script)) == 2


def test_every_function_that_a_script_may_get_stands_alone(tmp_path):
    copies = Copies()
    for module in (library, harness):
        for value in vars(module).values():
            if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == module.__name__:
                copies.function(value)
    assert len(copies.functions) > 25
    (tmp_path / "all.py").write_text("\n".join([*copies.imports, *copies.functions.values()]))
    subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", tmp_path], check=True
    )


def test_every_built_in_substitute_loads_from_its_copy(tmp_path):
    origins = [origin for origin in rules._by_origin if origin[0].startswith("etreplay.")]
    assert len(origins) > 30
    copies = Copies()
    lines = [f"FOLDER = {copies.function(harness.unpack)}(FILES)"]
    for home, what, number in origins:
        lines.append(copies.module(home))
        lines.append(f"{copies.module(rules.__name__)}.with_origin{(name_of_copy(home), what, number)!r}")
    parts = [*copies.imports, *copies.functions.values(), f"FILES = {copies.files_literal()}", *lines]
    (tmp_path / "all.py").write_text("\n".join(parts))
    subprocess.run([sys.executable, "-c", WITHOUT_ETREPLAY, tmp_path / "all.py"], check=True)


def test_a_gpu_trace_becomes_a_script_with_substitutes(corpus, tmp_path):
    trace = corpus / "resnet-1.1.1"
    flags = ["--device", "cpu", "--dry-run"]
    text = export(trace, "python", tmp_path / "cpu.py", *flags).read_text()
    assert "substituted by" in text and "substitutes/batch_norm.py" in text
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
    assert [name for name, *_ in calls_of(lambda: step(inputs))] == ["aten::sin"]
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


SUBSTITUTES = {
    "a_closure": """
def register(power):
    @rules.substitute("lib::a_closure")
    def raised(x):
        print("ran", power)
        return torch.pow(x, power)
register(7)
""",
    "a_lambda": 'rules.substitute("lib::a_lambda")(lambda x: print("ran 7") or x + 1)',
    "a_method": """
class Ran(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        print("ran 7")
        return x + 1
rules.substitute("lib::a_method")(Ran.apply)
""",
    "a_name_of_the_scripts": """
@rules.substitute("lib::a_name_of_the_scripts")
def import_module(x):
    print("ran 7")
    return x + 1
""",
    "after_one_that_the_script_lacks": """
import sys
if "pytest" in sys.modules:
    rules.substitute("lib::unused")(lambda x: x)
rules.substitute("lib::after_one_that_the_script_lacks")(lambda x: print("ran 7") or x + 1)
rules.substitute("lib::wrong")(lambda x: x + 1)
""",
    "odd_text": """
import etreplay
from etreplay.rules import Between
TABLE = {"caf\u00e9 ''' \\\\": Between(0, 7)}
@etreplay.rules.substitute("lib::odd_text")
def step(x):
    [(key, domain)] = TABLE.items()
    print("ran", domain.high if len(key) == 10 else key)
    return x.clone()
""",
}


@pytest.mark.parametrize("name", SUBSTITUTES)
def test_a_users_substitute_runs_in_the_script(tmp_path, name):
    script = with_plugin(tmp_path, name, SUBSTITUTES[name])
    command = [sys.executable, "-c", WITHOUT_ETREPLAY, script, "--iters", "2", "--warmup", "0"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.count("ran 7") == 2


def test_a_substitute_keeps_its_neighbours(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "neighbour.py").write_text("ONE = 1")
    (tmp_path / "table.txt").write_text("2")
    text = """
import pathlib, neighbour
TWO = int(pathlib.Path(__file__).with_name("table.txt").read_text())
rules.substitute("lib::sociable")(lambda x: x * TWO + neighbour.ONE)
"""
    script = with_plugin(tmp_path, "sociable", text)
    (tmp_path / "neighbour.py").unlink()
    assert "may need the files beside it" in capsys.readouterr().err
    assert len(run_alone(script)) == 2


def test_the_script_imports_a_file_by_its_path(tmp_path):
    script = export(observe(torch.randn(4).sin, tmp_path), "python", tmp_path / "step.py")
    (tmp_path / "lib").mkdir()
    for name in ("step.py", "ops.v2.py"):
        (tmp_path / "lib" / name).write_text("open(__file__ + '.loaded', 'w').close()")
        run_alone(script, "--import", tmp_path / "lib" / name)
        assert (tmp_path / "lib" / f"{name}.loaded").exists()
    done = subprocess.run([sys.executable, script, "--import", "nope"], capture_output=True, text=True)
    assert done.returncode == 2 and "--import nope failed" in done.stderr and "Traceback" not in done.stderr


def test_a_switch_that_a_flag_sets_to_its_default_is_in_the_script(tmp_path):
    script = export(observe(torch.randn(4).sin, tmp_path), "python", tmp_path / "step.py", "--no-tf32")
    assert ".write({'tf32': False})" in script.read_text()


def test_recorded_switches_reach_the_script(tmp_path):
    def benchmarks_cudnn(script):
        check = f"import runpy, sys, torch; runpy.run_path({str(script)!r})['rank_0'](torch.device('cpu'), 1)"
        check += "; print(torch.backends.cudnn.benchmark)"
        return subprocess.run(
            [sys.executable, "-c", check], capture_output=True, text=True, check=True
        ).stdout

    trace = observe(torch.randn(4).sin, tmp_path)
    assert benchmarks_cudnn(export(trace, "python", tmp_path / "step.py", "--cudnn-benchmark")) == "True\n"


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
