"""Starting jobs, and finding what they leave behind."""

import gzip
import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from etreplay.jobs.ranks.launch import LOOPBACK_INTERFACE
from tests.warm_start import COLD, MARK

ROOT = Path(__file__).parents[2]
QUICK = ["--iters", "2", "--warmup", "0", "--threads", "1", "--timeout", "120"]


class Command:
    """A Python process, whose descendants can all be found again by a mark in their environment or name."""

    def __init__(self, *arguments, **env):
        self._mark = uuid.uuid4().hex[:12]
        env |= {MARK: self._mark, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
        if "NULL_GPU" in os.environ:  # It reads some settings as it loads.
            env[COLD] = "1"
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self):
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=400)
        finally:
            self.strays = self.living()
            for stray in self.strays:
                stray.kill()
        self.status = self.process.returncode
        return self

    def living(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_marked = self._mark in (process.environ().get(MARK), process.name())
                if is_marked and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def run_forked(ranks, plan, folder):
    """Returns the finished command, and each rank's exit statuses."""
    path = folder / "plan.json"
    path.write_text(json.dumps(plan, default=str))
    command = Command("-m", "tests.distributed.forked_job", ranks, path).finish()
    assert command.status == 0, command.stderr
    return command, [json.loads((folder / f"statuses{rank}.json").read_text()) for rank in range(ranks)]


def replay_step(trace, out, name, *more):
    files = ["--json", out / f"{name}.json", "--profile", out / f"{name}.profile.json"]
    return ["run", trace, "--verify", "--strict", "--device", "cpu", *QUICK, *files, *more]


def calls_in(profile):
    """Each c10d call of a Kineto file with the shapes of its tensors, in order."""
    text = gzip.decompress(profile.read_bytes()) if profile.suffix == ".gz" else profile.read_bytes()
    events = [event for event in json.loads(text)["traceEvents"] if event["name"].startswith("c10d::")]
    events.sort(key=lambda event: event["ts"])
    # Other arguments have no shape, and their number differs between torch versions.
    return [(event["name"], [dims for dims in event["args"]["Input Dims"] if dims]) for event in events]
