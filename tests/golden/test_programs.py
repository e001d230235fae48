"""The printed graph and programs of small traces, so that a change to a stage or a pass shows as a diff.

After a change that is meant, `ETREPLAY_UPDATE_GOLDEN=1 make test` writes the files again.
"""

import os
import re
from pathlib import Path

import pytest
import torch

from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.program.lowering.lower import lower
from etreplay.program.passes import MODES, run_passes
from etreplay.program.placement import Placement
from etreplay.trace.job import open_job

HERE = Path(__file__).parent
TRACES = sorted((HERE / "traces").iterdir())
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def printed(path):
    graph = build_graph(open_job(path).read(), Options())
    recorded_on = GPU if path.name.startswith("cuda") else CPU
    runs = [(mode, GPU if mode.endswith("cuda-graph") else recorded_on) for mode in MODES]
    if recorded_on == GPU:
        runs.append(("eager", CPU))  # With substitutes.
    parts = [f"{graph}\n"]
    for mode, device in runs:
        with torch.no_grad():
            program = run_passes(lower(graph, Placement(graph.devices, device)), MODES[mode])
        notes = [*program.plan.get("summary", ())]
        notes += [
            f"Break at node {each['node']}: {each['reason']}" for each in program.plan.get("breaks", ())
        ]
        notes += [f"Skipped node {node}: {reason}" for node, reason in program.skipped.items()]
        parts.append(
            "".join(f"# {line}\n" for line in (f"==== {mode} on {device.type}", *notes)) + str(program)
        )
    return "\n".join(parts)


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.name)
def test_the_printed_programs_are_as_saved(path):
    saved = HERE / "programs" / f"{path.name}.txt"
    if os.environ.get("ETREPLAY_UPDATE_GOLDEN"):
        saved.write_text(printed(path))
    assert printed(path) == saved.read_text()


def test_the_architecture_page_shows_what_is_printed():
    path, page = HERE / "traces/cpu_three_ops", HERE.parents[1] / "docs/architecture.md"
    shown = re.findall(r"```(?:text|python)\n(.*?)```", page.read_text(), re.DOTALL)
    everything = f"{open_job(path).read()}\n{printed(path)}"
    assert len(shown) == 4
    assert [block for block in shown if block not in everything] == []
