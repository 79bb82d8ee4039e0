"""The ring's own kernel, compiled for GPUs that this machine need not have."""

from pathlib import Path

import pytest

from tests.offline import run_job

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm90", "gfx1100", "gfx942"])
def test_the_merge_compiles_once_for_each_head_dim_without_spills(arch):
    shapes = [(1, 1, 0, 1), (2, 16, 0, 64), (3, 5, 1, 38), (1, 32, 16, 32)]
    calls = [
        {"dim": dim, "batch": batch, "heads": heads, "first": first, "end": end}
        for dim in (5, 128, 512)
        for batch, heads, first, end in shapes
    ]
    assert run_job(Path(__file__).with_name("offline_job.py"), arch, calls) == [["merge_piece", 0]] * 3
