import pytest

from etreplay.analysis.timing_warnings import timing_warnings
from etreplay.results.model import Original
from tests.results.build import op, result_of, training_result


def codes(result):
    return [notice.code for notice in timing_warnings(result)]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([], []),
        ([[10]], []),
        ([[10, 10.2, 9.9, 30, 10.1, 10, 9.8, 10, 10.3]], []),
        ([[30, 10, 10.1, 9.9, 10]], ["slow_first_step"]),
        ([[10, 14, 8, 12, 10, 15, 9]], ["noisy"]),
        ([[10, 10, 10], [10, 10, 10], [14, 14, 14]], ["noisy"]),
        ([[10 + step / 4 for step in range(12)]], ["drift"]),
    ],
)
def test_warnings_about_samples(samples, expected):
    assert codes(result_of(samples=samples)) == expected


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        (Original(10, "unprofiled", device="Some  CPU", threads=2), []),
        (Original(10, "unprofiled", device="cpu"), []),
        (Original(10, "kineto", device="NVIDIA A100", threads=8), ["other_hardware"]),
        (Original(10, "unprofiled", threads=8), ["other_threads"]),
        (Original(10, "kineto+observer"), []),
    ],
)
def test_warnings_about_the_original(original, expected):
    assert codes(result_of(original=original)) == expected


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ("NVIDIA A100", "NVIDIA A100-SXM4-80GB", []),
        ("NVIDIA A10", "NVIDIA A100-SXM4-80GB", ["other_hardware"]),
        ("NVIDIA L40S", "NVIDIA L4", ["other_hardware"]),
    ],
)
def test_a_device_whose_name_starts_another_is_not_that_one(then, now, expected):
    assert codes(result_of(original=Original(10, device=then), environment={"device": now})) == expected


def test_kernel_times_show_other_hardware_when_no_device_is_named():
    result = result_of([op(1, replay_us=900, original_us=9, original_clock="device")], original=Original(1))
    assert "ran on a GPU and the replay on the CPU" in timing_warnings(result)[0].message


def test_an_op_far_faster_than_the_original_is_named_only_on_like_hardware():
    result = training_result()
    assert codes(result) == []
    result.ops[1].original_us = 5000
    assert codes(result) == []  # One call of several may just have been interrupted.
    for row in result.ops[1::12]:
        row.original_us = 5000
    assert [("aten::add" in notice.message) for notice in timing_warnings(result)] == [True]
    result.original.device = "Another CPU"
    assert codes(result) == ["other_hardware"]
