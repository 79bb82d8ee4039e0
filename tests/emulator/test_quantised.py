"""The real 4-bit kernels: right as they are, and caught when a fault is planted in any one of them."""

import re

import pytest

from tests.emulator import quantised
from tests.emulator.cases import Case, on_target, run

pytestmark = [pytest.mark.slow, pytest.mark.compiles]
CASE = Case(quantised.product, "gfx1100", ("shuffled", "bias"), "float16", 128)


def test_every_kernel_of_a_layer_is_right():
    run(CASE)


@pytest.mark.parametrize("kernel", ["vector", "matrix", "add", "reorder", "unpack"])
def test_a_missing_store_is_caught(kernel):
    def edit(name, text):
        return re.sub(r"buffer_store_.*", "", text, count=1) if name == f"quant_{kernel}" else text

    with on_target(CASE.arch, edit=edit), pytest.raises(AssertionError, match="the error is nan"):
        CASE.check(CASE)
