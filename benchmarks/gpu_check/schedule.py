"""Running the parts within a budget of time, and leaving one summary and one archive."""

import os
import shutil
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.workspace import NotPassedError, Workspace

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
MOST_AT_ONCE = 14
SHARE_OF_BUDGET = 0.4  # The most that one part may take, so that a hang leaves time for the others.


class Outcome(NamedTuple):
    status: str
    name: str
    seconds: float
    text: str

    def __str__(self) -> str:
        return f"{self.status:9}{self.name:26}{self.seconds:4.0f} s  {self.text}"


def run_parts(
    parts: list[Part], machine: Machine, out: Path, seconds: float, required: Collection[str] = ()
) -> bool:
    """Whether it passed. A part that this machine is not fit for fails it only if `required` names it."""
    out.mkdir(parents=True, exist_ok=True)
    print(machine.describe(), flush=True)
    deadline = time.monotonic() + seconds
    outcomes = {part: Outcome(FAILED, part.name, 0, "the check was interrupted") for part in parts}
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:

        def run(part: Part) -> None:
            limit = deadline if len(parts) == 1 else time.monotonic() + SHARE_OF_BUDGET * seconds
            log = Path(scratch, f"{part.name.replace('/', '.')}.log")
            outcomes[part] = _outcome(part, Workspace(machine, Path(scratch), log, min(deadline, limit)))
            print(outcomes[part], flush=True)

        alone = [part for part in parts if part.timed and machine.tolerance]
        try:
            for part in alone:
                run(part)
            with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool:
                list(pool.map(run, [part for part in parts if part not in alone]))
        finally:
            verdict = _verdict(list(outcomes.values()))
            summary = "\n".join(map(str, [machine.describe(), *outcomes.values(), verdict])) + "\n"
            for folder in (out, Path(scratch)):
                (folder / "summary.txt").write_text(summary)
            shutil.make_archive(str(out / "gpu-check"), "gztar", scratch)
    print(f"{verdict} See summary.txt and gpu-check.tar.gz in {out}.")
    counted = [each for each in outcomes.values() if each.status != NOT_RUN or each.name in required]
    return {each.status for each in counted} == {PASSED}


def _outcome(part: Part, space: Workspace) -> Outcome:
    if lacking := part.lacks and part.lacks(space.machine):
        return Outcome(NOT_RUN, part.name, 0, f"it needs {lacking}")
    start = time.monotonic()
    try:
        status, text = PASSED, part.run(space)
    except Exception as error:  # The other parts may still tell something.
        status, text = FAILED, str(error) if isinstance(error, NotPassedError) else repr(error)
    return Outcome(status, part.name, time.monotonic() - start, text)


def _verdict(outcomes: list[Outcome]) -> str:
    passed, failed, not_run = (
        sum(each.status == status for each in outcomes) for status in (PASSED, FAILED, NOT_RUN)
    )
    return f"Of {len(outcomes)} parts, {passed} passed, {failed} failed and {not_run} could not run here."
