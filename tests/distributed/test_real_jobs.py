"""Real gloo jobs, recorded and then replayed whole."""

import json

import pytest

from etreplay.results.file import load_result
from tests.distributed.launching import ROOT, calls_in, replay_step, run_forked

PLAIN = ["ddp", "fsdp2", "tensor_parallel", "pipeline", "expert_all_to_all", "all_collectives"]
BUNDLED = ["deepspeed_zero3", "deepspeed_pipeline"]


def folder_of(name, out):
    return ROOT / "tests/recordings" / name if name in BUNDLED else out / name


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    plan = [["record", name, out / name, "plain"] for name in PLAIN]
    plan += [["record", "all_collectives", out / "own", "etreplay"]]
    plan += [replay_step(folder_of(name, out), out, name) for name in (*PLAIN, *BUNDLED, "own")]
    plan += [replay_step(out / f"{name}.profiles", out, f"{name}.inferred") for name in PLAIN]
    plan += [
        replay_step(out / "ddp", out, "comms", "--ops", "comms", "--import", "examples/custom_all_reduce.py"),
        replay_step(out / "ddp", out, "pt2", "--mode", "pt2"),
    ]
    command, statuses = run_forked(2, plan, out)
    assert statuses[0] == statuses[1]
    assert not any(statuses[0]), command.stderr
    assert command.stdout.count("Coverage") == len(statuses[0])  # Only rank 0 reports.
    return out


@pytest.mark.parametrize("name", PLAIN + BUNDLED)
def test_a_job_replays_whole_and_makes_the_recorded_calls(two_ranks, name):
    result = load_result(two_ranks / f"{name}.json")
    assert result.coverage.replayed == result.coverage.ops > 0
    assert not result.verification.mismatches
    assert "ran_as_children" not in {notice.code for notice in result.warnings}
    for rank in range(2):
        recorded = calls_in(next(folder_of(name, two_ranks).glob(f"rank{rank}.kineto.json*")))
        assert recorded == calls_in(two_ranks / f"{name}.profile.rank{rank}.json")
        assert len(recorded) == sum(row.rank == rank for row in result.collectives) > 0


@pytest.mark.parametrize("name", PLAIN)
def test_a_folder_of_profiles_makes_the_recorded_calls_too(two_ranks, name):
    traced, inferred = (load_result(two_ranks / f"{name}{kind}.json") for kind in ("", ".inferred"))
    assert inferred.trace.inferred_dataflow
    assert sum(op.flops or 0 for op in inferred.ops) == sum(op.flops or 0 for op in traced.ops)
    for rank in range(2):
        recorded = calls_in(two_ranks / f"{name}.profiles" / f"rank{rank}.kineto.json")
        assert recorded == calls_in(two_ranks / f"{name}.inferred.profile.rank{rank}.json")


def test_every_kind_of_collective_gives_the_recorded_values(two_ranks):
    scalars = load_result(two_ranks / "own.json").verification.scalars
    assert len(scalars) > 50
    assert [row.replayed for row in scalars] == [row.recorded for row in scalars]


def test_a_reduction_that_was_not_recorded_is_a_sum_and_says_so(two_ranks):
    result = load_result(two_ranks / "all_collectives.json")
    differing = [row for row in result.verification.scalars if row.replayed != row.recorded]
    assert len(differing) == 2 * len(["max", "min", "product"])
    assert "assumed_sum" in {notice.code for notice in result.warnings}


def test_ranks_time_the_whole_step_together(two_ranks):
    result = load_result(two_ranks / "own.json")
    assert result.whole_step.median_ms >= max(result.whole_step.rank_median_ms) > 0
    assert len(result.whole_step.rank_median_ms) == 2
    assert result.original.peak_bytes and not result.memory.lower_bound


def test_collectives_are_timed_and_rated(two_ranks):
    result = load_result(two_ranks / "ddp.json")
    assert len(result.step.rank_median_ms) == 2
    assert result.step.median_ms >= max(result.step.rank_median_ms)
    for row in result.collectives:
        assert (row.kind, row.group) == ("all_reduce", [0, 1])
        assert row.algbw_gbps == pytest.approx(row.bytes / row.replay_us / 1e3)
        assert row.exposed_us > 0 and row.original_us > 0


def test_ddp_computes_between_starting_a_bucket_and_needing_it(two_ranks):
    events = json.loads((two_ranks / "ddp.profile.rank0.json").read_text())["traceEvents"]
    calls = [event for event in events if event["name"] == "c10d::allreduce_"]
    assert calls and all(event["args"]["Concrete Inputs"][4] == "True" for event in calls)
    first = min(event["ts"] for event in calls)
    assert any(event["name"] == "aten::mm" and event["ts"] > first for event in events)


def test_communication_replays_alone_beside_a_custom_all_reduce(two_ranks):
    result = load_result(two_ranks / "comms.json")
    assert {op.kind for op in result.ops} == {"collective"}
    assert result.collectives and all(row.custom_matches and row.custom_us for row in result.collectives)


def test_ddp_replays_compiled(two_ranks):
    result = load_result(two_ranks / "pt2.json")
    assert result.plan["regions"] > 0 and "values" in result.verification.checks
    for rank in range(2):
        recorded = calls_in(two_ranks / "ddp" / f"rank{rank}.kineto.json")
        assert calls_in(two_ranks / f"pt2.profile.rank{rank}.json") == recorded


def test_four_ranks_find_their_subgroups(tmp_path):
    plan = [["record", "subgroups", tmp_path / recorder, recorder] for recorder in ("plain", "etreplay")]
    plan += [replay_step(tmp_path / name, tmp_path, name) for name in ("plain", "etreplay")]
    command, statuses = run_forked(4, plan, tmp_path)
    assert statuses == [[0, 0]] * 4, command.stderr
    own, plain = (load_result(tmp_path / f"{name}.json") for name in ("etreplay", "plain"))
    assert "guessed_group" not in {notice.code for notice in own.warnings}
    for rank in range(4):
        groups = [row.group for row in own.collectives if row.rank == rank]
        assert groups == [[rank & 2, rank | 1], [rank & 1, rank | 2], [0, 1, 2, 3]]
        # The plain observer names no groups, so they are inferred.
        assert [row.group for row in plain.collectives if row.rank == rank] == groups
        recorded = calls_in(tmp_path / "plain" / f"rank{rank}.kineto.json")
        for name in ("plain", "etreplay"):
            assert calls_in(tmp_path / f"{name}.profile.rank{rank}.json") == recorded


def test_the_public_synthetic_collectives_replay(corpus, tmp_path):
    kinds = ["all_gather", "all_reduce", "all_to_all", "reduce_scatter"]
    plan = [replay_step(corpus / "chakra-synthetic" / kind, tmp_path, kind) for kind in kinds]
    command, statuses = run_forked(4, plan, tmp_path)
    assert statuses == [[0] * 4] * 4, command.stderr
    for kind in kinds:
        rows = load_result(tmp_path / f"{kind}.json").collectives
        assert [(row.kind, row.group) for row in rows] == [(kind, [0, 1, 2, 3])] * 4
        assert all(row.busbw_gbps for row in rows)
