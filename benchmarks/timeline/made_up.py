"""A small model of a host and a GPU, which shares no code with the product, and writes a job's profiles."""

import json
from collections import defaultdict
from itertools import count, pairwise
from statistics import median

MAIN, SIDE, CALL_US, LAUNCH_US, LATENCY_US = 7, 20, 10.0, 4.0, 2.0


class Rank:
    def __init__(self, rank, ranks, factors, depth):
        self.rank, self.ranks, self.factors, self.depth = rank, ranks, factors, depth
        self.now, self.events, self.ends, self.ids = 1e6, [], [], count(1)
        self.free = defaultdict(float)  # By stream.

    def event(self, category, name, start, end, thread=1, **args):
        on_gpu = category in ("kernel", "gpu_memcpy")
        skew = 7e6 * self.rank  # Each rank has a clock of its own.
        where = {"pid": 0 if on_gpu else 100, "tid": thread, "ts": start + skew, "dur": end - start}
        self.events.append({"ph": "X", "cat": category, "name": name, **where, "args": args})

    def work(self, us, part="host"):
        start, self.now = self.now, self.now + us / self.factors.get(part, 1)
        if part == "loading":
            self.event("user_annotation", "enumerate(DataLoader)#_Iter.__next__", start, self.now)
        return start

    def launch(self, op, stream, call="cudaLaunchKernel", blocks_until=lambda start: 0, **args):
        """Returns when the kernel may start, and its id."""
        start, launched, id = self.work(CALL_US), self.work(LAUNCH_US), next(self.ids)
        if len(self.ends) >= self.depth:
            self.now = max(self.now, self.ends[-self.depth] + 1)
        ready = max(self.now, self.free[stream]) + LATENCY_US
        self.now = max(self.now, blocks_until(ready))
        self.event("cuda_runtime", call, launched, self.now, correlation=id)
        self.work(1)
        self.event("cpu_op", op, start, self.now, **args)
        return ready, id

    def run(self, name, start, end, stream, id, category="kernel"):
        self.event(category, name, start, end, stream, correlation=id, stream=stream)
        self.free[stream] = end
        self.ends.append(end)

    def kernel(self, us, name="gemm"):
        start, id = self.launch("aten::mm" if name == "gemm" else f"lib::{name}", MAIN)
        length = us / self.factors.get("gpu", 1) / self.factors.get(name, 1)
        self.run(name, start, start + length, MAIN, id)

    def copy(self, us):
        """It blocks, as ROCm's does, with no call that is named as a wait."""
        us /= self.factors.get("gpu", 1)
        start, id = self.launch("aten::copy_", MAIN, "hipMemcpyWithStream", lambda ready: ready + us + 1)
        self.run("Memcpy DtoH (Device -> Host)", start, start + us, MAIN, id, "gpu_memcpy")

    def sync(self):
        start, self.now = self.now, max(self.now, *self.free.values(), 0)
        self.work(3)
        self.event("cuda_runtime", "cudaDeviceSynchronize", start, self.now, correlation=next(self.ids))

    def join(self):
        self.event("cuda_runtime", "cudaStreamWaitEvent", self.work(1), self.now, correlation=next(self.ids))
        self.free[MAIN] = max(self.free[MAIN], self.free[SIDE])


def all_reduce(ranks, us):
    for rank in ranks:
        rank.free[SIDE] = max(rank.free[SIDE], rank.free[MAIN])
    come = [rank.launch("c10d::allreduce_", SIDE) for rank in ranks]
    end = max(start for start, _ in come) + us / ranks[0].factors.get("network", 1)
    for rank, (start, id) in zip(ranks, come, strict=True):
        rank.run("ncclDevKernel_AllReduce", start, end, SIDE, id)


def simulate(program, ranks=1, steps=5, factors=None, depth=1024):
    """A program is a list of calls of Rank, or a function of the step and the rank that gives one."""
    each_rank, ends = [Rank(rank, ranks, factors or {}, depth) for rank in range(ranks)], []
    for number in range(steps):
        starts = [rank.now for rank in each_rank]
        programs = [program(number, rank) if callable(program) else program for rank in range(ranks)]
        for calls in zip(*programs, strict=True):
            if calls[0][0] == "all_reduce":
                all_reduce(each_rank, calls[0][1])
                continue
            for rank, (method, *arguments) in zip(each_rank, calls, strict=True):
                getattr(rank, method)(*arguments)
        for rank, start in zip(each_rank, starts, strict=True):
            rank.event("user_annotation", f"ProfilerStep#{number}", start, rank.now)
        ends.append(max(each_rank[0].now, *each_rank[0].free.values()))
    return each_rank, median([later - earlier for earlier, later in pairwise(ends)] or [0]) / 1e3


def profiles(folder, program, edit=lambda events: events, **settings):
    for rank in simulate(program, **settings)[0]:
        info = {"rank": rank.rank, "world_size": rank.ranks}
        content = {"schemaVersion": 1, "distributedInfo": info, "traceEvents": edit(rank.events)}
        (folder / f"rank{rank.rank}.json").write_text(json.dumps(content))
    return folder if rank.ranks > 1 else folder / "rank0.json"
