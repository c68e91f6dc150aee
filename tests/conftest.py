import os
import tempfile

import pytest
import torch
from hypothesis import settings

# The tests are small, and run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

# Compiled code goes here and not to the user's home. Workers and child processes inherit it.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["XDG_CACHE_HOME"] = _CACHE.name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
