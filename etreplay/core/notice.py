"""Warnings. Each is a doubt about this figure, kept as a value so that it reaches result files and gates.

What is true of every input of a kind belongs in the report's header. No code decides anything by a warning.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# The manual's table of codes is generated from these lines.
Code = Literal[
    # The files
    "repaired",  # The JSON was malformed, as by an unescaped quote, and nothing was lost.
    "salvaged",  # A file is cut off or mixes traces, or the program failed in the step. It fails a gate.
    "mended_tree",  # A parent is absent, or parents form a cycle. Those ops move to the top of their thread.
    "unknown_schema",  # The trace's version is unknown, so it was read by its fields.
    "unreadable_file",  # A file that looks like a part of the job cannot be used.
    "several_traces",  # One of several traces of a rank was chosen.
    "several_profiles",  # The folder has more profiles than the job has ranks.
    "kineto_given",  # A profile was named, and the Execution Trace of its run was used.
    "kineto_only",  # The trace is a profile alone, and arguments that it lacks were assumed.
    "kineto_other_run",  # A profile is from another run.
    "kineto_unmatched",  # A profile of the same process shows other ops, and is not used.
    "impossible_times",  # Events whose times cannot be true were left out.
    "no_kernels",  # The ops ran on a GPU, but the profile shows no kernels.
    "shapes_vary",  # The profiled steps had larger or smaller tensors than the traced one.
    "recording_other_run",  # The sidecar is from another process, and is not used.
    "older_recording",  # A newer recording into the folder did not finish on every rank.
    "short_recording",  # The script made too few steps, so the trace is of an early one.
    "estimated_shapes",  # In a resized trace, shapes that depend on data or on a library were only scaled.
    # The work
    "hidden_work",  # The original ran work that left no op, such as fused kernels or CUDA graphs.
    "capture_unused",  # A graph's capture is damaged, or does not fit its launches for certain.
    "compile_time",  # torch.compile compiled during the recorded step. Its own ops are left out.
    "ran_as_children",  # An op that is unknown, or failed here, ran as the ops recorded inside it.
    "unused_rule",  # A rule names an operator that neither the trace nor torch has.
    "guessed_steps",  # The trace has no step labels, and its optimizer's updates cut it into unlike parts.
    "list_cut_short",  # The observer kept only the start of a list of tensors.
    "unknown_layout",  # Sparse tensors stand in for inputs whose layout the trace lacks.
    "results_differ",  # Results had another shape or dtype than recorded.
    "not_finite",  # The step leaves NaN or infinity in a made-up input.
    "no_gpu",  # A GPU trace ran on the CPU for lack of a GPU.
    "fewer_gpus",  # It ran on fewer GPUs than it was recorded on.
    "other_kernels",  # On the original's model of GPU, ops launched other kernels than they did there.
    "kernels_not_compared",  # `--verify` has no profile of the original from this GPU and this torch.
    "tf32_in_profile",  # The profile shows matrix products in TF32, and `--no-tf32` forbids them.
    "nothing_compiled",  # No op could be compiled, so the step ran eagerly.
    "nothing_captured",  # No op could be captured, so the step ran eagerly.
    "recompiled",  # torch.compile compiled again after the set-up.
    # Collectives
    "communication_not_timed",  # One rank ran alone, and nothing says how long its collectives take.
    "network_extrapolated",  # The file for `--network` has no test like some of the collectives.
    "guessed_group",  # The trace does not name a call's group, and several fit.
    "assumed_sum",  # With `--verify`, a reduction that was not recorded ran as a sum.
    "custom_collective_differs",  # One from `--import` gives other values than torch.distributed's.
    # Times
    "slow_first_step",  # The first timed step took twice as long as the rest.
    "drift",  # The last third of the steps lies wholly above or below the first, by over 10%.
    "noisy",  # The middle half of the steps spans over 15% of the median, or repeats differ by over 20%.
    "page_faults",  # The original may have lost over 5% to page faults that the replay avoids.
    "other_hardware",  # The original ran on another device.
    "other_gpu_state",  # The original's GPU had other clocks or another power limit, or only one overheated.
    "other_threads",  # The original had another number of CPU threads.
    "profiler_attached",  # The replay had to stay in a process that had profiled the GPU.
    "uneven_steps",  # Some of the original's steps take longer, and the replay is of its usual one.
    "kernels_lost",  # The profiler lost kernels, so some ops have no GPU time.
    "profiler_stalled",  # The profiler's own work took over 5% of the original's step.
    "python_traced",  # The profile was taken `with_stack`, which lengthens the step.
    "faster_than_original",  # On like hardware, a costly op replayed over five times faster.
    "slower_than_original",  # The same, but slower.
    # Gates
    "inconclusive",  # Noise, a changed machine, low coverage or an op of unknown cost leaves no verdict.
    "outlier",  # A process or a round was set aside.
    "machine_changed",  # Other load or other software changed the machine's speed. `ab` is proof against it.
    "other_device",  # The two sides ran on different devices.
    "other_profiler",  # Only one side's profile was taken with a setting that slows the host.
    "other_shapes",  # The two sides have the same ops on other shapes, as with another batch.
    "no_memory",  # Memory was not gated, since the two peaks cannot be compared.
    "no_base",  # A result of the new folder is not in the base folder.
    "one_at_a_time",  # The workers of `ab` could not share the machine.
    # A gate's `failures`
    "more_host_work",  # The host's work between the ops rose.
    "more_work",  # A figure of `--by work` rose past the threshold.
    "memory",  # Peak memory rose past its threshold.
    "lost_coverage",  # The new run skips or leaves out work that the base ran.
    "mismatch",  # The new run failed `--verify`.
    "missing",  # A result of the base folder is not in the new one.
    # Other commands
    "ran_eagerly",  # In `ops`, some calls could not be compiled or captured.
    "top_calls_only",  # `ops --top` timed only the calls that cost most in eager mode.
    "fragmentation",  # `resize --fit` stopped well short of the limit, because of torch's allocator.
    "needs_files",  # An exported script carries a module of yours that may read files beside itself.
    "skipped",  # An exported script leaves ops out.
    "no_durations",  # An export has no times.
    "durations_hold_waiting",  # An export lacks some ranks' profiles, so collectives keep their waiting.
]


@dataclass(frozen=True)
class Notice:
    """One reason to doubt a result. `code` is stable; `message` is for people."""

    code: Code  # One that was read from a file may be another release's.
    message: str


def once_each(notices: Iterable[Notice]) -> list[Notice]:
    """Of those that differ only in their numbers, as the ranks of a job give them, the first."""
    alike: dict[tuple[Code, str], list[str]] = defaultdict(list)
    for notice in dict.fromkeys(notices):
        alike[notice.code, re.sub(r"\d[\d,.]*", "", notice.message)].append(notice.message)
    return [
        Notice(code, f"{first} ({len(rest):,} more like it.)" if rest else first)
        for (code, _), (first, *rest) in alike.items()
    ]


def first_of_each(messages: Iterable[str]) -> list[str]:
    """Likewise for plain texts."""
    return [each.message for each in once_each(Notice("skipped", message) for message in messages)]
