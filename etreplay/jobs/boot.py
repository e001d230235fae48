"""The first code in a worker, run as a script by an interpreter that need not have etreplay installed."""

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _PackageFinder:
    """Finds a few named packages in the parent's environment, and nothing else of it."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _main() -> None:
    setup = json.loads(os.environ["ETREPLAY_WORKER"])
    sys.path[:] = setup["path"] or sys.path
    sys.meta_path.insert(0, _PackageFinder({"etreplay": setup["home"]}))
    sys.meta_path.append(_PackageFinder(setup["borrowed"]))
    from etreplay.jobs.serve import serve

    serve(setup["channel"])


if __name__ == "__main__":
    _main()
