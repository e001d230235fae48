"""Profiles of real jobs, which lie beside the public traces."""

import gzip
import shutil
from collections import Counter

import pytest

import etreplay
from benchmarks.held.profiles import shares

DECODE, CAPTURE = "sglang_Qwen3-8B_decode.json.gz", "bs_32_rank0.json.gz"


def planned(path):
    return etreplay.replay(path, dry_run=True, device="cuda")


@pytest.mark.parametrize(("name", "least"), [(f"sglang-decode/{DECODE}", 0.75), ("vllm-piecewise", 0.9)])
def test_a_capture_opens_the_graphs(production, name, least):
    result = planned(production / name)
    assert shares(result.to_dict())[0] > least and result.original.mode == "cuda-graph"
    assert "CUDA graph launch" not in {skip.name for skip in result.coverage.skipped}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text, other: other, "no capture has their kernels"),
        (lambda text, other: text[: len(text) // 2], "cut off or damaged"),
        (lambda text, other: text.replace(b"BeginCapture", b"Other"), "shows no capture"),
        (lambda text, other: text.replace(b"Input type", b"Other"), "without shapes"),
        (lambda text, other: b"", CAPTURE),
    ],
    ids=["unrelated", "cut off", "none", "no shapes", "empty"],
)
def test_a_bad_capture_is_named_and_the_graph_stays_closed(production, tmp_path, damage, cause):
    shutil.copy(production / "sglang-decode" / DECODE, tmp_path)
    own, other = (
        next(production.glob(f"{name}*/capture_traces/*.gz")).read_bytes() for name in ("sglang", "vllm")
    )
    (tmp_path / "capture_traces").mkdir()
    (tmp_path / "capture_traces" / CAPTURE).write_bytes(damage(gzip.decompress(own), other))
    result = planned(tmp_path / DECODE)
    assert any(cause in each.message for each in result.warnings if each.code == "capture_unused")
    assert "CUDA graph launch" in {skip.name for skip in result.coverage.skipped}


def test_an_old_recommenders_collectives_and_libraries(production):
    result = planned(production / "a100-recommender-rank3of8.json.gz")
    assert Counter(row.kind for row in result.collectives) == {"all_to_all": 7, "all_reduce": 3}
    assert all(row.bytes and row.original_us and len(row.group) == 8 for row in result.collectives)
    substituted = {each.name for each in result.coverage.substitutions}
    assert {"fbgemm::split_embedding_backward", "apex::multi_tensor_adam"} <= substituted
