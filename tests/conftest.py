"""Where the tests run: on the GPU if there is one, else on the CPU with Triton's interpreter.

With `--emulate gfx1100` or `sm90` they run on the CPU, through the assembly that Triton makes for that target.
"""

import importlib.util
import os
import sys

import pytest
import torch

from tests.interpreting import quick_interpreter  # noqa: F401

# Triton reads TRITON_INTERPRET as it is imported, which may be before pytest has parsed its options.
if any(word.partition("=")[0] == "--emulate" for word in [*sys.argv, *os.environ.get("PYTEST_ADDOPTS", "").split()]):
    os.environ["PYTEST_EMULATING"] = "1"  # for the workers of pytest-xdist
EMULATING = "PYTEST_EMULATING" in os.environ
HAS_GPU = not EMULATING and torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
HAS_TRITON = importlib.util.find_spec("triton") is not None

if EMULATING:
    os.environ.pop("TRITON_INTERPRET", None)
elif not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", metavar="TARGET", help="run kernels as the assembly of sm90 or an AMD target, such as gfx1100"
    )
    parser.addoption("--whole-matrix", action="store_true", help="compile or emulate every case, not a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "compiles: runs in a process with no interpreter, and so takes no fixtures")
    if bool(config.getoption("emulate")) != EMULATING:
        raise pytest.UsageError("give --emulate on the command line or in PYTEST_ADDOPTS")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def emulator(request):
    """The queue that `--emulate` asks for, or None."""
    if not EMULATING:
        yield None
        return
    from tests.emulator.emulation import emulating  # Needs Triton.

    with emulating(request.config.getoption("emulate")) as queue:
        yield queue


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(params=["reference", "portable", "hopper"])
def backend(request):
    """Each backend in turn. A test forces it, by `backend=` or by WARPWAVE_BACKEND."""
    if request.param == "hopper" and not HAS_HOPPER and request.config.getoption("emulate") != "sm90":
        pytest.skip("the hopper backend needs an H100 or H200, or --emulate sm90")
    if request.param != "reference" and not HAS_TRITON:
        pytest.skip("needs Triton")
    return request.param


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that have run, in order."""
    from warpwave.runtime import queues  # After TRITON_INTERPRET is set.

    names, kind = [], type(queues.queue_of(torch.empty(0, device=device).device))
    bind = kind.bind

    def recording(queue, launch):
        run = bind(queue, launch)
        return lambda *args: (names.append(launch.kernel.fn.__name__), run(*args))[1]

    monkeypatch.setattr(kind, "bind", recording)
    queues.forget()
    yield names
    queues.forget()
