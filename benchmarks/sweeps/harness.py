"""Record and replay many cases, in child processes so that a crash costs one case."""

import argparse
import gc
import json
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import etreplay
from benchmarks.observe import record, record_profile

Step = Callable[[], object]
Record = Callable[[Step, Path], None]
Cases = dict[str, Callable[[], Step | None]]  # Each builds its step, or None if it cannot run here.

WHOLE, UNRECORDABLE = "whole", "cannot be recorded"
_CASE_SECONDS = 180
_PROFILE_TARGET = 0.95


def faults(path: Path, counted: tuple[str, ...]) -> list[str]:
    try:
        result = etreplay.replay(path, iters=1, warmup=0, verify=True, step="all")
    except etreplay.EtreplayError as error:
        return [str(error).replace(str(path), "the trace")]
    found = [f"{skip.name} skipped: {skip.reason}" for skip in result.coverage.skipped]
    found += [
        f"{wrong.name} {wrong.what}: recorded {wrong.recorded}, replayed {wrong.replayed}"
        for wrong in result.verification.mismatches
        if wrong.what in counted
    ]
    return list(dict.fromkeys(found))


def _serve(
    cases: Cases, names: list[str], counted: tuple[str, ...], folder: Path, record: Record, pipe: Connection
) -> None:
    warnings.simplefilter("ignore")
    gc.freeze()  # The cases are a great many objects, and each profile triggers a collection.
    for name in names:
        path = folder / name / "trace.json"
        path.parent.mkdir(exist_ok=True)
        try:
            step = cases[name]()
            if step:
                record(step, path)
        except Exception as error:
            step = None
            print(f"{name} does not run: {str(error)[:150]!r}", flush=True)
        recorded = step is not None and b'"name": "aten::' in path.read_bytes()
        pipe.send(recorded)
        if recorded:
            try:
                pipe.send(faults(path, counted))
            except Exception as error:
                pipe.send([f"unexpected {error!r}"])


def _receive(pipe: Connection) -> object:
    if not pipe.poll(_CASE_SECONDS):
        raise EOFError
    return pipe.recv()


def sweep(
    cases: Cases, names: list[str], counted: tuple[str, ...], folder: Path, record: Record = record
) -> dict[str, str]:
    outcomes: dict[str, str] = {}
    context = multiprocessing.get_context("fork")
    while remaining := [name for name in names if name not in outcomes]:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(cases, remaining, counted, folder, record, theirs))
        child.start()
        theirs.close()
        try:
            for name in remaining:
                outcomes[name] = UNRECORDABLE
                if _receive(ours):
                    outcomes[name] = "the replay crashed or hung"
                    outcomes[name] = "; ".join(_receive(ours)[:3]) or WHOLE
        except EOFError:
            child.kill()
        child.join()
    return outcomes


def main(cases: Cases, what: str, counted: tuple[str, ...], target: float) -> int:
    parser = argparse.ArgumentParser(description=f"Record and replay {what}.")
    parser.add_argument("names", nargs="*", help="only these")
    parser.add_argument("--keep", type=Path, help="a folder to keep the traces and outcomes in")
    parser.add_argument("--profile", action="store_true", help="replay from a Kineto profile alone")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        outcomes = sweep(
            cases, args.names or list(cases), counted, folder, record_profile if args.profile else record
        )
        (folder / "outcomes").write_text(json.dumps(outcomes, indent=1))
    for name, outcome in outcomes.items():
        if outcome not in (WHOLE, UNRECORDABLE):
            print(f"{name}: {outcome[:400]}")
    unrecordable = [name for name, outcome in outcomes.items() if outcome == UNRECORDABLE]
    whole, recorded = list(outcomes.values()).count(WHOLE), len(outcomes) - len(unrecordable)
    print(f"Not run or not recordable here: {', '.join(unrecordable) or 'none'}")
    print(f"{whole} of {recorded} {what} replay whole ({whole / max(recorded, 1):.1%})")
    return int(whole < (_PROFILE_TARGET if args.profile else target) * recorded)
