"""A model compiles into one graph, and gives the same results."""

import pytest
import torch
import transformers as hf

from tests.compat.models import (
    assert_matches_eager,
    build,
    packed_positions,
    padding_mask,
    separate_logits,
    tokens,
    with_gradients,
)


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
