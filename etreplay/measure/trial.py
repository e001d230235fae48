"""The one loop that lowers a graph, tries the program, and allows for what the trial found."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from etreplay.core.errors import DoesNotFitError, ReplayError
from etreplay.core.options import Options
from etreplay.graph.model import Graph, Op, total_bytes
from etreplay.graph.select.descent import children_compute
from etreplay.measure.held.choice import asked_for
from etreplay.memory.peak import check_fits
from etreplay.operators.resolve import Operators
from etreplay.program.lowering.builder import Fixes
from etreplay.program.lowering.lower import Issuer, lower
from etreplay.program.model import Program
from etreplay.program.placement import Placement
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import times_alone_us
from etreplay.runtime.trial import Failure, Findings, try_program
from etreplay.torch_private.modes import fake_tensors
from etreplay.trace.model import inner_ops

_MOST_TRIALS = 50
_MOST_SLOWDOWN = 1.5
_TOO_LARGE = "its library is absent, and the tensors for torch's equivalent do not fit in memory here"


class Trial(NamedTuple):
    """The last trial run. Nothing failed in it, unless `fixes.opened` is left to the caller."""

    graph: Graph
    fixes: Fixes
    program: Program
    inputs: Inputs
    findings: Findings


def find_working_program(
    graph: Graph,
    placement: Placement,
    options: Options,
    reopen: Callable[[frozenset[int]], Graph] | None,
    issuer: Issuer | None = None,
    processes: int = 1,
    adjust_inputs: Callable[[Program, Inputs], None] = lambda program, inputs: None,
    is_like_hardware: bool = False,
) -> Trial:
    """`reopen` builds the graph with the given ops replaced by their inner calls. Without it, the loop ends
    as soon as that is needed. `processes` is how many such programs must fit in this machine's memory.

    Collectives have stand-ins until the end, so that no rank needs another and none can diverge.
    """
    fixes, timed = Fixes(), set[int]()
    for _ in range(_MOST_TRIALS):
        fixes = replace(fixes, failed={**fixes.failed, **asked_for(graph, options)})
        program = lower(graph, placement, fixes)
        if not options.dry_run:
            program, fixes = made_to_fit(graph, program, fixes, processes)
        with fake_tensors() if options.dry_run else nullcontext():
            inputs = Inputs(program, options.seed, filled=not options.dry_run)
            adjust_inputs(program, inputs)
            findings = try_program(program, inputs, fake=options.dry_run)
            if is_like_hardware and not (options.dry_run or findings.failures):
                findings.failures += _slow_equivalents(graph, program, inputs, timed)
        before, fixes = fixes, _allowing_for(findings, fixes, graph, program)
        if (fixes == before and not issuer) or (fixes.opened and not reopen):
            return Trial(graph, fixes, program, inputs, findings)
        del inputs  # Two sets may not fit in memory.
        if fixes == before:
            program = lower(graph, placement, fixes, issuer)
            inputs = Inputs(program, options.seed)
            # Only now can the scalars that depend on other ranks be right.
            findings = try_program(program, inputs) if options.verify else findings
            return Trial(graph, fixes, program, inputs, findings)
        if reopen and fixes.opened != before.opened:
            graph = reopen(fixes.opened)
    raise ReplayError(
        f"{graph.path}: ops kept failing, {len(fixes.failed)} so far. "
        "See them with --dry-run, and leave them out with --skip."
    )


def made_to_fit(graph: Graph, program: Program, fixes: Fixes, processes: int = 1) -> tuple[Program, Fixes]:
    """Equivalents go, the largest first, if their tables or caches are too much. Raises DoesNotFitError."""
    while True:
        try:
            check_fits(program, processes)
            return program, fixes
        except DoesNotFitError:
            ops = [op for op in graph.ops if _runs_as_equivalent(op, program)]
            if not ops:
                raise
        largest = max(ops, key=lambda op: total_bytes(op.reads)).name
        left_out = {op.id: _TOO_LARGE for op in ops if op.name == largest}
        fixes = replace(fixes, failed={**fixes.failed, **left_out})
        program = lower(graph, program.placement, fixes)


def _runs_as_equivalent(op: Op, program: Program) -> bool:
    return bool(op.operator.equivalent) and op.id in program.substituted and not op.collective


def _slow_equivalents(graph: Graph, program: Program, inputs: Inputs, timed: set[int]) -> list[Failure]:
    """One that is far slower than the library's kernel would mislead. Calls that are alike go together."""
    alike: dict[tuple[str, str], list[Op]] = defaultdict(list)
    for op in graph.ops:
        if _runs_as_equivalent(op, program) and op.original_time[0]:
            alike[op.name, op.shapes].append(op)
    groups = [ops for ops in alike.values() if ops[0].id not in timed]
    timed.update(ops[0].id for ops in groups)
    times_us, failures = times_alone_us(program, inputs, {ops[0].id for ops in groups}), []
    for ops in groups:
        # Ops are grouped by their tensors alone, so the first is held against its own time.
        if (ratio := times_us[ops[0].id] / (ops[0].original_time[0] or 1.0)) > _MOST_SLOWDOWN:
            reason = (
                f"its library is absent, and torch's equivalent takes {ratio:.1f} times as long as it did"
            )
            failures += [Failure(op.id, reason, False) for op in ops]
    return failures


def _allowing_for(findings: Findings, fixes: Fixes, graph: Graph, program: Program) -> Fixes:
    """The remedies, in order: the recorded layout, the calls inside the op, and leaving it out."""
    if not (findings.failures or findings.wrong_results):
        return fixes
    failed, restrided, opened = dict(fixes.failed), set(fixes.restrided), set(fixes.opened)
    unusable, mismatches = set(fixes.unusable_results), list(fixes.mismatches)
    ops, operators = {op.id: op for op in graph.ops}, Operators()

    def can_open(node: int) -> bool:
        op = ops[node]
        if node in fixes.opened or node in program.substituted or not inner_ops(op.node):
            return False
        return op.operator.composite or children_compute(op.node, op.operator, operators)

    for failure in findings.failures:
        if failure.had_other_strides and failure.node not in restrided:
            restrided.add(failure.node)
        elif can_open(failure.node):
            opened.add(failure.node)
        else:
            failed.setdefault(failure.node, failure.reason)
    for wrong in findings.wrong_results:
        if wrong.inner_calls_may_help and can_open(wrong.node):
            opened.add(wrong.node)
        else:
            unusable.add((wrong.node, wrong.position))
            mismatches += [wrong.mismatch] if wrong.mismatch else []
    return Fixes(failed, frozenset(restrided), frozenset(opened), frozenset(unusable), tuple(mismatches))
