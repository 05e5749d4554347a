import gc
import os
import socket
from pathlib import Path

import jax
import numpy as np
import pytest

# Tracing leaves millions of objects, which frequent collections would only rescan.
gc.set_threshold(200_000, 20, 100)
# Each worker has one core, on which compiling a program in pieces only adds work.
os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_parallel_codegen_split_count=1"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Compiled programs go to a folder that this run's workers share, and not to the user's."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="run the slow tests too")
    parser.addoption("--exhaustive", action="store_true", help="and every model by every method")


def pytest_runtest_setup(item):
    for tier in "extended", "exhaustive":
        if item.get_closest_marker(tier) and not item.config.getoption(tier):
            pytest.skip(f"run with --{tier}")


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


@pytest.fixture
def optimized(quick_compile):
    """For a test among those whose work is long enough to repay the optimiser."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def child_environment(tmp_path_factory):
    """For commands run as processes, which share their quickly compiled programs."""
    return os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("programs")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "True",
    }


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
