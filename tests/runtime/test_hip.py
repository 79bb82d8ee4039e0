"""Triton's HIP launcher, built from its C source, gives each kernel the bytes that our launches mean."""

from pathlib import Path

import pytest
import torch

from tests.offline import run_job
from tests.runtime import stubs
from warpwave.runtime.target import Target

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

ATTENTION = {"portable_forward", "portable_dq", "portable_dkdv"}
AROUND_IT = {"rotary_positions", "rotary", "classify_cells", "list_tiles", "list_blocks"}


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    library = tmp_path_factory.mktemp("hip") / "libamdhip64.so"
    headers = Path(triton.__file__).parent / "backends/amd/include"
    return stubs.build("hip_stub.c", library, f"-I{headers}")


@pytest.mark.parametrize(
    ("arch", "call", "kernels"),
    [
        ("gfx942", "everything", ATTENTION | AROUND_IT),
        ("gfx1100", "plain", {"portable_forward"}),
        ("gfx1201", "decode", {"append_tokens", "portable_decode", "merge_pieces"}),
    ],
)
def test_the_runtime_receives_what_each_launch_means(stub, monkeypatch, arch, call, kernels):
    if torch.version.hip:
        pytest.skip("the real runtime is loaded")
    monkeypatch.setenv("TRITON_LIBHIP_PATH", str(stub))
    monkeypatch.delenv("WARPWAVE_BACKEND", raising=False)
    launches = run_job(Path(__file__).with_name("hip_job.py"), arch, [call])
    assert {launch["name"] for launch in launches} == kernels
    for launch in launches:
        assert launch["received"] == launch["meant"], launch["name"]
        assert launch["wave"] == Target("amd", arch, arch).wave_size
