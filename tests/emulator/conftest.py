"""Runs the tests marked `compiles` in a second process, when this one has Triton's interpreter on."""

import concurrent.futures
import importlib.util
import inspect
import multiprocessing

import pytest

from tests.emulator import worker
from warpwave.runtime import versions

if importlib.util.find_spec("triton") is None:
    collect_ignore = ["test_attention.py", "test_kernels.py", "test_matrix.py", "test_quantised.py"]
    collect_ignore_glob = ["test_hopper*.py"]

_POOL = pytest.StashKey()


def _pool(config):
    if _POOL not in config.stash:
        spawn = multiprocessing.get_context("spawn")
        config.stash[_POOL] = concurrent.futures.ProcessPoolExecutor(1, spawn, worker.start)
        config.add_cleanup(config.stash[_POOL].shutdown)
    return config.stash[_POOL]


def pytest_pyfunc_call(pyfuncitem):
    if not (pyfuncitem.get_closest_marker("compiles") and versions.interpreting()):
        return None
    test = pyfuncitem.function
    arguments = {name: pyfuncitem.callspec.params[name] for name in inspect.signature(test).parameters}
    module = f"tests.emulator.{pyfuncitem.path.stem}"
    try:
        outcome, text = _pool(pyfuncitem.config).submit(worker.run, module, test.__name__, arguments).result()
    except concurrent.futures.BrokenExecutor:  # The compiler can abort its process.
        del pyfuncitem.config.stash[_POOL]
        raise
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True
