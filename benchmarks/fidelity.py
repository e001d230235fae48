"""The whole step and peak memory against the real step's: `python -m benchmarks.fidelity [PART] [NAME ...]`.

zoo       every workload, and DDP on two ranks, replayed as it was recorded
threads   recorded on one thread, and run on two
kernels   on the null GPU: recorded at 25 us a kernel, and run at 1, 25 and 100
profiles  from a profile alone, with and without `with_stack`
"""

import argparse
import sys
from statistics import mean

from benchmarks.side_by_side import Case, Conditions, measure
from benchmarks.zoo import WORKLOADS

MEAN_ERROR, WORST_ERROR, MEMORY_ERROR, PROFILES_MEMORY_ERROR = 0.02, 0.05, 0.03, 0.10
ONE_THREAD = Conditions(threads=1)

PARTS = {
    "zoo": [*map(Case, WORKLOADS), Case("ddp", recorded=ONE_THREAD, run=ONE_THREAD)],
    "threads": [Case(name, recorded=ONE_THREAD) for name in ("gpt2", "resnet", "lstm", "kv_sampling")],
    "kernels": [
        Case(name, size, "cuda", Conditions(kernel_us=25), Conditions(kernel_us=kernel_us))
        for name, size in (
            ("gpt2", "sample"),
            ("resnet", "sample"),
            ("tiny_ops", "full"),
            ("kv_sampling", "small"),
        )
        for kernel_us in (1, 25, 100)
    ],
    "profiles": [
        Case(name, size, recorded=ONE_THREAD, run=ONE_THREAD, source=source)
        for name, size in (
            ("tiny_ops", "full"),
            ("kv_sampling", "small"),
            ("gpt2", "small"),
            ("llama", "small"),
            ("gpt2", "full"),
            ("resnet", "full"),
        )
        for source in ("profile", "with_stack")
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=PARTS, default="zoo")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--sets", type=int, default=5, help="of processes, each with a new recording")
    args = parser.parse_args()
    # Once here, and not in every process that is forked.
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    rows = []
    print(
        f"{'':<32}{'real ms':>9}{'faults':>8}{'recorded':>10}"
        f"{'step':>8}{'whole':>8}{'floor':>8}{'peak':>8}{'recorded':>10}"
    )
    for case in (each for each in PARTS[args.part] if each.name in (args.names or [each.name])):
        rows.append(row := measure(case, args.sets, args.turns))
        print(
            f"{case.label:<32}{row.real_ms:>9.1f}{row.page_faults:>8,.0f}{row.recorded_page_faults:>10,.0f}"
            f"{row.step_error:>+8.1%}{row.whole_error:>+8.1%}{row.floor:>8.1%}{row.memory_error:>+8.1%}"
            f"{row.recorded_memory_error:>+10.1%}",
            flush=True,
        )
    if not rows:
        parser.error(f"{args.part} has no such workload")
    errors, wrong_ops = [abs(row.whole_error) for row in rows], sum(row.wrong_ops for row in rows)
    memory = max(abs(row.memory_error) for row in rows)
    print(f"Whole step: mean error {mean(errors):.1%}, worst {max(errors):.1%}")
    floors = [row.floor for row in rows]
    print(f"Two processes of the real step: mean difference {mean(floors):.1%}, worst {max(floors):.1%}")
    print(f"Peak memory: worst error {memory:.1%}; {wrong_ops} ops skipped or mismatched")
    is_close = all(abs(row.whole_error) <= max(WORST_ERROR, row.floor) for row in rows)
    is_close &= args.part != "zoo" or mean(errors) <= max(MEAN_ERROR, mean(floors))
    most_memory = PROFILES_MEMORY_ERROR if args.part == "profiles" else MEMORY_ERROR
    return int(not is_close or memory > most_memory or wrong_ops > 0)


if __name__ == "__main__":
    sys.exit(main())
