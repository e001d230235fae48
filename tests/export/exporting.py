"""Run `etreplay export` as a user does."""

import json
import subprocess
import sys

from etreplay.cli.main import main

# None in sys.modules makes every import of it fail. The others are what etreplay needs and torch does not.
WITHOUT_ETREPLAY = """
import runpy
from sys import argv, modules
modules.update(dict.fromkeys(["etreplay", "orjson", "psutil", "rich", "scipy"]))
del argv[0]
runpy.run_path(argv[0], run_name="__main__")
"""


def export(trace, form, path, *flags, status=0):
    assert main(list(map(str, ["export", trace, "--to", form, "-o", path, *flags]))) == status
    return path


def run_alone(script, *flags):
    """The times that the script saves, from a process that cannot import etreplay."""
    times = script.with_suffix(".json")
    flags = ["--iters", "2", "--warmup", "1", "--json", times, *flags]
    command = [sys.executable, "-c", WITHOUT_ETREPLAY, script, *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=script.parent, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(times.read_text())["samples_ms"]
