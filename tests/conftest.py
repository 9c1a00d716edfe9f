import os
import shutil
import tempfile

import matplotlib
import pytest
from helpers import edger, paired_donors, simulate

import zinbwave as zw

matplotlib.use("Agg")

#: These start first, so that no worker is left alone with one at the end.
SLOWEST = [
    "tutorials",
    "every_function",
    "r_parity",
    "package",
    "zinb",
    "designs",
    "calibration",
    "markers",
    "many_cells",
    "hard_data",
]


def pytest_configure(config):
    """Runs before JAX is imported."""
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # so that a choice of device can be seen
    if worker := getattr(config, "workerinput", None):
        _keep_to_own_cores(int(worker["workerid"].removeprefix("gw")), worker["workercount"])
        return
    config.option.loadscopereorder = False
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Workers and subprocesses inherit it, and so compile each kernel once between them.
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        config.add_cleanup(lambda: shutil.rmtree(folder))


def _keep_to_own_cores(index, n_workers):
    """Otherwise each worker starts threads for all cores, and they wait on each other."""
    if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) >= n_workers:
        os.sched_setaffinity(0, cores[index % n_workers :: n_workers])


def pytest_collection_modifyitems(items):
    rank = {f"test_{name}": index for index, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture
def adata():
    return simulate()


@pytest.fixture(scope="session")
def _fitted():
    return zw.tl.fit_zinbwave(simulate(), n_comps=2, copy=True)


@pytest.fixture
def fitted(_fitted):
    return _fitted.copy()


@pytest.fixture(scope="session")
def _tested(_fitted):
    adata = _fitted.copy()
    return adata, edger(adata)


@pytest.fixture
def tested(_tested):
    return _tested[0].copy()


@pytest.fixture
def table(_tested):
    """The results in `tested`."""
    return _tested[1].copy()


@pytest.fixture
def donors():
    return paired_donors()
