"""Each correction to the host's work, on made-up profiles whose answer is known."""

import pytest
import torch

from etreplay.core.recorded import Kernel
from etreplay.measure.host_time.gaps import END, Gap, HostWaits, Wait, measure_gaps
from etreplay.measure.host_time.own import Costs
from etreplay.measure.host_time.spend import HostWork, spend_host_time
from etreplay.measure.host_time.work import host_work, small_ops
from etreplay.program.holds import spin
from etreplay.program.lowering.lower import lower
from etreplay.program.passes import MODES, run_passes
from etreplay.program.placement import Placement
from etreplay.trace.events import Events, ProfiledStep, RuntimeCall
from tests.modes.preparing import cuda_program, graph_of
from tests.observe import observe

OPS = range(996)
FREE = Costs(0.0, 0.0, 100.0)


def each(gap, ops=OPS):
    return dict.fromkeys(ops, gap)


def work_us(original, replay, costs=FREE, nodes=0):
    steps = original if isinstance(original, list) else [original]
    found = host_work(set(replay), dict.fromkeys(replay, nodes), set(), steps, [replay], costs)
    return [round(work.us, 1) for work in found]


def test_the_replays_own_gap_is_taken_off():
    assert work_us(each(Gap(10, 0, 5)), each(Gap(3, 0, 5)))[0] == 7


def test_so_is_the_cost_of_each_label_that_the_replay_lacks():
    assert work_us(each(Gap(10, 3, 5)), each(Gap(3, 1, 5)), FREE._replace(label_us=1.5))[0] == 4


def test_making_autograds_nodes_is_host_work_and_no_sign_of_a_slower_host():
    assert work_us(each(Gap(10, 0, 9)), each(Gap(3, 0, 5)), FREE._replace(autograd_us=2), nodes=2)[0] == 11


@pytest.mark.parametrize(("gap_us", "left_us"), [(20, 7), (200, 97.3), (201, 198)])
def test_a_host_that_was_half_as_fast_lengthened_only_short_gaps(gap_us, left_us):
    assert work_us(each(Gap(gap_us, 0, 10)), each(Gap(3, 0, 5)))[0] == left_us


def test_a_few_small_ops_are_weak_evidence_of_the_hosts_speed():
    few = range(4)
    assert work_us(each(Gap(30, 0, 9), few), each(Gap(0, 0, 4), few))[0] == 20  # By the root of 9 / 4.


@pytest.mark.parametrize(
    ("theirs_us", "ours_us", "counts"), [(39, 10, True), (41, 10, False), (10, 41, False), (402, 201, False)]
)
def test_an_op_that_was_interrupted_or_long_is_no_evidence(theirs_us, ours_us, counts):
    assert (work_us(each(Gap(20, 0, theirs_us)), each(Gap(0, 0, ours_us)))[0] != 20) == counts


def test_the_step_with_the_median_total_is_taken():
    assert work_us([each(Gap(us, 0, 5)) for us in (90, 10, 20)], each(Gap(0, 0, 5)))[0] == 20


def test_time_in_hooks_is_host_work_and_no_sign_of_a_slower_host():
    ops = range(64)
    hooked = set(ops[::2])
    original = {op: Gap(10.0, 0, 15.0 if op in hooked else 5.0) for op in ops}
    replay = dict.fromkeys(ops, Gap(2.0, 0, 5.0))
    work = host_work(set(ops), dict.fromkeys(ops, 0), hooked, [original], [replay], Costs(0.0, 0.0, 100.0))
    assert [each.us for each in work] == [18, 8] * 32


def gaps_of(calls, waiting=(), runtime=(), transfers=(), python_calls=(), left_out=()):
    on_gloo = [
        RuntimeCall("c10d", at, at, 1, (Kernel("gloo:", at, end - at, None),)) for at, end in transfers
    ]
    step, host = (
        ProfiledStep(*zip(*calls, strict=True), python_calls=python_calls),
        HostWaits(Events(runtime=[*runtime, *on_gloo])),
    )
    return measure_gaps(
        step, host, host.syncs_within((0.0, 5000.0)), step.spans(), (0.0, 5000.0), waiting, left_out
    )


CALLS = [(1, "a", 100.0, 200.0), (2, "b", 4200.0, 4300.0)]


def test_gaps_and_ops_make_up_the_step():
    times = {op: (gap.before_us, gap.op_us, gap.elapsed_us) for op, gap in gaps_of(CALLS).items()}
    assert times == {1: (100, 100, 200), 2: (4000, 100, 4100), END: (700, 0, 700)}


def test_waiting_for_the_gpu_is_not_host_work():
    gap = gaps_of(CALLS, runtime=[RuntimeCall("cudaStreamSynchronize", 500.0, 4000.0, 1)])[2]
    assert (gap.before_us, gap.waits) == (500, (Wait("stream", 200),))


