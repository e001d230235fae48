"""New starts for the selections and slices that may come from data, as `table[token]` does."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse, pairwise
from math import gcd
from typing import Any, NamedTuple

from etreplay.core.recorded import TensorRef, leaves, strides_of
from etreplay.operators import traits
from etreplay.trace.model import Node, is_marker
from etreplay.transforms.scrub.magnitudes import SMALL

ALIGNMENT = 16  # In bytes. A GPU has other kernels for a tensor that is less aligned.


class Cut(NamedTuple):
    """A stretch of one dimension of a tensor."""

    whole: TensorRef
    position: int  # Of its start among the arguments.
    size: int
    stride: int
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


def cut_of(node: Node) -> Cut | None:
    at, inputs = traits.CUTS.get(node.name), node.inputs
    if at is None or len(inputs) < at + 2:
        return None
    whole, (dim, start, bound) = inputs[0], [*inputs[at:], None][:3]
    if node.name.endswith("_backward") and type(whole) is TensorRef and type(inputs[1]) is list:
        whole = whole._replace(storage=-1, shape=tuple(leaves(inputs[1], int)), strides=None)
    if (
        type(whole) is not TensorRef
        or type(dim) is not int
        or not -len(whole.shape) <= dim < len(whole.shape)
    ):
        return None
    if type(start) not in (int, type(None)) or type(bound) not in (int, type(None)):
        return None
    size = whole.shape[dim]
    if traits.SLICES in node.name:
        start, end, _ = slice(start, bound).indices(size)
    else:
        start = (start or 0) + size * ((start or 0) < 0)
        end = start + (1 if bound is None else bound)
    stride = [*strides_of(whole), *[0] * len(whole.shape)][dim % len(whole.shape)]
    return Cut(whole, at + 1, size, stride, start, end) if 0 <= start <= end <= size else None


def moved_to(node: Node, cut: Cut, start: int) -> list[Any]:
    """The node's arguments."""
    bounds = [start, start + cut.length] if traits.SLICES in node.name else [start]
    return [*node.inputs[: cut.position], *bounds, *node.inputs[cut.position + len(bounds) :]]


def new_starts(nodes: list[Node]) -> dict[Node, int]:
    """New starts for the cuts that may come from data.

    They are counted up, so that not even their equality shows, unless a read must find its write.
    """
    owners, lines = _owners(nodes), defaultdict[tuple[Hashable, ...], _Line](_Line)
    makers: dict[int, Node] = {}  # A storage's id is an address, which later ones reuse.
    written = set()
    for node in nodes:
        if cut := cut_of(node):
            storage = cut.whole.storage, makers.get(cut.whole.storage)
            lines[owners.get(node), storage, cut.stride].cuts[node] = cut
        given = {ref.storage for ref in leaves(node.inputs, TensorRef)}
        for ref in leaves(node.outputs, TensorRef):
            if ref.storage not in given:
                makers[ref.storage] = node
            elif ref.offset and "!" in node.schema and node not in owners:  # An op returns what it wrote.
                written.add((ref.storage, makers.get(ref.storage)))
    found: dict[Node, int] = {}
    for (owner, whole, _), line in lines.items():
        found.update(line.placed(line.from_data(), one_to_one=owner is None and whole in written))
    return found


