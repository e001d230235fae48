"""The libraries of the notebook extra, and what the plots share."""

import importlib
from typing import Any

from etreplay.errors import InputError
from etreplay.report.text import clipped, printable

COLOURS = {
    "data": "#8a8f98",
    "forward": "#3b82d6",
    "backward": "#e8873a",
    "optimizer": "#36a77c",
    "collective": "#a565c9",
}
GREY = "#68717d"


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this view needs {module}. Install it with etreplay's `notebook` extra.") from error


def new_axes(ax: Any, width: float, height: float) -> Any:
    """`ax` if the caller gave one, else the axes of a new figure of this size in inches."""
    if ax is None:
        _, ax = require("matplotlib.pyplot").subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def plot_text(text: object, limit: int = 60) -> str:
    """A pair of dollar signs would make matplotlib parse a name as a formula."""
    return clipped(printable(text), limit).replace("$", r"\$")


def colour_key(kind: str | None, phase: str | None) -> str:
    return "collective" if kind in ("collective", "wait") else str(phase)


def add_legend(ax: Any, keys: set[str]) -> None:
    patch = require("matplotlib.patches").Patch
    handles = [patch(color=colour, label=key) for key, colour in COLOURS.items() if key in keys]
    if len(handles) > 1:
        style = {"frameon": False, "fontsize": "small", "handlelength": 1, "columnspacing": 1}
        ax.legend(handles=handles, ncols=4, loc="upper center", bbox_to_anchor=(0.5, 1.0), **style)
