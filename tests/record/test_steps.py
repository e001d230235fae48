import pytest

from etreplay.recorder.steps.automatic import Boundary, StepFinder


class Optimizer:
    pass


def steps_in(calls, **options):
    """The calls, one letter for each optimizer, cut into the steps since the loop last changed."""
    finder, optimizers = StepFinder(warmup=2, **options), {letter: Optimizer() for letter in calls}
    steps = []
    for letter in calls:
        if steps:
            steps[-1] += letter
        boundary = finder.after_call(optimizers[letter])
        if boundary in (Boundary.CHANGED, Boundary.FIRST):
            steps = []
        if boundary in (Boundary.FIRST, Boundary.STEP):
            steps.append("")
    return set(steps[:-1])


@pytest.mark.parametrize(
    ("calls", "step"),
    [
        ("a" * 9, "a"),
        ("dg" * 9, "dg"),
        ("abc" * 9, "abc"),
        ("dddddg" * 9, "dddddg"),
        ("dgg" * 9, "ggd"),
        ("a" * 9 + "bba" * 6, "bba"),
        ("a" + "b" * 40, "b"),
        ("a" * 5 + "b" * 30, "b"),
        ("ab" * 5 + "a" * 40, "a"),
    ],
)
def test_a_step_is_one_whole_round_of_the_loop(calls, step):
    assert steps_in(calls) == {step}


def test_the_number_of_calls_can_be_given():
    assert steps_in("a" * 20, calls_per_step=3) == {"aaa"}
