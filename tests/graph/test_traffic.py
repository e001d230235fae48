"""The bytes of single ops, recorded by the real observer."""

import pytest
import torch
import torch.nn.functional as F

import etreplay
from tests.observe import observe

X, TABLE, ROWS = torch.ones(8, 16), torch.ones(1000, 16), torch.tensor([1, 5, 7])
WHOLE, PICKED, INDEX = 8 * 16 * 4, 3 * 16 * 4, 3 * 8
OTHER, ROW, SOME = torch.ones(8, 16), torch.ones(16).expand(8, 16), torch.ones(3, 16)
SPARSE = torch.sparse_coo_tensor(ROWS[None], SOME, TABLE.shape, check_invariants=True)
CASES = {
    "a view": (lambda: X.t(), 0),
    "a reshape that copies nothing": (lambda: X.reshape(-1), 0),
    "a cast to the same dtype": (lambda: X.to(torch.float32), 0),
    "a view in place": (lambda: X.view(-1).unsqueeze_(0), 0),
    "an allocation": (lambda: torch.empty_like(X), 0),
    "a reshape that copies": (lambda: X.t().reshape(-1), 2 * WHOLE),
    "a cast": (lambda: X.to(torch.float64), 3 * WHOLE),
    "a fill": (lambda: torch.zeros_like(X), WHOLE),
    "two operands": (lambda: X * OTHER, 3 * WHOLE),
    "one operand twice": (lambda: X * X, 2 * WHOLE),
    "a broadcast operand": (lambda: X * ROW, 2 * WHOLE + 16 * 4),
    "in place": (lambda: OTHER.mul_(X), 3 * WHOLE),
    "a copy": (lambda: OTHER.copy_(X), 2 * WHOLE),
    "out=": (lambda: torch.neg(X, out=OTHER), 2 * WHOLE),
    "rows of a table": (lambda: F.embedding(ROWS, TABLE), 2 * PICKED + INDEX),
    "an index": (lambda: TABLE[ROWS], 2 * PICKED + INDEX),
    "a sparse update": (lambda: TABLE.add_(SPARSE), 2 * 16 * 4),
    "the values of a sparse tensor": (lambda: SPARSE._values(), 0),
    "a write to a cache": (lambda: TABLE.index_copy_(0, ROWS, SOME), 3 * PICKED + INDEX),
}


@pytest.mark.parametrize("case", CASES)
def test_an_op_moves_what_it_must_read_and_write(case, tmp_path):
    step, expected = CASES[case]
    result = etreplay.replay(observe(step, tmp_path), dry_run=True)
    assert sum(op.bytes for op in result.ops) == expected


def test_a_librarys_lookup_does_not_move_its_whole_table(corpus):
    result = etreplay.replay(corpus / "dlrm-linked/dlrm_eg_0_plus.json.gz", dry_run=True)
    lookups = [op for op in result.ops if "fbgemm" in op.name and "float32[640649648]" in op.shapes]
    assert lookups and all(0 < op.bytes < 10**7 for op in lookups)
