"""Real recordings, through the real commands."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import etreplay
from etreplay.analysis.breakdown.differences import differences
from tests.observe import observe

ROOT = Path(__file__).parents[2]
MODEL = """
def forward(x, weight):
    for _ in range({products}):
        x = x @ weight
    return x
"""
ENDLESS_TRAINING = """
import torch
from the_model import forward
weight = torch.nn.Parameter(torch.eye(192))
optimizer = torch.optim.SGD([weight], lr=0.0)
while True:
    forward(torch.randn(192, 192), weight).sum().backward()
    optimizer.step()
"""


def record(folder, kineto=False):
    folder.mkdir(parents=True)
    x = torch.randn(256, 256)

    def step():
        x.relu().sin() @ x

    step()
    return observe(step, folder, kineto=kineto)


def test_an_op_inflated_in_the_kineto_file_heads_the_differences(tmp_path):
    record(tmp_path / "trace", kineto=True)
    path = tmp_path / "trace" / "trace.kineto.json"
    profile = json.loads(path.read_text())
    [inflated] = [event for event in profile["traceEvents"] if event.get("name") == "aten::sin"]
    end, extra_us = inflated["ts"] + inflated["dur"], 2e6
    for event in profile["traceEvents"]:
        if event is not inflated and event.get("ts", 0) >= end:
            event["ts"] += extra_us
    inflated["dur"] += extra_us
    path.write_text(json.dumps(profile))
    result = etreplay.replay(etreplay.load(tmp_path / "trace"), iters=3, warmup=1)
    first = differences(result, "op")[0]
    assert first.name == "aten::sin" and first.original_us > extra_us


def test_the_documented_github_actions_recipe_catches_a_slower_model_that_is_installed(tmp_path):
    recipe = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "regressions.md").read_text(), re.S)[1]
    script = re.search(r"SCRIPT: (.*)", recipe)[1]
    for side, products in (("base", 1), ("new", 30)):
        for name, text in ((script, ENDLESS_TRAINING), ("src/the_model/__init__.py", MODEL)):
            (tmp_path / side / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / side / name).write_text(text.format(products=products))
    summary = tmp_path / "summary"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(tmp_path / "new" / "src"),  # As `pip install -e new` leaves it.
        "SCRIPT": script,
        "GITHUB_STEP_SUMMARY": str(summary),
    }
    statuses, summaries = [], []
    for command in re.findall(r"- run: (.*)", recipe):
        summary.write_text("")  # Each step of a job has its own.
        statuses.append(
            subprocess.run(command, shell=True, cwd=tmp_path, env=environment, timeout=300).returncode
        )
        summaries.append(summary.read_text())
    assert statuses == [0, 0, 1, 1]
    assert all(re.search(r"\A## REGRESSION.*\| aten::(mm|matmul) ", text, re.S) for text in summaries[2:])
    assert "<failure" in (tmp_path / "gate.xml").read_text()
