"""Run `etreplay ops` as a user does."""

import json
import shutil

from etreplay.cli.main import main


def ops(trace, folder, *flags, status=0):
    """The saved result."""
    path = folder / "ops.json"
    arguments = ["ops", trace, "--iters", 2, "--warmup", 0, "--threads", 1, "--json", path, *flags]
    assert main(list(map(str, arguments))) == status
    return json.loads(path.read_text()) if path.exists() else None


def named(result, name, phase=None):
    return [row for row in result["ops"] if row["name"] == f"aten::{name}" and phase in (None, row["phase"])]


def profile_alone(trace):
    """A copy of its Kineto file, with no Execution Trace beside it."""
    (trace.parent / "alone").mkdir()
    return shutil.copy(trace.with_name(trace.name.replace(".et.", ".kineto.")), trace.parent / "alone")
