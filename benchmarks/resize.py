"""Resized recordings against the real thing: `python -m benchmarks.resize [PART] [NAME ...] [--device cuda]`.

shapes   the ops and their arguments, against a recording that was made at the new size
step     the whole step and the peak memory, against the real step at the new size
fit      on a GPU: whether the real model runs a little below the size that --fit gives, and not above it
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path

import torch

from benchmarks.side_by_side import (
    Case,
    Conditions,
    Resizing,
    in_child,
    measure,
    record,
    resize,
    runs_out_of_memory,
)
from benchmarks.zoo import distributed
from etreplay.core.options import Options
from etreplay.core.recorded import Packed, TensorRef, map_leaves
from etreplay.graph.build import build_graph
from etreplay.trace.job import open_job

STEP_ERROR, MEMORY_ERROR, FIT_MARGIN = 0.10, 0.03, 0.10

# The two workloads whose shapes depend on data are absent: no two recordings of theirs need agree.
RESIZINGS = [
    ("tiny_ops", Resizing("batch", (2, 4), 64)),
    *((name, Resizing("batch", (2, 4), 16)) for name in ("gpt2", "llama", "vit", "roberta_qa")),
    *((name, Resizing("batch", (2, 4), 16)) for name in ("autocast_bf16", "checkpointing", "kv_sampling")),
    ("resnet", Resizing("batch", (2, 4), 24)),
    ("lstm", Resizing("batch", (4, 8), 40)),
    *((name, Resizing("length", (32, 48, 64), 256)) for name in ("gpt2", "llama", "roberta_qa")),
    ("ddp", Resizing("batch", (128, 256), 1024)),
]


def calls_of(recording: Path, opened: str = "") -> list[tuple]:
    """Each op of each rank, with all that decides its work: no address, no value and no float.

    Ops of the name `opened` are given as the calls inside them.
    """

    def plain(values: list) -> list:
        values = map_leaves(values, TensorRef, lambda ref: (ref.dtype, ref.shape, ref.strides, ref.offset))
        return _without_floats(map_leaves(values, Packed, lambda packed: tuple(packed[1:])))

    job = open_job(recording)
    graphs = (
        build_graph(trace, Options(), [node.id for node in trace.nodes if node.name == opened])
        for trace in map(job.read, job.ranks)
    )
    return [
        (op.name, plain(op.node.inputs), [] if op.operator.reads_on_host else plain(op.node.outputs))
        for graph in graphs
        for op in graph.ops
    ]


def _without_floats(value):
    if isinstance(value, list):
        return list(map(_without_floats, value))
    return float if isinstance(value, float) else value


def shapes(case: Case, folder: Path, args: argparse.Namespace) -> tuple[bool, str]:
    resized, real = resize(case, folder, to=case.resizing.to).path, record(case, folder / "real")
    pairs = list(zip_longest(*(in_child(calls_of, recording) for recording in (resized, real))))
    wrong = [pair for pair in pairs if pair[0] != pair[1]]
    return not wrong, f"{len(pairs):,} ops, of which {len(wrong)} differ {wrong[0] if wrong else ''}"


def step(case: Case, folder: Path, args: argparse.Namespace) -> tuple[bool, str]:
    row = measure(case, args.sets, args.turns)
    is_close = abs(row.whole_error) <= STEP_ERROR and abs(row.memory_error) <= MEMORY_ERROR
    return is_close and not row.wrong_ops, (
        f"real {row.real_ms:7.1f} ms, step {row.step_error:+6.1%}, whole step {row.whole_error:+6.1%}, "
        f"peak {row.memory_error:+5.1%}, estimated peak {row.recorded_memory_error:+5.1%}"
    )


def fit(case: Case, folder: Path, args: argparse.Namespace) -> tuple[bool, str]:
    found = resize(case, folder, fit=in_child(_gpu_bytes))
    if found.limit:
        return True, f"size {found.size:,}, and memory is not the limit: {found.limit[-150:]}"
    sizes = [round(found.size * (1 + margin)) for margin in (-FIT_MARGIN, FIT_MARGIN)]
    runs = [not runs_out_of_memory(case.at(size)) for size in sizes]
    outcomes = (
        f"at {size:,} it {'runs' if ran else 'runs out'}" for size, ran in zip(sizes, runs, strict=True)
    )
    return runs == [True, False], f"size {found.size:,}: {', '.join(outcomes)}"


def _gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[1]


PARTS: dict[str, Callable] = {"shapes": shapes, "step": step, "fit": fit}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("part", nargs="?", choices=PARTS, default="shapes")
    add("names", nargs="*", metavar="NAME", help="workloads, or a dimension (default: all)")
    add("--device", default="cpu", choices=("cpu", "cuda"))
    add("--size", default="full", help="of the models")
    add("--kernel-us", type=int, default=25, help="of the null GPU")
    add("--turns", type=int, default=12)
    add("--sets", type=int, default=3, help="of processes, each with new recordings")
    args = parser.parse_args()
    # Once here, and not in every process that is forked.
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    missed = 0
    for name, resizing in RESIZINGS:
        has_ranks = name in distributed.WORKLOADS
        if args.names and not {name, resizing.dimension, f"{name}/{resizing.dimension}"} & {*args.names}:
            continue
        conditions = Conditions(1 if has_ranks else 2, args.kernel_us)
        case = Case(name, args.size, args.device, conditions, conditions, resizing=resizing)
        with tempfile.TemporaryDirectory() as folder:
            is_met, text = PARTS[args.part](case, Path(folder), args)
        missed += not is_met
        print(f"{name:<15}{resizing!s:<26}{text}{'' if is_met else '  MISSED'}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
