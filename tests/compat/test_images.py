"""ViT, and Gemma 3 with images, whose tokens all see each other, match eager attention."""

import pytest
import torch

from tests.compat.models import (
    IMAGE_LENGTH,
    IMAGE_TOKEN,
    LAYERS,
    assert_matches_eager,
    build,
    cast,
    generation_logits,
    packed_positions,
    padding_mask,
    tokens,
    with_gradients,
)


@pytest.mark.parametrize("case", ["plain", "padded", "another size"])
def test_vit_matches_eager(case, device, quick_backend):
    side = 14 if case == "another size" else 24
    inputs = {"pixel_values": torch.randn(2, 3, side, side).to(device)}
    if case == "padded":
        inputs["attention_mask"] = padding_mask("right", [145, 30], device)

    def run(model):
        return with_gradients(model, model(**cast(inputs, model), interpolate_pos_encoding=side != 24).logits)

    assert assert_matches_eager(build("vit", device).train(), run, backend=quick_backend).calls == LAYERS


def prompt(starts, length, device):
    """Rows of text, with an image at each of their `starts`."""
    ids = tokens(len(starts), length, device)
    for row, row_starts in zip(ids, starts, strict=True):
        for start in row_starts:
            row[start : start + IMAGE_LENGTH] = IMAGE_TOKEN
    images = torch.randn(sum(map(len, starts)), 3, 12, 12).to(device)
    return {"input_ids": ids, "token_type_ids": (ids == IMAGE_TOKEN).long(), "pixel_values": images}


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_gemma3_with_images_matches_eager(side, device, quick_backend):
    inputs = prompt([[2, 124], [60]], 140, device)
    real = padding_mask(side or "right", [140, 90 if side else 140], device)
    inputs |= {"attention_mask": real} if side else {}

    def run(model):
        return with_gradients(model, model(**cast(inputs, model)).logits[real.bool()])

    assert assert_matches_eager(build("gemma3", device).train(), run, backend=quick_backend).calls == 2 * LAYERS


@pytest.mark.parametrize("use_cache", [True, False])
def test_gemma3_keeps_packed_documents_with_images_apart(use_cache, device, quick_backend):
    inputs, positions = prompt([[2, 16]], 30, device), packed_positions([[14, 16]], device)

    def together(model):
        return with_gradients(model, model(**cast(inputs, model), position_ids=positions, use_cache=use_cache).logits)

    def apart(model):
        ids, types, images = cast(inputs, model).values()
        documents = zip(ids.split([14, 16], 1), types.split([14, 16], 1), images.split(1), strict=True)
        parts = [model(ids, token_type_ids=types, pixel_values=image).logits for ids, types, image in documents]
        return with_gradients(model, torch.cat(parts, dim=1))

    assert_matches_eager(build("gemma3", device), together, apart, backend=quick_backend)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma3_generates_from_images(cache, device, quick_backend):
    inputs = prompt([[1], [7]], 18, device) | {"attention_mask": padding_mask("left", [18, 13], device)}

    def run(model):
        return generation_logits(model, cast(inputs, model), 4, cache_implementation=cache)

    assert assert_matches_eager(build("gemma3", device), run, backend=quick_backend).calls == (1 + 4) * LAYERS
