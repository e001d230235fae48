"""matplotlib plots of results. Each returns its axes."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from etreplay.analysis.differences import costliest, differences
from etreplay.analysis.timeline import COMMUNICATION, Side, Span, slowest_rank, timeline
from etreplay.errors import InputError
from etreplay.report.notebook.extras import COLOURS, GREY, add_legend, colour_key, new_axes, plot_text
from etreplay.report.units import size
from etreplay.results.model import OpRow, Result

_BARS = 10
_BLUE, _ORANGE = COLOURS["forward"], COLOURS["backward"]


def plot_result(result: Result, kind: str = "timeline", *, rank: int | None = None, ax: Any = None) -> Any:
    """One of: timeline, scatter, differences, costliest, memory, collectives, steps.

    `rank` chooses whose timeline or memory is shown; by default the slowest rank's.
    """
    rank = slowest_rank(result) if rank is None else rank
    plots = {
        "timeline": lambda: _timeline(result, rank, ax),
        "scatter": lambda: _scatter(result, ax),
        "differences": lambda: _differences(result, ax),
        "costliest": lambda: _costliest(result, ax),
        "memory": lambda: _memory(result, rank, ax),
        "collectives": lambda: _collectives(result, ax),
        "steps": lambda: plot_steps([result], ax=ax),
    }
    if kind not in plots:
        raise InputError(f"a result has no plot {kind!r}. Choose from {', '.join(plots)}.")
    return plots[kind]()


def plot_steps(results: Sequence[Result], *, ax: Any = None) -> Any:
    """Every timed step, with a row for each process and the median marked."""
    rows = [
        (plot_text(result.settings.get("mode", "")) + f", process {number}" * (len(repeats) > 1), samples)
        for result in results
        for repeats in [result.step.samples_ms]
        for number, samples in enumerate(repeats, 1)
        if samples
    ]
    _need(rows, results[0], "timed steps")
    ax = _titled(new_axes(ax, 8, 1.3 + 0.4 * len(rows)), "Step time")
    for row, (_, samples) in enumerate(rows):
        ax.scatter(samples, [row] * len(samples), color=_BLUE, alpha=0.45, linewidths=0)
        ax.vlines(median(samples), row - 0.3, row + 0.3, color="black")
    if original_ms := results[0].original.step_ms:
        ax.axvline(original_ms, color=_ORANGE, linestyle="--", label="original")
        _legend_above(ax)
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    ax.set(xlabel="ms", xlim=(0, ax.get_xlim()[1] * 1.05), ylim=(len(rows) - 0.5, -0.5))
    return ax


def _timeline(result: Result, rank: int, ax: Any) -> Any:
    lanes: dict[str, list[Span]] = {}
    sides: tuple[Side, Side] = ("original", "replay")
    for side in sides:
        for span in sorted(timeline(result, rank, side), key=lambda span: span.lane == COMMUNICATION):
            lanes.setdefault(f"{side}, {span.lane}", []).append(span)
    _need(lanes, result, f"timed ops on rank {rank}")
    ax = _titled(new_axes(ax, 10, 1.5 + 0.45 * len(lanes)), "Timeline" + _of_rank(result, rank))
    for row, spans in enumerate(lanes.values()):
        bars = [(span.start_us / 1e3, (span.end_us - span.start_us) / 1e3) for span in spans]
        colours = [_colour(span.op) for span in spans]
        ax.broken_barh(bars, (row - 0.35, 0.7), facecolors=colours, linewidth=0)
    ax.set_yticks(range(len(lanes)), list(lanes))
    ax.set(xlabel="ms", xlim=(0, None), ylim=(len(lanes) - 0.5, -1.2))
    add_legend(ax, {colour_key(span.op.kind, span.op.phase) for spans in lanes.values() for span in spans})
    return ax


def _scatter(result: Result, ax: Any) -> Any:
    ops = [op for op in result.ops if op.replay_us and op.original_us]
    _need(ops, result, "ops timed in both the replay and the original")
    original, replay = [op.original_us or 0.0 for op in ops], [op.replay_us or 0.0 for op in ops]
    limits = (min(*original, *replay) / 1.5, max(*original, *replay) * 3)
    ax = _titled(new_axes(ax, 5.5, 5), "Each op, replay against original")
    ax.plot(limits, limits, color=GREY, linewidth=0.8)
    ax.scatter(original, replay, s=16, c=[_colour(op) for op in ops], alpha=0.6, linewidths=0)
    ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits, xlabel="original, µs", ylabel="replay, µs")
    add_legend(ax, {colour_key(op.kind, op.phase) for op in ops})
    return ax


def _differences(result: Result, ax: Any) -> Any:
    groups = differences(result, "operator")[:_BARS]
    _need(groups, result, "ops timed in both the replay and the original")
    ax = _bar_axes(ax, "Largest differences", [plot_text(group.name) for group in groups])
    deltas_ms = [group.delta_us / 1e3 for group in groups]
    ax.barh(range(len(groups)), deltas_ms, color=[_ORANGE if delta > 0 else _BLUE for delta in deltas_ms])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("replay minus original, ms")
    return ax


def _costliest(result: Result, ax: Any) -> Any:
    groups = costliest(result)[:_BARS]
    _need(groups, result, "timed ops")
    ax = _bar_axes(ax, "Costliest operators", [plot_text(group.name) for group in groups])
    replay, original = [group.replay_us for group in groups], [group.original_us for group in groups]
    return _paired_bars(ax, {"replay": replay, "original": original})


def _collectives(result: Result, ax: Any) -> Any:
    groups: dict[str, list[Any]] = {}
    for row in sorted(result.collectives, key=lambda row: -row.bytes):
        groups.setdefault(f"{plot_text(row.kind)}, {size(row.bytes)}", []).append(row)
    shown = list(groups.items())[:_BARS]
    series = {
        label: [_median_known([getattr(row, name) for row in rows]) for _, rows in shown]
        for label, name in (("replay", "replay_us"), ("original", "original_us"), ("exposed", "exposed_us"))
    }
    _need(any(any(times) for times in series.values()), result, "timed collectives")
    return _paired_bars(_bar_axes(ax, "Collectives, median latency", [label for label, _ in shown]), series)


def _memory(result: Result, rank: int, ax: Any) -> Any:
    ops = [op for op in result.ops if op.rank == rank and op.live_bytes is not None]
    _need(ops, result, f"memory figures for rank {rank}")
    ax = _titled(new_axes(ax, 8, 3.2), "Tensor memory over the step" + _of_rank(result, rank))
    live_mib = [(op.live_bytes or 0) / 2**20 for op in ops]
    for phase in dict.fromkeys(op.phase for op in ops):
        heights = [mib if op.phase == phase else 0 for op, mib in zip(ops, live_mib, strict=True)]
        ax.stairs(heights, fill=True, color=COLOURS.get(phase, GREY), linewidth=0)
    ax.set(xlabel="op", ylabel="MiB", xlim=(0, len(ops)), ylim=(0, max(live_mib) * 1.2 or 1))
    add_legend(ax, {op.phase for op in ops})
    return ax


def _paired_bars(ax: Any, series: dict[str, list[float | None]]) -> Any:
    known = {label: times for label, times in series.items() if any(times)}
    colours = {"replay": _BLUE, "original": _ORANGE, "exposed": COLOURS["collective"]}
    for index, (label, times_us) in enumerate(known.items()):
        height = 0.8 / len(known)
        places = [row - 0.4 + height * (index + 0.5) for row in range(len(times_us))]
        ax.barh(places, [(us or 0) / 1e3 for us in times_us], height, label=label, color=colours[label])
    ax.set_xlabel("ms")
    _legend_above(ax)
    return ax


def _bar_axes(ax: Any, title: str, labels: list[str]) -> Any:
    ax = _titled(new_axes(ax, 8, 1.5 + 0.32 * len(labels)), title)
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.grid(axis="x", color="#e4e7eb")
    return ax


def _legend_above(ax: Any) -> None:
    ax.legend(
        frameon=False, fontsize="small", ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0
    )


def _titled(ax: Any, title: str) -> Any:
    ax.set_title(title, loc="left", fontweight="bold", fontsize="medium")
    return ax


def _median_known(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _colour(op: OpRow) -> str:
    return COLOURS.get(colour_key(op.kind, op.phase), GREY)


def _of_rank(result: Result, rank: int) -> str:
    return f", rank {rank}" if result.trace.world_size > 1 else ""


def _need(found: object, result: Result, what: str) -> None:
    if not found:
        raise InputError(f"nothing to plot: the result of {result.trace.name} has no {what}.")
