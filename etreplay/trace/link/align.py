"""Pairing a trace's nodes with a profile's calls, by record id or by the order of their names.

A window is a stretch of the profile that ran the same ops as one step of the trace.
"""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from etreplay.trace.kineto.threads import Call, KinetoProfile
from etreplay.trace.model import GROUP_TABLE, MARKER_PREFIX, STEP_LABEL, Node
from etreplay.trace.steps import step_number

_MIN_MATCH = 0.8  # The share of names that must pair up, on both sides, for a window to be the same step.
_LOGGING_CALLS = 12  # Reading a loss makes about so many, which in a tiny step is more than that allows.
_UNORDERED = (MARKER_PREFIX, GROUP_TABLE, STEP_LABEL, "gloo:")
_RESYNC_LENGTH = 4  # Equal names in a row that end a stretch of differences.
_NUMBERED = re.compile(r"(?<=#)\d+$")

Pairs = dict[Node, Call]


def _kineto_name(name: str) -> str:
    return name.replace("\\", "/").replace("\n", "").replace('"', "'")


def pair_by_id(nodes: list[Node], profile: KinetoProfile) -> Pairs:
    calls = {call.record_id: call for thread in profile.threads for call in thread if call.record_id}
    pairs = {}
    for node in nodes:
        call = calls.get(node.record_id)
        if call and (
            call.name in (node.name, "unknown") or _kineto_name(call.name) == _kineto_name(node.name)
        ):
            pairs[node] = call
    return pairs


def pair_by_name(nodes: list[Node], profile: KinetoProfile, steps_differ: bool) -> list[list[Pairs]]:
    """For each step of the trace, its pairs in each window of the profile that ran the same ops.

    If its steps differ, they are one round, and each goes with those at its place in the profile's rounds.
    """
    encoder = _NameEncoder()
    threads = [_Thread(calls, encoder) for calls in profile.threads]
    steps = _steps(nodes)
    count = sum(label is not None for label, _ in steps) if steps_differ else 1
    return [list(_windows(label, members, threads, encoder, count)) for label, members in steps]


class _NameEncoder(dict[str, str]):
    """One character for each name, so that sequences of names can be searched as strings."""

    def __init__(self) -> None:
        self._letters: dict[str, str] = {}

    def __missing__(self, name: str) -> str:
        key = _NUMBERED.sub("", _kineto_name(name))
        letter = self[name] = self._letters.setdefault(key, chr(len(self._letters) % 0x110000))
        return letter

    def encode(self, named: list[Node] | list[Call]) -> str:
        return "".join([self[each.name] for each in named])


class _Thread:
    def __init__(self, calls: list[Call], encoder: _NameEncoder) -> None:
        self.steps = [call for call in calls if call.name.startswith(STEP_LABEL)]
        self.calls = [call for call in calls if not call.name.startswith(_UNORDERED)]
        self.text = encoder.encode(self.calls)

    def between(self, start_us: float, end_us: float) -> tuple[int, int]:
        key = attrgetter("start_us")
        return bisect_left(self.calls, start_us, key=key), bisect_left(self.calls, end_us, key=key)


@dataclass
class _Window:
    thread: _Thread
    start_us: float
    end_us: float
    step: Call | None = None
    pairs: Pairs = field(default_factory=dict)


def _steps(nodes: list[Node]) -> list[tuple[Node | None, list[Node]]]:
    """Each step's label and nodes. A step is a range of ids, since backward can run on another thread."""
    steps: list[tuple[Node | None, list[Node]]] = [(None, [])]
    for node in nodes:
        if node.name.startswith(STEP_LABEL):
            steps.append((node, []))
        elif not node.name.startswith(_UNORDERED):
            steps[-1][1].append(node)
    return [step for step in steps if step[1]]


def _windows(
    label: Node | None, nodes: list[Node], threads: list[_Thread], encoder: _NameEncoder, period: int
) -> Iterator[Pairs]:
    by_thread: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        by_thread[node.thread].append(node)
    main = by_thread.get(label.thread if label else -1) or max(by_thread.values(), key=len)
    text = encoder.encode(main)
    found = [_step_windows(label, main, text, thread, period) for thread in threads] if label else []
    if not any(found):
        found = [_unlabelled_windows(main, text, thread) for thread in threads]
    windows = max(found, key=lambda each: sum(len(window.pairs) for window in each), default=[])
    others = [(members, encoder.encode(members)) for members in by_thread.values() if members is not main]
    for index, window in enumerate(windows):
        earliest = windows[index - 1].end_us if index else -math.inf
        latest = windows[index + 1].start_us if index + 1 < len(windows) else math.inf
        free = [thread for thread in threads if thread is not window.thread]
        for members, encoded in sorted(others, key=lambda other: -len(other[0])):
            start = window.start_us if window.step or members[0].id > main[0].id else earliest
            window.pairs |= _take_best_thread(
                members, encoded, free, start, window.end_us if window.step else latest
            )
        if label and window.step:
            window.pairs[label] = window.step
        yield window.pairs


