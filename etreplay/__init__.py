"""Replay PyTorch Execution Traces and compare the timings with the original.

    trace = etreplay.load("traces/gpt2")
    result = etreplay.replay(trace, repeats=5)
    etreplay.compare("base.json", result)

The names in `__all__` are the public interface. The subpackages may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from etreplay.core.errors import EtreplayError, InputError, ReplayError
from etreplay.core.version import VERSION as __version__

if TYPE_CHECKING:
    from etreplay import rules
    from etreplay.api.compare import compare
    from etreplay.api.replay import Result, replay
    from etreplay.api.resize import resize
    from etreplay.api.trace import Graph, Trace, load
    from etreplay.recorder.recorder import record

__all__ = [
    "EtreplayError",
    "Graph",
    "InputError",
    "ReplayError",
    "Result",
    "Trace",
    "__version__",
    "compare",
    "load",
    "record",
    "replay",
    "resize",
    "rules",
]

# Imported on first use, so that `compare` and `--help` start without torch.
_HOMES = {
    "Graph": "etreplay.api.trace",
    "Trace": "etreplay.api.trace",
    "load": "etreplay.api.trace",
    "Result": "etreplay.api.replay",
    "replay": "etreplay.api.replay",
    "resize": "etreplay.api.resize",
    "compare": "etreplay.api.compare",
    "record": "etreplay.recorder.recorder",
}


def __getattr__(name: str) -> Any:
    if name == "rules":
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
