"""How the cross-rank check grows with the job: `python -m benchmarks.distributed`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.generated_job import write_grid_job
from etreplay.core.options import Options
from etreplay.jobs.ranks.whole_job import check_ranks
from etreplay.trace.job import open_job

SMALL, LARGE = 256, 1024
MOST_CHECK_SECONDS = 60
MOST_GROWTH = 1.5  # Of the time for each rank, from the small job to the large.


def main() -> int:
    """The check's time includes finding and reading every rank's file."""
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in (8, SMALL, LARGE):  # The first pays for what is imported late.
            folder = Path(scratch, str(ranks))
            write_grid_job(folder, ranks)
            start = time.process_time()
            check_ranks(open_job(folder), Options(dry_run=True))
            seconds[ranks] = time.process_time() - start
        growth = (seconds[LARGE] / LARGE) / (seconds[SMALL] / SMALL)
        print(
            f"Cross-rank check: {SMALL} ranks {seconds[SMALL]:.2f} s, {LARGE:,} ranks {seconds[LARGE]:.2f} s "
            f"of CPU, {growth:.2f} times as long for each rank "
            f"(targets: {MOST_CHECK_SECONDS} s, {MOST_GROWTH})"
        )
        for arguments in (["inspect", str(folder)], ["run", str(folder), "--dry-run"]):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "etreplay", *arguments], check=True, capture_output=True)
            command = " ".join(arguments[::2])
            print(f"etreplay {command} on {LARGE:,} ranks: {time.perf_counter() - start:.1f} s")
    return int(seconds[LARGE] > MOST_CHECK_SECONDS or growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
