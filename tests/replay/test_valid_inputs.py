"""Ops that raise, or return another shape, unless their inputs are well chosen."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.prepared import prepared
from tests.observe import observe
from tests.replaying import assert_whole, replay

TABLE = torch.randn(10, 4, requires_grad=True)
DATA = torch.randn(10, 4)
IDS = torch.tensor([0, 1, 2] * 20)
OFFSETS = torch.tensor([0, 5, 5, 30])
MASK = DATA > 0.3
LENGTHS = torch.tensor([4, 3, 1])
SPD = torch.eye(4) * 3
PROBABILITIES = torch.rand(10, 4)

CASES = {
    "embedding": lambda: F.embedding(IDS, TABLE).sum().backward(),
    "through casts and views": lambda: F.embedding(IDS.int().view(6, 10).t().long(), TABLE),
    "two tables": lambda: (F.embedding(IDS, TABLE), F.embedding(IDS, TABLE[:3])),
    "after arithmetic": lambda: F.embedding((IDS + 1) * 3 - 2, TABLE),
    "after a cumulative sum": lambda: F.embedding(MASK.cumsum(1) + 5, TABLE),
    "written in place": lambda: DATA[IDS.clone().mul_(4)],
    "from floats": lambda: DATA[(PROBABILITIES * 9.9).long()],
    "bags": lambda: F.embedding_bag(IDS, TABLE, OFFSETS, mode="max").sum().backward(),
    "closed bags": lambda: (
        F.embedding_bag(IDS[:30], TABLE, OFFSETS, include_last_offset=True).sum().backward()
    ),
    "sparse gradient": lambda: (
        F.embedding(IDS, TABLE.detach().requires_grad_(), sparse=True).sum().backward()
    ),
    "labels": lambda: F.cross_entropy(TABLE[:, :3], IDS[:10]).backward(),
    "padded labels": lambda: F.cross_entropy(DATA[:, :3], F.pad(IDS[:9], (0, 1), value=-100)),
    "gather": lambda: DATA.gather(1, IDS[:10, None].expand(10, 4)),
    "scatter": lambda: DATA.scatter_add(1, IDS[:40].view(10, 4), DATA),
    "argmax of a wider tensor": lambda: DATA[:2][DATA.clamp(max=-9).argmax(0)],
    "one hot": lambda: F.one_hot(IDS).sum(0) @ IDS[:3],
    "mask": lambda: DATA[MASK] + TABLE[MASK],
    "mask assignment": lambda: DATA.clone().index_put_((MASK,), DATA[MASK]),
    "computed mask": lambda: DATA[DATA.sum(1) > 0].mm(DATA.t()),
    "masked select": lambda: TABLE.masked_select(MASK[:, :1]).sum().backward(),
    "where": lambda: DATA[torch.where(DATA > 1)],
    "unique": lambda: DATA[IDS.unique()].view(3, 4),
    "bincount": lambda: IDS.bincount() * IDS[:3],
    "repeat": lambda: DATA[:3].repeat_interleave(LENGTHS, dim=0).view(8, 4),
    "packed": lambda: pad_packed_sequence(pack_padded_sequence(TABLE[:4, :3], LENGTHS))[0].sum().backward(),
    "probabilities": lambda: F.binary_cross_entropy(PROBABILITIES * 0.5 + 0.1, PROBABILITIES),
    "sampling": lambda: (torch.multinomial(PROBABILITIES, 2), torch.bernoulli(PROBABILITIES)),
    "integer divisor": lambda: IDS[:3] // (LENGTHS - LENGTHS + 1),
    "cholesky": lambda: torch.linalg.cholesky(SPD),
    "splits from a tensor": lambda: DATA.tensor_split(LENGTHS.flip(0))[1].view(8),
    "size from a tensor": lambda: DATA.narrow(0, LENGTHS[0], 6),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("options", [{"seed": 1}, {"dry_run": True}], ids=["real", "fake"])
def test_replays_whole(tmp_path, case, options):
    TABLE.grad = None
    assert_whole(replay(CASES[case], tmp_path, **options))


def made_up_indices(path):
    with prepared(path) as runner:
        return next(tensor for tensor in runner.inputs.tensors if tensor.dtype == torch.int64)


def test_made_up_indices_spread_over_their_range(tmp_path):
    indices = made_up_indices(observe(lambda: F.embedding(IDS, TABLE), tmp_path))
    assert set(indices.tolist()) == set(range(10))


def test_a_recorded_range_narrows_them(tmp_path, monkeypatch):
    monkeypatch.setenv("ENABLE_PYTORCH_EXECUTION_TRACE_SAVE_INTEGRAL_TENSOR_RANGE", "1")
    indices = made_up_indices(observe(lambda: F.embedding(IDS, TABLE), tmp_path))
    assert set(indices.tolist()) == {0, 1, 2}


def test_recorded_contents_are_used(tmp_path, monkeypatch):
    monkeypatch.setenv("ENABLE_PYTORCH_EXECUTION_TRACE_SAVE_INTEGRAL_TENSOR_DATA", "aten::embedding")
    (tmp_path / "trace.et_resources").mkdir()
    assert torch.equal(made_up_indices(observe(lambda: F.embedding(IDS, TABLE), tmp_path)), IDS)
