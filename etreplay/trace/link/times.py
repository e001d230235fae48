"""Giving nodes the original's times, from a Kineto profile or from the trace file itself."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import median

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.recorded import NO_SITE, Kernel, Timing
from etreplay.trace.et.input_patches import set_concrete_inputs
from etreplay.trace.kineto.events import events_of
from etreplay.trace.kineto.impossible_times import contradicting_trace, no_kernels, note_left_out, time_check
from etreplay.trace.kineto.read import KinetoFile
from etreplay.trace.kineto.threads import NO_HOST_ACTIVITY, Call, KinetoProfile, read_threads
from etreplay.trace.link.align import Pairs, pair_by_id, pair_by_name
from etreplay.trace.link.differences import (
    add_profiled_work,
    has_traced_shapes,
    profiled_step,
    time_span,
    windows_with_traced_shapes,
    with_other_shapes,
)
from etreplay.trace.link.graphs import with_open_graphs
from etreplay.trace.model import STEP_LABEL, Baseline, Launch, Node, Trace, is_marker, uses_gpu, walk
from etreplay.trace.parsing.parsed import Damage, Parsed
from etreplay.trace.parsing.source import Source
from etreplay.trace.recording.sidecar import is_recorded_with
from etreplay.trace.steps import step_bounds
from etreplay.trace.timed_nodes import events_of_nodes

_USABLE_SHARE = 0.5
_FULL_SHARE = 0.9
_ZONE_STEP_S = 15 * 60  # The trace's clock is local time in an unknown zone.
_SAME_PROCESS_S = 2 * 24 * 3600
_CLOCK_SLACK_S = 30


@dataclass
class _Link:
    file: KinetoFile
    profile: KinetoProfile
    by_id: Pairs
    steps: list[list[Pairs]]  # For each step of the trace, the windows that ran it.
    observed: bool  # The observer ran meanwhile.
    share: float  # Of the trace's ops, those that found a call.
    same_run: bool

    @property
    def is_all_of_the_profile(self) -> bool:
        """Whether the trace can stand for it: the two were taken together, or it holds little else."""
        linked = {call for windows in self.steps for pairs in windows for call in pairs.values()}
        calls = sum(map(len, self.profile.threads))
        return self.same_run and self.share >= _USABLE_SHARE and (bool(self.by_id) or 2 * len(linked) > calls)


def shows_profiled_work(trace: Trace, parsed: Parsed, source: Source) -> bool:
    return _link(trace, parsed, source).is_all_of_the_profile


def link_profiles(trace: Trace, parsed: Parsed, sources: list[Source], named: bool) -> None:
    """Use the best of the profiles. One of another run counts only if the user named it."""
    best = None
    others = []
    for source in sources:
        link = _link(trace, parsed, source)
        if not link.same_run and not named:
            others.append(source)
            continue
        if link.same_run:
            for node, call in link.by_id.items():
                if call.concrete_inputs:
                    node.patch_inputs(partial(set_concrete_inputs, call.concrete_inputs))
        if best is None or _preference(link) > _preference(best):
            best = link
    if best is None:
        note_other_run(trace, others)
    elif best.share > 0 and (best.share >= _USABLE_SHARE or (best.same_run and best.steps)):
        _apply(trace, best)
    elif named:
        raise InputError(
            f"{best.file.source.label}: {_why_unmatched(best)}. Name the Kineto file taken with the trace, "
            "or leave out --kineto."
        )
    else:
        message = f"{best.file.source.label}: {_why_unmatched(best)}. Its times are not used."
        trace.warnings.append(Notice("kineto_unmatched", message))


def _why_unmatched(link: _Link) -> str:
    damage = link.file.damage
    if damage.notices:
        faults = (notice.message.removeprefix(f"{damage.label}: ").rstrip(".") for notice in damage.notices)
        return f"too little of it is usable: {'; '.join(faults)}"
    if not link.profile.threads:
        return NO_HOST_ACTIVITY
    return f"only {link.share:.0%} of the trace's ops are in this profile, so it shows other work"


def _check_kernels(trace: Trace, label: str) -> None:
    has_kernels = any(node.timing and node.timing.device_us for node in trace.nodes)
    if not has_kernels and uses_gpu(trace):
        trace.warnings.append(no_kernels(label))


def note_other_run(trace: Trace, sources: list[Source]) -> None:
    if sources:
        message = (
            f"{sources[0].label}: it is from another run, so its times are not used. --kineto would use it."
        )
        trace.warnings.append(Notice("kineto_other_run", message))


def _preference(link: _Link) -> tuple[bool, bool, float, int]:
    windows = max(map(len, link.steps), default=0)
    return (
        link.same_run and link.share > 0,
        link.share >= _FULL_SHARE and not link.observed,
        link.share,
        windows,
    )


def _link(trace: Trace, parsed: Parsed, source: Source) -> _Link:
    file = KinetoFile(source)
    profile = read_threads(file, trace.pid)
    nodes = [node for node in trace.nodes if not node.attr("graph")]  # A profile shows only their launch.
    ops = {node for node in nodes if node.schema} or {node for node in nodes if not is_marker(node)}

    def share(steps: list[list[Pairs]]) -> float:
        return sum(len(ops.intersection(_typical(windows))) for windows in steps) / max(1, len(ops))

    def quality(option: tuple[list[list[Pairs]], bool]) -> tuple[bool, float]:
        """Nearly complete times without the observer's overhead are best, then the most complete."""
        steps, observed = option
        return share(steps) >= _FULL_SHARE and not observed, share(steps)

    same_process = trace.pid is None or trace.pid in profile.pids or not profile.pids
    by_id = pair_by_id(nodes, profile) if same_process else {}
    impossible = {by_id[node] for node in contradicting_trace(by_id)}
    note_left_out(file.damage, len(impossible))
    profile.unplace_launches({call.external_id for call in impossible})
    options = [([[by_id]], True)] if by_id else []
    unobserved = any(call.record_id == 0 for thread in profile.threads for call in thread)
    if not by_id or unobserved or share([[by_id]]) < _FULL_SHARE:
        by_name = pair_by_name(nodes, profile, bool(trace.recording and trace.recording.variation))
        options.append(_prefer_unobserved(list(filter(None, by_name))))
    steps, observed = max(options, key=quality)
    same_run = same_process and _clocks_agree(parsed, profile, by_id)
    # One process may run several workloads. Only its own recorder vouches for a step of other shapes.
    if same_run and not (by_id or (trace.recording and is_recorded_with(source, trace.path))):
        same_run = all(map(has_traced_shapes, steps))
    link = _Link(file, profile, by_id, steps, observed, share(steps), same_run)
    if impossible:
        for pairs in chain.from_iterable(steps):
            for node in [node for node, call in pairs.items() if call in impossible and len(pairs) > 1]:
                del pairs[node]
    return link


