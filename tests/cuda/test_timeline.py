"""The timeline of real NCCL calls, on a GPU whose kernels have known lengths."""

import os
import sys

import pytest

import etreplay
from benchmarks.timeline.what_ifs import JOBS, errors_of
from etreplay.core.options import Options
from etreplay.jobs.inspect import inspect_job
from etreplay.trace.job import open_job
from tests.distributed.launching import Command

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("NULL_GPU" not in os.environ, reason="the kernels' lengths must be known"),
]

RING = """
import os, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model, sent, received = torch.nn.Linear(8, 8).cuda(), *torch.ones(2, 8, device="cuda")
optimizer = torch.optim.SGD(model.parameters())
for _ in range(16):
    time.sleep(0.06 * (rank == 2))
    calls = [dist.P2POp(dist.isend, sent, (rank + 1) % 3), dist.P2POp(dist.irecv, received, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    torch.cuda.synchronize()  # Or the transfers would hide host work, which a faster network lays bare.
    model(received).sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""


def test_what_ifs_of_ddp_come_true(tmp_path):
    job = JOBS["DDP"]._replace(what_ifs=[{"gpu": 1.5}, {"network": 0.25}])
    assert errors_of("DDP", job, tmp_path) == pytest.approx([0, 0], abs=0.05)


def test_a_batch_of_sends_and_receives_waits_for_its_last_partner(tmp_path):
    (script := tmp_path / "ring.py").write_text(RING)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        3,
    ]
    record = ["-m", "etreplay", "record", "-o", tmp_path / "t", "--", sys.executable, *launcher, script]
    assert Command(*record, NULL_GPU_COLLECTIVE_US="5000").finish().status == 0
    found = etreplay.load(tmp_path / "t").explain()
    assert found.late_rank == 2
    assert [each.transfer_ms for each in found.activities] == pytest.approx([10] * 3, abs=1)
    assert [each.waiting_ms > 40 for each in found.activities] == [True, True, False]
    # On a network that takes no time, the step loses its transfers and keeps its waiting.
    what_if = inspect_job(open_job(tmp_path / "t"), Options(network="1TB/s")).what_if
    assert what_if.step_ms - what_if.predicted_ms == pytest.approx(10, abs=2)
    alone = etreplay.replay(tmp_path / "t", rank=0, network="1TB/s", iters=3)
    assert 45 < alone.whole_step.median_ms < what_if.step_ms - 5
