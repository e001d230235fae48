"""Progress bars on stderr, shown only for work that turns out to be long."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 10.0


def progress(iterable: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """A tqdm bar. Without a terminal it redraws rarely, so that CI logs stay short."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0":
        options["disable"] = True  # All ranks share one terminal.
    return tqdm(
        iterable,
        desc=label,
        file=sys.stderr,
        leave=False,
        delay=_QUIET_SECONDS if live else _LOG_INTERVAL_SECONDS,
        mininterval=0.2 if live else _LOG_INTERVAL_SECONDS,
        **options,
    )
