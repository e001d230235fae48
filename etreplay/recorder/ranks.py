"""What a job's ranks tell each other, so that all trace the same steps."""

import json
import time
from contextlib import suppress
from itertools import count
from typing import Any

from etreplay.recorder.process import has_other_ranks
from etreplay.torch_private.recording import default_store

_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 120.0
_recordings = count()


class Findings:
    """They pass through the job's store, since a collective would upset the program's own.

    Let a step go by between `post` and `collect`. Another rank may need what this one sends after its step.
    """

    def __init__(self) -> None:
        self._prefix, self._round = f"etreplay/findings/{next(_recordings)}", 0
        self._own: Any = None
        self._has_joined = False

    def join(self) -> None:
        """Only the ranks that have joined are waited for, since some may make no steps."""
        if has_other_ranks() and not self._has_joined:
            with suppress(RuntimeError):  # The rank that held the store has left.
                default_store().add(f"{self._prefix}/ranks", 1)
                self._has_joined = True

    def post(self, finding: Any) -> None:
        self._own, self._round = finding, self._round + 1
        if self._has_joined and has_other_ranks():
            with suppress(RuntimeError):
                default_store().append(f"{self._prefix}/{self._round}", json.dumps(finding) + "\n")

    def collect(self) -> list[Any]:
        """Every rank's latest finding, or nothing if one has not come."""
        if not self._has_joined:
            return [self._own]
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        with suppress(RuntimeError):
            while has_other_ranks() and time.monotonic() < deadline:
                lines = default_store().get(f"{self._prefix}/{self._round}").splitlines()
                if len(lines) >= default_store().add(f"{self._prefix}/ranks", 0):
                    return list(map(json.loads, lines))
                time.sleep(_POLL_SECONDS)
        return []
