"""Groups that Chakra traces only name, as STAGE and ASTRA-sim write them."""

import json
import lzma

import pytest

import etreplay
from etreplay.cli.main import main
from etreplay.trace.chakra.proto import NodeType
from tests.replaying import codes
from tests.trace.test_chakra import as_protobuf, message

GRID = {"1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}


def write_job(folder, groups=GRID):
    """Sizes differ by group, so that the job would hang if all ranks were taken. Then 1 sends to 2."""
    folder.mkdir(exist_ok=True)
    for rank in range(4):
        calls = [{"pg_name": name, "comm_size": 64 * int(name)} for name in groups if rank in groups[name]]
        nodes = [
            message(id, "gather", NodeType.COMM_COLL_NODE, call | {"comm_type": 2})
            for id, call in enumerate([*calls, {"comm_size": 8}], start=1)
        ]
        if kind := {1: NodeType.COMM_SEND_NODE, 2: NodeType.COMM_RECV_NODE}.get(rank):
            nodes.append(message(9, "pass", kind, {"comm_size": 8, "comm_src": 1, "comm_dst": 2}))
        (folder / f"job.{rank}.et").write_bytes(as_protobuf(nodes))
    return folder


def groups_of(path, rank=3):
    result = etreplay.replay(path, dry_run=True)
    assert codes(result) <= {"communication_not_timed"}
    return [row.group for row in result.collectives if row.rank == rank]


@pytest.mark.parametrize("name", ["job.json", "comm_group.json", "job.json.xz", None])
def test_each_collective_runs_on_the_group_that_it_names(name, tmp_path):
    write_job(tmp_path)
    if name:
        text = json.dumps(GRID, indent=2).encode()
        (tmp_path / name).write_bytes(lzma.compress(text) if name.endswith("xz") else text)
    assert groups_of(tmp_path) == groups_of(tmp_path / "job.3.et") == [[2, 3], [1, 3], [0, 1, 2, 3]]


def test_the_list_decides_even_where_other_ranks_are_absent(tmp_path):
    write_job(tmp_path / "all")
    (tmp_path / "job.json").write_text(json.dumps(GRID))
    (tmp_path / "another.json").write_text(json.dumps({"1": [0, 3]}))
    assert groups_of((tmp_path / "all/job.0.et").rename(tmp_path / "job.0.et"), 0)[:2] == [[0, 1], [0, 2]]


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"job.json": json.dumps(GRID | {"2": [0, 1]})}, "group '2' does not include rank 2"),
        ({"job.json": json.dumps(GRID)[:-9]}, "list of process groups is damaged"),
        ({"a.json": json.dumps(GRID), "b.json": '{"1": [0, 3]}'}, "list different process groups"),
    ],
)
def test_a_list_that_cannot_be_right_is_refused(lists, cause, tmp_path):
    for name, text in lists.items():
        (write_job(tmp_path) / name).write_text(text)
    with pytest.raises(etreplay.InputError, match=cause):
        groups_of(tmp_path)


def test_an_export_has_the_list_and_reads_back(tmp_path):
    (out := tmp_path / "out").mkdir()
    command = ["export", str(write_job(tmp_path / "job")), "--to", "chakra", "-o", str(out / "x.et")]
    assert main(command) == main(command) == 0
    listed = json.loads((out / "x.json").read_text())
    assert sorted(listed.values()) == sorted([*GRID.values(), [0, 1, 2, 3]])
    assert all(name.isdecimal() for name in listed) and len(list(out.iterdir())) == 5
    assert groups_of(out) == groups_of(tmp_path / "job")

    (out / "x.json").write_text('{"my": "settings"}')
    assert main(command) == 0
    assert (out / "x.json").read_text() == '{"my": "settings"}'
    assert json.loads((out / "x.comm_groups.json").read_text()) == listed
