"""Progress bars on stderr, shown only for work that turns out to be long."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

LOCAL_RANKS = "ETREPLAY_LOCAL_RANKS"  # Set in the ranks that etreplay starts itself.
_QUIET_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 10.0


class _LogLines(tqdm):
    """A log cannot redraw a line."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg != "":
            print(msg or self, file=sys.stderr, flush=True)
        return False


def progress(iterable: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """A tqdm bar. Without a terminal it prints a line now and then, so that CI logs stay short."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or LOCAL_RANKS in os.environ
    if is_launched and os.environ.get("RANK") != "0":
        options["disable"] = True  # All ranks share one terminal.
    return (tqdm if live else _LogLines)(
        iterable,
        desc=label,
        file=sys.stderr,
        leave=False,
        delay=_QUIET_SECONDS if live else _LOG_INTERVAL_SECONDS,
        mininterval=0.2 if live else _LOG_INTERVAL_SECONDS,
        **options,
    )
