"""Whole commands: how jobs start, and how they end when something goes wrong."""

import shutil
import signal
import socket
import time

import psutil
import pytest

from benchmarks.generated_job import RankTrace
from etreplay.core.errors import ReplayError
from etreplay.core.options import Options
from etreplay.jobs.worker import ReplayWorker
from etreplay.results.file import load_result
from tests.distributed.launching import QUICK, ROOT, Command

SCHEMA = "trouble::op(Tensor x) -> Tensor"
# The operator behaves in the trial run, and makes trouble on rank 1 in a timed step.
PLUGIN = """
import itertools, os, pathlib, signal, time, torch

calls = itertools.count()

@torch.library.custom_op("trouble::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    if os.environ.get("RANK") == "1" and next(calls) == 2:
        pathlib.Path(__file__).with_name("reached").touch()
        {trouble}
    return x.clone()
"""


def troubled_job(folder, trouble):
    """Returns the plugin, and the ids of the operator's node and of the all-reduce after it."""
    for rank in range(2):
        trace = RankTrace(rank, {"0": range(2)})
        node = trace.op("trouble::op", [trace.tensor(4)], [result := trace.tensor(4)], SCHEMA)
        trace.wait(trace.all_reduce(result))
        trace.save(folder / "job")
    (folder / "plugin.py").write_text(PLUGIN.format(trouble=trouble))
    return folder / "plugin.py", node, node + 1


def replay_troubled(folder, plugin, *more):
    return Command("-m", "etreplay", folder / "job", "--device", "cpu", "--import", plugin, *more)


def wait_for(path, command):
    while not path.exists():
        assert command.process.poll() is None, command.finish().stderr
        time.sleep(0.05)


def test_one_command_replays_a_folder_in_fresh_processes(tmp_path):
    out = tmp_path / "result.json"
    command = Command("-m", "etreplay", "traces/ddp", *QUICK, "--repeats", 2, "--json", out).finish()
    assert (command.status, command.strays) == (0, []), command.stderr
    result = load_result(out)
    assert [len(samples) for samples in result.step.samples_ms] == [2, 2]
    assert {row.rank for row in result.collectives} == {0, 1}
    assert all(len(row.repeats_us) == 2 for row in result.collectives)


@pytest.mark.parametrize("job", ["traces/ddp", "tests/trace/profiles/rank-steps"])
def test_two_torchrun_agents_give_one_result(tmp_path, job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agents = []
    for node in range(2):  # Each has only its own rank's files.
        (folder := tmp_path / f"node{node}").mkdir()
        for path in (ROOT / job).glob(f"rank{node}.*"):
            shutil.copy(path, folder)
        launch = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}".split()
        replay = [
            "-m",
            "etreplay",
            folder,
            *QUICK,
            "--device",
            "cpu",
            "--json",
            tmp_path / f"result{node}.json",
        ]
        agents.append(Command("-m", "torch.distributed.run", *launch, *replay))
    first, second = (agent.finish() for agent in agents)
    assert (first.status, second.status) == (0, 0), first.stderr + second.stderr
    assert "Coverage" in first.stdout and "Coverage" not in second.stdout
    assert not (tmp_path / "result1.json").exists()
    assert len(load_result(tmp_path / "result0.json").step.rank_median_ms) == 2


def test_a_killed_rank_is_named(tmp_path):
    plugin, _, collective = troubled_job(tmp_path, "time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)")
    command = replay_troubled(tmp_path, plugin).finish()
    assert (command.status, command.strays) == (3, []), command.stderr
    assert "rank 1 was killed by SIGKILL" in command.stderr
    assert f"rank 0 waited at node {collective} (c10d::allreduce_)" in command.stderr
    assert "Traceback" not in command.stderr


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ("time.sleep(1000)", "rank 1 stood at node {node} (trouble::op); rank 0 waited at node {collective}"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 stopped answering"),
        ("raise ValueError('no luck')", "node {node} (trouble::op) of .*rank1.* failed: no luck"),
    ],
    ids=["stalls", "freezes", "raises"],
)
def test_a_rank_in_trouble_ends_the_job(tmp_path, trouble, expected):
    plugin, node, collective = troubled_job(tmp_path, trouble)
    pattern = expected.format(node=node, collective=collective).replace("(", r"\(").replace(")", r"\)")
    with ReplayWorker(
        tmp_path / "job", None, Options(device="cpu", imports=(str(plugin),), timeout=5)
    ) as worker:
        worker.prepare()
        processes = psutil.Process(worker.pid).children()
        with pytest.raises(ReplayError, match=pattern):
            worker.time(5)
    assert len(processes) >= 2 and not any(process.is_running() for process in processes)


def test_ctrl_c_leaves_no_process(tmp_path):
    command = replay_troubled(tmp_path, troubled_job(tmp_path, "time.sleep(1000)")[0])
    wait_for(tmp_path / "reached", command)
    assert len(command.living()) >= 4
    command.process.send_signal(signal.SIGINT)
    assert (command.finish().status, command.strays) == (130, [])


def replay_public(folder, device="cpu"):
    with ReplayWorker(folder, None, Options(device=device, threads=1)) as worker:
        worker.prepare()
        worker.time(1)
        return worker.result()


def test_the_public_dlrm_replays_on_eight_ranks(corpus):
    result = replay_public(corpus / "dlrm-8-ranks")
    assert {skip.name.partition("::")[0] for skip in result.coverage.skipped} == {"fbgemm"}
    for rank in range(8):
        rows = [row for row in result.collectives if row.rank == rank]
        assert sorted(row.kind for row in rows) == ["all_reduce"] * 3 + ["all_to_all"] * 5
        assert all(row.replay_us and row.original_us for row in rows)


def test_the_public_ring_replays(corpus):
    result = replay_public(corpus / "chakra-synthetic/ring")
    assert len(result.collectives) == 8 * 28 and all(row.replay_us for row in result.collectives)
