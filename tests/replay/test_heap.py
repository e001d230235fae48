import platform
import subprocess
import sys

import pytest

# Each step frees all that it allocated, in blocks that glibc serves from the top of its heap.
STEPS = """
import resource, sys
from etreplay.runtime.heap import HeapGuard
guard = HeapGuard(int(sys.argv[1]))
for _ in range(6):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * (1 << 20) for _ in range(40)]
    del blocks
    guard.after_step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def last_steps_faults(working_bytes):
    return int(subprocess.check_output([sys.executable, "-c", STEPS, str(working_bytes)]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it works only with glibc")
def test_the_heap_is_kept_only_if_most_of_a_steps_memory_is_lost(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert last_steps_faults(40 << 20) < last_steps_faults(400 << 20) / 10
