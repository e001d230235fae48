"""Record a function and replay it."""

import json

from torch.profiler import profile

import etreplay
from etreplay.core.options import Options
from etreplay.jobs.replay import replay_here
from etreplay.program.holds import spin
from etreplay.trace.job import open_job
from tests.observe import observe


def replay(step, folder, **options):
    """The verified result of one timed step."""
    return etreplay.replay(observe(step, folder), **{"iters": 1, "warmup": 0, "verify": True} | options)


def recorded(step, folder, **plan):
    """With etreplay's own recorder."""
    with etreplay.record(folder, warmup=2, iters=1, profiled=2, **plan) as recorder:
        while not recorder.done:
            step()
            recorder.step()
    return folder


def host_pauses(trace, **options):
    """The whole step's pauses of 10 ms or more: the name of the op that each comes before, and its ms."""
    programs = []

    def run_steps(timer):
        timer.turn()
        programs.append(timer.whole.program)

    replay_here(open_job(trace), Options(**options), run_steps)
    spins = [each for each in programs[0].instructions if each.function is spin]
    return [(each.op.name, each.args[0] / 1e3) for each in spins if each.args[0] >= 10_000]


def replayed_calls(trace, **options):
    """Every call that torch makes in a replayed step, down to the innermost, with its shapes."""
    calls = []

    def run_steps(timer):
        timer.time(1)
        with profile(record_shapes=True) as profiler:
            timer.time(1)
        calls.extend((event.name, event.input_shapes) for event in profiler.events())

    replay_here(open_job(trace), Options(**options), run_steps)
    return calls


def assert_whole(result):
    assert result.coverage.skipped == []
    assert result.verification.mismatches == []
    assert result.coverage.replayed == result.coverage.ops > 0
    assert not {"not_finite", "results_differ"} & {warning.code for warning in result.warnings}


def names(result):
    return [op.name.removeprefix("aten::") for op in result.ops]


def edited(path, change):
    """A copy of a trace, after `change` has been called on each of its nodes."""
    trace = json.loads(path.read_text())
    for node in trace["nodes"]:
        change(node)
    copy = path.parent / "edited" / path.name
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(json.dumps(trace))
    return copy


def with_recycled_address(path, earlier, later, side="outputs"):
    """A copy in which the last tensor on that side of op `later` has the address of `earlier`'s result."""
    nodes = {node["name"]: node for node in json.loads(path.read_text())["nodes"]}
    freed, own = nodes[earlier]["outputs"]["values"][0][1], nodes[later][side]["values"][-1][1]

    def recycle(node):
        for value in (*node["inputs"]["values"], *node["outputs"]["values"]):
            if isinstance(value, list) and len(value) == 6 and value[1] == own:
                value[1] = freed

    return edited(path, recycle)


def schema_of(node):
    return next(attr for attr in node["attrs"] if attr["name"] == "op_schema")


def rename(old, new):
    def change(node):
        if node["name"] == old:
            node["name"] = new
            schema_of(node)["value"] = schema_of(node)["value"].replace(old, new)

    return change


def codes(result):
    return {warning.code for warning in result.warnings}
