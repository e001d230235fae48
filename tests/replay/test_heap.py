import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it works only with glibc")

PAGES = (40 << 20) // os.sysconf("SC_PAGESIZE")

# Each step frees all that it allocated, in blocks that glibc serves from the top of its heap.
STEPS = """
import resource, psutil
from etreplay.runtime.machine import heap_kept
with heap_kept():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [b"x" * (1 << 20) for _ in range(40)]
        del blocks
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    held = psutil.Process().memory_info().rss
print(held - psutil.Process().memory_info().rss)
"""


def faults_and_bytes_returned(**variables):
    output = subprocess.check_output([sys.executable, "-c", STEPS], env=os.environ | variables)
    return tuple(map(int, output.split()))


def test_steps_reuse_the_heap_and_it_is_given_back_afterwards():
    faults, returned = faults_and_bytes_returned(MALLOC_ARENA_MAX="2")
    assert faults < PAGES / 10
    assert returned > 30 << 20


def test_a_users_own_setting_stands():
    faults, _ = faults_and_bytes_returned(MALLOC_TRIM_THRESHOLD_="0")
    assert faults > PAGES / 2


def test_afterwards_the_thresholds_are_those_that_the_manual_gives():
    """Below 32 MiB a block comes from the heap, and over 64 MiB of free heap is given back."""
    script = """
import psutil
from etreplay.runtime.machine import heap_kept
def kept(size, count):
    before = psutil.Process().memory_info().rss
    blocks = [b"x" * (size << 20) for _ in range(count)]
    del blocks
    return (psutil.Process().memory_info().rss - before) >> 20
with heap_kept():
    pass
print(kept(33, 1), kept(10, 14), kept(30, 1))
"""
    mapped, trimmed, reused = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert mapped < 5 and trimmed < 65 and reused > 25
