"""What recordings and results both say about the machine and the process."""

import platform
import re
import sys
from pathlib import Path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.*)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1].strip() if found else platform.processor() or platform.machine()


def page_faults() -> int:
    """How many pages the system has mapped for this process so far, without reading from a disk."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
