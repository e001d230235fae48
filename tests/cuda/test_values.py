"""The few tests that need a GPU to compute. Most are the CPU's own, on another device."""

import pytest
import torch

from tests.cuda.steps import replayed
from tests.distributed import test_one_rank as one_rank
from tests.operators import test_substitutes_attention as attention
from tests.operators import test_substitutes_normalization as normalization
from tests.replaying import recorded

pytestmark = [pytest.mark.gpu, pytest.mark.real_values]


def test_collectives_give_their_values(tmp_path):
    one_rank.test_collectives_run_on_the_backend(tmp_path, "cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_substitute_for_the_cpus_attention(dtype):
    torch.manual_seed(0)
    attention.test_cpu_flash_elsewhere(dtype, "cuda")


def test_the_substitutes_for_the_cpus_mixed_norms():
    torch.manual_seed(0)
    normalization.test_mixed_channels_last_group_norm_matches_the_cpu("cuda")
    normalization.test_mixed_layer_norm_keeps_the_cpu_dtypes("cuda")


@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_a_value_that_the_trace_determines_comes_out_again(tmp_path, mode):
    trace = recorded(lambda: torch.arange(100, device="cuda").mul(3).sum().item(), tmp_path)
    [scalar] = replayed(trace, mode=mode).verification.scalars
    assert scalar.replayed == scalar.recorded == 14850
