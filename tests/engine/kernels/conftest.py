import pytest
import torch

from tests.engine.kernels.interpreter import round_as_a_gpu


@pytest.fixture(autouse=True)
def seeded_and_rounded():
    round_as_a_gpu()
    torch.manual_seed(0)
