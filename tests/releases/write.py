"""Writes what a release stores and offers: `python tests/releases/write.py FOLDER`, with that release.

It uses only the commands and the public names, so that the same code describes every release.
"""

import argparse
import gzip
import inspect
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import etreplay
from etreplay.cli.main import main

COMMANDS = "run inspect record share resize compare ab ops export report"
# The commands that write each JSON file, from the recordings.
OUTPUTS = {
    "timed": "recording --iters 3 --warmup 0 --repeats 3 --verify",
    "dry": "recording --dry-run",
    "ops": "ops recording --iters 2 --warmup 0",
    "inspection": "inspect recording",
    "by-time": "compare timed.json timed.json",
    "by-work": "compare dry.json dry.json --by work",
}


def surface():
    """A line for each parameter of a public function, and for each flag, with its default."""
    owners = {"": etreplay, "rules.": etreplay.rules}
    owners |= {f"{name}.": getattr(etreplay, name) for name in ("Trace", "Graph", "Result")}
    for prefix, owner in owners.items():
        for name in (name for name in dir(owner) if not name.startswith("_")):
            member = getattr(owner, name)
            if inspect.isroutine(member) or (prefix == "rules." and inspect.isclass(member)):
                for position, each in enumerate(inspect.signature(member).parameters.values()):
                    place = "keyword" if each.kind is each.KEYWORD_ONLY else position
                    yield f"{prefix}{name} {place} {each.replace(annotation=each.empty)}"
    for command in COMMANDS.split():
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"etreplay.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"etreplay {command} {flag} takes={action.nargs} default={action.default!r}"
                yield from (f"etreplay {command} {flag} {choice}" for choice in action.choices or ())


def record(folder, batch):
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 8))
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), torch.randint(50, (batch, 5))
    with etreplay.record(folder, warmup=1, iters=3, profiled=2) as recorder:
        while not recorder.done:
            optimizer.zero_grad()
            (model(ids) * 0.25).sum().backward()
            optimizer.step()
            recorder.step()


def run(command):
    assert main(command.split()) == 0, command


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    record("recording", 2)
    record("larger", 4)
    run("share recording -o shared")
    run("resize recording larger --sizes 2,4 --to 16 -o resized")
    shutil.rmtree("larger")
    for name, command in OUTPUTS.items():
        run(f"{command} --json {name}.json")
    for path in list(Path().rglob("*.json")):
        content = re.sub(rb'("(?:host_name|traceName)": )"[^"]*"', rb'\1"left out"', path.read_bytes())
        Path(f"{path}.gz").write_bytes(gzip.compress(content, mtime=0))
        path.unlink()
    Path("surface.txt").write_text("".join(f"{line}\n" for line in surface()))
