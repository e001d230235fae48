"""Pairing nodes with a profile's calls, by record id or by the order of names."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from etreplay.trace.groups import GROUP_TABLE
from etreplay.trace.model import MARKER_PREFIX, STEP_LABEL, Node
from etreplay.trace.timeline import Call, Timeline

SAME_WORK = 0.8  # The share of names that must pair up, on both sides, for a window to be the same step.
_UNORDERED = (MARKER_PREFIX, GROUP_TABLE, STEP_LABEL, "gloo:")
_ANCHOR = 4  # Equal names in a row that end a stretch of differences.
_NUMBERED = re.compile(r"(?<=#)\d+$")

Pairs = dict[Node, Call]


def kineto_name(name: str) -> str:
    return name.replace("\\", "/").replace("\n", "").replace('"', "'")


def pair_by_id(nodes: list[Node], timeline: Timeline) -> Pairs:
    calls = {call.record_id: call for thread in timeline.threads for call in thread if call.record_id}
    pairs = {}
    for node in nodes if calls else ():
        call = calls.get(node.record_id)
        if call and (call.name in (node.name, "unknown") or kineto_name(call.name) == kineto_name(node.name)):
            pairs[node] = call
    return pairs


def pair_by_name(nodes: list[Node], timeline: Timeline) -> list[list[Pairs]]:
    """For each step of the trace, its pairs in each window of the profile that ran the same ops."""
    alphabet = _Alphabet()
    threads = [_Thread(calls, alphabet) for calls in timeline.threads]
    return [list(_windows(label, members, threads, alphabet)) for label, members in _steps(nodes)]


class _Alphabet(dict[str, str]):
    """One character for each name, so that sequences of names can be searched as strings."""

    def __init__(self) -> None:
        self._letters: dict[str, str] = {}

    def __missing__(self, name: str) -> str:
        key = _NUMBERED.sub("", kineto_name(name))
        letter = self[name] = self._letters.setdefault(key, chr(len(self._letters) % 0x110000))
        return letter

    def spell(self, named: list[Node] | list[Call]) -> str:
        return "".join([self[each.name] for each in named])


class _Thread:
    def __init__(self, calls: list[Call], alphabet: _Alphabet) -> None:
        self.steps = [call for call in calls if call.name.startswith(STEP_LABEL)]
        self.calls = [call for call in calls if not call.name.startswith(_UNORDERED)]
        self.text = alphabet.spell(self.calls)

    def between(self, start_us: float, end_us: float) -> tuple[int, int]:
        low, high = (
            bisect_left(self.calls, time, key=lambda call: call.start_us) for time in (start_us, end_us)
        )
        return low, high


@dataclass
class _Window:
    thread: _Thread
    start_us: float
    end_us: float
    step: Call | None = None
    pairs: Pairs = field(default_factory=dict)


def _steps(nodes: list[Node]) -> list[tuple[Node | None, list[Node]]]:
    """Backward can run on another thread, so a step is a range of ids and not a subtree."""
    steps: list[tuple[Node | None, list[Node]]] = [(None, [])]
    for node in nodes:
        if node.name.startswith(STEP_LABEL):
            steps.append((node, []))
        elif not node.name.startswith(_UNORDERED):
            steps[-1][1].append(node)
    return [step for step in steps if step[1]]


def _windows(
    label: Node | None, nodes: list[Node], threads: list[_Thread], alphabet: _Alphabet
) -> Iterator[Pairs]:
    by_thread: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        by_thread[node.thread].append(node)
    lead = by_thread.get(label.thread if label else -1) or max(by_thread.values(), key=len)
    text = alphabet.spell(lead)
    found = [_step_windows(label, lead, text, thread) for thread in threads] if label else []
    if not any(found):
        found = [_free_windows(lead, text, thread) for thread in threads]
    windows = max(found, key=lambda each: sum(len(window.pairs) for window in each), default=[])
    others = [(members, alphabet.spell(members)) for members in by_thread.values() if members is not lead]
    for index, window in enumerate(windows):
        earliest = windows[index - 1].end_us if index else -math.inf
        latest = windows[index + 1].start_us if index + 1 < len(windows) else math.inf
        free = [thread for thread in threads if thread is not window.thread]
        for members, spelled in sorted(others, key=lambda other: -len(other[0])):
            start = window.start_us if window.step or members[0].id > lead[0].id else earliest
            window.pairs |= _take_best_thread(
                members, spelled, free, start, window.end_us if window.step else latest
            )
        if label and window.step:
            window.pairs[label] = window.step
        yield window.pairs


def _step_windows(label: Node, nodes: list[Node], text: str, thread: _Thread) -> list[_Window]:
    """The step of the same number if it fits, else every step that does."""
    for steps in ([step for step in thread.steps if step.name == label.name], thread.steps):
        windows = []
        for step in steps:
            low, high = thread.between(step.start_us, step.end_us)
            pairs = _align(nodes, text, thread, low, high)
            if len(pairs) >= SAME_WORK * max(len(nodes), high - low):
                windows.append(_Window(thread, step.start_us, step.end_us, step, pairs))
        # A Kineto-only window numbers its steps by itself, so there an equal number means nothing.
        if windows and (steps is thread.steps or steps[0].record_id != 0):
            return windows
    return []


def _free_windows(nodes: list[Node], text: str, thread: _Thread) -> list[_Window]:
    windows: list[_Window] = []
    position = 0
    while position < len(thread.calls):
        if windows and text in thread.text and thread.text.find(text, position) < 0:
            break  # Only a part of a step is left.
        pairs = _align(nodes, text, thread, position, len(thread.calls))
        if len(pairs) < SAME_WORK * len(nodes):
            break
        calls = list(pairs.values())
        first = thread.calls.index(calls[0], position)
        position = thread.calls.index(calls[-1], first) + 1
        if len(pairs) >= SAME_WORK * (position - first):
            windows.append(_Window(thread, calls[0].start_us, calls[-1].start_us, None, pairs))
    return windows


def _take_best_thread(
    nodes: list[Node], text: str, free: list[_Thread], start_us: float, end_us: float
) -> Pairs:
    options = [(_align(nodes, text, thread, *thread.between(start_us, end_us)), thread) for thread in free]
    pairs, thread = max(options, key=lambda option: len(option[0]), default=({}, None))
    if thread is None or len(pairs) < SAME_WORK * len(nodes):
        return {}
    free.remove(thread)
    return pairs


def _align(nodes: list[Node], text: str, thread: _Thread, low: int, high: int) -> Pairs:
    """Pair equal names in order, stepping over what only one side has."""
    exact = thread.text.find(text, low, high)
    if exact >= 0:
        return dict(zip(nodes, thread.calls[exact : exact + len(nodes)], strict=True))
    pairs = {}
    mine, theirs = _resume(text, 0, thread.text, low, high)
    while mine < len(text) and theirs < high:
        if text[mine] == thread.text[theirs]:
            pairs[nodes[mine]] = thread.calls[theirs]
            mine, theirs = mine + 1, theirs + 1
        elif mine - len(pairs) > (1 - SAME_WORK) * len(text):
            break
        else:
            mine, theirs = _resume(text, mine, thread.text, theirs, min(high, theirs + 2 * len(text)))
    return pairs


def _resume(text: str, mine: int, other: str, theirs: int, high: int) -> tuple[int, int]:
    """The nearest place from which both sides agree again."""
    best, least = (len(text), high), high - theirs + len(text)
    for skipped in range(len(text) - mine):
        if skipped >= least or skipped > (1 - SAME_WORK) * len(text) + _ANCHOR:
            break
        anchor = text[mine + skipped : mine + skipped + _ANCHOR]
        found = other.find(anchor, theirs, min(high, theirs + least - skipped + _ANCHOR))
        if found >= 0 and skipped + found - theirs < least:
            best, least = (mine + skipped, found), skipped + found - theirs
    return best
