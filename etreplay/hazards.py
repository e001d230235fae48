"""The one derivation of ordering from memory accesses.

The graph's edges come from it, with ops and buffers. Passes that reorder instructions or spread them over
streams use it with instructions and storages, since a program has tensors that the recording had not.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

READ_AFTER_WRITE = "read after write"
WRITE_AFTER_READ = "write after read"
WRITE_AFTER_WRITE = "write after write"

User = TypeVar("User")


class Hazards(Generic[User]):
    """Tell it each access in program order, and it answers with the earlier ones that must come first."""

    def __init__(self) -> None:
        self._writer: dict[Hashable, User] = {}
        self._readers: dict[Hashable, list[User]] = {}  # Since the last write.

    def add(self, user: User, reads: Iterable[Hashable], writes: Iterable[Hashable]) -> dict[User, str]:
        """Returns the users that this one must follow, each with the kind of hazard."""
        after: dict[User, str] = {}
        for memory in reads:
            if (writer := self._writer.get(memory)) is not None:
                after[writer] = READ_AFTER_WRITE
            self._readers.setdefault(memory, []).append(user)
        for memory in writes:
            if (writer := self._writer.get(memory)) is not None:
                after.setdefault(writer, WRITE_AFTER_WRITE)
            for reader in self._readers.pop(memory, ()):
                after.setdefault(reader, WRITE_AFTER_READ)
            self._writer[memory] = user
        after.pop(user, None)
        return after

    def readers(self, memory: Hashable) -> Sequence[User]:
        """Those that have read it since it was last written."""
        return self._readers.get(memory, ())
