"""The files of a recording. They are drafted in a hidden folder and appear only once they are finished."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from etreplay.errors import InputError
from etreplay.record.kineto_events import kernel_files

_RECORDED = re.compile(r"rank(\d+)\.(?:(?:et|kineto|recording)\.json(?:\.gz)?|et_resources)")
_DRAFT = re.compile(r"\.draft-rank(\d+)")


def prepare(folder: Path) -> None:
    """Fail now, rather than after many steps, if nothing can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot record into {folder}: {cause}. Choose another folder.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot record into {folder}: permission denied. Choose another folder.")


def discard_draft(folder: Path, rank: int) -> None:
    shutil.rmtree(_draft_folder(folder, rank), ignore_errors=True)


def _draft_folder(folder: Path, rank: int) -> Path:
    return folder / f".draft-rank{rank}"


class Draft:
    """One rank's recording in the making."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.folder, self.rank, self.world_size = folder, rank, world_size
        self._pid = os.getpid()
        self._scratch = scratch = _draft_folder(folder, rank)
        self.kineto, self.trace = scratch / "profile.draft", scratch / "trace.draft"
        self.raw_trace, self.traced_kineto = scratch / "raw.json", scratch / "traced-profile.draft"
        self.data = scratch / "data"
        self._resources = scratch / "raw_resources"  # The name that the observer derives from `raw_trace`.

    def __enter__(self) -> Draft:
        discard_draft(self.folder, self.rank)
        prepare(self.data)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() == self._pid:
            discard_draft(self.folder, self.rank)
        if isinstance(error, OSError):
            raise InputError(f"cannot record into {self.folder}: {error}. Choose another folder.") from error

    def make_way(self) -> None:
        """Remove old files early: if this rank failed and others finished, two jobs would be mixed."""
        if self.world_size > 1:
            self._remove_old_files()

    def publish(self, sidecar: dict[str, Any], with_kineto: bool) -> None:
        self._resources.mkdir(exist_ok=True)
        # The observer leaves out the kernels that were compiled in other processes, or came from a cache.
        for source in filter(Path.is_file, kernel_files(self.traced_kineto)):
            shutil.copyfile(source, self._resources / source.name)
        for name in {name for node in sidecar["nodes"].values() for name in node.get("data", {}).values()}:
            (self.data / name).replace(self._resources / name)
        drafted_sidecar = self._scratch / "sidecar.draft"
        drafted_sidecar.write_text(json.dumps(sidecar, separators=(",", ":"), allow_nan=False) + "\n")
        self._remove_old_files()
        stem = self.folder / f"rank{self.rank}"
        if any(self._resources.iterdir()):
            self._resources.replace(f"{stem}.et_resources")
        if with_kineto:
            self.kineto.replace(f"{stem}.kineto.json")
        drafted_sidecar.replace(f"{stem}.recording.json")
        self.trace.replace(f"{stem}.et.json")  # Last, so that whoever finds it finds the rest.

    def _remove_old_files(self) -> None:
        """This rank's, and those of ranks that this job does not have."""
        for path in self.folder.iterdir():
            found = _RECORDED.fullmatch(path.name) or _DRAFT.fullmatch(path.name)
            if (
                found
                and path != self._scratch
                and (int(found[1]) == self.rank or int(found[1]) >= self.world_size)
            ):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)
