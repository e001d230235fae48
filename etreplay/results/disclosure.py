"""What a shared copy still tells of its original, and what it has lost that a replay needs."""

from dataclasses import dataclass, field


@dataclass
class Disclosure:
    ranks: int = 0
    calls: int = 0
    has_times: bool = False
    custom_operators: set[str] = field(default_factory=set)  # Their schemas.
    kernels: set[str] = field(default_factory=set)
    machines: set[str] = field(default_factory=set)  # Models of CPU or GPU.
    releases: set[str] = field(default_factory=set)
    read_back: set[int] = field(default_factory=set)  # Results of `item` that are also sizes or arguments.
    lost_strings: set[str] = field(default_factory=set)  # The custom operators whose strings were replaced.
    lost_kernels: int = 0  # Launches of Triton kernels.
