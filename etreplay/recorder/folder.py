"""The files of a recording. They are drafted in a hidden folder and appear only once they are finished."""

from __future__ import annotations

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from etreplay.core import trust
from etreplay.core.collector import collector_paused
from etreplay.core.errors import InputError
from etreplay.core.files import (
    FINISHED_DRAFT,
    check_outputs,
    compress_if_large,
    copy_permissions,
    mapped,
    uncompressed_name,
    write_output,
)
from etreplay.recorder.scrubbed_files import scrub_profile, scrub_trace, scrubbed_source
from etreplay.trace.et.kernel_files import Source
from etreplay.trace.et.raw import RawTrace
from etreplay.trace.recording.authorship import author_of, head_of
from etreplay.trace.recording.notes import Sidecar

_RECORDED = re.compile(r"rank(\d+)\.(?:(?:et|kineto|recording)\.json|et_resources)")
_DRAFT = re.compile(r"\.(?:draft|finished)-rank(\d+)(?:-\d+)?")
_DOING = "doing"
_ROOM_NEEDED = 2  # Times the raw trace, for its profile and for the copies that are made of them.


def prepare(folder: Path, rank: int | None = None) -> None:
    """Create the folder. Fail now, and not after many steps, if that rank or any cannot be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot record into {folder}: {cause}. Choose another folder.") from error
    old = [path for path in sorted(folder.glob("rank*")) if _rank_of(path) is not None]
    old = [path for path in old if rank in (None, _rank_of(path))]
    if other := next((path for path in old if author_of(path) != "record"), None):
        raise InputError(
            f"cannot record into {folder}: it holds {other.name}, which is named like a part of a recording, "
            "but is not from `etreplay record`. Move it away, or choose another folder."
        )
    files = [path for path in old if path.is_file() and not path.is_symlink()]
    check_outputs(files or [folder / f"rank{rank or 0}.recording.json"])


def discard_draft(folder: Path, rank: int, finished_too: bool) -> None:
    """Delete what a rank that was killed has left."""
    for draft in (*folder.glob(f".draft-rank{rank}-*"), *[_finished_folder(folder, rank)] * finished_too):
        shutil.rmtree(draft, ignore_errors=True)


def draft_progress(folder: Path) -> str | None:
    """What the first of the ranks that are still at work is doing, and how much all have written."""
    with suppress(OSError):  # The files come and go.
        for doing in sorted(folder.glob(f".draft-rank*/{_DOING}")):
            size = sum(path.stat().st_size for path in folder.glob(".draft-rank*/*"))
            return f"{doing.read_text()}, with {size / 1e6:,.0f} MB drafted"
    return None


class Draft:
    """One rank's recording in the making."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.folder, self.rank, self.world_size = folder, rank, world_size
        self._pid = os.getpid()
        # A helper process has its parent's rank.
        self._scratch = scratch = folder / f".draft-rank{rank}-{self._pid}"
        self._kept_trace = scratch / "kept-trace.draft"
        self.kineto, self.trace = scratch / "profile.draft", scratch / "trace.draft"
        self.raw_trace, self.traced_kineto = scratch / "raw.json", scratch / "traced-profile.draft"
        self.data = scratch / "data"
        self._resources = scratch / "resources"
        self._sources: dict[int, Source] = {}  # For the Triton launches of the kept trace, by node id.
        self.why_unsigned: str | None = None

    def __enter__(self) -> Draft:
        for stale in (self._scratch, _finished_folder(self.folder, self.rank)):
            shutil.rmtree(stale, ignore_errors=True)
        prepare(self.folder, self.rank)
        prepare(self.data)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self._scratch, ignore_errors=True)
        if isinstance(error, OSError):
            cause = error.strerror or error
            raise InputError(f"cannot record into {self.folder}: {cause}. Choose another folder.") from error

    def announce(self, doing: str) -> None:
        """For `etreplay record` to show, if it takes long."""
        (self._scratch / _DOING).write_text(doing)

    def check_room(self, most_bytes: float) -> None:
        """Raises if the trace that is being written is too large."""
        size, free = self.raw_trace.stat().st_size, shutil.disk_usage(self._scratch).free
        if size > most_bytes:
            cause = f"passed the limit of {most_bytes / 1e9:g} GB. Raise --max-gb"
        elif free < _ROOM_NEEDED * size:
            cause = f"would fill the disk, which has {free / 1e6:,.0f} MB left. Choose another folder"
        else:
            return
        raise InputError(
            f"cannot record into {self.folder}: the step's trace {cause}, or record a shorter step, such as "
            "a generate() of fewer tokens."
        )

    def keep_trace(self, sources: dict[int, Source]) -> None:
        """Make the latest trace the one to publish, whatever becomes of a later one."""
        self.trace.replace(self._kept_trace)
        self._sources = sources

    def finish(self, sidecar: Sidecar, with_profile: bool) -> None:
        """Publish the files. A complete older recording is replaced only once every rank has a new one.

        A short recording waits for the command's exit status, since the script may have ended in a failure.
        """
        prepare(self.folder, self.rank)  # The script may have written there meanwhile.
        awaited = self._ranks_to_await()
        if awaited and not sidecar.complete:
            return
        self.announce("writing the recording")
        self._collect(sidecar, with_profile).rename(_finished_folder(self.folder, self.rank))
        if not sidecar.short and all(_finished_folder(self.folder, rank).exists() for rank in awaited):
            for rank in awaited | {self.rank}:
                publish(self.folder, rank, self.world_size)

    def _ranks_to_await(self) -> set[int]:
        """The ranks that must finish first. The old files show which ones share this file system."""
        sizes = _complete_ranks(self.folder)
        if any(size != self.world_size for size in sizes.values()):
            return set(range(self.world_size))
        return set(sizes) if self.rank in sizes else set()

    def _collect(self, sidecar: Sidecar, with_profile: bool) -> Path:
        """Gather the files, under their final names, in a folder, and return it."""
        self._resources.mkdir()
        for name in {name for node in sidecar.nodes.values() for name in node.get("data", {}).values()}:
            (self.data / name).replace(self._resources / name)
        sources = {each.file: scrubbed_source(each.text) for each in set(self._sources.values()) if each.text}
        for name, text in sources.items():
            (self._resources / name).write_bytes(text)
        scrub_trace(self._kept_trace, sidecar.nodes, keeps_data=not sidecar.scrubbed)
        self._sign(sidecar, sources)
        stem = self._scratch / "files" / f"rank{self.rank}"
        stem.parent.mkdir()
        Path(f"{stem}.recording.json").write_text(_sidecar_text(sidecar))
        if any(self._resources.iterdir()):
            self._resources.replace(f"{stem}.et_resources")
        if with_profile:
            scrub_profile(self.kineto, keeps_data=not sidecar.scrubbed)
            compress_if_large(self.kineto.replace(f"{stem}.kineto.json"))
        compress_if_large(self._kept_trace.replace(f"{stem}.et.json"))
        return stem.parent

    def _sign(self, sidecar: Sidecar, sources: dict[str, bytes]) -> None:
        """The launches as they have been written, so that a replay runs them unless they have changed."""
        if not sources:
            return
        try:
            key = trust.make_key()
        except OSError as error:
            self.why_unsigned = f"cannot use {trust.key_file()}: {error.strerror}"
            return
        with mapped(self._kept_trace) as text:
            trace = RawTrace(text)
            for node in (trace.nodes[id] for id, each in self._sources.items() if each.text):
                notes, source = sidecar.nodes[node.id], sources[self._sources[node.id].file]
                notes["signature"] = trust.signature(key, source, node.name, trace.inputs(node), notes)


