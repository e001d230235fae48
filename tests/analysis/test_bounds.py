import pytest

from etreplay.analysis.breakdown.parts import step_parts
from etreplay.results.model import CollectiveRow, WholeStep
from tests.results.build import op, result_of

MATRIX, ELEMENTWISE = {"flops": 10**9, "bytes": 10**6}, {"bytes": 10**6}


def bounds(ops, step_ms, **fields):
    return step_parts(result_of(ops, [[step_ms]], **fields)).by_bound()


def test_on_a_cpu_the_ops_share_what_the_host_leaves_of_the_step():
    ops = [op(1, "mm", 1200, **MATRIX), op(2, "add", 600, **ELEMENTWISE), op(3, "view", 200, bytes=0)]
    whole = WholeStep(1.5, [[1.5]], host_ms=0.4, page_fault_ms=0.1)
    assert bounds(ops, 1, whole_step=whole) == pytest.approx({"compute": 600, "memory": 300, "host": 600})
    assert bounds(ops, 1) == pytest.approx({"compute": 600, "memory": 300, "host": 100})


def test_a_product_with_a_vector_is_bound_by_memory():
    assert bounds([op(1, "mv", 5, flops=10**6, bytes=2 * 10**6)], 1) == {"memory": 1000}


def test_a_gpu_is_idle_for_the_rest_of_the_step():
    ops = [
        op(1, "mm", 300, clock="device", **MATRIX),
        op(2, "add", 100, clock="device", bytes=8),
        op(3, "cpu", 900),
    ]
    assert bounds(ops, 1) == {"host": 600, "compute": 300, "memory": 100}
    overlapping = WholeStep(2, [[2]], host_ms=1.9, device_busy_ms=0.2)
    assert bounds(ops, 1, whole_step=overlapping) == {"host": 1800, "compute": 150, "memory": 50}
    assert bounds(ops, 0.2) == {"compute": 150, "memory": 50}


@pytest.mark.parametrize(("exposed_us", "counted_us"), [(100, 100), (None, 250), (5000, 1000)])
def test_only_exposed_communication_counts(exposed_us, counted_us):
    ops = [
        op(1, "mm", 500, clock="device", **MATRIX),
        op(2, "allreduce", 250, kind="collective", clock="device"),
    ]
    collective = CollectiveRow(0, 2, "all_reduce", [0, 1], 8, replay_us=250, exposed_us=exposed_us)
    found = bounds(ops, 1, collectives=[collective])
    assert found["communication"] == counted_us and sum(found.values()) == 1000


def test_a_compiled_step_cannot_tell_compute_from_memory():
    whole = WholeStep(1, [[1]], host_ms=0.25)
    assert bounds([op(1, **MATRIX)], 0.7, whole_step=whole) == {"operators": 750, "host": 250}


def test_a_dry_run_has_no_parts():
    assert step_parts(result_of([op(1)], [])) is None
