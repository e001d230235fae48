"""Writing output files without losing what was there, and the compressions that files come in."""

import bz2
import gzip
import lzma
import mmap
import os
import re
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from etreplay.core.errors import InputError

StrPath = str | os.PathLike[str]

Text = bytes | mmap.mmap  # A file's content.
Patch = tuple[tuple[int, int], bytes]  # A span of a file, and what takes its place.
FINISHED_DRAFT = ".finished-rank"  # A rank's new recording waits in such a folder for the other ranks'.
LARGE_BYTES = 10_000_000
_QUICK_LEVEL = 3  # The slower levels of gzip save only a fifth more.
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_COMPRESSED_SUFFIX = re.compile(r"(\.(gz|bz2|xz|zst|zstd|lz4|lzma|lz|z|7z|rar))+$", re.IGNORECASE)
_UNREAD_COMPRESSIONS = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x5d\x00\x00": "lzma",
    b"LZIP": "lzip",
    b"\x1f\x9d": "compress",
    b"7z\xbc\xaf": "7-Zip",
    b"Rar!": "RAR",
}


def decompressor_for(start: bytes) -> Any:
    """The function that opens a stream with these first bytes, or None if it is not compressed."""
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def uncompressed_name(name: str) -> str:
    return _COMPRESSED_SUFFIX.sub("", name)


def why_unusable(start: bytes) -> str | None:
    """What is wrong with a file whose first bytes, after decompression, show that it has no content."""
    if not start.strip(b"\0 \t\r\n"):
        return "the file is empty, as when a process dies before it writes anything"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and `git lfs pull` fetches the file itself"
    name = next((name for magic, name in _UNREAD_COMPRESSIONS.items() if start.startswith(magic)), None)
    return name and f"it is packed with {name}, which is not read; unpack it, or use gzip, bzip2 or xz"


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None] = ()) -> None:
    """Refuse, before any long work, a path that cannot be written or that would replace an input."""
    read = {_identity(path): path for path in inputs if path}
    written = set()
    for path in (Path(output) for output in outputs if output is not None):
        identity = _identity(path)
        if identity in read:
            other = "an input" if Path(read[identity]) == path else f"the input {read[identity]}"
            raise InputError(f"cannot write {path}: that would overwrite {other}. Name another file.")
        with _naming_the_cause(path):
            if is_replaceable(path):
                if identity in written:
                    raise InputError(
                        f"cannot write {path}: it is named twice. Give each output its own file."
                    )
                written.add(identity)
                scratch = _scratch_for(path)
                scratch.touch()  # Only trying shows a read-only or full file system.
                scratch.unlink()


@contextmanager
def writing(path: StrPath, inputs: Iterable[StrPath | None] = ()) -> Iterator[Any]:
    """A binary stream for an output. A file appears whole, once the block has succeeded, or not at all.

    Pipes and devices are written through. A name that ends in .gz gets gzip.
    """
    path = Path(path)
    check_outputs([path], inputs)
    with _naming_the_cause(path), ExitStack() as stack:
        if is_replaceable(path):
            stream = stack.enter_context(_replacing(path))
        else:
            descriptor = _standard_stream(path)
            stream = stack.enter_context(open(os.dup(descriptor) if descriptor else path, "wb"))
        yield stack.enter_context(gzip.GzipFile("", "wb", 6, stream)) if path.suffix == ".gz" else stream


def write_output(path: StrPath, content: bytes | str, inputs: Iterable[StrPath | None] = ()) -> None:
    with writing(path, inputs) as stream:
        stream.write(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def filling(folder: Path, replaced: Iterable[Path]) -> Iterator[Path]:
    """A scratch folder. Once the block has succeeded, its files take the place of those `replaced`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write into {folder}: it is a file. Name a folder.")
    is_new = not folder.exists()
    with _naming_the_cause(folder):
        for abandoned in filter(is_scratch, folder.glob(".*")):
            shutil.rmtree(abandoned, ignore_errors=True)
        scratch = _scratch_for(folder / "files")
        scratch.mkdir(parents=True)
        try:
            yield scratch
            names = {path.name for path in scratch.iterdir()}
            for name in names:
                copy_permissions(folder / name, scratch / name)
                (scratch / name).replace(folder / name)
            for path in replaced:
                if path.name not in names:
                    path.unlink(missing_ok=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def compress_if_large(path: Path) -> Path:
    """Replace a large file by PATH.gz, and return whichever is there. Traces shrink about twenty times."""
    if path.stat().st_size < LARGE_BYTES:
        return path
    packed = path.with_name(f"{path.name}.gz")
    with path.open("rb") as plain, gzip.open(packed, "wb", _QUICK_LEVEL) as stream:
        shutil.copyfileobj(plain, stream)
    path.unlink()
    return packed


def is_scratch(path: Path) -> bool:
    """Whether it is what a killed command has left of an unfinished output."""
    return re.fullmatch(r"\.etreplay-[0-9a-f]{8}", path.name) is not None


def copy_permissions(old: Path, new: Path) -> None:
    """Give a new file the owner and mode of the one that it will replace, if there is one."""
    with suppress(OSError):  # Only root may give a file away.
        status = old.stat()
        os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    with suppress(OSError):  # Some file systems keep no permissions.
        shutil.copymode(old, new)


def raise_write_error(path: Path) -> None:
    """torch's C++ writers give up without saying why. Adding to their file meets the same error."""
    with path.open("ab") as file:
        file.write(b" " * (1 << 20))
    raise OSError(0, "the file was cut short")


@contextmanager
def _replacing(path: Path) -> Iterator[Any]:
    scratch = _scratch_for(path)
    try:
        with scratch.open("xb") as stream:
            copy_permissions(path, scratch)
            yield stream
        scratch.replace(path.resolve())
    finally:
        scratch.unlink(missing_ok=True)


def _scratch_for(path: Path) -> Path:
    return path.resolve().with_name(f".etreplay-{uuid.uuid4().hex[:8]}")


def is_replaceable(path: Path) -> bool:
    """False for what must be written through. Raises if it can be neither."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        if not path.parent.is_dir():
            raise InputError(
                f"cannot write {path}: there is no folder {path.parent}. Create it first."
            ) from None
        return True
    if _standard_stream(path):
        return False
    if stat.S_ISDIR(mode) or stat.S_ISSOCK(mode):
        kind = "folder" if stat.S_ISDIR(mode) else "socket"
        raise InputError(f"cannot write {path}: it is a {kind}. Name a file.")
    if not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only. Change its permissions, or name another.")
    return stat.S_ISREG(mode)


def _standard_stream(path: Path) -> int | None:
    """1 or 2, if `path` is where stdout or stderr goes. Replacing that file would lose what they wrote."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _identity(path: StrPath) -> object:
    """Equal for all names of one file, through symbolic and hard links."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextmanager
def _naming_the_cause(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot write {path}: {cause}. Make room, or choose another place.") from error


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        yield text
