import pytest

from warpwave.runtime import backends

pytest.importorskip("peft")


@pytest.fixture(params=["reference", "portable"])
def kernels(request):
    """The layers have one kernel for every GPU."""
    if request.param == "portable":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True)
def fresh_warnings():
    backends.warn_once.cache_clear()
