"""A model compiles into one graph, and gives the same results."""

import pytest
import torch
import transformers as hf

from tests.compat.models import (
    FRAMES,
    assert_matches_eager,
    build,
    cast,
    packed_positions,
    padding_mask,
    separate_logits,
    tokens,
    with_gradients,
)
from warpwave.compat.transformers import watch
from warpwave.compat.transformers._masks import build_mask


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, device, **settings):
    # Inductor on a CPU needs a C++ compiler and minutes.
    return torch.compile(model, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor", **settings)


@pytest.mark.parametrize(("family", "use_cache"), [("qwen2", False), ("llama", True)])
def test_a_packed_training_step_compiles(family, use_cache, device, quick_backend):
    rows = [[9, 3], [5, 7]]
    ids, positions = tokens(2, 12, device), packed_positions(rows, device)

    def run(model):
        model(ids, position_ids=positions)  # `watch` sees only this uncompiled call.
        return with_gradients(model, compiled(model, device)(ids, position_ids=positions, use_cache=use_cache).logits)

    assert_matches_eager(
        build(family, device),
        run,
        lambda model: with_gradients(model, separate_logits(model, ids, rows)),
        backend=quick_backend,
    )


def test_one_graph_serves_padded_batches_of_any_length(device, quick_backend):
    batches = [(tokens(2, length, device), padding_mask("left", [length, 6], device)) for length in (11, 23)]

    def logits(model):
        return tuple(model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()] for ids, mask in batches)

    def run(model):
        logits(model)
        with torch._dynamo.config.patch(error_on_recompile=True):
            return logits(compiled(model, device, dynamic=True))

    with torch.no_grad():
        assert_matches_eager(build("mistral", device, num_hidden_layers=1), run, logits, backend=quick_backend)


def test_generate_compiles_its_decoding_step(device, quick_backend):
    ids, mask = tokens(2, 9, device), padding_mask("left", [9, 4], device)
    config = hf.CompileConfig(fullgraph=True, **({"backend": "aot_eager", "mode": None} if device == "cpu" else {}))
    config._compile_all_devices = True

    def logits(model, **settings):
        result = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=4,
            prefix_allowed_tokens_fn=lambda row, ids: [len(ids)],
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        return (torch.stack(result.logits),)

    seen = assert_matches_eager(
        build("llama", device, num_hidden_layers=1),
        lambda model: logits(model, cache_implementation="static", compile_config=config),
        logits,
        backend=quick_backend,
    )
    assert seen.calls == 1  # Only the prefill ran outside the graph.


@pytest.mark.parametrize(
    "family", ["t5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "gpt_oss", "vit", "whisper"))]
)
def test_caps_sinks_biases_and_cross_attention_compile(family, device, quick_backend):
    ids, mask = tokens(2, 12, device), padding_mask("right", [12, 7], device)
    text = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    inputs, settings = {
        "gemma2": (text, {}),
        "gpt_oss": (text, {"experts_implementation": "batched_mm"}),  # Its eager experts break the graph.
        "t5": (text | {"decoder_input_ids": ids}, {"num_hidden_layers": 1, "num_decoder_layers": 1}),
        "vit": ({"pixel_values": torch.randn(2, 3, 24, 24).to(device)}, {"num_hidden_layers": 1}),
        "whisper": (
            {"input_features": torch.randn(2, 8, 2 * FRAMES).to(device), "decoder_input_ids": ids, "use_cache": False},
            {"num_hidden_layers": 1, "decoder_layers": 1},
        ),
    }[family]

    def expected(model):
        return with_gradients(model, model(**cast(inputs, model)).logits[:, :7])

    def run(model):
        model(**cast(inputs, model))
        return with_gradients(model, compiled(model, device)(**cast(inputs, model)).logits[:, :7])

    assert_matches_eager(build(family, device, **settings), run, expected, backend=quick_backend)


@pytest.mark.parametrize("form", ["bool", "bias"])
def test_a_callers_own_mask_compiles(form, device, quick_backend):
    ids, values = tokens(2, 12, device), torch.randn(2, 1, 12, 12).to(device)

    def additive(model):
        return (values * (form == "bias")).to(model.dtype).masked_fill(values < -0.5, torch.finfo(model.dtype).min)

    def run(model):
        inputs = {"attention_mask": values >= -0.5 if form == "bool" else additive(model), "use_cache": False}
        return model(ids, **inputs).logits, compiled(model, device)(ids, **inputs).logits

    def expected(model):
        return (model(ids, attention_mask=additive(model)).logits,) * 2

    with torch.no_grad():
        assert_matches_eager(build("llama", device, num_hidden_layers=1), run, expected, backend=quick_backend)


def test_compiled_dropout_draws_afresh_and_follows_the_seed(device, quick_backend):
    model = build("llama", device, num_hidden_layers=1, attention_dropout=0.25).bfloat16().train()
    ids, graph = tokens(2, 12, device), compiled(model, device)
    with watch() as seen:
        model(ids)
    assert seen.backends == {quick_backend}

    def draws():
        torch.manual_seed(1)
        return torch.stack([graph(ids, use_cache=False).logits for _ in range(2)])

    first = draws()
    assert not torch.equal(first[0], first[1])
    assert torch.equal(draws(), first)


@pytest.mark.slow
def test_a_mask_with_gaps_may_enter_a_graph(device, quick_backend):
    ids = tokens(2, 12, device)
    sizes = {"batch_size": 2, "q_length": 12, "kv_length": 12, "device": device}

    def logits(model, forward, builder):
        mask = builder(mask_function=lambda b, h, q, kv: (q - kv) % 3 == 0, dtype=model.dtype, **sizes)
        return forward(ids, attention_mask=mask, use_cache=False).logits

    with torch.no_grad():
        assert_matches_eager(
            build("llama", device, num_hidden_layers=1),
            lambda model: (logits(model, model, build_mask), logits(model, compiled(model, device), build_mask)),
            lambda model: (logits(model, model, hf.masking_utils.eager_mask),) * 2,
            backend=quick_backend,
        )
