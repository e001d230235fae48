"""The command to try after a replay."""

import shlex

from etreplay.analysis.bounds import StepParts
from etreplay.options import MODES
from etreplay.results.model import Result

ANY_TRACE = "TRACE"  # A saved result does not say where its trace lies.


def next_command(result: Result, parts: StepParts | None, trace: str) -> str:
    """With a comment that says why. `trace` is the shell's words for the trace and the choice of its ops."""
    trace = _saved_choice(result) if trace == ANY_TRACE else trace
    mode = result.settings.get("mode", "eager")
    bound = next(iter(parts.by_bound()), None) if parts else None
    if result.coverage.skipped:
        command, why = f"inspect {trace}", "all that keeps ops from running"
    elif result.verification and result.verification.mismatches:
        command, why = f"{trace} --verify --html report.html", "find the ops that differ"
    elif parts is None:
        command, why = trace, "time it"
    elif bound == "communication" and result.settings.get("ops") != "comms":
        command, why = f"{trace} --ops comms", "the collectives alone"
    elif mode in MODES[1:]:
        command, why = f"{trace} --mode eager,{mode}", "what this mode gains"
    elif bound == "communication":
        command, why = f"{trace} --verbose", "each collective's bandwidth"
    elif bound == "host" and parts.on_gpu:
        command, why = f"{trace} --mode eager,cuda-graph", "what a CUDA graph would save"
    elif bound in ("host", "memory"):
        command, why = f"{trace} --mode eager,pt2", "what torch.compile would save"
    else:
        command, why = f"ops {trace} --top 5", "the costliest calls, each timed alone"
    return f"etreplay {command}  # {why}"


def _saved_choice(result: Result) -> str:
    """Never --import, which would have the reader run code that a file names."""
    chosen = {name: result.settings.get(name) for name in ("step", "subgraph", "ops", "rank")}
    flags = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
    return shlex.join([ANY_TRACE, *(flag for flag in flags if flag != "--ops=all")])
