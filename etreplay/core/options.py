"""The options of a replay. They cross process boundaries as JSON, and checking them needs no torch."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from etreplay.core.errors import InputError

MODES = ("eager", "pt2", "cuda-graph", "pt2-cuda-graph")
FIXED_ITERS = 20  # For `ops` and exported scripts, which do not stop by themselves.
OP_KINDS = ("all", "compute", "comms")
_LEAST = {"iters": 1, "warmup": 0, "repeats": 1, "threads": 1, "seed": 0, "rank": 0}
# What a result keeps for ever, so a new option is not among them by default.
_SETTINGS = (
    *("mode", "device", "iters", "warmup", "repeats", "seed", "tf32", "cudnn_benchmark"),
    *("step", "subgraph", "ops", "skip", "imports", "trust_kernels", "strict", "rank", "hold", "network"),
)
_LISTS = ("skip", "hold", "imports")
_MOST = {"threads": 4096, "seed": 2**63 - 1}


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the recording, or failing that to torch."""

    mode: str = "eager"
    device: str | None = None
    iters: int | None = None
    budget: float = 2.0  # Without `iters`, the most seconds of timed steps.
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
    hold: tuple[str, ...] = ()
    network: str | None = None
    imports: tuple[str, ...] = ()
    trust_kernels: bool = False
    verify: bool = False
    dry_run: bool = False
    strict: bool = False
    rank: int | None = None
    timeout: float = 300.0
    profile: str | None = None
    # torch's global switches as a Python caller had set them, for the processes that replay on its behalf.
    callers_switches: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _normalised(name, value))
        for name, least in _LEAST.items():
            value, most = getattr(self, name), _MOST.get(name, 10**9)
            optional = value is None and name in ("iters", "threads", "rank")
            fits = optional or (isinstance(value, int) and least <= value <= most)
            _require(fits, name, value, f"a whole number from {least} to {most:,}")
        _require(self.mode in MODES, "mode", self.mode, f"one of {', '.join(MODES)}")
        _require(self.ops in OP_KINDS, "ops", self.ops, f"one of {', '.join(OP_KINDS)}")
        is_step = self.step in (None, "all") or isinstance(self.step, int)
        _require(is_step, "step", self.step, "a step's number, or 'all'")
        _require(
            isinstance(self.subgraph, str | None), "subgraph", self.subgraph, "a module's path, or a label"
        )
        for name, seconds in (("timeout", self.timeout), ("budget", self.budget)):
            fits = isinstance(seconds, int | float) and 0 < seconds < 1e8
            _require(fits, name, seconds, "a positive number of seconds")
        is_device = self.device is None or re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", self.device)
        _require(bool(is_device), "device", self.device, "cpu, cuda or cuda:N")
        if self.dry_run and self.profile:
            raise InputError("--profile needs a real step, and --dry-run runs none. Drop one of them.")

    @property
    def compiles(self) -> bool:
        return self.mode.startswith("pt2")

    @property
    def captures(self) -> bool:
        return self.mode.endswith("cuda-graph")

    def settings(self) -> dict[str, Any]:
        """The options as a result file holds them."""
        chosen = {name: getattr(self, name) for name in _SETTINGS}
        return chosen | {name: list(chosen[name]) for name in _LISTS}

    def named_files(self) -> list[Path]:
        """Those for `network`, and where each of `imports` may lie: here, or on Python's path."""
        network = [Path(self.network), *Path(self.network).glob("*")] if self.network else []
        modules = [f"{name.replace('.', '/')}.py" for name in self.imports]
        on_path = (Path(at, name) for at in ("", *sys.path) for name in modules)
        return [*network, *map(Path, self.imports), *on_path]


def _normalised(name: str, value: Any) -> Any:
    """Python callers pass paths, devices, numpy's integers, and one name where a list is meant."""
    if name in _LISTS:
        items = [] if value is None else value if isinstance(value, Iterable) else [value]
        names = tuple([value] if isinstance(value, str) else items)
        is_text = all(isinstance(each, str | os.PathLike) for each in names)
        _require(is_text, name.removesuffix("s"), value, "names or paths, as text")
        return tuple(map(os.fspath, names))
    if name in ("device", "profile", "network") and value is not None:
        return str(value)
    is_numbered_step = name == "step" and isinstance(value, str) and value.isdecimal()
    return (
        int(value) if is_numbered_step or (isinstance(value, Integral) and type(value) is not bool) else value
    )


def _require(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise InputError(f"--{name} cannot be {value!r}. Use {expected}.")


def check_factors(factors: Mapping[str, float]) -> None:
    """Those of a what-if."""
    for name, factor in factors.items():
        if (
            type(factor) is bool
            or not isinstance(factor, Real)
            or not factor > 0
            or not isinstance(name, str)
        ):
            raise InputError(
                f"the what-if {name}={factor!r} needs a factor above 0, such as gpu=2 for twice as fast."
            )
