import pytest

from tests.attn.conftest import fresh_buffers_hold_nan, ints  # noqa: F401


@pytest.fixture(params=["reference", "portable"])
def backend(request):
    """The layers have one kernel, which `hopper` runs too."""
    if request.param == "portable":
        pytest.importorskip("triton")
    return request.param