@pytest.mark.parametrize(("launch", "op", "steps_back"), [(3, 1, 0), (2, 2, 1), (1, 1, 1), (0, 2, 2)])
def test_a_wait_for_an_event_names_the_op_before_it_and_the_step(launch, op, steps_back):
    launches = [
        RuntimeCall("launch", at, at, 1, (Kernel("k", 3990.0 + 100 * (position - launch), 5.0, 7),))
        for position, at in enumerate([-5750.0, -4850.0, -750.0, 150.0, 4250.0])
    ]
    runtime = [*launches[:4], RuntimeCall("cudaEventSynchronize", 500.0, 4000.0, 1), launches[4]]
    assert gaps_of(CALLS, runtime=runtime)[2].waits == (Wait("event", 200, op, steps_back),)


def test_waiting_for_other_ranks_is_not_host_work():
    assert gaps_of(CALLS, transfers=[(150.0, 4100.0)])[2].before_us == 100
    assert gaps_of(CALLS, transfers=[(150.0, 2200.0)], waiting={2})[2].before_us == 2000
    assert gaps_of(CALLS, transfers=[(150.0, 2200.0)])[2].before_us == 4000  # It ran in the background.


@pytest.mark.parametrize(("end_us", "woke_up"), [(3210.0, True), (3190.0, False)])
def test_a_transfer_that_ends_just_before_an_op_was_waited_for(end_us, woke_up):
    assert gaps_of(CALLS, transfers=[(150.0, end_us)])[2].before_us == (990 if woke_up else 4000)


@pytest.mark.parametrize(("gap_us", "left_us"), [(190.0, 190), (210.0, 60)])
def test_a_short_gap_beside_a_transfer_was_no_wait(gap_us, left_us):
    calls = [CALLS[0], (2, "b", 200 + gap_us, 4300.0)]
    assert gaps_of(calls, transfers=[(150.0, 350.0)])[2].before_us == left_us


def test_what_is_no_part_of_the_step_has_not_elapsed_but_a_launch_within_it_has():
    launch = RuntimeCall("cudaGraphLaunch", 1100.0, 1130.0, 1)
    gap = gaps_of(CALLS, runtime=[launch], left_out=[(1000.0, 1500.0)])[2]
    assert (gap.before_us, gap.cuda_us, gap.elapsed_us) == (3500, 30, 3630)


@pytest.mark.parametrize(("earlier", "spread", "each_us"), [(0, 1, 1.0), (60, 1, 0.5), (0, 10, 2.0)])
def test_pythons_tracer_cost_each_call_what_the_quick_calls_took(earlier, spread, each_us):
    starts_us = [1000 + (4 * turn + at) * spread for turn in range(33) for at in (0, 0.5, 1.5)]
    gap = gaps_of(CALLS, python_calls=[*range(-earlier, 0), *starts_us])[2]
    assert (gap.before_us, gap.runtime_us) == pytest.approx((4000 - 99 * each_us, 99 * each_us))


def lowered(path):
    graph = graph_of(path)
    return lower(graph, Placement(graph.devices, torch.device("cpu")))


def spins_us(program, work):
    return [call.args[0] for call in spend_host_time(program, work).instructions if call.function is spin]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    values = torch.ones(4)
    return observe(lambda: values.sin().cos().exp().tan(), tmp_path_factory.mktemp("chain"))


@pytest.mark.parametrize(
    ("times_us", "spent_us"),
    [([19, 1, 20, 19], [20, 20]), ([-50, 100, 0, 0], [50]), ([-900, 300, 0, 0], [100])],
)
def test_short_work_is_put_off_and_negative_work_is_a_limited_credit(chain, times_us, spent_us):
    program = lowered(chain)
    work = [HostWork(call.op.id, us) for call, us in zip(program.instructions, times_us, strict=True)]
    assert spins_us(program, work) == spent_us


@pytest.mark.parametrize(("other_us", "kept_us"), [(1000, 300), (1001, 1301)])
def test_a_capture_keeps_the_loading_and_what_is_too_long_to_be_the_models(chain, other_us, kept_us):
    program = run_passes(cuda_program(chain), MODES["cuda-graph"])
    first = HostWork(graph_of(chain).ops[0].id, 300 + 500 + other_us, loading_us=300, optimizer_us=500)
    assert spins_us(program, [first]) == [kept_us]


@pytest.mark.parametrize(
    ("elements", "is_resized", "is_small"),
    [(16_384, False, True), (16_385, False, False), (256, True, True), (257, True, False)],
)
def test_an_op_on_few_elements_is_all_host_time(elements, is_resized, is_small, tmp_path):
    assert bool(small_ops(lowered(observe(torch.ones(elements).sin, tmp_path)), is_resized)) == is_small