@dataclass
class _Line:
    """The cuts along one dimension of one storage, in order."""

    cuts: dict[Node, Cut] = field(default_factory=dict)

    def from_data(self) -> list[Node]:
        """If one cut comes from data, so may all of its length, though some look regular by chance."""
        by_length: dict[int, list[int]] = defaultdict(list)
        for cut in self.cuts.values():
            by_length[cut.length].append(cut.start)
        picked = {cut.length for cut in self._unexplained()}
        picked |= {length for length, starts in by_length.items() if _is_erratic(starts)}
        picked -= {length for length, starts in by_length.items() if _is_loop(starts)}
        return [
            node
            for node, cut in self.cuts.items()
            if cut.length in picked and cut.length < cut.size and not _counts_from_end(node, cut)
        ]

    def _unexplained(self) -> Iterator[Cut]:
        """The cuts that no shape explains, and that do not lie beside an explained one."""
        lengths = {cut.length for cut in self.cuts.values()}
        latest: dict[int, tuple[int, int]] = {}
        edges = Counter[int]()
        for node, cut in self.cuts.items():
            size, start, end = cut.size, cut.start, cut.end
            is_near_an_end = start <= 2 or end == size or _counts_from_end(node, cut)
            is_one_of_few = cut.length and not start % cut.length and size <= SMALL * cut.length
            is_from_shapes = start == size - end or start in lengths or (end in lengths and end > SMALL)
            if not (is_near_an_end or is_one_of_few or is_from_shapes or edges[start] or edges[end]):
                yield cut
            elif 0 < cut.length < size:
                edges.subtract(latest.get(cut.length, ()))
                latest[cut.length] = start, end
                edges.update((start, end))

    def placed(self, nodes: list[Node], one_to_one: bool) -> Iterator[tuple[Node, int]]:
        moving = set(nodes)
        kept = [cut for node, cut in self.cuts.items() if node not in moving and cut.length < cut.size]
        taken = sorted({(cut.start, cut.end) for cut in kept}) if one_to_one and nodes else []
        chosen: dict[Hashable, int] = {}
        free = 0
        for node in nodes:
            cut = self.cuts[node]
            key, count = (cut.start, cut.end) if one_to_one else node, cut.length
            if key not in chosen:
                start = _aligned_like(cut, free)
                for first, end in taken:  # A copy between two views that overlap would fail.
                    start = _aligned_like(cut, end) if first < start + count and start < end else start
                chosen[key] = start if start + count <= cut.size else min(_aligned_like(cut, 0), cut.start)
                free = chosen[key] + count
            yield node, chosen[key]


def _counts_from_end(node: Node, cut: Cut) -> bool:
    return -SMALL <= (node.inputs[cut.position] or 0) < 0


def _is_loop(starts: list[int]) -> bool:
    """Whether the starts are evenly spaced from near 0, in the repeating order of nested loops."""
    spacings = [later - earlier for earlier, later in pairwise(sorted(set(starts)))]
    if min(starts) > 2 or len(spacings) < 2 or len(set(spacings)) > 1:
        return False
    steps = [later - earlier for earlier, later in pairwise(starts)]
    periods = range(1, min(len(steps) // 2, 2 * SMALL) + 1)
    return any(steps[period:] == steps[:-period] for period in periods)


def _is_erratic(starts: list[int]) -> bool:
    """Whether many starts follow no order. In a short dimension each alone could be a constant."""
    following, surprises = dict[tuple[int, int], int](), 0
    for first, second, third in zip(starts, starts[1:], starts[2:], strict=False):
        surprises += third not in (2 * second - first, following.get((first, second)))
        following[first, second] = third
    return surprises > max(SMALL + SMALL // 2, len(starts) // 5)


def _aligned_like(cut: Cut, least: int) -> int:
    """A CPU has the same kernels for any start, but adjacent elements may be viewed as a wider dtype."""
    step, on_cpu = cut.stride * cut.whole.itemsize, cut.whole.device == "cpu"
    if on_cpu and not cut.stride == 1 < cut.length:
        return least
    wanted = ALIGNMENT if on_cpu else gcd(cut.start * step, ALIGNMENT)
    return next(each for each in range(least, least + ALIGNMENT) if gcd(each * step, ALIGNMENT) == wanted)


def _owners(nodes: list[Node]) -> dict[Node, Hashable]:
    """For each call within an op of torch's, that op. Those of a parallel loop's worker have its thread."""
    own_threads = {
        node.thread for node in nodes if not (node.name.startswith(traits.ATEN) or is_marker(node))
    }
    owners: dict[Node, Hashable] = {}
    for node in filterfalse(is_marker, nodes):
        if own_threads and node.thread not in own_threads:
            owners[node] = node.thread
        elif node.parent and (node.parent in owners or node.parent.name.startswith(traits.ATEN)):
            owners[node] = owners.get(node.parent, node.parent)
    return owners
