"""On RDNA2, arithmetic in bfloat16 makes LLVM abort the process. No kernel of ours may contain any."""

from pathlib import Path

import pytest

from tests.offline import run_job
from warpwave.runtime import versions

pytest.importorskip("triton")

ATTENTION = {"portable_forward", "portable_dq", "portable_dkdv"}
AROUND_IT = {"rotary_positions", "rotary", "classify_cells", "list_tiles", "list_blocks"}
OF_A_CACHE = {"append_tokens", "portable_decode", "merge_pieces", "gather_pages"}


@pytest.mark.slow
def test_every_kernel_compiles_with_bfloat16_in_every_argument():
    if versions.installed() >= versions.FIRST_WITHOUT_RDNA2:
        pytest.skip("this Triton does not compile for RDNA2")
    forms = ["built in", "functions", "block mask", "interleaved"]
    *ours, planted = run_job(Path(__file__).with_name("rdna2_job.py"), "gfx1030", forms)
    assert {name for name, _ in ours} == ATTENTION | AROUND_IT | OF_A_CACHE
    assert [(name, arithmetic) for name, arithmetic in ours if arithmetic] == []
    assert planted == ["square", ["arith.mulf"]]
