import os
from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def corpora():
    root = os.environ.get("SONORANT_DATA")
    if not root or not Path(root).is_dir():
        pytest.skip("set SONORANT_DATA to the folder of real corpora")
    return Path(root).resolve()


@pytest.fixture(scope="module")
def quick_compile():
    """For tests on tiny inputs, where XLA's optimiser takes far longer than the work."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
