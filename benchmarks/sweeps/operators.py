"""PyTorch's own operator samples, forward and backward: `python -m benchmarks.sweeps.operators`."""

import sys
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from benchmarks.sweeps.harness import Step, main

SAMPLES_PER_OPERATOR = 8
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool, torch.float16)


def _run(info, sample, backward: bool) -> None:
    for given in tree_leaves([sample.input, sample.args, sample.kwargs]):
        if isinstance(given, torch.Tensor) and given.is_leaf:
            given.grad = None
    outputs = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
    tracked = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
    if tracked and backward:
        torch.autograd.backward(tracked, [torch.ones_like(output) for output in tracked])


def _build(info) -> Step | None:
    dtype = next((dtype for dtype in _DTYPES if info.supports_dtype(dtype, "cpu")), None)
    if dtype is None:
        return None
    with_backward = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    # `sample_inputs` would search the stack for a test, which takes longer than all the rest.
    samples = list(info.sample_inputs_func(info, "cpu", dtype, with_backward))
    working = []
    for sample in samples[:: -(-len(samples) // SAMPLES_PER_OPERATOR) or 1]:
        for backward in (True, False):
            try:
                _run(info, sample, backward)
            except Exception:
                continue
            working.append((sample, backward))
            break
    return (lambda: [_run(info, *each) for each in working]) if working else None


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {info.full_name: partial(_build, info) for info in op_db}
    sys.exit(main(cases, "operators", counted=("shape", "dtype"), target=0.98))
