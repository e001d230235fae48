"""A recording knows which module registered each custom operator."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.record.scripts import run, script

pytestmark = pytest.mark.usefixtures("workplace")

LIBRARIES = {
    "decorated": """
@torch.library.custom_op("decorated::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2
""",
    "defined": """
torch.library.define("defined::twice", "(Tensor x) -> Tensor")
torch.library.impl("defined::twice", "cpu")(lambda x: x * 2)
""",
    "by_hand": """
library = torch.library.Library("by_hand", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * 2, "CPU")
""",
}


def replay(*flags):
    command = sys.executable, "-m", "etreplay", "out", "--iters", "1", *flags
    return subprocess.run(command, capture_output=True, text=True)


def test_the_hint_gives_the_exact_import_and_nothing_is_imported_unasked():
    Path("acme").mkdir()
    for name, source in LIBRARIES.items():
        Path("acme", f"{name}.py").write_text(f"import torch\nprint('imported')\n{source}")
    loop = """
        from acme import by_hand, decorated, defined
        for _ in range(9):
            x = torch.ops.by_hand.twice(torch.ones(2, 4))
            train(torch.ops.decorated.twice(torch.ops.defined.twice(x)))
    """
    assert run(*script(loop)) == 0
    without = replay()
    said = " ".join((without.stdout + without.stderr).split())
    assert "imported" not in without.stdout.splitlines()
    assert all(f"--import acme.{name}" in said for name in LIBRARIES)
    assert replay("--strict", *(f"--import=acme.{name}" for name in LIBRARIES)).returncode == 0
