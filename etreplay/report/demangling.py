"""C++ names that a profiler left mangled, as it does with long ones and with those on bfloat16."""

import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

_MANGLED = re.compile(r"\b_Z\w{4,}", re.ASCII)
# A made-up name can expand without bound, so that happens in a process with little memory and time.
_PROGRAM = """
import resource, sys, pycxxfilt
resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28))
for name in sys.stdin.read().split():
    try:
        print(pycxxfilt.demangle(name)[:20_000], flush=True)
    except ValueError:
        print(name, flush=True)
"""
_SECONDS = 3

_known: dict[str, str] = {}


def demangled(texts: Sequence[str]) -> list[str]:
    """A name that cannot be read stays as it is."""
    names = {
        name: name for text in texts if "_Z" in text for name in _MANGLED.findall(text) if name not in _known
    }
    if names:
        _known.update(names)
        with suppress(OSError, subprocess.TimeoutExpired):
            command = sys.executable, "-I", "-c", _PROGRAM
            done = subprocess.run(
                command, input=" ".join(names), capture_output=True, text=True, timeout=_SECONDS
            )
            _known.update(zip(names, done.stdout.splitlines(), strict=False))
    return [_MANGLED.sub(lambda name: _known[name[0]], text) if "_Z" in text else text for text in texts]
