"""Record a distributed workload: gloo on CPUs, NCCL on GPUs.

torchrun --standalone --nproc-per-node 2 -m benchmarks.zoo.distributed ddp FOLDER [--plain] [--size full]
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.zoo import collectives, parallel
from benchmarks.zoo.plain import record_plain
from benchmarks.zoo.workload import SIZES, Workload

# Build these inside an initialised process group. `subgroups` is meant for four ranks, the rest for two.
WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Workload("ddp", parallel.ddp),
        Workload("fsdp2", parallel.fsdp2),
        Workload("tensor_parallel", parallel.tensor_parallel),
        Workload("pipeline", parallel.pipeline),
        Workload("expert_all_to_all", parallel.expert_all_to_all),
        Workload("subgroups", parallel.subgroups),
        Workload("all_collectives", collectives.all_collectives, compute_bound=False),
    )
}


@contextmanager
def process_group(kind: str = "cpu") -> Iterator[torch.device]:
    """Join the job that torchrun started, and yield this rank's device."""
    if kind == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo")
    yield device
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--plain", action="store_true", help="use PyTorch's observer, not etreplay's recorder"
    )
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    with process_group(args.device) as device:
        step = WORKLOADS[args.name].build(device, args.size)
        if args.plain:
            record_plain(step, args.folder, name=f"rank{dist.get_rank()}")
            return
        from etreplay.recorder.recorder import record

        with record(args.folder) as recorder:
            while not recorder.done:
                step()
                recorder.step()


if __name__ == "__main__":
    main()
