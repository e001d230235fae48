"""Profile a function, with no Execution Trace."""

import etreplay
from benchmarks.observe import record_profile


def profiled(step, folder, **settings):
    record_profile(step, path := folder / "profile.json", **settings)
    return path


def replayed(step, folder, **settings):
    return etreplay.replay(profiled(step, folder, **settings), iters=1, warmup=0, verify=True, step="all")


def producers(step, folder, **settings):
    """For each op that computes, its name and the names of those that made its arguments' memory."""
    ops = etreplay.load(profiled(step, folder, **settings)).graph(step="all")._graph.ops
    return [
        (_short(op), [_short(value.buffer.producer) for value in op.reads])
        for op in ops
        if not op.only_aliases
    ]


def _short(op):
    return op and op.name.removeprefix("aten::")
