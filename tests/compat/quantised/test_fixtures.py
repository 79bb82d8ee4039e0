"""Checkpoints that the quantisers themselves wrote give the logits of their own dequantised weights."""

import pytest
import torch
from safetensors.torch import load_file

from tests.compat.quantised.tiny import load, packed_layers
from tests.quant.formats.written import FIXTURE_NAMES, fixture

pytestmark = pytest.mark.parametrize("name", FIXTURE_NAMES)
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.06, torch.bfloat16: 0.4}
PROMPT = 28


def expected(name, device):
    tensors = load_file(fixture(name) / "expected.safetensors", device=device)
    return tensors["input_ids"], tensors["logits"]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_logits(name, dtype, device, backend, launched):
    if (backend, device) == ("portable", "cpu") and dtype != list(TOLERANCES)[FIXTURE_NAMES.index(name) % 3]:
        pytest.skip("too slow in the interpreter, where each checkpoint takes one type")
    ids, logits = expected(name, device)
    model = load(fixture(name), dtype=dtype, device_map=device)
    assert len(packed_layers(model)) == 14
    with torch.no_grad():
        assert (model(ids).logits - logits).abs().max() < TOLERANCES[dtype]
    assert len(launched) == 0 if backend == "reference" else len(launched) >= 14


def test_greedy_tokens(name, device, quick_backend):
    ids, _ = expected(name, device)
    model = load(fixture(name), dtype=torch.float16, device_map=device, attn_implementation="warpwave")
    made = model.generate(ids[:, :PROMPT], do_sample=False, max_new_tokens=12, eos_token_id=None, use_cache=True)
    assert torch.equal(made, ids)


def test_a_saved_copy_has_the_same_logits_and_gptq_keeps_its_tensors(name, tmp_path):
    ids, logits = expected(name, "cpu")
    load(fixture(name)).save_pretrained(tmp_path)
    assert (load(tmp_path)(ids).logits - logits).abs().max() < TOLERANCES[torch.float32]
    if "gptq" in name:
        saved, original = (load_file(next(x.glob("*model*.safetensors"))) for x in (tmp_path, fixture(name)))
        assert saved.keys() == {key for key in original if not key.endswith("bias")}
        assert all(torch.equal(x, original[key].to(x.dtype)) for key, x in saved.items())
