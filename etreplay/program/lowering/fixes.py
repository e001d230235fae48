"""What trial runs have found that the trace alone did not show. The next graph and program allow for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from etreplay.results.model import Mismatch


@dataclass(frozen=True)
class Fixes:
    """By node id."""

    failed: Mapping[int, str] = field(default_factory=dict)  # Ops to skip, with the reason.
    restrided: frozenset[int] = frozenset()  # Ops that need their inputs laid out as recorded.
    opened: frozenset[int] = frozenset()  # Ops to replay through the calls recorded inside them.
    # Results that came out wrong, with the tensor's position. An input takes the place of each.
    unusable_results: frozenset[tuple[int, int]] = frozenset()
    mismatches: tuple[Mismatch, ...] = ()  # How those results differed.
