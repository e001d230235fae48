"""The folder of kernel sources and tensor dumps that goes with a trace."""

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from etreplay.core.files import uncompressed_name
from etreplay.trace.et.kernel_files import embedded_kernels, file_name
from etreplay.trace.parsing.source import Source

_DUMP = re.compile(r"nid_([0-9]{1,19})_tid_([0-9]{1,9})\.dat")
RESOURCES_SUFFIX = "_resources"


def resource_folders(trace: Path) -> list[Path]:
    """x.json has x_resources. x.json.gz has x.json_resources, or x_resources if it was compressed later."""
    plain = Path(uncompressed_name(trace.name))
    return [trace.with_name(name + RESOURCES_SUFFIX) for name in (plain.name, plain.stem)]


class Resources:
    """The files of a resources folder. Only its own regular files are found, so no name leads out of it."""

    def __init__(self, trace: Source, packed: dict[Path, Source]) -> None:
        self._folders = resource_folders(trace.path)
        self._packed = packed if trace.archive else None

    @cached_property
    def _files(self) -> dict[str, Source]:
        """The files, by the names that they had before any `gzip -r`."""
        return {uncompressed_name(source.path.name): source for source in self.sources()}

    def sources(self) -> list[Source]:
        if self._packed is not None:
            return [source for path, source in self._packed.items() if path.parent in self._folders]
        found = []
        for folder in self._folders:
            with suppress(OSError):
                if folder.is_symlink():
                    continue
                for entry in list(os.scandir(folder)):
                    if entry.is_file(follow_symlinks=False):
                        found.append(Source(Path(entry.path), entry.stat().st_size))
        return found

    @cached_property
    def _embedded(self) -> dict[str, bytes]:
        """torch's observer saves only the modules that Python loaded, and so no kernel from a cache."""
        modules = (self.content(name) for name in self._files if name.endswith(".py"))
        return {
            file_name(kernel): kernel for module in modules for kernel in embedded_kernels(module).values()
        }

    def read(self, name: str) -> bytes | None:
        name = re.split(r"[/\\]", name)[-1]  # Some releases wrote a cache path.
        return self.content(name) if name in self._files else self._embedded.get(name)

    def size(self, name: str) -> int | None:
        if name not in self._files:
            return None
        return len(self.content(name)) if self._is_compressed(name) else self._files[name].size

    def content(self, name: str) -> bytes:
        return self._files[name].read(decompress=self._is_compressed(name))

    def _is_compressed(self, name: str) -> bool:
        """Whether the file is compressed, by its name: a tensor's bytes may start like anything."""
        return self._files[name].path.name != name

    def dumps(self) -> dict[int, dict[int, str]]:
        """File names by node id and tensor index."""
        found: dict[int, dict[int, str]] = {}
        for name in self._files:
            if dump := _DUMP.fullmatch(name):
                found.setdefault(int(dump[1]), {})[int(dump[2])] = name
        return found
