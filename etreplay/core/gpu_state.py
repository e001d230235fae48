"""A GPU's clocks, power limit and throttling, which can make the same kernels slower on the same model.

NVML is called directly, since the recorder must run where only torch is installed.
"""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_low

LIBRARY = "libnvidia-ml.so.1"
_POWER_CAP = "power cap"
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
# NVML's bits. The others say that the GPU is idle, or that its clocks were set by hand.
_THROTTLES = {0x4: _POWER_CAP, 0x8 | 0x80: "hardware slowdown", 0x20 | 0x40: "heat"}
# How each figure reads, and the ratio from which two differ. Under a power cap, the clock keeps changing.
_FIGURES = {
    "sm_mhz": ("{:,} MHz", 1.15),
    "memory_mhz": ("memory at {:,} MHz", 1.03),
    "power_limit_w": ("at most {:,} W", 1.05),
}


@dataclass
class GpuState:
    """What NVML said of the GPU while steps were timed."""

    driver: str | None = None
    sm_mhz: int | None = None
    memory_mhz: int | None = None
    power_limit_w: int | None = None
    throttled: list[str] = field(default_factory=list)  # By `power cap`, `heat` or `hardware slowdown`.


def typical_state(readings: Iterable[GpuState | None]) -> GpuState | None:
    """The median of each figure, and every cause of throttling."""
    states = list(filter(None, readings))

    def middle(name: str) -> int | None:
        known = [value for state in states if (value := getattr(state, name)) is not None]
        return median_low(known) if known else None

    if not states:
        return None
    causes = sorted({cause for state in states for cause in state.throttled})
    return GpuState(states[0].driver, middle("sm_mhz"), middle("memory_mhz"), middle("power_limit_w"), causes)


class GpuGauge:
    """Call `read` while the GPU is at work, since an idle one slows down. Without NVML it reads nothing."""

    def __init__(self, uuid: object) -> None:
        self.readings: list[GpuState] = []
        self._device, driver = ctypes.c_void_p(), ctypes.create_string_buffer(80)
        try:
            self._nvml = ctypes.CDLL(LIBRARY)
        except OSError:
            return
        self._nvml.nvmlInit_v2()
        self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(self._device))
        self._nvml.nvmlSystemGetDriverVersion(driver, len(driver))
        self._driver = driver.value.decode() or None

    def read(self) -> None:
        if not self._device:
            return
        sm_mhz, memory_mhz = (self._ask("ClockInfo", clock) for clock in (_SM_CLOCK, _MEMORY_CLOCK))
        limit_mw, bits = self._ask("EnforcedPowerLimit"), self._ask("CurrentClocksThrottleReasons") or 0
        causes = [cause for mask, cause in _THROTTLES.items() if bits & mask]
        self.readings.append(
            GpuState(self._driver, sm_mhz, memory_mhz, limit_mw and limit_mw // 1000, causes)
        )

    def _ask(self, what: str, *arguments: int) -> int | None:
        answer = ctypes.c_uint64()
        error = self._nvml[f"nvmlDeviceGet{what}"](self._device, *arguments, ctypes.byref(answer))
        return None if error else answer.value


def differ(first: GpuState, second: GpuState) -> bool:
    """Whether by enough to change a time. A driver seldom does, and a busy GPU is often at its power cap."""
    pairs = [(getattr(first, name), getattr(second, name), most) for name, (_, most) in _FIGURES.items()]
    is_apart = any(one and other and max(one, other) > most * min(one, other) for one, other, most in pairs)
    return is_apart or bool((set(first.throttled) ^ set(second.throttled)) - {_POWER_CAP})


def describe_state(state: GpuState) -> str:
    parts = [text.format(value) for name, (text, _) in _FIGURES.items() if (value := getattr(state, name))]
    parts.append(f"throttled by {' and '.join(state.throttled)}" if state.throttled else "not throttled")
    return ", ".join(parts) + f", driver {state.driver}" * bool(state.driver)
