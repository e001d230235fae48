"""Collectives' times from nccl-tests' output."""

import pytest

from etreplay import InputError
from etreplay.results.model import CollectiveRow
from etreplay.timeline.network import NetworkTimes

MB = 1 << 20


def output(name="all_reduce", ranks=8, rows=((MB, 100.0), (16 * MB, 400.0)), reduction="sum", share=1):
    lines = ["# nThread 1 nGpus 1 minBytes 8", *[f"# Collective test starting: {name}_perf"] * bool(name)]
    lines += [f"#  Rank {rank:2} Group  0 Pid  77 on node device  0 [0x07] H100" for rank in range(ranks)]
    lines += ["#", "#   size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2]
    lines += ["#    (B)  (elements)  (us)  (GB/s)  (GB/s)", "node:77:77 [0] NCCL INFO Launch mode Parallel"]
    for size, us in rows:
        lines.append(f"  {size}  {size // 4 // share}  float  {reduction}  -1" + f"  {us}  10.0  17.5  0" * 2)
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 12.5", ""])


def times(tmp_path, text):
    (path := tmp_path / "out.txt").write_bytes(text.encode())
    return NetworkTimes(str(path))


def call(nbytes, kind="all_reduce", ranks=8):
    return CollectiveRow(0, 1, kind, list(range(ranks)), nbytes)


@pytest.mark.parametrize(
    ("nbytes", "us", "is_far"),
    [(MB, 100, False), (4 * MB, 200, False), (24 * MB, 600, False), (64 * MB, 1600, True), (8, 100, True)],
)
def test_sizes_are_interpolated_in_log_log_and_far_ones_are_named(tmp_path, nbytes, us, is_far):
    network = times(tmp_path, output())
    assert network.time_us(call(nbytes)) == pytest.approx(us)
    assert [notice.code for notice in network.notices([call(nbytes)])] == ["network_extrapolated"] * is_far


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "".join(f"[1,0]<stdout>:{line}" for line in text.splitlines(True)),
        lambda text: "".join(f" 0: {line}" for line in text.splitlines(True)),
    ],
    ids=["on Windows", "by mpirun", "by srun"],
)
def test_a_file_as_it_is_really_saved(tmp_path, saved):
    assert times(tmp_path, saved(output())).time_us(call(4 * MB)) == pytest.approx(200)


@pytest.mark.parametrize("is_named", [True, False])
def test_each_call_takes_the_test_of_its_kind_and_ranks(tmp_path, is_named):
    tests = [("all_reduce", 8, "sum", 1), ("all_gather", 8, "none", 8), ("reduce_scatter", 8, "sum", 8)]
    tests.append(("all_reduce", 64, "sum", 1))
    texts = [
        output(kind * is_named, ranks, [(MB, 10.0 + at)], reduction, share)
        for at, (kind, ranks, reduction, share) in enumerate(tests)
    ]
    network, calls = times(tmp_path, "".join(texts)), [call(MB, kind, ranks) for kind, ranks, *_ in tests]
    assert list(map(network.time_us, calls)) == [10, 11, 12, 13] and network.notices(calls) == []
    assert (
        "all_to_all on 8 ranks; all_reduce on 16"
        in network.notices([call(MB, "all_to_all"), call(MB, ranks=16)])[0].message
    )


@pytest.mark.parametrize("rate", ["100GB/s", "800Gb/s", "0.1 TB/s", "800Gbps"])
def test_a_bus_bandwidth(rate):
    times_us = [
        NetworkTimes(rate).time_us(call(10**8, kind, 4)) for kind in ("all_reduce", "all_gather", "send")
    ]
    assert times_us == pytest.approx([1500, 750, 1000])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no table"),
        ('{"traceEvents": []}', "no table"),
        (output(rows=()), "no complete row"),
        (output(ranks=0), "fewer than two ranks"),
        (output(rows=[(MB, -1.0)]), "the time for 1,048,576 bytes is -1"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"out.txt: .*{cause}"):
        times(tmp_path, text)


@pytest.mark.parametrize("given", ["400", "0GB/s", "fast"])
def test_what_is_neither_a_file_nor_a_bandwidth(given):
    with pytest.raises(InputError, match="such as 400GB/s"):
        NetworkTimes(given)


def test_runs_of_one_test_are_joined_unless_they_disagree(tmp_path):
    small, large = output(rows=[(MB, 100.0)]), output(rows=[(16 * MB, 400.0)])
    assert times(tmp_path, small + large).time_us(call(4 * MB)) == pytest.approx(200)
    with pytest.raises(InputError, match="differ over twofold"):
        times(tmp_path, small + output(rows=[(MB, 900.0)]))
