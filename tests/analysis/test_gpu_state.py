from dataclasses import replace

import pytest

from etreplay.core import gpu_state
from etreplay.core.gpu_state import GpuGauge, GpuState, differ, typical_state

USUAL = GpuState("580.1", 1980, 2619, 700, [])


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ({"sm_mhz": 1755, "throttled": ["power cap"]}, False),
        ({"sm_mhz": 1410}, True),
        ({"sm_mhz": None}, False),
        ({"memory_mhz": 2600}, False),
        ({"memory_mhz": 2500}, True),
        ({"power_limit_w": 690}, False),
        ({"power_limit_w": 650}, True),
        ({"throttled": ["heat"]}, True),
        ({"driver": "570.2"}, False),
    ],
)
def test_what_differs_enough_to_matter(change, matters):
    other = replace(USUAL, **change)
    assert differ(USUAL, other) == differ(other, USUAL) == matters


def test_readings_give_their_median_and_every_cause():
    hot, capped = (
        replace(USUAL, sm_mhz=mhz, throttled=[why]) for mhz, why in ((900, "heat"), (1700, "power cap"))
    )
    assert typical_state([USUAL, hot, capped]) == replace(USUAL, sm_mhz=1700, throttled=["heat", "power cap"])


def test_without_nvml_there_is_no_state(monkeypatch):
    monkeypatch.setattr(gpu_state, "LIBRARY", "libnothing.so")
    gauge = GpuGauge("0")
    gauge.read()
    assert typical_state(gauge.readings) is None
