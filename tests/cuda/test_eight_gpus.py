import pytest
import torch

from tests.distributed.test_launch import replay_public

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 8, reason="needs eight GPUs")]


def test_the_public_dlrm_lacks_only_fbgemm(corpus):
    result = replay_public(corpus / "dlrm-8-ranks", "cuda")
    assert {skip.name.partition("::")[0] for skip in result.coverage.skipped} == {"fbgemm"}
    assert len(result.collectives) == 8 * 8 and all(row.replay_us for row in result.collectives)
