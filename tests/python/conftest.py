import os

import pytest
import torch

from ranks_support import Jobs
from support import Command

#: With this set, a missing GPU fails the GPU tests instead of leaving them out.
GPU_DEMANDED = os.environ.get("AEGIS_TEST_GPU") == "1"
DEVICES = ["cuda"] if GPU_DEMANDED else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    """Every test that takes this runs on each back end."""
    assert request.param == "cpu" or torch.cuda.is_available(), "a GPU was demanded"
    return request.param


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def jobs():
    """Runs jobs of several ranks."""
    jobs = Jobs()
    yield jobs
    jobs.close()
