"""Choosing the thread whose steps are recorded. A profiler belongs to one thread, so there is only one."""

import threading

_CALLS_TO_TAKE_OVER = 3


class FollowedThread:
    """The first to make a step, or one that works while that rests, as after a server's warm-up."""

    def __init__(self) -> None:
        self.ignored = 0  # Calls on other threads.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_released = False
        self._rival: threading.Thread | None = None
        self._rivals_calls = 0

    def claim(self) -> bool:
        """Whether the caller is followed. If so, it stays so until it calls `release`."""
        caller = threading.current_thread()
        with self._lock:
            if self._thread not in (None, caller):
                self._rivals_calls = self._rivals_calls + 1 if caller is self._rival else 1
                self._rival = caller
                if not self._is_released or self._rivals_calls < _CALLS_TO_TAKE_OVER:
                    self.ignored += 1
                    return False
            self._thread, self._is_released = caller, False
            return True

    def release(self) -> None:
        with self._lock:
            self._is_released, self._rival = True, None

    def is_free_or_this(self) -> bool:
        return self._thread is threading.current_thread() or self._thread is None or self._is_released
