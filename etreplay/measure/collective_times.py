"""Timing collectives: each by itself, and how long the step stands still for it."""

from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch

from etreplay.core.collectives import Collective
from etreplay.core.errors import ReplayError
from etreplay.core.notice import Notice
from etreplay.core.progress import progress
from etreplay.core.text import first_line
from etreplay.operators import rules
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program.inputs import placeholder
from etreplay.program.instructions import ISSUE
from etreplay.program.model import Program
from etreplay.results.model import CollectiveRow, Mismatch, Result
from etreplay.runtime.network import Network
from etreplay.runtime.runner import Runner
from etreplay.runtime.timing import Stopwatch, synchronize, time_once
from etreplay.torch_private.collectives import Request, starter

_STEPS = 3
_RUNS = 5
_COMPARABLE = ("uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def add_exposed_times(
    result: Result, network: Network, runner: Runner, start_together: Callable[[], None]
) -> None:
    """A mode that makes no calls from Python during a step leaves them unknown."""
    on_gpu = {
        node
        for node, collective in _collectives(runner.lowered).items()
        if network.device_of(collective).type == "cuda"
    }
    samples: dict[int, list[float]] = defaultdict(list)
    for _ in range(_STEPS):
        runner.inputs.restore()
        start_together()
        network.stopwatch = stopwatch = Stopwatch(on_gpu.__contains__)
        runner.step()
        network.stopwatch = None
        for node, time_us in stopwatch.totals_us().items():
            samples[node].append(time_us)
    for row in result.collectives:
        row.exposed_us = median(samples[row.node]) if samples[row.node] else None


def add_latencies(result: Result, network: Network, program: Program) -> None:
    collectives = _collectives(program)
    rows = {row.node: row for row in result.collectives}
    for node in progress(network.terms, "Timing collectives", unit="call"):
        collective = collectives.get(node)
        if collective is None or network.is_to_self(collective):
            continue
        rows[node].replay_us = _latency_us(collective, network)
        if _has_implementation(collective, network):
            _try_implementation(collective, network, rows[node], result)


def _collectives(program: Program) -> dict[int, Collective]:
    return {
        each.op.id: each.op.collective
        for each in program.instructions
        if each.op.collective and each.role == ISSUE
    }


def _latency_us(collective: Collective, network: Network) -> float:
    device = network.device_of(collective)
    # Zeros stay finite however often they are reduced, and their value means nothing to a link.
    inputs, outputs = (
        [placeholder(ref._replace(storage=1, offset=0, strides=None), device) for ref in side]
        for side in (collective.inputs, collective.outputs)
    )
    issue, _ = network.issuer(collective, True)
    if collective.replaces_custom_op and collective.inputs == collective.outputs:
        outputs = inputs
    return _median_us(lambda: issue(inputs, outputs).wait(), device)


def _median_us(run: Callable[[], object], device: torch.device) -> float:
    run()  # This also waits for the members that come late.
    return median(time_once(run, [device]) for _ in range(_RUNS)) * 1e3


def _has_implementation(collective: Collective, network: Network) -> bool:
    """An implementation is given no reduction and no splits, so it stands only for even calls that sum."""
    terms, (inputs, outputs) = network.terms[collective.node], (collective.inputs, collective.outputs)
    if collective.kind not in rules.collective_implementations() or not (inputs and outputs):
        return False
    is_list = collective.form in ("all_gather", "reduce_scatter")
    uneven = terms.uneven or (is_list and len({value.numel for value in inputs + outputs}) > 1)
    return not uneven and terms.reduce_op in (None, "sum") and inputs[0].dtype in _COMPARABLE


def _try_implementation(collective: Collective, network: Network, row: CollectiveRow, result: Result) -> None:
    function = rules.collective_implementations()[row.kind]
    device = network.device_of(collective)
    group = network.group_of(collective)
    dtype = TORCH_DTYPES[collective.inputs[0].dtype]
    given, returned = (sum(value.numel for value in side) for side in (collective.inputs, collective.outputs))
    random = torch.Generator().manual_seed(network.rank)
    source = (torch.rand(given, generator=random) * 8 + 1).to(device, dtype)
    expected = source.clone() if row.kind == "all_reduce" else source.new_zeros(returned)
    form = row.kind if row.kind == "all_reduce" else f"{row.kind}_base"
    standard = starter(group, Request(form, network.terms[collective.node].reduce_op))
    network.blocking(collective, lambda: standard([source], [expected]).wait())

    def run(source: torch.Tensor, output: torch.Tensor) -> None:
        network.waiting_for = collective
        try:
            function(source, output, group)
        except Exception as error:  # The user's own code, which may raise anything.
            raise ReplayError(
                f"the {row.kind} from --import failed on the sizes of node {collective.node}, "
                f"on rank {network.rank}: {type(error).__name__}: {first_line(error)}"
            ) from error
        network.waiting_for = None

    actual = torch.zeros_like(expected)
    run(source, actual)
    synchronize([device])
    # Another order of additions rounds differently.
    adds_floats = dtype.is_floating_point and "reduce" in form
    rounding = torch.finfo(dtype).eps * group.size() if adds_floats else 0
    row.custom_matches = torch.allclose(actual, expected, rtol=rounding, atol=0)
    if not row.custom_matches:
        _report_difference(result, row, collective, (actual.double() - expected.double()).abs().max().item())
    source.zero_()
    row.custom_us = _median_us(lambda: run(source, actual), device)


def _report_difference(result: Result, row: CollectiveRow, collective: Collective, largest: float) -> None:
    message = f"The {row.kind} from --import gives other values than torch.distributed's."
    result.warnings.append(Notice("custom_collective_differs", message))
    if result.verification:
        standard, custom = f"torch.distributed's {row.kind}", f"off by up to {largest:.3g} with --import"
        result.verification.mismatches.append(
            Mismatch(row.rank, collective.node, collective.name, "value", standard, custom)
        )
