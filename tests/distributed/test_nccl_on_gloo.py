"""Traces as NCCL leaves them, replayed on three gloo ranks: substitutes, and custom collectives."""

import pytest

from benchmarks.generated_job import RankTrace
from etreplay.results.file import load_result
from tests.distributed.launching import replay_step, run_forked

RANKS = 3
GROUPS = {"0": range(RANKS), "1": [0, 2]}
WRONG_PLUGIN = """
from etreplay import rules

@rules.implementation("all_reduce")
def forgets_the_others(input, output, group):
    output.copy_(input)
"""


def shapes_that_gloo_refuses(trace, rank):
    """Rank r gives r + 1 in every element, and the sums are worked out by hand."""
    outputs = [trace.tensor(1 + peer) for peer in range(RANKS)]
    trace.wait(trace.exchange("allgather_", [outputs], [trace.full(rank + 1.0, 1 + rank)]))
    trace.total(outputs[2], 9)
    inputs = [trace.full(rank + 1.0, 1 + peer) for peer in range(RANKS)]
    trace.wait(trace.exchange("reduce_scatter_", [output := trace.tensor(1 + rank)], [inputs]))
    trace.total(output, 6 * (1 + rank))
    # Rank 0's own lists are even, so it cannot tell alone that the others' are not.
    inputs, outputs = (
        [make(1 + peer * rank) for peer in range(RANKS)]
        for make in (lambda size: trace.full(rank + 1.0, size), trace.tensor)
    )
    trace.wait(trace.exchange("alltoall_", outputs, inputs))
    trace.total(outputs[2], 3 * (1 + 2 * rank))
    stacked = trace.tensor(RANKS, 4)
    trace.wait(trace.exchange("_allgather_base_", stacked, trace.full(rank + 1.0, 4)))
    trace.total(stacked, 24)
    splits = [1 + peer * rank for peer in range(RANKS)] if rank else []
    rows = sum(splits) or RANKS
    output = trace.tensor(rows, 2)
    trace.wait(trace.exchange("alltoall_base_", output, trace.full(rank + 1.0, rows, 2), splits, splits))
    trace.total(output, 2 * sum((1 + peer * rank) * (peer + 1) for peer in range(RANKS)))


def transfers(trace, rank):
    sent, received = trace.full(rank + 1.0, 4), trace.tensor(4)
    for work in trace.send(sent, rank), trace.recv(received, rank):
        trace.wait(work)
    trace.total(received, 4 * (rank + 1))
    if rank:
        trace.wait(trace.send(trace.full(5.0, rank), 0))
    else:
        for size in (2, 1):
            trace.wait(trace.recv(received := trace.tensor(size), None))
            trace.total(received, 5 * size)
    if rank != 1:
        trace.wait(trace.all_reduce(shared := trace.full(rank + 1.0, 2), "1"))
        trace.total(shared, 8)


def rare_dtypes(trace, rank):
    for dtype in ("float8_e4m3fn", "int16", "complex64"):
        trace.wait(trace.all_reduce(trace.tensor(4, dtype=dtype)))
        trace.wait(
            trace.exchange("_allgather_base_", trace.tensor(12, dtype=dtype), trace.tensor(4, dtype=dtype))
        )


def many_sums(trace, rank):
    tensor = trace.full(1.0, 1, dtype="float16")
    for _ in range(12):
        trace.wait(trace.all_reduce(tensor))
    trace.total(tensor, 3**6)


def engine(trace, rank):
    schema = "engine::all_reduce(Tensor input) -> Tensor"
    trace.op("engine::all_reduce", [given := trace.full(rank + 1.0, 8)], [reduced := trace.tensor(8)], schema)
    trace.total(reduced, 48)
    trace.total(given, 8 * (rank + 1))


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    out = tmp_path_factory.mktemp("nccl")
    programs = [shapes_that_gloo_refuses, transfers, rare_dtypes, many_sums, engine]
    for program in programs:
        for rank in range(RANKS):
            trace = RankTrace(rank, {name: ranks for name, ranks in GROUPS.items() if rank in ranks})
            program(trace, rank)
            trace.save(out / program.__name__)
    (out / "wrong.py").write_text(WRONG_PLUGIN)
    plan = [replay_step(out / program.__name__, out, program.__name__) for program in programs]
    plan[-1] += ["--import", "examples/custom_all_reduce.py"]
    plan.append(replay_step(out / "engine", out, "wrong", "--import", out / "wrong.py"))
    plan.append(replay_step(out / "engine", out, "absent", "--import", out / "absent.py"))
    command, statuses = run_forked(RANKS, plan, out)
    assert statuses == [[0] * len(programs) + [3, 2]] * RANKS, command.stderr
    return lambda name: load_result(out / f"{name}.json")


def substitutes(result):
    return " | ".join(sorted({each.by for each in result.coverage.substitutions}))


@pytest.mark.parametrize("name", ["shapes_that_gloo_refuses", "transfers", "many_sums", "engine"])
def test_values_are_right(replayed, name):
    scalars = replayed(name).verification.scalars
    assert scalars and [row.replayed for row in scalars] == [row.recorded for row in scalars]


def test_uneven_lists_are_reported_as_substituted(replayed):
    result = replayed("shapes_that_gloo_refuses")
    assert result.coverage.substituted == 3 * RANKS
    for means in ("a broadcast from each rank", "a reduce to each rank", "all_to_all_single"):
        assert means in substitutes(result)


def test_an_uneven_all_to_all_counts_only_what_leaves(replayed):
    row = [row for row in replayed("shapes_that_gloo_refuses").collectives if row.rank == 2][-1]
    assert (row.bytes, row.sent_bytes) == ((1 + 3 + 5) * 8, (1 + 3) * 8)


def test_other_substitutions_are_reported(replayed):
    assert "sends to itself" in substitutes(replayed("transfers"))
    assert "in place of one from any rank" in substitutes(replayed("transfers"))
    assert "gloo lacks float8_e4m3fn" in substitutes(replayed("rare_dtypes"))
    assert "would overflow" in substitutes(replayed("many_sums"))
    assert substitutes(replayed("engine")) == "torch.distributed's all_reduce"


def test_a_custom_implementation_is_checked(replayed):
    assert [row.custom_matches for row in replayed("engine").collectives] == [True] * RANKS
    wrong = replayed("wrong")
    assert [row.custom_matches for row in wrong.collectives] == [False] * RANKS
    assert "custom_collective_differs" in {notice.code for notice in wrong.warnings}
