"""Record a function and replay it."""

import json

import etreplay
from tests.observe import observe


def replay(step, folder, **options):
    """The verified result of one timed step."""
    return etreplay.replay(observe(step, folder), **{"iters": 1, "warmup": 0, "verify": True} | options)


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