def _step_windows(label: Node, nodes: list[Node], text: str, thread: _Thread, period: int) -> list[_Window]:
    """The profiled step with the label's number if its ops match, else every step whose ops do."""
    numbered, place = [step for step in thread.steps if step.name == label.name], step_number(label) or 0
    in_place = [step for step in thread.steps if ((step_number(step) or 0) - place) % period == 0]
    for steps in (numbered, in_place, thread.steps)[: 2 + (period > 1)]:
        windows = [window for step in steps if (window := _step_window(step, nodes, text, thread, 0))]
        if 0 < len(windows) < len(steps):
            spare = min(_LOGGING_CALLS, len(nodes) // 4)
            windows = [window for step in steps if (window := _step_window(step, nodes, text, thread, spare))]
        # A Kineto-only window numbers its steps by itself, so there an equal number means nothing.
        if windows and (steps is not numbered or steps[0].record_id != 0):
            return windows
    return []


def _step_window(step: Call, nodes: list[Node], text: str, thread: _Thread, spare: int) -> _Window | None:
    """`spare` more names may go without a pair."""
    low, high = thread.between(step.start_us, step.end_us)
    pairs = _align(nodes, text, thread, low, high, spare)
    matches = len(pairs) + spare >= _MIN_MATCH * max(len(nodes), high - low)
    return _Window(thread, step.start_us, step.end_us, step, pairs) if matches else None


def _unlabelled_windows(nodes: list[Node], text: str, thread: _Thread) -> list[_Window]:
    windows: list[_Window] = []
    position = 0
    while position < len(thread.calls):
        if windows and text in thread.text and thread.text.find(text, position) < 0:
            break  # Only a part of a step is left.
        pairs = _align(nodes, text, thread, position, len(thread.calls))
        if len(pairs) < _MIN_MATCH * len(nodes):
            break
        calls = list(pairs.values())
        first = thread.calls.index(calls[0], position)
        position = thread.calls.index(calls[-1], first) + 1
        if len(pairs) >= _MIN_MATCH * (position - first):
            windows.append(_Window(thread, calls[0].start_us, calls[-1].start_us, None, pairs))
    return windows


def _take_best_thread(
    nodes: list[Node], text: str, free: list[_Thread], start_us: float, end_us: float
) -> Pairs:
    options = [(_align(nodes, text, thread, *thread.between(start_us, end_us)), thread) for thread in free]
    pairs, thread = max(options, key=lambda option: len(option[0]), default=({}, None))
    if thread is None or len(pairs) < _MIN_MATCH * len(nodes):
        return {}
    free.remove(thread)
    return pairs


def _align(nodes: list[Node], text: str, thread: _Thread, low: int, high: int, spare: int = 0) -> Pairs:
    """Pair equal names in order, stepping over what only one side has."""
    exact = thread.text.find(text, low, high)
    if exact >= 0:
        return dict(zip(nodes, thread.calls[exact : exact + len(nodes)], strict=True))
    pairs, most_skipped = {}, (1 - _MIN_MATCH) * len(text) + spare
    node_at, call_at = _resync(text, 0, thread.text, low, high, most_skipped)
    while node_at < len(text) and call_at < high:
        if text[node_at] == thread.text[call_at]:
            pairs[nodes[node_at]] = thread.calls[call_at]
            node_at, call_at = node_at + 1, call_at + 1
        elif node_at - len(pairs) > most_skipped:
            break
        else:
            node_at, call_at = _resync(
                text, node_at, thread.text, call_at, min(high, call_at + 2 * len(text)), most_skipped
            )
    return pairs


def _resync(
    text: str, node_at: int, other: str, call_at: int, high: int, most_skipped: float
) -> tuple[int, int]:
    """The nearest positions in `text` and `other` from which they agree again."""
    best, least = (len(text), high), high - call_at + len(text)
    for skipped in range(len(text) - node_at):
        if skipped >= least or skipped > most_skipped + _RESYNC_LENGTH:
            break
        anchor = text[node_at + skipped : node_at + skipped + _RESYNC_LENGTH]
        found = other.find(anchor, call_at, min(high, call_at + least - skipped + _RESYNC_LENGTH))
        if found >= 0 and skipped + found - call_at < least:
            best, least = (node_at + skipped, found), skipped + found - call_at
    return best
