"""Measuring two set-ups in rounds, until the verdict is clear or the time is up. This needs no torch."""

import math
import sys
import time
from dataclasses import dataclass, replace
from random import Random

from etreplay.analysis.gate import paired
from etreplay.analysis.gate.by_time import Comparison, judge
from etreplay.analysis.gate.comparability import SetupDifference
from etreplay.analysis.gate.paired import MAX_ROUNDS, MIN_ROUNDS, Pair
from etreplay.analysis.merge import merge_repeats
from etreplay.analysis.stats import Gate
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.progress import progress
from etreplay.jobs.ab.rounds import CannotShareError, Round, Setup, one_by_one, side_by_side, turns
from etreplay.jobs.usage import Watchdog
from etreplay.results.model import Result

_WHOLE_STEPS = 3


@dataclass(frozen=True)
class Budget:
    budget_s: float = 120.0
    most_rounds: int = MAX_ROUNDS
    block_steps: int | None = None  # By default, chosen by time.
    one_at_a_time: bool = False

    def __post_init__(self) -> None:
        if not self.budget_s > 0:
            raise InputError(f"--budget cannot be {self.budget_s:g}. Use a positive number of seconds.")
        if not MIN_ROUNDS <= self.most_rounds <= MAX_ROUNDS:
            raise InputError(
                f"--repeats cannot be {self.most_rounds}. Use {MIN_ROUNDS} to {MAX_ROUNDS} rounds: fewer "
                "cannot tell a regression from the noise between processes."
            )


def run_ab(base: Setup, new: Setup, gate: Gate, budget: Budget) -> Comparison:
    rounds, started = _Rounds((base, new), gate, budget), time.monotonic()
    pairs = rounds.pairs
    with progress(None, "Rounds", bar_format="{desc}: {n} in {elapsed}{postfix}") as bar:
        while not paired.is_decided(pairs, gate) and len(pairs) < budget.most_rounds:
            spent_s = time.monotonic() - started
            if len(pairs) >= MIN_ROUNDS and spent_s + rounds.latest_s > budget.budget_s:
                break
            rounds.add_round()
            bar.set_postfix_str(_so_far(pairs, gate), refresh=False)
            bar.update()
    spent_s = time.monotonic() - started
    manner = "one at a time" if rounds.apart else "timed in alternation"
    method = f"{len(pairs)} rounds of fresh processes in {spent_s:,.0f} s, {manner}"
    more = f"--budget {60 * math.ceil(max(spent_s, budget.budget_s) / 30)}"
    if len(pairs) == budget.most_rounds:
        more = "more --repeats" if budget.most_rounds < MAX_ROUNDS else "another --threshold"
    evidence = paired.paired_evidence(pairs, gate, method, f"Try {more}, or a quieter machine.")
    before, after = (merge_repeats(side) for side in zip(*rounds.results, strict=True))
    comparison = judge(before, after, evidence, gate)
    differences = [*comparison.differences, *_launch_differences(base, new)]
    comparison.differences = list({each.name: each for each in differences}.values())
    comparison.warnings += rounds.warnings
    return comparison


class _Rounds:
    def __init__(self, setups: tuple[Setup, Setup], gate: Gate, budget: Budget) -> None:
        whole_steps = _WHOLE_STEPS if setups[0].trace != setups[1].trace else 0
        self._setups = [replace(_with_threads_of_env(setup), whole_steps=whole_steps) for setup in setups]
        self._gate, self._steps = gate, budget.block_steps
        self._draw = Random()  # Not --seed: an order that is the same in every run could be a bias.
        self._watchdog = Watchdog(budget.budget_s)
        self._turns: list[bool] = []
        self.apart = budget.one_at_a_time
        self.latest_s = 0.0
        self.pairs: list[Pair] = []
        self.results: list[list[Result]] = []
        self.warnings: list[Notice] = []

    def add_round(self) -> None:
        started = time.monotonic()
        measured = self._measure()
        self.latest_s = time.monotonic() - started
        self.pairs.append(measured.pair)
        if measured.results:
            self.results.append(list(map(paired.scale_op_times, measured.results, measured.pair)))

    def _measure(self) -> Round:
        if not self.apart:
            try:
                return side_by_side(
                    self._setups, self._steps, self._draw, self._wants_ops, bool(self.pairs), self._watchdog
                )
            except CannotShareError as reason:
                self.apart = True
                message = (
                    f"The workers ran one at a time, because {reason}. That takes longer and is noisier."
                )
                self.warnings.append(Notice("one_at_a_time", message))
        self._turns = self._turns or turns(2, self._draw)
        return one_by_one(self._setups, self._steps, self._turns.pop(), self._watchdog)

    def _wants_ops(self, latest: Pair) -> bool:
        """Timing single ops is a fifth of a round, and more of it helps only to explain a change."""
        return len(self.results) < MIN_ROUNDS or paired.hints_at_change([*self.pairs, latest], self._gate)


def _with_threads_of_env(setup: Setup) -> Setup:
    """The recorded number of threads would silently undo a side's OMP_NUM_THREADS."""
    threads = setup.env.get("OMP_NUM_THREADS", "")
    if setup.options.threads or not threads.isdecimal() or not int(threads):
        return setup
    return replace(setup, options=replace(setup.options, threads=int(threads)))


def _launch_differences(base: Setup, new: Setup) -> list[SetupDifference]:
    """What a result does not know about how its process was started."""
    before, after = (
        {"interpreter": setup.python or sys.executable, "device": setup.options.device}
        | {f"env.{name}": value for name, value in setup.env.items()}
        for setup in (base, new)
    )
    if "cpu" in (before["device"], after["device"]):  # Results tell a CPU from a GPU, but not two GPUs apart.
        del before["device"], after["device"]
    return [
        SetupDifference(name, before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _so_far(pairs: list[Pair], gate: Gate) -> str:
    if len(pairs) < MIN_ROUNDS:
        return ""
    return f"{paired.sequential_estimate(pairs, gate).change:+.1%} so far"
