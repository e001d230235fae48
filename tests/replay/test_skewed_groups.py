"""Experts' loads and the lengths of packed sequences follow the original's."""

import json
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import etreplay
from etreplay.cli.main import main
from etreplay.core.histogram import histogram_of
from etreplay.operators.domains import Groups
from etreplay.program.listed_inputs import fill_listed
from tests.replaying import assert_whole, recorded

LENGTHS = [700, 33, 0, 41, 150, 37, 29, 34]
seen = []


@torch.library.custom_op("skewed::attend", mutates_args=())
def attend(q: torch.Tensor, cu_seqlens_q: torch.Tensor, max_seqlen_q: int) -> torch.Tensor:
    seen.append([end - start for start, end in pairwise(cu_seqlens_q.tolist())])
    return q.clone()


def drawn(domain, count, seed=0):
    flat = torch.empty(count, dtype=torch.int64)
    fill_listed(flat, seed, domain, [count])
    return flat.tolist()


def test_packed_sequences_keep_their_skew_in_a_recording_and_its_copy(tmp_path):
    rows, offsets = torch.randn(1024, 8), torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
    trace = recorded(lambda: attend(rows, offsets, 700), tmp_path / "trace")
    [saved] = [
        each["lengths"]
        for each in json.loads((trace / "rank0.recording.json").read_text())["nodes"].values()
        if "lengths" in each
    ]
    assert saved == {"cu_seqlens_q": [[0, 1], [32, 3], [40, 2], [161, 1], [645, 1]]}
    assert main(["share", str(trace), "-o", str(tmp_path / "copy")]) == 0
    for path in (trace, tmp_path / "copy"):
        seen.clear()
        assert_whole(etreplay.replay(path, iters=1, warmup=0, verify=True))
        assert sum(seen[-1]) == 1024 and max(seen[-1]) <= 700 and seen[-1] != LENGTHS
        assert sum(each**2 for each in seen[-1]) == pytest.approx(sum(each**2 for each in LENGTHS), rel=0.1)


def test_experts_keep_their_loads_and_their_padding(tmp_path):
    tokens, weights = torch.randn(2048, 16).bfloat16(), torch.randn(4, 16, 16).bfloat16()
    ends = torch.tensor([512, 512, 576, 640], dtype=torch.int32)
    trace = recorded(lambda: torch._grouped_mm(tokens, weights, ends), tmp_path)
    with torch.profiler.profile(record_shapes=True) as profiler:
        assert etreplay.replay(trace, iters=1, warmup=0).coverage.skipped == []
    rows = {each.input_shapes[0][0] for each in profiler.events() if each.name == "aten::mm"}
    assert rows - {0} == {64, 512}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=20).filter(any), st.integers(0, 2**31))
def test_drawn_offsets_are_valid_and_the_same_for_every_seed(lengths, seed):
    domain = Groups(sum(lengths), closed=True, longest=max(lengths), lengths=histogram_of(lengths))
    offsets = drawn(domain, len(lengths) + 1, seed)
    assert (offsets[0], offsets[-1]) == (0, sum(lengths)) and offsets == drawn(domain, len(offsets))
    assert all(0 <= end - start <= max(lengths) for start, end in pairwise(offsets))


@pytest.mark.parametrize("lengths", [(), histogram_of([90, 3, 7])])
def test_experts_groups_are_aligned_as_a_gpu_needs(lengths):
    ends = drawn(Groups(100, closed=True, ends=True, even=True, multiple=8, lengths=lengths), 3)
    assert ends == sorted(ends) and ends[-1] == 100 and ends[0] % 8 == ends[1] % 8 == 0


def test_a_damaged_histogram_is_named(tmp_path):
    rows, offsets = torch.randn(8, 8), torch.tensor([0, 2, 8], dtype=torch.int32)
    sidecar = recorded(lambda: attend(rows, offsets, 6), tmp_path) / "rank0.recording.json"
    notes = json.loads(sidecar.read_text())
    next(each for each in notes["nodes"].values() if "lengths" in each)["lengths"]["cu_seqlens_q"] = [[-1, 2]]
    sidecar.write_text(json.dumps(notes))
    with pytest.raises(etreplay.InputError, match=r"rank0\.recording\.json: its nodes are malformed"):
        etreplay.replay(tmp_path)
