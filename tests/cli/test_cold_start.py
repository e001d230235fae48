"""Each command once in a process that starts from nothing, where a missing import cannot hide."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys, torch

model = torch.nn.Linear(64, 64)
for _ in range(20):
    model(torch.ones(int(sys.argv[1]), 64))
"""
# Each may use what those before it wrote.
COMMANDS = {
    f"record -o small -- {sys.executable} model.py 2": "small",
    f"record -o large -- {sys.executable} model.py 4": "large",
    "resize small large --sizes 2,4 --to 16 -o resized": "16",
    "share resized -o copy": "Wrote a copy",
    "inspect copy": "resized to 16",
    "small --iters 2 --json result.json": "replays in",
    "report result.json -o report.md": "",
    "compare result.json result.json --by work": "Unchanged",
    "ops small --iters 1": "aten::linear",
    "export small --to python -o step.py": "step.py",
    "ab small --repeats 3 --iters 1 --threshold 100000%": "3 rounds",
}


@pytest.mark.cold
def test_every_command(workplace):
    Path("model.py").write_text(SCRIPT)
    program = Path(sys.executable).with_name("etreplay")
    for command, expected in COMMANDS.items():
        done = subprocess.run([program, *command.split()], capture_output=True, text=True)
        assert done.returncode == 0 and expected in done.stdout + done.stderr, (command, done.stderr)
    assert "replays in" in Path("report.md").read_text()
