"""The folder of kernel sources and tensor dumps that goes with a trace."""

import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from etreplay.trace.listing import RESOURCES_SUFFIX
from etreplay.trace.source import Source
from etreplay.trace.triton import embedded_kernels

_DUMP = re.compile(r"nid_([0-9]{1,19})_tid_([0-9]{1,9})\.dat")


def resource_folders(trace: Path) -> list[Path]:
    """x.json has x_resources. x.json.gz has x.json_resources, or x_resources if it was compressed later."""
    once = trace.with_name(trace.stem)
    return [path.with_name(path.name + RESOURCES_SUFFIX) for path in (once, once.with_name(once.stem))]


class Resources:
    """Names are looked up among the folder's own regular files, so none can lead out of it."""

    def __init__(self, trace: Source, packed: dict[Path, Source]) -> None:
        self._folders = resource_folders(trace.path)
        self._packed = packed if trace.archive else None

    @cached_property
    def _files(self) -> dict[str, Source]:
        if self._packed is not None:
            return {
                path.name: source for path, source in self._packed.items() if path.parent in self._folders
            }
        files = {}
        for folder in self._folders:
            try:
                for entry in [] if folder.is_symlink() else list(os.scandir(folder)):
                    if entry.is_file(follow_symlinks=False):
                        files[entry.name] = Source(Path(entry.path), entry.stat().st_size)
            except OSError:
                continue
        return files

    @cached_property
    def _embedded(self) -> dict[str, bytes]:
        modules = (source.read() for name, source in self._files.items() if name.endswith(".py"))
        return {name: kernel for module in modules for name, kernel in embedded_kernels(module).items()}

    def read(self, name: str) -> bytes | None:
        name = re.split(r"[/\\]", name)[-1]  # Some releases wrote a cache path.
        return self._files[name].read() if name in self._files else self._embedded.get(name)

    def size(self, name: str) -> int | None:
        return self._files[name].size if name in self._files else None

    def loader(self, name: str) -> Callable[[], bytes]:
        return self._files[name].read

    def dumps(self) -> dict[int, dict[int, str]]:
        """File names by node id and tensor index."""
        found: dict[int, dict[int, str]] = {}
        for name in self._files:
            if dump := _DUMP.fullmatch(name):
                found.setdefault(int(dump[1]), {})[int(dump[2])] = name
        return found
