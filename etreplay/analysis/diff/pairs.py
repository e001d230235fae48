"""Pairing the calls of two steps, across renamed modules, other shapes, other backends and fusion."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from etreplay.analysis.diff.match import match
from etreplay.operators.traits import family
from etreplay.results.costs import UNNAMED, Cost

# The parts of a change. `kernels` is the same work in another time, and `work` is other work.
Part = Literal["kernels", "work", "host", "loading", "transfer", "waiting", "overlap", "other"]

FUSED = "ops that are fused"
_OFTEN_DIFFERS = 0.01  # A call that comes in more of the steps by this share is more work.
_LAYOUT = re.compile(r"\[[^][]+\]")


@lru_cache(maxsize=8192)
def _sizes(shapes: str) -> str:
    """Without dtypes and scalars, which a profile and a trace give differently."""
    return "".join(_LAYOUT.findall(shapes))


def _family(cost: Cost) -> str:
    return family(cost.inner or cost.name) if cost.kind == "op" else cost.name


# Lines shift with any edit, and the numbers of modules with any new layer.
_KEYS: tuple[Callable[[Cost], Hashable], ...] = (
    lambda cost: (cost.name, cost.shapes, cost.module, cost.phase, cost.scope, cost.source),
    lambda cost: (cost.name, cost.shapes, cost.module, cost.phase, cost.scope),
    lambda cost: (cost.name, cost.shapes, cost.module, cost.phase),
    lambda cost: (cost.name, cost.shapes, cost.source, cost.phase),
    lambda cost: (cost.name, cost.shapes, cost.phase),
    lambda cost: (cost.name, _sizes(cost.shapes), cost.phase),
    lambda cost: (_family(cost), _sizes(cost.shapes), cost.phase) if cost.shapes else id(cost),
    lambda cost: (cost.name, cost.module, cost.phase),
    lambda cost: (_family(cost), cost.module, cost.phase),
    lambda cost: (_family(cost), cost.phase, bool(cost.module) and id(cost)),
    lambda cost: (
        id(cost) if cost.kernels in ((), (UNNAMED,)) else cost.kernels
    ),  # A CUDA graph shows only these.
)


class Pair(NamedTuple):
    """A call on both sides, or on one."""

    base: Cost | None
    new: Cost | None

    @property
    def call(self) -> Cost:
        return self.new or self.base  # type: ignore[return-value]

    @property
    def is_same_work(self) -> bool:
        base, new = self
        if not (base and new) or abs(base.share - new.share) > _OFTEN_DIFFERS:
            return False
        # An outer op's arguments are not those of the op inside it.
        return (
            base.shapes == new.shapes
            or not (base.shapes and new.shapes)
            or base.name != new.name
            or _sizes(base.shapes) == _sizes(new.shapes)
        )

    @property
    def delta_us(self) -> float:
        return (self.new.total_us if self.new else 0.0) - (self.base.total_us if self.base else 0.0)

    @property
    def critical_us(self) -> float:
        """As much of `delta_us` as showed on the critical path."""
        return sorted((0.0, self._on_path_us, self.delta_us))[1]

    @property
    def exposed_us(self) -> float:
        """The rest of its change on that path: other work hides more of it, or less."""
        return self._on_path_us - self.critical_us

    @property
    def part(self) -> Part:
        kind = self.call.kind
        if kind == "op":
            return "kernels" if self.is_same_work else "work"
        return "overlap" if kind == "sync" else kind

    @property
    def _on_path_us(self) -> float:
        return (self.new.critical_us if self.new else 0.0) - (self.base.critical_us if self.base else 0.0)


def pair_up(base: Sequence[Cost], new: Sequence[Cost]) -> list[Pair]:
    pairs: list[Pair] = []
    for kind in dict.fromkeys(cost.kind for cost in (*base, *new)):
        before, after = ([each for each in side if each.kind == kind] for side in (base, new))
        matched, removed, added = match(before, after, *_KEYS)
        pairs += [Pair(*each) for each in matched] + _unmatched(removed, added)
    return pairs


def _unmatched(removed: list[Cost], added: list[Cost]) -> list[Pair]:
    """A compiler's kernels go with the ops that they replace, by the module around them and the phase."""
    regions = {_region(cost.module, cost.phase) for cost in (*removed, *added) if cost.is_fused}
    regions |= {("", phase) for _, phase in regions}
    pools: dict[tuple[str, str] | None, tuple[list[Cost], list[Cost]]] = defaultdict(lambda: ([], []))
    for side, costs in enumerate((removed, added)):
        for cost in costs:
            region = _region(cost.module, cost.phase)
            while region not in regions and region[0]:
                region = _region(*region)
            pools[region if region in regions else None][side].append(cost)
    pairs = []
    for place, (before, after) in pools.items():
        if place and before and after:
            pairs.append(Pair(_pooled(before, *place), _pooled(after, *place)))
        else:
            pairs += [Pair(cost, None) for cost in before] + [Pair(None, cost) for cost in after]
    return pairs


def _region(module: str, phase: str) -> tuple[str, str]:
    return module.rpartition(".")[0], phase


def _pooled(costs: list[Cost], module: str, phase: str) -> Cost:
    costliest = max(costs, key=lambda cost: cost.total_us)
    return Cost(
        "op",
        FUSED,
        sum(cost.total_us for cost in costs),
        sum(cost.critical_us for cost in costs),
        scope=phase,
        module=module,
        source=costliest.source,
        phase=phase,
        kernels=costliest.kernels or (costliest.name,),
        calls=sum(cost.calls for cost in costs),
        samples_us=tuple(map(sum, zip(*(cost.samples_us for cost in costs), strict=False))),
    )
