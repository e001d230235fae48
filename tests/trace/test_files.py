import gzip
import os
import random
import re
import resource
import subprocess
import sys

import pytest

from benchmarks.fuzz_readers import damaged, packed, read_everything, write
from etreplay.core.errors import InputError
from etreplay.trace import limits
from etreplay.trace.job import open_job
from tests.trace.reading import codes, outline, read, read_bytes


@pytest.mark.parametrize("kind", ["tar", "tgz", "zip"])
def test_an_archive_is_known_by_content_and_brings_its_resources(kind, clean, clean_path, tmp_path):
    files = {"run/._t.json": b"\0\5", "run/t.json": gzip.compress(clean), "run/t_resources/k.py": b"kernel"}
    (tmp_path / "download").write_bytes(packed(files, kind))
    job = open_job(tmp_path / "download")
    for trace in job.read(0), read(tmp_path / "download/run/t.json"):
        assert outline(trace) == outline(read(clean_path))
        assert trace.resource("k.py") == b"kernel"


def test_a_cut_archive_keeps_the_start_of_its_trace(clean, tmp_path):
    trace = read_bytes(packed({"t.json": clean}, "tar")[: len(clean) // 2], tmp_path)
    assert len(trace.nodes) > 10
    assert "salvaged" in codes(trace)


def test_no_name_or_link_leads_out_of_the_resources_folder(clean, tmp_path):
    (tmp_path / "outside.py").write_text("outside")
    (tmp_path / "trace_resources").mkdir()
    (tmp_path / "trace_resources/link.py").symlink_to(tmp_path / "outside.py")
    (tmp_path / "trace_resources/k.py").write_text("inside")
    trace = read_bytes(clean, tmp_path)
    names = ["k.py", "../outside.py", str(tmp_path / "outside.py"), "link.py", "..", "", "a\0b"]
    assert list(map(trace.resource, names)) == [b"inside", *[None] * 6]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_writes_nothing_whatever_its_members_are_called(kind, clean, tmp_path):
    (tmp_path / "in").mkdir()
    trace = read_bytes(packed({"../t.json": clean, str(tmp_path / "x"): b"x"}, kind), tmp_path / "in", "a")
    assert trace.path.resolve().is_relative_to(tmp_path / "in/a")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "in"]


def of_process(clean, pid):
    return re.sub(rb'"pid": \d+', b'"pid": %d' % pid, clean, count=1)


@pytest.mark.parametrize(
    "pattern",
    [
        "rank{}.json",
        "et_rank-{}_step5.json",
        "gpt2_{}.json",
        "trace.{}.json",
        "rank_{}/et.json",
        "host7/{}/et.json",
    ],
)
def test_ranks_are_found_under_the_names_that_people_use(pattern, clean, tmp_path):
    write({pattern.format(rank): of_process(clean, 900 - rank) for rank in range(11)}, tmp_path)
    job = open_job(tmp_path)
    assert [job.read(rank).pid for rank in job.ranks] == [900 - rank for rank in range(11)]
    assert job.read(3).world_size == 11


def test_a_profile_tells_the_rank_of_a_file_named_by_pid(clean, tmp_path):
    profile = '{"distributedInfo": {"rank": %d, "world_size": 4}, "traceEvents": [%s]}'
    event = '{"ph": "X", "cat": "cpu_op", "name": "x", "pid": %d, "tid": 1, "ts": 1, "dur": 1}'
    for rank, pid in (3, 5001), (1, 5002):
        (tmp_path / f"et_{pid}.json").write_bytes(of_process(clean, pid))
        (tmp_path / f"{pid}.pt.trace.json").write_text(profile % (rank, event % pid))
    job = open_job(tmp_path)
    assert (job.ranks, job.read(3).pid, job.read(3).world_size) == ([1, 3], 5001, 4)
    with pytest.raises(InputError, match=r"no trace of rank 0.*1, 3"):
        job.read(0)


@pytest.mark.parametrize("names", [("a.json", "b.json"), ("step_1.json", "step_2.json")])
def test_unrelated_traces_are_not_taken_for_ranks(names, clean, tmp_path):
    write({name: of_process(clean, pid) for pid, name in enumerate(names)}, tmp_path)
    with pytest.raises(InputError, match="not the ranks of one job"):
        open_job(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello\nworld", "not an Execution Trace"),
        (b'{"nodes": [{"id": 1}], "links": []}', "not an Execution Trace"),
        (b'{"traceEvents": []}', "Kineto profile has no operator calls.*etreplay record"),
        (b'{"schema": "1.0.1", "nodes": []}', "no nodes"),
        (b'{"schema": "1.0.1", "nodes": [' + b"[" * 100_000, "damaged"),
        (b"\x1f\x8bnot gzip", "cannot unpack"),
        (b"PK\x03\x04not zip", "cannot unpack"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_file_and_the_cause(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as raised:
        read_bytes(content, tmp_path)
    assert "trace.json" in str(raised.value)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in (
        (tmp_path / "absent", "no such file"),
        (tmp_path / "pipe", "pipe"),
        (tmp_path, "no Execution"),
    ):
        with pytest.raises(InputError, match=cause):
            open_job(path)


def test_limits_stop_a_file_that_unpacks_or_nests_without_end(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACK_RATIO_FREE_BYTES", 1 << 20)
    padded = clean[:5000] + b" " * (8 << 20)
    for content in gzip.compress(padded), gzip.compress(packed({"t.json": padded}, "tar")):
        with pytest.raises(InputError, match="times its size"):
            read_bytes(content, tmp_path)
    monkeypatch.setattr(limits, "ITEM_BYTES", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_bytes(padded, tmp_path)
    nested = clean
    for _ in range(limits.ARCHIVE_DEPTH + 1):
        nested = packed({"inner": nested}, "zip")
    with pytest.raises(InputError, match="nest deeper"):
        read_bytes(nested, tmp_path)


def test_a_file_past_the_limit_is_refused_unread(clean, tmp_path):
    (path := tmp_path / "huge.json").write_bytes(clean[:5000])
    os.truncate(path, limits.UNPACKED_BYTES + 1)  # Its zeros take no room.
    with pytest.raises(InputError, match="limit of 64 GiB"):
        read(path)


@pytest.mark.cold
def test_a_file_that_would_fill_the_memory_is_refused_before_it_does(tmp_path):
    event = '{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": %d, "dur": 1},\n'
    with (path := tmp_path / "long.json").open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [')
        file.writelines(event % (10**9 + 2 * number) for number in range(10**6))
    done = subprocess.run(
        [sys.executable, "-m", "etreplay", "compare", path, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (250 << 20,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and re.fullmatch(r"error: .*long.json: .* of what was free.*\n", done.stderr)


def test_random_damage_ends_in_a_trace_or_a_refusal(clean, tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        write(damaged({"t.json": clean}, rng), tmp_path / "case")
        outcomes.add(read_everything(tmp_path / "case"))
    assert outcomes == {"read", "refused"}
