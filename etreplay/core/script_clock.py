"""A clock that stands still while the recorder's own code runs, so that it shows the script's time alone."""

import threading
from time import perf_counter


class _ScriptClock(threading.local):
    """Each thread has its own. It is stopped within `with script_clock`."""

    _depth = 0
    _stopped_at_s = _stood_s = 0.0

    def now_s(self) -> float:
        return (self._stopped_at_s if self._depth else perf_counter()) - self._stood_s

    def __enter__(self) -> None:
        if not self._depth:
            self._stopped_at_s = perf_counter()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._stood_s += perf_counter() - self._stopped_at_s


script_clock = _ScriptClock()