def _prefer_unobserved(steps: list[list[Pairs]]) -> tuple[list[list[Pairs]], bool]:
    """The windows without the observer if every step has some, and whether the observer is in the result."""
    clean = [[pairs for pairs in windows if _record_ids(pairs) == {0}] for windows in steps]
    if all(clean):
        return clean, False
    # Old files have no record ids. But only one window ran under the observer, and a median of 3 hides it.
    return steps, not all(len(windows) >= 3 and _record_ids(windows[0]) == {None} for windows in steps)


def _record_ids(pairs: Pairs) -> set[int | None]:
    return {call.record_id for call in pairs.values()}


def _clocks_agree(parsed: Parsed, profile: KinetoProfile, by_id: Pairs) -> bool:
    """Whether the files are of one run by their dates. Pids repeat in containers, record ids in reruns."""
    calls = list(by_id.values()) or [thread[0] for thread in profile.threads]
    if parsed.local_time_s is None or not calls:
        return True
    seconds = (profile.epoch_us + calls[0].start_us) / 1e6
    if seconds < 1e9:  # No date, as in files whose times were shifted to start at zero.
        return True
    later = seconds - parsed.local_time_s
    into_trace = (later + _CLOCK_SLACK_S) % _ZONE_STEP_S
    if by_id and parsed.lasted_s is not None and into_trace > parsed.lasted_s + 2 * _CLOCK_SLACK_S:
        return False
    return abs(later) < _SAME_PROCESS_S + (parsed.lasted_s or 0)


