"""A file on disk or inside an archive, read as a stream. Nothing is ever unpacked to disk."""

from __future__ import annotations

import codecs
import io
import json
import tarfile
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from etreplay.core.errors import InputError
from etreplay.core.files import DECOMPRESSION_ERRORS, decompressor_for
from etreplay.core.host import free_main_memory
from etreplay.core.progress import progress
from etreplay.core.text import excerpt, printable
from etreplay.trace import limits
from etreplay.trace.parsing.parsed import Damage

CHUNK_BYTES = limits.MIB
HEAD_BYTES = 1 << 16
# zipfile signals encryption and unknown methods with RuntimeError, and bad offsets with ValueError.
UNPACK_ERRORS = (
    *DECOMPRESSION_ERRORS,
    ValueError,
    RuntimeError,
    OverflowError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Source:
    path: Path  # For a member: the archive's path, then the name inside it.
    size: int  # As stored.
    archive: Source | None = None
    member: str | int | None = None  # The name in a zip archive, or the offset in a tar archive.
    content: bytes | None = field(default=None, compare=False, repr=False)  # Saves unpacking twice.

    @property
    def label(self) -> str:
        return printable(self.path)

    @property
    def on_disk(self) -> Source:
        """Itself, or the outermost archive around it."""
        return self.archive.on_disk if self.archive else self

    @contextmanager
    def open(self, decompress: bool = True) -> Iterator[Any]:
        with ExitStack() as stack:
            stream = self._open_stored(stack)
            for _ in range(limits.ARCHIVE_DEPTH if decompress else 0):
                opener = decompressor_for(stream.peek(8))
                if opener is None:
                    break
                stream = stack.enter_context(opener(stream))
            yield stream

    def _open_stored(self, stack: ExitStack) -> Any:
        if self.content is not None:
            return io.BufferedReader(io.BytesIO(self.content))  # type: ignore[type-var]
        if self.archive is None:
            return stack.enter_context(self.path.open("rb"))
        outer = stack.enter_context(self.archive.open())
        if isinstance(self.member, str):
            return stack.enter_context(stack.enter_context(zipfile.ZipFile(outer)).open(self.member))
        return io.BufferedReader(_StreamSlice(outer, self.member or 0, self.size))

    def head(self, size: int = HEAD_BYTES) -> bytes:
        """The first bytes after decompression."""
        head = b""
        try:
            with self.open() as stream:
                while len(head) < size and (more := stream.read1(size - len(head))):
                    head += more
        except UNPACK_ERRORS as error:
            if not head:
                raise self.unreadable(error) from None
        return head

    def read(self, decompress: bool) -> bytes:
        """The whole of a small file."""
        if self.size <= limits.RESOURCE_BYTES:
            try:
                with self.open(decompress) as stream:
                    content = stream.read(limits.RESOURCE_BYTES + 1 if decompress else self.size)
            except UNPACK_ERRORS as error:
                raise self.unreadable(error) from None
            if len(content) <= limits.RESOURCE_BYTES:
                return content
        raise InputError(
            f"{self.label}: it is past the limit of {limits.RESOURCE_BYTES // limits.GIB} GiB "
            "for a file beside a trace. Remove it."
        )

    def is_cut_off(self) -> bool:
        """Whether its compressed data ends early or is damaged. This reads it all."""
        damage = Damage(self.label)
        deque(self.chunks(damage), maxlen=0)
        return bool(damage.notices)

    def chunks(self, damage: Damage) -> Iterator[bytes]:
        """The content after decompression, up to where the compressed data is damaged."""
        self.check_unpacked(self.size)
        total = held = 0
        memory = _ReadingMemory(self.label)
        parts: list[bytes] = []
        with progress(None, f"Reading {excerpt(self.path.name)}", unit="B", unit_scale=True) as bar:
            try:
                with self.open() as stream:
                    bar.total = self.size if isinstance(stream, io.BufferedReader) else None
                    while part := stream.read1(CHUNK_BYTES):  # read() would drop what precedes an error.
                        parts.append(part)
                        total, held = total + len(part), held + len(part)
                        if held >= CHUNK_BYTES // 2:
                            self.check_unpacked(total)
                            memory.check(total)
                            bar.update(held)
                            yield b"".join(parts)
                            parts, held = [], 0
            except UNPACK_ERRORS as error:
                if not total:
                    raise self.unreadable(error) from None
                damage.lose(f"its compressed data is cut off or damaged ({excerpt(error)})")
        yield b"".join(parts)

    def text_chunks(self, damage: Damage) -> Iterator[bytes]:
        """The content as UTF-8."""
        decoder = None
        for index, chunk in enumerate(self.chunks(damage)):
            if index == 0 and (encoding := json.detect_encoding(chunk[:4])) != "utf-8":
                decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
                damage.note("repaired", f"converted it from the encoding {encoding}")
            yield decoder.decode(chunk).encode() if decoder else chunk

    def check_unpacked(self, size: int) -> None:
        if size > limits.UNPACKED_BYTES:
            raise InputError(
                f"{self.label}: it unpacks to more than the limit of "
                f"{limits.UNPACKED_BYTES // limits.GIB} GiB. Record fewer steps."
            )
        if size > max(limits.UNPACK_RATIO_FREE_BYTES, limits.UNPACK_RATIO * self.on_disk.size):
            raise InputError(
                f"{self.label}: it unpacks to more than the limit of {limits.UNPACK_RATIO} times its size, "
                "which no recorded trace does. If you trust it, unpack it yourself."
            )

    def unreadable(self, error: Exception) -> InputError:
        if isinstance(error, FileNotFoundError) and self.path.is_symlink():
            return InputError(f"{self.label}: it is a link to a file that is not there. Fetch that file.")
        if isinstance(error, OSError) and error.strerror:
            return InputError(
                f"cannot read {self.label}: {error.strerror}. Check the path and its permissions."
            )
        return InputError(f"cannot unpack {self.label}: {excerpt(error)}. Copy or pack it again.")


class _ReadingMemory:
    """Refuses a file before the system would kill the process for it."""

    def __init__(self, label: str) -> None:
        self._label, self._process = label, psutil.Process()
        self._before = self._process.memory_info().rss
        self._free = free_main_memory(self._before)

    def check(self, read_bytes: int) -> None:
        taken = self._process.memory_info().rss - self._before
        if taken > max(limits.MEMORY_SHARE * self._free, limits.ITEM_BYTES):
            raise InputError(
                f"{self._label}: its first {read_bytes / 1e6:,.0f} MB took {taken / 1e6:,.0f} MB of memory, "
                f"which is past the limit of {limits.MEMORY_SHARE:.0%} of what was free. Use a machine "
                "with more memory, or record fewer steps."
            )


class _StreamSlice(io.RawIOBase):
    """A byte range of another stream, such as one member of a tar archive."""

    def __init__(self, stream: Any, start: int, size: int) -> None:
        self._stream, self._start, self._size, self._position = stream, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._position)
        data = self._stream.read1(max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
