from functools import partial

import pytest
import torch

from etreplay.runtime import capture
from tests.modes.preparing import TapeRecorder


@pytest.fixture
def without_inductor(monkeypatch):
    """Dynamo and functionalisation still run. Inductor takes seconds for each kernel."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def tape(monkeypatch):
    monkeypatch.setattr(capture, "Gpu", TapeRecorder)
