"""What a step's time went to, call by call. Two steps are compared in this form, whatever measured them."""

from typing import Literal, NamedTuple

# `sync` is the host's wait for its GPU. It takes no time of its own, but tells why an overlap was lost.
CostKind = Literal["op", "host", "loading", "transfer", "waiting", "sync", "other"]

LOADING = "loading"
UNNAMED = "a kernel"  # A result's rows do not name theirs.


class Cost(NamedTuple):
    """The critical times of a step's costs add up to the step."""

    kind: CostKind
    name: str
    total_us: float = 0.0  # Whether or not other work hid it.
    critical_us: float = 0.0
    shapes: str = ""
    scope: str = ""
    module: str = ""
    source: str = ""
    phase: str = ""
    inner: str = ""  # The op inside it that did most of the work, such as aten::mm in aten::linear.
    kernels: tuple[str, ...] = ()  # The longest first.
    is_fused: bool = False  # It is a compiler's kernel, which stands for several ops.
    # The rest is for a mean over steps and ranks.
    share: float = 1.0  # Of those, that have it.
    calls: float = 1.0  # In a step, on all ranks together.
    samples_us: tuple[float, ...] = ()  # `total_us` in each process.

    @property
    def is_on_host(self) -> bool:
        return self.kind in ("host", "op") and not self.kernels

    def times(self, factor: float) -> "Cost":
        """In a step that is so many times as long. Kernels keep their own time."""
        total_us = self.total_us if self.kernels else self.total_us * factor
        return self._replace(total_us=total_us, critical_us=self.critical_us * factor)
