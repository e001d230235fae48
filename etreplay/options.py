"""The options of a replay. They cross process boundaries as JSON, and checking them needs no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from etreplay.errors import InputError

MODES = ("eager", "pt2", "cuda-graph", "pt2-cuda-graph")
OP_KINDS = ("all", "compute", "comms")
_LEAST = {"iters": 1, "warmup": 0, "repeats": 1, "threads": 1, "seed": 0, "rank": 0}
# What a result keeps for ever, so a new option is not among them by default.
_SETTINGS = (
    *("mode", "device", "iters", "warmup", "repeats", "seed", "tf32", "cudnn_benchmark"),
    *("step", "subgraph", "ops", "skip", "imports", "trust_kernels", "strict", "rank"),
)
_MOST = {"threads": 4096, "seed": 2**63 - 1}


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the recording, or failing that to torch."""

    mode: str = "eager"
    device: str | None = None
    iters: int = 20
    warmup: int = 3
    repeats: int = 1
    threads: int | None = None
    seed: int = 0
    tf32: bool | None = None
    cudnn_benchmark: bool | None = None
    step: int | str | None = None
    subgraph: str | None = None
    ops: str = "all"
    skip: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    trust_kernels: bool = False
    verify: bool = False
    dry_run: bool = False
    strict: bool = False
    rank: int | None = None
    timeout: float = 300.0
    profile: str | None = None

    def __post_init__(self) -> None:
        for name in ("skip", "imports"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for name in ("device", "profile"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        for name, least in _LEAST.items():
            value, most = getattr(self, name), _MOST.get(name, 10**9)
            optional = value is None and name in ("threads", "rank")
            fits = optional or (isinstance(value, int) and least <= value <= most)
            _require(fits, name, value, f"a whole number from {least} to {most:,}")
        _require(self.mode in MODES, "mode", self.mode, f"one of {', '.join(MODES)}")
        _require(self.ops in OP_KINDS, "ops", self.ops, f"one of {', '.join(OP_KINDS)}")
        _require(0 < self.timeout < 1e8, "timeout", self.timeout, "a positive number of seconds")
        is_device = self.device is None or re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", self.device)
        _require(bool(is_device), "device", self.device, "cpu, cuda or cuda:N")
        if self.dry_run and self.profile:
            raise InputError("--profile needs a real step, and --dry-run runs none. Drop one of them.")

    def settings(self) -> dict[str, Any]:
        """As a result file holds them."""
        chosen = {name: getattr(self, name) for name in _SETTINGS}
        return chosen | {"skip": list(self.skip), "imports": list(self.imports)}


def _require(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise InputError(f"--{name} cannot be {value!r}. Use {expected}.")
