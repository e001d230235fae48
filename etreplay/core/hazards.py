"""The one derivation of ordering from memory accesses.

The graph's edges come from it, with ops and buffers. Passes that reorder instructions or spread them over
streams use it with instructions and storages, since a program has tensors that the recording had not.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

READ_AFTER_WRITE = "read after write"
WRITE_AFTER_READ = "write after read"
WRITE_AFTER_WRITE = "write after write"

Access = TypeVar("Access")


class Hazards(Generic[Access]):
    """Tell it each access in program order, and it answers with the earlier ones that must come first."""

    def __init__(self) -> None:
        self._writer: dict[Hashable, Access] = {}
        self._readers: dict[Hashable, list[Access]] = {}  # Since the last write.

    def add(self, access: Access, reads: Iterable[Hashable], writes: Iterable[Hashable]) -> dict[Access, str]:
        """Returns the accesses that this one must follow, each with the kind of hazard."""
        after: dict[Access, str] = {}
        for memory in reads:
            if (writer := self._writer.get(memory)) is not None:
                after[writer] = READ_AFTER_WRITE
            self._readers.setdefault(memory, []).append(access)
        for memory in writes:
            if (writer := self._writer.get(memory)) is not None:
                after.setdefault(writer, WRITE_AFTER_WRITE)
            for reader in self._readers.pop(memory, ()):
                after.setdefault(reader, WRITE_AFTER_READ)
            self._writer[memory] = access
        after.pop(access, None)
        return after

    def readers(self, memory: Hashable) -> Sequence[Access]:
        """The accesses that have read this memory since it was last written."""
        return self._readers.get(memory, ())
