"""Logits and gradients match eager attention."""

import pytest
import torch

from tests.compat.models import (
    FAMILIES,
    LAYERS,
    assert_matches_eager,
    build,
    checkpointed,
    packed_positions,
    padding_mask,
    separate_logits,
    tokens,
    with_gradients,
)


def padded_run(side, lengths, device):
    ids = tokens(len(lengths), max(lengths), device)
    if side is None:
        return lambda model: with_gradients(model, model(ids).logits)
    mask = padding_mask(side, lengths, device)
    return lambda model: with_gradients(model, model(ids, attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "gemma3_text", "gpt_oss"])
def test_padded_batches_match_eager(family, side, device, quick_backend):
    run = padded_run(side, [140, 1, 67], device)
    assert assert_matches_eager(build(family, device).train(), run, backend=quick_backend).calls == LAYERS


@pytest.mark.parametrize("family", ["qwen2", "bert", "gemma2", "gpt_oss"])
def test_every_backend_serves_a_padded_batch(family, device, backend):
    run = padded_run("left", [11, 7], device)
    assert assert_matches_eager(build(family, device).train(), run, backend=backend).calls == LAYERS


@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("family", ["modernbert", "qwen2_moe", "llama4_text"])
def test_windows_and_chunks_known_only_to_the_mask_match_eager(family, side, device, quick_backend):
    assert_matches_eager(build(family, device), padded_run(side, [19, 12], device), backend=quick_backend)


def test_heads_wider_than_256_match_eager(device, quick_backend):
    if quick_backend == "hopper":
        pytest.skip("hopper stops at 256")
    model = build("gemma3_text", device, head_dim=512)
    assert assert_matches_eager(model, padded_run("left", [19, 12], device), backend=quick_backend).calls == LAYERS


def test_padding_in_the_middle_of_a_row_is_hidden(device, quick_backend):
    ids, mask = tokens(2, 12, device), torch.ones(2, 12, dtype=torch.long, device=device)
    mask[0, 3:6] = mask[1, 8] = 0
    positions = (mask.cumsum(-1) - 1) * mask

    def run(model):
        return with_gradients(model, model(ids, attention_mask=mask, position_ids=positions).logits[mask.bool()])

    assert_matches_eager(build("llama", device), run, backend=quick_backend)


@pytest.mark.parametrize("side", [None, "right"])
def test_a_decoder_can_be_made_bidirectional(side, device, quick_backend):
    assert_matches_eager(
        build("qwen2", device, is_causal=False), padded_run(side, [15, 9], device), backend=quick_backend
    )


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("source_length", [9, 14])
@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("bert", {"is_decoder": True})])
def test_cross_attention_ignores_the_documents_of_its_queries(
    family, settings, source_length, padded, device, quick_backend
):
    rows = [[4, 5], [9]]
    ids, source = tokens(2, 9, device), torch.randn(2, source_length, 128).to(device)
    source_mask = padding_mask("right", [source_length, 6], device) if padded else None

    def logits(model, ids, row, **inputs):
        mask = None if source_mask is None else source_mask[row]
        states = source[row].to(model.dtype)
        return model(ids, encoder_hidden_states=states, encoder_attention_mask=mask, **inputs).logits

    def together(model):
        return with_gradients(model, logits(model, ids, slice(None), position_ids=packed_positions(rows, device)))

    def apart(model):
        parts = [logits(model, part[None], [row]) for row in (0, 1) for part in ids[row].split(rows[row])]
        return with_gradients(model, torch.cat(parts, dim=1).view(2, 9, -1))

    model = build(family, device, add_cross_attention=True, **settings)
    assert assert_matches_eager(model, together, apart, backend=quick_backend).calls == 2 * LAYERS


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize(("family", "targets"), [("llama", ["q_proj", "v_proj"]), ("gpt2", ["c_attn"])])
def test_lora_gradients_on_a_packed_batch_match_eager(family, targets, checkpointing, device, quick_backend):
    peft = pytest.importorskip("peft")
    model = build(family, device)
    if checkpointing:
        checkpointed(model, reentrant=checkpointing == "reentrant")
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=targets, init_lora_weights=False, fan_in_fan_out=family == "gpt2"
    )
    model = peft.get_peft_model(model, adapter).train()
    rows = [[9, 3, 8], [6, 14]]
    ids, positions = tokens(2, 20, device), packed_positions(rows, device)

    seen = assert_matches_eager(
        model,
        lambda model: with_gradients(model, model(ids, position_ids=positions).logits),
        lambda model: with_gradients(model, separate_logits(model, ids, rows)),
        backend=quick_backend,
    )
    assert seen.calls == (2 * LAYERS if checkpointing else LAYERS)


def test_prefix_tuning_matches_eager(device, quick_backend):
    peft = pytest.importorskip("peft")
    adapter = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(build("llama", device), adapter).to(device)
    assert_matches_eager(model, padded_run("left", [9, 5], device), backend=quick_backend)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_autocast_over_float32_weights_matches_eager(family, device, quick_backend):
    # Rotary embedding leaves q and k in float32, like the sinks, while v is bfloat16.
    ids, mask = tokens(2, 33, device), padding_mask("left", [33, 20], device)

    def run(model):
        lowered = model.dtype == torch.bfloat16
        with torch.autocast(device, torch.bfloat16, enabled=lowered):
            logits = model.float()(ids, attention_mask=mask).logits[mask.bool()]
        return with_gradients(model, logits)

    assert_matches_eager(build(family, device), run, backend=quick_backend, dtype=torch.bfloat16)
