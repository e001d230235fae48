"""Running `etreplay record` on a script, in the folder that the `workplace` fixture has made current."""

import argparse
import sys
import textwrap
from pathlib import Path

from etreplay.cli import record

TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
SHORT = ("--warmup", "2", "--iters", "2", "--profiled", "1")

PRELUDE = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())

def train(batch=torch.ones(2, 4)):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def run(*command, options=SHORT):
    parser = argparse.ArgumentParser()
    record.add_arguments(parser)
    return record.run(parser.parse_args(["-o", "out", *options, "--", *command]))


def script(body, prelude=PRELUDE):
    Path("train.py").write_text(prelude + textwrap.dedent(body))
    return sys.executable, "train.py"
