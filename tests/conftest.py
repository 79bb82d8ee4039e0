"""Where the tests run: on the GPU if there is one, else on the CPU with Triton's interpreter."""

import importlib.util
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
HAS_TRITON = importlib.util.find_spec("triton") is not None

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(params=["reference", "portable", "hopper"])
def backend(request):
    """Each backend in turn. A test forces it, by `backend=` or by WARPWAVE_BACKEND."""
    if request.param == "hopper" and not HAS_HOPPER:
        pytest.skip("the hopper backend needs an H100 or H200")
    if request.param != "reference" and not HAS_TRITON:
        pytest.skip("needs Triton")
    return request.param
