import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.replaying")


@pytest.fixture(scope="session")
def corpus():
    """The folder of public traces."""
    folder = os.environ.get("ETREPLAY_CORPUS")
    if not folder:
        pytest.skip("ETREPLAY_CORPUS does not name the folder of public traces")
    return Path(folder)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
