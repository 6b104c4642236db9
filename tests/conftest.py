import gc
import os
from pathlib import Path

import pytest
import torch

# The tests run in two processes, and torch's threads spin when they must share a core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# A full collection traverses all of torch, numba and pandas.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def tntp():
    """The directory of public road networks."""
    directory = os.environ.get("GAMEOPT_DATA")
    if not directory:
        pytest.skip("set GAMEOPT_DATA to a copy of Transportation Networks for Research")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device("cuda")
