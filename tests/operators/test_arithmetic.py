"""Every kernel that PyTorch's operator samples reach either has a formula, or costs what its bytes do."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from etreplay.operators.flops import flops, formula_of, has_known_cost

# Each touches every element of its arguments and results a bounded number of times.
BOUND_BY_BYTES = re.compile(
    r"""_?(adaptive_\w+_pool.*|.*max_pool\dd\w*_backward|max_unpool.*|upsample_.*|grid_sampler.*|\w+_pad\w+
    |.*(batch|group|layer)_norm.*|renorm|dist|.*softmax.*|.*_loss(2d)?(_forward|_backward)?|binary_cross_entropy.*
    |(elu|glu|hard\w+|leaky_relu|mish|soft\w+|log_sigmoid|prelu_kernel|rrelu_with_noise)(_forward|_backward)?
    |embedding.*|.*index.*|gather|take|put|.*scatter.*|masked_\w+|segment_reduce.*|nonzero.*|unique_consecutive
    |.*copy|.*cat|stack|block_diag|diag\w+|(select|slice|unfold)_backward|flip|roll|rot90|repeat.*|.*shuffle
    |col2im|im2col|tri[lu](_indices)?|trace|lu_unpack|linalg_cross|linalg_check_errors|addr|complex|polar
    |(log)?cum\w+|.*median|kthvalue|bincount|hist\w+|hash_tensor|allclose|floor_divide|rsub|local_scalar_dense
    |(new_)?(empty|zero|one|full|fill|eye|rand|arange|linspace|logspace|scalar_tensor|efficientzero)\w*
    |bernoulli|cauchy|exponential|geometric|(log_)?normal|uniform|multinomial|to_sparse|sparse_mask
    |resize.*|(un)?squeeze|transpose|unsafe_\w+)_?""",
    re.VERBOSE,
)
CALLS_OTHERS = {"aten::_trilinear"}  # Whose calls of bmm are counted.


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.others = {}, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op._schema.name
        if formula_of(name):
            names = [each.name for each in op._schema.arguments]
            defaults = {each.name: each.default_value for each in op._schema.arguments}
            given = defaults | dict(zip(names, args, strict=False)) | (kwargs or {})
            count = flops(name, given, result if isinstance(result, tuple) else [result])
            self.counts.setdefault(name, []).append(count)
        elif not (op.is_view or {tag.name for tag in op.tags} & {"pointwise", "reduction"}):
            self.others.add(name)
        return result


@pytest.mark.filterwarnings("ignore")
def test_no_kernel_of_op_db_is_overlooked(monkeypatch):
    # Importing op_db forbids setting torch.backends' flags, for the rest of the process.
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)
    from benchmarks.sweeps import operators

    monkeypatch.setattr(operators, "SAMPLES_PER_OPERATOR", 3)
    kernels = Kernels()
    for step in filter(None, map(operators._build, operators.op_db)):
        with kernels:
            step()
    claimed = filter(has_known_cost, kernels.others - CALLS_OTHERS)
    assert [name for name in claimed if not BOUND_BY_BYTES.fullmatch(name.removeprefix("aten::"))] == []
    assert [name for name, counts in kernels.counts.items() if None in counts] == []
    assert len(kernels.counts) > 50


@pytest.mark.parametrize(
    "function, count",
    [
        (torch.linalg.cholesky, 64**3 / 3),
        (torch.linalg.inv, 2 * 64**3),
        (lambda x: torch.linalg.solve(x, x[:, :4]), 2 / 3 * 64**3 + 2 * 64**2 * 4),
        (lambda x: torch.cdist(x, x[:8], p=1), 3 * 64 * 8 * 64),
        (torch.fft.rfft, 64 * 2.5 * 64 * 6),
        (torch.sort, 64 * 64 * 6),
        (lambda x: torch.nn.functional.avg_pool2d(x[None], 5, 1), 60 * 60 * 25),
    ],
)
def test_textbook_counts(function, count):
    x = torch.eye(64)
    with Kernels() as kernels:
        function(x)
    assert sum(map(sum, kernels.counts.values())) == pytest.approx(count, abs=1)
