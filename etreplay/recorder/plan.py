"""How many steps each window of a recording takes."""

from dataclasses import dataclass

from etreplay.errors import InputError


@dataclass(frozen=True)
class Plan:
    warmup: int = 3
    iters: int = 7
    profiled: int = 3
    save_data: bool = False

    def __post_init__(self) -> None:
        for name, least in (("warmup", 0), ("iters", 1), ("profiled", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise InputError(f"{name} is {value!r}, but must be a whole number, {least} or more.")

    @property
    def steps(self) -> int:
        return self.warmup + self.iters + self.profiled + 2

    def describe(self) -> str:
        return (
            f"{self.steps} steps ({self.warmup} of warm-up, {self.iters} timed, {self.profiled} profiled, "
            "1 at rest and 1 traced)"
        )
