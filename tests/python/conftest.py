import os
import random

import numpy as np
import pytest
import torch

from aegis_sdc.pytorch.sensors.recompute import operators
from process_state import ProcessState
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
def _isolated():
    """A test starts alike after any other, and what it leaves behind fails it alone."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    # One compiled checkpoint makes the recompute sensor pair all later matmuls of its process.
    operators._compiled_checkpoints = False
    state = ProcessState()
    yield
    left_behind = state.restore()
    assert not left_behind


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