def _typical(windows: list[Pairs], without_first: bool = False) -> Pairs:
    """The window of median length among the most complete ones. Nodes get their start times from it."""
    sizes = [(len(pairs), -sum(call.lost_kernels for call in pairs.values())) for pairs in windows]
    complete = [pairs for pairs, size in zip(windows, sizes, strict=True) if size == max(sizes)]
    if without_first:
        complete = [pairs for pairs in complete if pairs is not windows[0]] or complete
    if len(complete) > 1:
        complete.sort(key=lambda pairs: (span := time_span(pairs))[1] - span[0])
    return complete[(len(complete) - 1) // 2]


def _apply(trace: Trace, link: _Link) -> None:
    for node in trace.nodes:
        node.timing = None
    profile, source = link.profile, link.file.source
    baseline = Baseline("kineto+observer" if link.observed else "kineto", source.path, profile.device)
    checked_steps = [
        (windows, None) if windows[0] is link.by_id else windows_with_traced_shapes(windows, source.label)
        for windows in link.steps
    ]
    notices = [notice for _, notice in checked_steps if notice][:1]
    if notices and trace.recording and len(checked_steps) > 1:
        message = (
            f"{source.label}: the batches vary, and the timed, the profiled and the traced steps each had "
            "their own. So the original's times are not for quite the work that is replayed."
        )
        notices = [Notice("shapes_vary", message)]
    trace.warnings += notices
    baseline.steps = max(len(windows) for windows, _ in checked_steps)
    runs = [pairs for windows, _ in checked_steps for pairs in windows]
    baseline.events = events_of(profile, {call: node.id for pairs in runs for node, call in pairs.items()})
    baseline.events.steps = step_bounds(baseline.events, list(map(time_span, runs)))
    profile, all_fitted = with_open_graphs(profile, runs)
    if not all_fitted:
        message = (
            f"{source.label}: a CUDA graph has more or fewer kernels there than were captured, so the "
            "original's times for its ops are estimates. Their sum is right."
        )
        trace.warnings.append(Notice("kineto_unmatched", message))
    for windows, _ in checked_steps:
        # Starting a profiler takes so long that its first step finds the GPU idle, as no other need.
        typical = _typical(windows, without_first=bool(profile.launches))
        for node, call in typical.items():
            calls = [pairs[node] for pairs in windows if node in pairs]
            node.timing = _timing(call, calls, on_gpu=bool(profile.launches))
            if node.site is NO_SITE:
                node.site = call.site
            if call.triton_config:
                node.attrs.setdefault("triton_config", call.triton_config)
        if profile.launches:
            for node in with_other_shapes(typical):
                if node.timing:
                    node.timing.other_shapes = True
        add_profiled_work(baseline, profile, typical, windows)
        if not link.observed:
            baseline.profiled_steps.append([profiled_step(profile, pairs) for pairs in windows])
    baseline.has_shapes = any(call.dims for thread in profile.threads for call in thread)
    trace.baseline = baseline
    trace.warnings += link.file.damage.notices
    trace.knows.all_calls &= not link.file.damage.has_losses
    _check_kernels(trace, source.label)
    if not link.same_run:
        message = (
            f"{source.label}: it is from another run than the trace. Its ops match, so its times are used."
        )
        trace.warnings.append(Notice("kineto_other_run", message))


def _timing(typical: Call, calls: list[Call], on_gpu: bool) -> Timing:
    kernels = typical.kernels or typical.gloo_spans or []
    if len(calls) > 1 and kernels:
        alike = [work for call in calls if len(work := call.kernels or call.gloo_spans or []) == len(kernels)]
        kernels = [
            kernel._replace(duration_us=median(work[index].duration_us for work in alike))
            for index, kernel in enumerate(kernels)
        ]
    device_us = sum(kernel.duration_us for kernel in kernels if kernel.stream is not None)
    host_us = median(call.duration_us for call in calls)
    is_known = on_gpu and not typical.lost_kernels
    return Timing(typical.start_us, host_us, device_us if is_known else None, _in_order(kernels))


def _in_order(kernels: list[Kernel]) -> tuple[Kernel, ...]:
    return tuple(sorted(kernels, key=lambda kernel: kernel.start_us))


def use_own_timings(trace: Trace, parsed: Parsed, damage: Damage) -> None:
    """Use the times in an ET+ or Chakra file itself. Chakra's exclude a node's children, so add those."""
    if not parsed.from_chakra:  # There, a start of zero only means that none was written.
        _leave_out_impossible(trace, parsed, damage)
    kernels: dict[Node, list[Kernel]] = defaultdict(list)
    for launcher, kernel in parsed.kernels:
        kernels[launcher].append(kernel)
    for node in reversed(list(walk(trace.roots))):  # Children before their parents.
        below = [child.timing for child in node.children if child.timing]
        work = [*kernels.get(node, ()), *(kernel for timing in below for kernel in timing.kernels)]
        own = node.timing
        if is_marker(node) or not (own or below or work):
            node.timing = None
            continue
        host_us = own.host_us if own else 0.0
        if parsed.from_chakra or not own:
            host_us += sum(timing.host_us for timing in below)
        start_us = own.start_us if own else min((each.start_us for each in [*below, *work]), default=0.0)  # type: ignore[attr-defined]
        device_us = sum(kernel.duration_us for kernel in work) if parsed.kernels else None
        node.timing = Timing(start_us, host_us, device_us, _in_order(work))
    placed = any(node.timing and node.timing.start_us for node in trace.nodes)
    trace.baseline = Baseline("kineto+observer", trace.path, has_timeline=placed)
    trace.baseline.launches = [Launch(node, kernel.start_us, (kernel,)) for node, kernel in parsed.kernels]
    for node in trace.nodes:
        if not placed and node.name.startswith(STEP_LABEL):
            node.timing = None  # The sum of its ops leaves out every wait, so it is not the step's time.
    if placed:
        trace.baseline.events = events_of_nodes(trace.nodes, trace.baseline.launches)
    _check_kernels(trace, damage.label)


def _leave_out_impossible(trace: Trace, parsed: Parsed, damage: Damage) -> None:
    spans = {
        node: Kernel(node.name, timing.start_us, timing.host_us, None)
        for node in trace.nodes
        if (timing := node.timing) and not is_marker(node)
    }
    is_possible = time_check(list(spans.values()))
    nodes = [node for node, span in spans.items() if not is_possible(span)]
    for node in nodes:
        node.timing = None
    kernels = [pair for pair in parsed.kernels if is_possible(pair[1])]
    note_left_out(damage, len(nodes) + len(parsed.kernels) - len(kernels))
    parsed.kernels = kernels
