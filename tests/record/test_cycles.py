import pytest

from etreplay.recorder.step_times import Cycle, find_cycle, typical_faults


def times(count, **slow):
    return [slow.get(f"at{number}", 70.0) for number in range(count)]


def test_two_slow_steps_give_the_cycle_and_its_share():
    assert find_cycle(times(15, at3=100, at13=104), 17) == Cycle(10, range(20, 21), 3.2)
    assert find_cycle([100.0, 70.0] * 3 + [100.0], 3) == Cycle(2, range(3, 4), 15.0)


def test_a_wait_that_delays_two_steps_is_one_wait():
    steps = times(26, at0=80, at9=100, at10=80, at19=100, at20=80)
    assert find_cycle(steps, 0) == Cycle(10, range(9, 11), 4.0)
    assert not any(find_cycle(steps[:count], 0) for count in range(1, 21))


@pytest.mark.parametrize(
    "steps",
    [
        times(14),
        times(14, at3=100),
        times(14, at3=100, at4=100),
        times(14, at3=100, at13=900),  # A stall.
        times(14, at8=100, at12=100),  # There would have been one at 4.
        times(14, at1=100, at4=100),
        times(14, at1=100, at5=100, at13=100),
        times(14, at3=100, at13=100, at6=60),  # A host that sets the pace, and is noisy.
    ],
)
def test_anything_else_is_no_cycle(steps):
    assert find_cycle(steps, 0) is None


def test_page_faults_in_only_some_steps_count_but_one_off_work_does_not():
    assert typical_faults([0, 1500, 0, 0, 1500, 0, 90_000]) == 600
    assert (typical_faults([40]), typical_faults([90_000, 40])) == (40, 40)
