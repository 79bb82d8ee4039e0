"""The real 4-bit kernels: a layer's checks catch a fault that is planted in the assembly of any one of them."""

import re

import pytest

from tests.emulator import quantised
from tests.emulator.cases import Case, on_target

pytestmark = [pytest.mark.slow, pytest.mark.compiles]


@pytest.mark.parametrize("kernel", ["vector", "matrix", "add", "reorder", "unpack"])
def test_a_missing_store_is_caught(kernel):
    def edit(name, text):
        return re.sub(r"buffer_store_.*", "", text, count=1) if name == f"quant_{kernel}" else text

    case = Case(quantised.product, "gfx1100", ("shuffled", "bias"), "float16", 128)
    with on_target(case.arch, edit=edit), pytest.raises(AssertionError, match="the error is nan"):
        case.check(case)
