"""The kernel that docs/tiles.md works through gives right values, and compiles as the page says."""

import math
import random
import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.offline import run_job

pytest.importorskip("triton")

PAGE = (Path(__file__).parents[1] / "docs/tiles.md").read_text()
KERNEL = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def entropy(tmp_path_factory):
    file = tmp_path_factory.mktemp("tiles") / "entropy.py"  # Triton reads a kernel's source from its file.
    file.write_text(KERNEL)
    return runpy.run_path(str(file))["entropy"]


def in_float64(q, k, window):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    s = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / math.sqrt(q.shape[3])
    q_len, kv_len = s.shape[2:]
    ahead = torch.arange(kv_len, device=q.device) - torch.arange(kv_len - q_len, kv_len, device=q.device)[:, None]
    left, right = (q_len + kv_len if bound is None else bound for bound in window)
    p = s.masked_fill((ahead < -left) | (ahead > right), -math.inf).softmax(-1).nan_to_num()
    return torch.special.entr(p).sum(-1)


@pytest.mark.parametrize("window", [(None, None), (None, 0), (70, 3)])
@pytest.mark.parametrize(("dtype", "dim", "longer"), [(torch.float16, 80, 1), (torch.bfloat16, 16, -1)])
def test_it_agrees_with_float64(entropy, device, window, dtype, dim, longer):
    draw = random.Random(f"{window}{dim}")
    q_len, kv_len = (draw.randint(65, 90), draw.randint(100, 140))[::longer]
    q, k = (torch.randn(2, n, heads, dim, device=device, dtype=dtype) for n, heads in ((q_len, 2), (kv_len, 1)))
    torch.testing.assert_close(entropy(2 * q, k, window).double(), in_float64(2 * q, k, window), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "matrix"), [("gfx1100", "v_wmma"), ("gfx942", "v_mfma")])
def test_it_compiles_to_matrix_instructions_without_spills(tmp_path, arch, matrix):
    (compiling,) = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
    script = tmp_path / "compile.py"
    result = "import json\nprint(json.dumps([report.matrix, report.spilled_bytes]))"
    script.write_text("\n".join([KERNEL, compiling.replace("gfx1100", arch), result]))
    instruction, spilled = run_job(script, arch, [])
    assert (instruction[: len(matrix)], spilled) == (matrix, 0)
