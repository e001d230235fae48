"""Everything that needs a GPU, with the most telling parts first.

python -m benchmarks.gpu_check --out FOLDER [--part NAME ...]

The folder gets summary.txt, and gpu-check.tar.gz with every log, recording and result.
"""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path

# Packages by the names that pip knows, where a module has another.
PACKAGES = {"google.protobuf": "protobuf"}
MODULES = "torch triton transformers pytest google.protobuf jinja2 networkx numpy orjson psutil rich tqdm"
BUDGET_SECONDS = 540


def is_installed(module: str) -> bool:
    parent = module.rpartition(".")[0]
    return (not parent or is_installed(parent)) and importlib.util.find_spec(module) is not None


def what_is_missing() -> list[str]:
    packages = [PACKAGES.get(module, module) for module in MODULES.split() if not is_installed(module)]
    missing = [f"Python packages: pip install {' '.join(packages)}"] if packages else []
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        missing.append("A C compiler, which Triton needs: install gcc, or name one in CC")
    return missing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default="out/gpu-check", metavar="FOLDER")
    add("--part", nargs="+", default=[], metavar="NAME", help="only these parts, or those with this word")
    add("--list", action="store_true", help="name the parts, and run none")
    add("--seconds", type=float, default=BUDGET_SECONDS, help="stop whatever has not finished by then")
    args = parser.parse_args()
    if missing := what_is_missing():
        parser.exit(2, "".join([f"{sys.executable} lacks:\n", *(f"  {line}\n" for line in missing)]))

    from benchmarks.gpu_check.machine import Machine
    from benchmarks.gpu_check.parts import all_parts
    from benchmarks.gpu_check.schedule import run_parts

    parts = all_parts()
    if args.list:
        print(*(part.name for part in parts), sep="\n")
        return 0
    if unknown := [word for word in args.part if not any(part.answers_to(word) for part in parts)]:
        parser.error(f"there is no part {unknown[0]}. --list names them.")
    machine = Machine.here()
    if machine is None:
        parser.exit(2, "torch finds no GPU. `make test-cuda` tries this check on a simulated one.\n")
    chosen = [part for part in parts if not args.part or any(map(part.answers_to, args.part))]
    return 0 if run_parts(chosen, machine, args.out, args.seconds, required=args.part) else 1


if __name__ == "__main__":
    sys.exit(main())
