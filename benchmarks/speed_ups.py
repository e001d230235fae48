"""The gain that a mode predicts, against the real model's: `python -m benchmarks.speed_ups MODE [NAME ...]`.

pt2          on one CPU thread, against torch.compile of the forward pass and of the optimizer
cuda-graph   on the null GPU, against the whole network captured in one graph

The first run of pt2 fills Inductor's cache, which takes several times as long as the later ones.
"""

import argparse
import sys

from benchmarks.side_by_side import Case, Conditions, speed_ups

TARGET = 0.07
ONE_THREAD = Conditions(threads=1)

CASES = {
    "pt2": [
        Case(name, "sample", "cpu", ONE_THREAD, ONE_THREAD, "pt2") for name in ("gpt2", "resnet", "llama")
    ],
    "cuda-graph": [
        Case(name, size, "cuda", Conditions(kernel_us=us), Conditions(kernel_us=us), "cuda-graph")
        for name, size in (("tiny_ops", "full"), ("resnet", "sample"), ("vit", "small"))
        for us in (5, 25)
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=CASES)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--sets", type=int, default=3, help="of processes, each with a new recording")
    args = parser.parse_args()
    # Once here, and not in every process that is forked.
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    errors = []
    print(f"{'':<22}{'real':>8}{'step':>8}{'whole':>8}{'error':>8}")
    for case in (each for each in CASES[args.mode] if each.name in (args.names or [each.name])):
        gains = speed_ups(case, args.sets, args.turns)
        errors.append(abs(gains.error))
        print(
            f"{case.label:<22}{gains.real:>7.2f}x{gains.step:>7.2f}x{gains.whole:>7.2f}x{gains.error:>+8.1%}",
            flush=True,
        )
    if not errors:
        parser.error(f"{args.mode} has no such workload")
    return int(max(errors) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
