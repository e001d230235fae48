"""`compare --by work`, on dry runs of real recordings."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import parse

import pytest
import torch

import etreplay
from benchmarks.zoo import WORKLOADS
from etreplay.analysis.gate.comparability import other_shapes
from etreplay.cli.main import main
from etreplay.results.file import from_dict
from etreplay.results.model import CollectiveRow
from tests.observe import observe
from tests.replaying import codes, recorded
from tests.results.build import op, repeated, result_of


class Block(torch.nn.Module):
    def __init__(self, width, change):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, width), torch.nn.Linear(width, 32)
        self.change, self.kept = change, []

    def forward(self, x):
        hidden = self.up(x).relu().clone()
        if self.change == "copy":
            hidden = hidden.t().contiguous().t()
        if self.change == "item":
            hidden[0, 0].item()
        with torch.no_grad():
            scores = hidden @ hidden.t()
        if self.change == "retained":
            self.kept[:] = [scores]
        if self.change == "leak":
            self.kept.append(scores)
        return x + self.down(hidden)


def training(change=None, device="cpu"):
    """Three blocks, of which the second has the change."""
    blocks = [Block(64, None), Block(256 if change == "wider" else 64, change), Block(64, None)]
    model = torch.nn.Sequential(torch.nn.Sequential(*blocks)).to(device)
    optimizer, batch = torch.optim.Adam(model.parameters(), 1e-6), torch.ones(256, 32, device=device)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    return step


def dry_run(step, folder):
    return etreplay.replay(recorded(step, folder), dry_run=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return dry_run(training(), tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_second_recording_is_the_same_work(name, tmp_path):
    sides = [dry_run(WORKLOADS[name].build(), tmp_path / side) for side in "ab"]
    found = etreplay.compare(*sides, by="work", threshold=0, memory_threshold="1%")
    assert (found.verdict, found.same_work, found.warnings) == ("unchanged", True, [])
    assert len(found.work) == 6 and all(op.bytes is not None for op in sides[0].ops)


@pytest.mark.parametrize(
    ("change", "figure", "operator", "module"),
    [
        ("copy", "bytes", "aten::contiguous", "0.1"),
        ("wider", "flops", "aten::mm", "0.1"),
        ("retained", "peak_bytes", "aten::mm", "0.1"),
        ("leak", "peak_bytes", "aten::mm", "0.1"),
    ],
)
def test_more_work_fails_and_its_cause_comes_first(base, tmp_path, change, figure, operator, module):
    found = etreplay.compare(base, dry_run(training(change), tmp_path), by="work", threshold="2%")
    assert not found and found.leading == figure
    assert (found.ops[0].name, found.ops[0].module[:3], found.modules[0].name[:3]) == (
        operator,
        module,
        module,
    )
    assert "test_work.py" in found.ops[0].source and operator in str(found).split("Cause")[1].split("\n")[0]
    assert found.same_work == (figure == "peak_bytes")
    assert found.modules[0].status == ("kept" if figure == "peak_bytes" else "changed")


def test_a_rise_within_the_threshold_passes_and_is_still_named(base, tmp_path):
    new = dry_run(training("copy"), tmp_path)
    found = etreplay.compare(base, new, by="work", threshold="50%")
    assert found.verdict == "unchanged" and found.ops[0].delta == 2 * 256 * 64 * 4
    assert etreplay.compare(new, base, by="work", threshold="2%").verdict == "improvement"


def test_item_on_a_cpu_is_no_synchronisation(base, tmp_path):
    found = etreplay.compare(base, dry_run(training("item"), tmp_path), by="work")
    assert found and found.work["host_syncs"].new == 0 and not found.same_work


def test_a_timed_run_does_the_work_of_its_dry_run(tmp_path):
    trace = recorded(training(), tmp_path)
    found = etreplay.compare(etreplay.replay(trace, dry_run=True), etreplay.replay(trace, iters=1), by="work")
    assert found.same_work and found.leading is None


def test_memory_that_only_one_side_knows_is_not_judged(base, tmp_path):
    step = training()
    step()
    found = etreplay.compare(etreplay.replay(observe(step, tmp_path), dry_run=True), base, by="work")
    assert found.verdict == "inconclusive" and "no_memory" in codes(found) and "peak_bytes" not in found.work


def test_a_result_of_the_first_release_is_judged_by_what_it_has():
    path = Path(__file__).parents[1] / "results/format1/mlp.json"
    found = etreplay.compare(path, path, by="work")
    assert found.verdict == "inconclusive" and "bytes" not in found.work and found.work["flops"].base > 0


def job(sizes, flops=(100, 100)):
    ops, collectives = [], []
    for rank, size in enumerate(sizes):
        ops.append(op(1, rank=rank, flops=flops[rank], bytes=8, syncs=False))
        ops.append(op(2, "c10d::allreduce_", rank=rank, kind="collective", bytes=2 * size, syncs=False))
        collectives.append(CollectiveRow(rank, 2, "all_reduce", [0, 1], size))
    return result_of(ops, [], collectives=collectives)


def test_communication_counts_apart_from_bytes_moved():
    found = etreplay.compare(job([64, 64]), job([128, 128]), by="work")
    assert found.risen == ["communication_bytes"] and found.ops[0].name == "c10d::allreduce_"


def test_each_rank_is_held_against_itself():
    found = etreplay.compare(job([8, 8], (900, 100)), job([8, 8], (900, 120)), by="work")
    assert not found and (found.work["flops"].rank, found.change) == (1, pytest.approx(0.2))


def test_one_rank_alone_does_not_stand_for_the_job():
    alone = job([8])
    alone.settings["rank"], alone.trace.digest = 0, "of one rank"
    assert [failure.code for failure in etreplay.compare(job([8, 8]), alone, by="work").failures] == [
        "lost_coverage"
    ]
    assert etreplay.compare(alone, alone, by="work")


def test_a_profile_alone_says_that_it_cannot_see_a_kept_tensor(base):
    profile = replace(base, trace=replace(base.trace, inferred_dataflow=True))
    assert "kept longer" in str(etreplay.compare(profile, profile, by="work"))
    assert "kept longer" not in str(etreplay.compare(base, base, by="work"))


def test_a_layer_put_in_front_is_not_blamed_on_those_that_it_renumbers():
    def stack(*sizes):
        rows = [
            op(n, module=f"net.{n}", shapes=f"[{size}]", flops=size, syncs=False)
            for n, size in enumerate(sizes)
        ]
        return result_of(rows, [])

    [cause] = etreplay.compare(stack(50, 70), stack(20, 50, 70), by="work").ops
    assert (cause.module, cause.status, cause.delta) == ("net.0", "added", 20)


def test_an_op_that_no_longer_runs_fails_since_its_work_is_unknown(base):
    new = result_of(
        [*base.ops, replace(base.ops[0], name="lib::fused", status="skipped")], [], memory=base.memory
    )
    found = etreplay.compare(base, new, by="work")
    assert [failure.code for failure in found.failures] == ["lost_coverage"]


def test_a_gate_by_time_shows_the_work_and_does_not_judge_it():
    before, after = (repeated({"aten::mm": 1000}, seed=seed) for seed in (0, 1))
    before.ops[0].flops = after.ops[0].flops = 10**9
    assert "the two traces are the same work" in str(etreplay.compare(before, after))
    after.ops[0].flops *= 2
    found = etreplay.compare(before, after)
    assert found and not found.same_work and "1.00 GFLOP  2.00 GFLOP" in str(found)


def test_folders_and_every_output(base, tmp_path, capsys):
    for side, result in (("base", base), ("new", dry_run(training("wider"), tmp_path / "trace"))):
        (tmp_path / side).mkdir()
        base.save(tmp_path / side / "same.json")
        result.save(tmp_path / side / "wider.json")
    outputs = [
        word for kind in ("json", "junit", "html", "markdown") for word in (f"--{kind}", tmp_path / kind)
    ]
    assert (
        main(list(map(str, ["compare", tmp_path / "base", tmp_path / "new", "--by", "work", *outputs]))) == 1
    )
    assert "a suite of 2 results (1 regression, 1 unchanged)" in capsys.readouterr().out
    verdict = json.loads((tmp_path / "json").read_text())
    assert (verdict["name"], verdict["results"][0]["leading"]) == ("wider", "flops")
    assert parse(tmp_path / "junit").getroot().get("failures") == "1"
    assert all(
        "A slower kernel for the same work" in (tmp_path / kind).read_text() for kind in ("html", "markdown")
    )


def test_what_cannot_be_judged_is_refused(base, tmp_path):
    replace(base, ops=[replace(row, flops=-1) for row in base.ops]).save(tmp_path / "negative.json")
    for damaged in (tmp_path / "negative.json", replace(base, ops=base.ops[:9])):
        with pytest.raises(etreplay.InputError, match="is damaged"):
            etreplay.compare(base, damaged, by="work")
    with pytest.raises(etreplay.InputError, match="the new result lists no ops"):
        etreplay.compare(base, result_of(), by="work")
    with pytest.raises(etreplay.InputError, match="Choose from time, work"):
        etreplay.compare(base, base, by="flops")
    with pytest.raises(etreplay.InputError, match=r"is a dry run .* Use --by work"):
        etreplay.compare(base, base)


@torch.library.custom_op("work_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().copy())


opaque.register_fake(torch.empty_like)


def by_work(tmp_path, before, after):
    """Each is done beside a product that moves far more bytes."""
    x, large = torch.eye(64) + 1, torch.ones(512, 64)
    sides = (lambda f=f: (f(x), large @ x, large + 1) for f in (before, after))
    return etreplay.compare(*(dry_run(step, tmp_path / f"{at}") for at, step in enumerate(sides)), by="work")


@pytest.mark.parametrize(
    "costlier",
    [
        lambda x: torch.cdist(x, x, p=1),
        torch.linalg.inv,
        torch.linalg.svdvals,
        lambda x: torch.linalg.matrix_power(x, 2),
        lambda x: torch.einsum("ab,bc,cd->ad", x, x, x),
    ],
)
def test_an_op_that_costs_more_than_its_bytes_is_more_work(costlier, tmp_path):
    found = by_work(tmp_path, lambda x: x + x.t(), costlier)
    assert (found.verdict, found.leading) == ("regression", "flops")


def test_ops_that_move_nothing_are_no_work(tmp_path):
    found = by_work(
        tmp_path, torch.neg, lambda x: (torch.broadcast_tensors(x, x), torch.result_type(x, x), -x)
    )
    assert all(figure.base == figure.new for figure in found.work.values())


@pytest.mark.parametrize(
    "before, verdict",
    [(torch.neg, "inconclusive"), (lambda x: opaque(x[:63]), "inconclusive"), (opaque, "unchanged")],
)
def test_an_op_of_unknown_cost_that_is_added_or_grows_is_never_unchanged(before, verdict, tmp_path):
    found = by_work(tmp_path, lambda x: (before(x), x[0].sum()), lambda x: (opaque(x), x[0].sum()))
    assert found.verdict == verdict and ("work_test::opaque" in str(found.warnings)) == (
        verdict != "unchanged"
    )


def test_what_an_earlier_release_did_not_count_is_no_new_work(tmp_path):
    x = torch.eye(64)
    new = dry_run(lambda: torch.linalg.inv(x), tmp_path)
    saved = new.to_dict()
    for row in saved["ops"]:
        row["flops"] = None
        del row["unknown_cost"]
    assert etreplay.compare(from_dict(saved), new, by="work").verdict == "unchanged"


def test_the_same_ops_with_other_shapes_are_pointed_out():
    base, new = (result_of([op(node, shapes=f"float32[{rows}]") for node in range(4)]) for rows in (8, 9))
    [notice] = other_shapes(base, new)
    assert notice.code == "other_shapes" and "float32[8] before, float32[9] now" in notice.message
