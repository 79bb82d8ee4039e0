"""A pretrained model, patched and not. WARPWAVE_TEST_MODEL names a folder to use instead."""

import numpy as np
import pytest

from tests.conftest import HAS_GPU
from tests.llm.generation.test_pretrained import source  # noqa: F401 (a fixture)
from tests.llm.training.runs import train
from warpwave.llm.training import demo


@pytest.mark.slow
def test_the_patched_loss_follows_that_of_transformers_step_for_step(source, tmp_path, device):  # noqa: F811
    """In float32 on a CPU. On a GPU both runs are in bf16, and each has its own rounding."""
    steps, length, documents, tolerance = (24, 1024, 400, 0.02) if HAS_GPU else (4, 64, 3, 1e-4)
    options = {"steps": steps, "length": length, "batch": 1, "rank": 16, "learning_rate": 5e-4}
    lines, texts = [], demo.documents()[:documents]
    ours = train(source, tmp_path / "ours", device, texts, say=lines.append, checkpointing=HAS_GPU, **options)
    theirs = train(source, tmp_path / "theirs", device, texts, patch=False, attention="sdpa", **options)

    (patched,) = (line for line in lines if line.startswith("patched"))
    assert all(part in patched for part in ("attention", "norm", "rotary", "mlp", "lora", "loss"))
    got, wanted = ((report.loss_before, *report.losses, report.loss_after) for report in (ours, theirs))
    print(f"held out {wanted[0]:.4f} to {wanted[-1]:.4f}; apart by {abs(np.subtract(got, wanted)).max():.2g}")
    assert got == pytest.approx(wanted, abs=tolerance)
    assert theirs.loss_before - theirs.loss_after > 3 * tolerance  # So a run that learnt nothing would fail.
