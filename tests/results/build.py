"""Results built by hand, whose right answers are known."""

import random
from statistics import median

from etreplay.analysis.breakdown.bandwidth import fill_bandwidth
from etreplay.analysis.merge import merge_repeats
from etreplay.results.model import (
    CollectiveRow,
    Coverage,
    Memory,
    ModuleRow,
    OpRow,
    Original,
    Result,
    Skip,
    StepTime,
    TraceInfo,
)

HOSTILE = "\x1b[2J\x1b]0;x\x07[bold red]\u202e\x9b\r\n</script><img src=x onerror=alert(1)>|`$a$ @user =1+1"


def op(node, name="aten::mm", replay_us=None, original_us=None, *, rank=0, **fields):
    return OpRow(rank, node, name, replay_us, original_us, **fields)


def result_of(ops=(), samples=((10.0, 10.1, 9.9),), **fields):
    ops = list(ops)
    skipped = [Skip(row.rank, row.node, row.name, "not registered") for row in ops if row.status == "skipped"]
    flat = [sample for repeat in samples for sample in repeat]
    defaults = {
        "trace": TraceInfo("toy", "digest"),
        "environment": {"torch": "2.13.0", "device": "Some CPU", "threads": 2},
        "settings": {"mode": "eager", "iters": 3, "warmup": 2},
        "coverage": Coverage(len(ops), len(ops) - len(skipped), skipped=skipped),
        "step": StepTime(median(flat) if flat else None, [list(repeat) for repeat in samples]),
        "memory": Memory(peak_bytes=100 << 20),
        "ops": ops,
    }
    return Result(**defaults | fields)


def training_result(count=60, ranks=1, name="aten::mm"):
    """A chain of ops with every field filled, and an all-reduce after each twentieth if there are ranks."""
    draw = random.Random(0)
    ops, collectives = [], []
    for rank in range(ranks):
        now = then = 0.0
        for node in range(count):
            time_us = draw.uniform(500, 900) if node % 3 == 0 else draw.uniform(5, 80)
            row = op(node, [name, "aten::add", "aten::relu"][node % 3], time_us, time_us * 1.1 + 5, rank=rank)
            row.replay_start_us, row.original_start_us = now, then
            row.shapes = f"float32[{8 << node % 4}, 64], float32[64, 64]"
            row.phase = ["forward", "backward", "optimizer"][3 * node // count]
            row.scope = ["model", f"layer{node % 2}"]
            row.after = [node - 1] if node else []
            row.flops, row.bytes = (10**7 if node % 3 == 0 else None), 10**5
            row.live_bytes = (1 << 20) * (10 + min(node, count - node))
            if ranks > 1 and node % 20 == 19:
                row.name, row.kind = "c10d::allreduce_", "collective"
                sizes = {"replay_us": 800.0, "original_us": 900.0, "exposed_us": 100.0 * (rank + 1)}
                collectives.append(CollectiveRow(rank, node, "all_reduce", [*range(ranks)], 1 << 20, **sizes))
            now, then = now + row.replay_us, then + row.original_us + 20
            ops.append(row)
    step_ms = now * 1.05e-3
    result = result_of(
        ops,
        [[step_ms * 0.99, step_ms, step_ms * 1.01]],
        trace=TraceInfo("toy", "digest", ranks),
        original=Original(step_ms * 1.02, "unprofiled", 1.0, "kineto", then / 1e3, 10, "Some CPU", 2),
        collectives=collectives,
    )
    result.step.rank_median_ms = [step_ms * 0.9] * (ranks - 1) + [step_ms] if ranks > 1 else None
    fill_bandwidth(result)
    return result


def repeated(op_times_us, *, noise=0.01, repeats=5, seed=0, slow=None, **fields):
    """A result of several processes, each with its own speed. `slow` maps a process to a further factor.

    `op_times_us` maps a name, or (name, shapes, scope), to a time. The step is the sum of the ops.
    """
    draw = random.Random(seed)
    processes = []
    for process in range(repeats):
        speed = draw.lognormvariate(0, noise) * (slow or {}).get(process, 1)
        ops = []
        for node, (key, time_us) in enumerate(op_times_us.items()):
            name, shapes, scope = (key, "", "") if isinstance(key, str) else key
            time_us *= speed * draw.lognormvariate(0, 2 * noise)
            ops.append(op(node, name, time_us, shapes=shapes, scope=[scope] if scope else []))
        step_ms = sum(op_times_us.values()) * speed / 1e3
        processes.append(result_of(ops, [[step_ms * draw.gauss(1, 0.002) for _ in range(5)]], **fields))
    return merge_repeats(processes)


def layered_result(widths=(64, 64, 64), **times_us):
    """A stack of blocks, each with an attention and an MLP of the given width, and an optimizer."""
    times_us = {"attention": 100.0, "mlp": 300.0, "optimizer": 400.0} | times_us
    modules = [ModuleRow("Model", "Model"), ModuleRow("blocks", "ModuleList", "Model")]
    ops, by_module = [], {}
    for number, width in enumerate(widths):
        block = f"blocks.{number}"
        modules.append(ModuleRow(block, "Block", "blocks"))
        for name, kind, size, line in (("attention", "Attention", 64, 10), ("mlp", "MLP", width, 20)):
            path, time_us = f"{block}.{name}", times_us[name] * size / 64 / 4
            modules.append(ModuleRow(path, kind, block))
            by_module[path] = (30 if name == "attention" else 10) << 20
            site = {"module": path, "module_class": kind, "source": f"model.py:{line}"}
            for operator, phase in (
                ("mm", "forward"),
                ("relu", "forward"),
                ("mm", "backward"),
                ("sum", "backward"),
            ):
                shapes = f"float32[8, {size}]"
                ops.append(
                    op(
                        len(ops),
                        f"aten::{operator}",
                        time_us,
                        2 * time_us,
                        shapes=shapes,
                        phase=phase,
                        **site,
                    )
                )
    ops.append(op(len(ops), "aten::add_", times_us["optimizer"], 100.0, phase="optimizer"))
    step_ms = sum(row.replay_us for row in ops) / 1e3
    memory = Memory(peak_bytes=sum(by_module.values()), by_module=by_module)
    return result_of(ops, [[step_ms] * 3], modules=modules, memory=memory)
