"""Tiles, checkpoints and offloading: the same gradients from less memory."""

import copy
import math

import pytest
import torch

from tests.compat.models import checkpointed
from tests.compat.patching import subjects
from tests.compat.patching.subjects import (
    INNER,
    LAYERS,
    adapted,
    assert_same,
    batch,
    build,
    step,
)
from warpwave.compat.transformers import patch
from warpwave.compat.transformers._patching import mlps, offload


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("tile", [None, 8])
def test_checkpointing_changes_nothing_even_with_dropout(reentrant, offloaded, tile, device):
    model, inputs, results = adapted(build("llama", device), lora_dropout=0.2), batch(device), []
    patch(model, attention=False, mlp_tile=tile, offload=offloaded)
    for each in (checkpointed(copy.deepcopy(model), reentrant), model):
        each.enable_input_require_grads()
        torch.manual_seed(1)
        results.append(step(each, inputs))
    assert_same(*results)


def test_the_inside_of_an_mlp_exists_for_one_tile_at_a_time(device):
    model, inputs = adapted(build("llama", device), r=2), batch(device)
    patch(model, attention=False, mlp_tile=8)
    assert subjects.most_rows(checkpointed(model), inputs, INNER) == 8


def test_the_default_tile_follows_the_size_of_the_activations(device, monkeypatch):
    monkeypatch.setattr(mlps, "TILE_BYTES", 4 * INNER * 4)
    for dtype, rows in ((torch.float32, 4), (torch.bfloat16, 8)):
        model = adapted(build("llama", device, dtype), r=2)
        patch(model, attention=False)
        assert subjects.most_rows(model, batch(device), INNER) == rows


def test_under_checkpointing_tiles_cost_no_arithmetic(device):
    model, inputs, counts = checkpointed(adapted(build("llama", device))), batch(device), []
    for tile in (None, 8):
        patch(model, attention=False, mlp_tile=tile)
        counts.append(sum(map(math.prod, subjects.products(model, inputs))))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_layers_input_and_nothing_else_goes_to_the_host(reentrant, device, monkeypatch):
    sent, to_host = [], offload._to_host
    monkeypatch.setattr(offload, "_to_host", lambda x: sent.append(x.shape) or to_host(x))
    model, inputs = build("llama", device), batch(device)
    assert patch(model, offload=True).patched["offload"] == LAYERS
    step(model, inputs)
    assert not sent
    step(checkpointed(model, reentrant), inputs)
    assert [shape for shape in sent if shape.numel()] == [(2, 11, subjects.HIDDEN)] * LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_frees_the_gpu(reentrant):
    layers, tokens, width = 12, 4096, 512
    model = build("llama", "cuda", torch.bfloat16, num_hidden_layers=layers, hidden_size=width, initializer_range=0.02)
    model, inputs, held, grads = checkpointed(model, reentrant), batch("cuda", 1, tokens), [], []
    for offloaded in (False, False, True):  # The first warms up.
        patch(model, offload=offloaded)
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        loss = model(**inputs, use_cache=False).loss
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
        grads.append(model.model.layers[0].mlp.up_proj.weight.grad.float())
    assert held[1] - held[2] >= (layers - 1) * tokens * width * 2
    assert (grads[2] - grads[1]).norm() <= 0.02 * grads[1].norm()
