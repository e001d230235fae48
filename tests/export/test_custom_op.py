"""The example of docs/extending.md, through every command that it is good for."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from etreplay.cli.main import main
from etreplay.operators import rules
from etreplay.runtime.plugins import load_modules
from tests.export.exporting import export, run_alone

ROOT = Path(__file__).parents[2]
EXAMPLE, OP = str(ROOT / "examples/custom_op.py"), "example::ragged_sum"


@pytest.fixture(scope="module")
def example():
    load_modules([EXAMPLE])
    return sys.modules["custom_op"]


@pytest.fixture(scope="module")
def trace(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ragged")
    example.record(folder)
    return str(folder)


def test_it_replays_with_its_rule_and_not_without(trace, monkeypatch, capsys):
    command = [trace, "--import", EXAMPLE, "--strict", "--verify", "--iters", "1"]
    assert main(command) == 0
    monkeypatch.delitem(rules._input_rules, OP)
    assert main(command) == 3
    assert "order must be a permutation" in capsys.readouterr().err


def test_it_is_benchmarked_alone(trace, tmp_path):
    saved = tmp_path / "ops.json"
    assert main(["ops", trace, "--import", EXAMPLE, "--name", "ragged_sum", "--json", str(saved)]) == 0
    [row] = json.loads(saved.read_text())["ops"]
    assert (row["name"], row["status"]) == (OP, "replayed")


def test_its_script_needs_the_operator_but_not_the_rules(trace, tmp_path):
    script = export(trace, "python", tmp_path / "step.py", "--import", EXAMPLE)
    lines = Path(EXAMPLE).read_text().partition("@ragged_sum.register_fake")[0].splitlines(keepends=True)
    (tmp_path / "operator_alone.py").write_text(
        "".join(line for line in lines if not line.startswith(("import etreplay", "from etreplay")))
    )
    assert len(run_alone(script, "--import", "operator_alone.py")) == 2
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode and f"{OP} is not registered" in done.stderr


def test_its_substitute_computes_the_same_and_goes_into_a_script(example, trace, tmp_path):
    arguments = torch.randn(9, 2), torch.tensor([0, 4, 4, 9]), torch.tensor([2, 0, 1])
    torch.testing.assert_close(example.ragged_sum_on_gpu(*arguments), example.ragged_sum(*arguments))
    text = export(trace, "python", tmp_path / "gpu.py", "--device", "cuda", "--dry-run").read_text()
    assert "def ragged_sum_on_gpu" in text and "in place of example::ragged_sum" in text


def test_the_manual_quotes_the_example():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert len(blocks) >= 2 and all(block in Path(EXAMPLE).read_text() for block in blocks)
