"""Every figure in docs/measurements.md: `make bench`. It takes hours, and needs a quiet machine.

OTHER_PYTHONS names interpreters with other releases of torch, for `versions`, and HTA_PYTHON one with
Holistic Trace Analysis. `libraries` is run apart, since torchvision needs a torch of its own.
"""

import os
import subprocess
import sys

BENCHMARKS = (
    "fidelity zoo",
    "fidelity threads",
    "speed_ups pt2",
    "recorded",
    "compiled",
    "modules coverage",
    "modules step_times",
    "overhead",
    "speed.large_step",
    f"speed.against_hta {os.environ.get('HTA_PYTHON', '')}",
    "speed.growth ops",
    "speed.growth ranks",
    "loading speed",
    "loading size",
    "profiles.zoo --recorder",
    "fidelity profiles",
    "profiles.loading speed",
    "profiles.loading size",
    "resize shapes",
    "resize step",
    "scrubbing",
    "distributed",
    "timeline.late_ranks",
    "pt2",
    "ops",
    "export",
    "pages",
    "sweeps.architectures",
    "sweeps.operators",
    "sweeps.resizing",
    "sweeps.architectures --profile",
    "sweeps.operators --profile",
    f"versions {os.environ.get('OTHER_PYTHONS', '')}",
    "fuzz_readers",
    "gate",
    "gate.host",
    "comparing.causes",
    "comparing.verdicts",
    "comparing.differing",
)

missed = []
for benchmark in BENCHMARKS:
    module, *arguments = benchmark.split()
    print(f"\n== {benchmark}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments]).returncode:
        missed.append(benchmark)
sys.exit(f"Missed a target or failed: {', '.join(missed)}" if missed else 0)
