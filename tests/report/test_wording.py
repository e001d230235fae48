"""Names, orders and figures that could mislead."""

import pytest

from etreplay.report.demangling import demangled
from etreplay.report.replay.summary import full_document
from etreplay.report.terminal import document_text
from etreplay.results.explanation import Activity, Explanation
from etreplay.results.model import CollectiveRow
from etreplay.trace.kineto.python_frames import Frame, FrameSites
from tests.results.build import op, result_of, training_result


def section(result, title):
    return next(each for each in full_document(result).sections if each.title == title)


def test_what_did_not_run_is_listed_by_its_cost():
    many = [op(node, "lib::small", None, 1.0, status="skipped") for node in range(10)]
    result = result_of(
        [*many, op(10, "lib::large", None, 40.0, status="skipped"), op(11, "aten::mm", 9.0, 50.0)]
    )
    first, second = section(result, "Did not run").rows
    assert first.startswith("lib::large (1 op, 40.0% of") and second.startswith(
        "lib::small (10 ops, 10.0% of"
    )


def test_the_late_rank_is_named_and_not_the_one_that_waits_longest():
    result = training_result(ranks=2)
    activities = [Activity(False, 20.0, 19.0, rank=0), Activity(False, 20.1, 9.0, 11.0, rank=1)]
    result.timeline = Explanation(activities, late_rank=0, late_by_ms=10.0)
    assert section(result, "Ranks in the replay").rows[0][0] == "0 (late)"
    assert "slowest" not in (text := document_text(full_document(result))) and "on rank 0" in text


def test_a_size_that_is_not_known_is_a_dash():
    calls = [CollectiveRow(0, node, "all_reduce", [0, 1], size, 5.0) for node, size in enumerate((0, 2048))]
    table = section(result_of([], collectives=calls), "Collectives")
    assert [row[table.headers.index("Size")] for row in table.rows] == ["-", "2.00 KiB"]


def test_mangled_names_are_read_wherever_they_stand_and_a_bomb_stays_as_it_is():
    texts = ["in _ZN5aiter4normIDF16bEEvPT_: x", "_Zebra", "aten::mm"]
    assert demangled(texts) == ["in void aiter::norm<std::bfloat16_t>(std::bfloat16_t*): x", *texts[1:]]
    bomb = "_Z1f1AIiiE" + "".join(f"S_IS{at}_S{at}_E" for at in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    assert demangled([bomb]) == [bomb]


@pytest.mark.parametrize(
    "stack, line",
    [
        (
            ["train.py(9): main", "aiter/ops/norm.py(62): norm", "torch_guard.py(283): wrapper_custom"],
            "train.py:9",
        ),
        (
            ["train.py(9): main", "transformers/models/gpt2/modeling.py(70): forward"],
            "transformers/models/gpt2/modeling.py:70",
        ),
        (
            ["/src/vllm/models/llama.py(5): forward", "/src/vllm/layers/linear.py(8): forward"],
            "/src/vllm/models/llama.py:5",
        ),
        (["/src/vllm/engine.py(3): run", "/src/vllm/sampler.py(4): sample"], "/src/vllm/sampler.py:4"),
        (["train.py(9): main", "lightning/loop.py(1): run", "net.py(2): training_step"], "net.py:2"),
    ],
)
def test_a_profiles_source_is_the_models_line(stack, line):
    frames = [Frame((1, 1), depth, 100 - 2 * depth, name) for depth, name in enumerate(stack)]
    assert FrameSites(frames).at((1, 1), 50).source == line
