"""Runs at the start of every Python process below `etreplay record`, and waits for torch to be imported."""

import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _TorchFinder:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: types.ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _install()

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _install() -> None:
    # The script may run in an environment without etreplay. The recorder needs only torch, so it is loaded
    # from here, without the package's __init__ and the dependencies that it brings.
    if "etreplay" not in sys.modules and importlib.util.find_spec("etreplay") is None:
        package = types.ModuleType("etreplay")
        package.__path__ = [_PACKAGE]
        sys.modules["etreplay"] = package
    try:
        importlib.import_module("etreplay.recorder.steps.automatic").install()
    except Exception as error:
        print(f"etreplay: cannot record in {sys.executable}: {error!r}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Python imports one sitecustomize only, and this one stands in front of any other."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    if "ETREPLAY_RECORD" in os.environ:
        if "torch" in sys.modules:  # A .pth file runs before this one, and may have imported it.
            _install()
        else:
            sys.meta_path.insert(0, _TorchFinder())
    _run_hidden_sitecustomize()
