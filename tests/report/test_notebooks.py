"""The notebooks, run in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem) for path in sorted(FOLDER.glob("*.ipynb"))],
)
def test_the_notebook_runs_and_shows_tables_and_plots(path):
    text = path.read_text()
    if "pt2" in path.name:  # Compiling GPT-2 takes minutes.
        text = text.replace("../traces/gpt2", "../tests/recordings/format1")
    text = text.replace("[2, 4, 8, 16, 32, 64, 128]", "[2, 8]")  # The batch sizes of the sweep.
    text = re.sub(r"(etreplay\.replay\(\w+)", r"\1, budget=0.1", text)
    notebook = nbformat.reads(text, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": FOLDER}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    shown = {kind for cell in cells for output in cell.outputs for kind in output.get("data", ())}
    assert all(cell.outputs for cell in cells)
    assert {"text/html", "image/png"} <= shown