def publish(folder: Path, rank: int, world_size: int) -> None:
    """Put a rank's finished files, if it has any, in the place of its old ones."""
    claimed = folder / f".publishing-rank{rank}-{os.getpid()}"
    try:  # Two ranks that finish at the same moment both come here.
        _finished_folder(folder, rank).rename(claimed)
    except FileNotFoundError:
        return
    # The sidecar goes last and comes first, so that a kill never leaves a file without its proof. The trace
    # comes last, so that whoever finds it finds the rest.
    new = sorted(claimed.iterdir(), key=_order)
    for path in new:
        for old in folder.glob(f"{uncompressed_name(path.name)}*"):
            copy_permissions(old, path)
    for path in sorted(folder.iterdir(), key=_order, reverse=True):
        owner = _rank_of(path)
        is_superseded = owner is not None and (owner == rank or owner >= world_size)
        if is_superseded and (_DRAFT.fullmatch(path.name) or author_of(path) == "record"):
            _remove(path)
    for path in new:
        path.replace(folder / path.name)
    claimed.rmdir()


def amend(folder: Path, sidecar: Sidecar, profile: Path | None = None) -> bool:
    """Change the recording that this process has published. False if the folder does not hold that one."""
    path = folder / f"rank{sidecar.rank}.recording.json"
    if (head := head_of(path)) is None or head.pid != sidecar.pid:
        return False
    if profile:
        scrub_profile(profile, keeps_data=not sidecar.scrubbed)
        name = f"rank{sidecar.rank}.kineto.json"
        new = compress_if_large(profile.replace(profile.with_name(name)))
        for old in (folder / name, folder / f"{name}.gz"):
            copy_permissions(old, new)
            if old.name != new.name:
                old.unlink(missing_ok=True)
        new.replace(folder / new.name)
    write_output(path, _sidecar_text(sidecar))
    return True


@collector_paused()
def _sidecar_text(sidecar: Sidecar) -> str:
    return json.dumps(sidecar.to_dict(), separators=(",", ":"), allow_nan=False) + "\n"


def _complete_ranks(folder: Path) -> dict[int, int | None]:
    """The world size of each completely recorded rank; None if its sidecar is compressed or missing."""
    ranks = {rank for trace in folder.glob("rank*.et.json*") if (rank := _rank_of(trace)) is not None}
    heads = {rank: head_of(folder / f"rank{rank}.recording.json") for rank in ranks}
    return {rank: head and head.world_size for rank, head in heads.items() if not head or head.complete}


def _rank_of(path: Path) -> int | None:
    found = _RECORDED.fullmatch(uncompressed_name(path.name)) or _DRAFT.fullmatch(path.name)
    return int(found[1]) if found else None


def _order(path: Path) -> tuple[bool, bool]:
    return ".recording.json" not in path.name, ".et.json" in path.name


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _finished_folder(folder: Path, rank: int) -> Path:
    return folder / f"{FINISHED_DRAFT}{rank}"
