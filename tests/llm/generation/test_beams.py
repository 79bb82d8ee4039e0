"""The searches and samplers that only Transformers' `generate` has, over warpwave's layers."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import warpwave.compat.transformers
from tests.compat.quantised.tiny import packed_layers
from tests.llm.generation import checkpoints


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("model"), "llama", "gptq", act_order=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "typical_p": 0.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "eta_cutoff": 0.02, "top_k": 0},
    ],
    ids=["beams", "typical", "eta"],
)
def test_transformers_generates_from_a_packed_model_as_from_its_twin(saved, device, settings, monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference" if device == "cpu" else "portable")
    warpwave.compat.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(
        saved.folder, dtype=torch.float32, device_map=device, attn_implementation="warpwave"
    )
    assert len(packed_layers(model)) == 14
    ids = torch.tensor([checkpoints.prompt(9), [0] * 4 + checkpoints.prompt(5)], device=device)
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long().to(device)

    def generated(network, **options):
        torch.manual_seed(0)
        return network.generate(ids, attention_mask=mask, max_new_tokens=8, pad_token_id=0, **options).tolist()

    twin = copy.deepcopy(saved.twin).to(device)
    ours = generated(model, **settings)
    assert ours == generated(twin, **settings)
    assert ours[:: len(ours) // 2] != generated(twin, do_sample=False)
