"""Marks that several folders of tests share."""

import pytest

from warpwave.runtime import versions

hopper_compiles = pytest.mark.skipif(
    (versions.installed() or versions.OLDEST) > versions.NEWEST_WITH_HOPPER, reason="hopper needs an older Triton"
)
