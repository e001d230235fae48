"""Warnings, kept as values so that they reach result files and gates."""

from dataclasses import dataclass
from typing import Literal

# All that this release gives. docs/warnings.md explains each.
# fmt: off
Code = Literal[
    "assumed_sum", "communication_not_timed", "compile_time", "custom_collective_differs", "drift",
    "estimated_shapes", "experimental", "faster_than_original", "fewer_gpus", "fragmentation",
    "guessed_group", "guessed_steps", "hidden_work", "impossible_times", "inconclusive", "inferred_fusion",
    "kernels_lost", "kernels_not_compared", "kineto_given", "kineto_only", "kineto_other_run",
    "kineto_unmatched", "list_cut_short", "lost_coverage", "machine_changed", "memory", "mended_tree",
    "mismatch", "missing", "more_host_work", "more_work",
    "needs_files", "no_base", "no_durations", "no_gpu", "no_kernels",
    "no_memory", "noisy", "not_finite", "nothing_captured", "nothing_compiled", "observer_overhead",
    "older_recording", "one_at_a_time", "other_device", "other_hardware", "other_kernels", "other_shapes",
    "other_threads", "outlier", "page_faults", "partial_selection", "profiler_attached", "python_traced",
    "ran_as_children", "ran_eagerly", "recompiled", "recording_other_run", "repaired",
    "resized", "results_differ", "salvaged", "several_profiles", "several_traces", "shapes_vary",
    "shared_copy", "short_recording", "skipped", "slow_first_step",
    "slower_than_original", "tf32_in_profile", "top_calls_only", "uneven_steps", "unknown_layout",
    "unknown_schema", "unreadable_file", "unused_rule", "waited",
]
# fmt: on


@dataclass(frozen=True)
class Notice:
    """One reason to doubt a result. `code` is stable; `message` is for people."""

    code: Code  # One that was read from a file may be a later release's.
    message: str
