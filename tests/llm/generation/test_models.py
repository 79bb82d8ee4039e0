"""Each family and each variation gives the logits and the greedy tokens of Transformers."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama import modeling_llama as llama

import warpwave as ww
from tests.conftest import HAS_GPU
from tests.llm.generation.checkpoints import FAMILIES, logits, prompt, save
from tests.llm.generation.replies import PLAINLY, TOLERANCES, assert_greedy, assert_same, error_of, served
from tests.quant.formats import written
from tests.runtime.test_fallback import on

# The interpreter takes seconds for a step.
compiled_backends = pytest.mark.parametrize(
    "backend", ["reference", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("portable", "hopper"))], indirect=True
)
both_ways = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])

WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
VARIATIONS = {
    "tied": ("llama", None, {"tie_word_embeddings": True}),
    "tied, 4 bits": ("qwen3", "awq", {"tie_word_embeddings": True}),
    "window": ("mistral", "gptq", {"sliding_window": 9}),
    "window of one": ("mistral", None, {"sliding_window": 1}),
    "no window": ("mistral", None, {"sliding_window": None}),
    "window in later layers": ("qwen2", None, WINDOWED | {"max_window_layers": 1}),
    "window by layer": ("qwen3", None, WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}),
    "biases": ("llama", None, {"attention_bias": True, "mlp_bias": True}),
    "biases, 4 bits": ("llama", "gptq_v2", {"attention_bias": True, "mlp_bias": True}),
    "biases under head norms": ("qwen3", None, {"attention_bias": True}),
    "wide heads": ("qwen3", None, {"head_dim": 64}),
    "act-order": ("llama", "gptq", {"act_order": True}),
    "compressed-tensors": ("llama", "compressed-tensors", {}),
    "quantised head": ("llama", "gptq", {"layers": {"lm_head": {}}}),
    "large epsilon": ("qwen3", None, {"rms_norm_eps": 0.1}),
}


@compiled_backends
@pytest.mark.parametrize("format", [None, "gptq"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family, format, backend):
    folder, twin = save(tmp_path, family, format, tokenizer=False)
    model = ww.load(folder, backend=backend)
    assert model.dtype == (torch.float16 if HAS_GPU else torch.float32)
    assert sum(isinstance(module, ww.QuantLinear) for module in model.modules()) == (8 if format else 0)
    assert_same(model, twin, 40)


@both_ways
@pytest.mark.parametrize("name", VARIATIONS)
def test_each_variation_matches_transformers(tmp_path, name, fused):
    family, format, options = VARIATIONS[name]
    folder, twin = save(tmp_path, family, format, tokenizer=False, **options)
    assert_same(ww.load(folder, fused=fused), twin, 40)


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_heads_may_share_one_kv_head_or_none(tmp_path, kv_heads):
    folder, twin = save(tmp_path, num_key_value_heads=kv_heads, tokenizer=False)
    assert_same(ww.load(folder, device="cpu"), twin)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_those_of_transformers_own_generate(tmp_path, family):
    folder, twin = save(tmp_path, family, "gptq", tokenizer=False)
    theirs = twin.generate(torch.tensor([prompt(12)]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert ww.load(folder, device="cpu").generate(prompt(12), max_new_tokens=8, **PLAINLY) == theirs[0, 12:].tolist()


def test_a_window_slides_over_pages_and_chunks(tmp_path):
    folder, twin = save(tmp_path, "mistral", sliding_window=70, tokenizer=False)
    assert_greedy(twin, served(ww.load(folder, chunk=50), [prompt(66), prompt(130)], 8))


@pytest.mark.parametrize(
    ("layers", "parts"),
    [
        ({}, [1, 1]),
        ({"v_proj": {"bits": 8}}, [3, 1]),
        ({"k_proj": None, "up_proj": None}, [3, 2]),
        ({"gate_proj": {"order": "shuffled"}, "up_proj": {"order": "shuffled"}}, [1, 2]),
        ({"q_proj": {"group_size": 64}}, [3, 1]),
    ],
    ids=["alike", "bits", "floats", "order", "groups"],
)
def test_projections_are_joined_only_if_they_are_stored_alike(tmp_path, layers, parts):
    folder, twin = save(tmp_path, "qwen2", "gptq", layers=layers, tokenizer=False)
    model = ww.load(folder, device="cpu")
    block = model.network.stages[0].blocks[0]
    assert [len(block.qkv.parts), len(block.gate_up.parts)] == parts
    assert_same(model, twin)


def test_a_bias_of_zeros_is_joined_with_its_neighbours(tmp_path):
    folder, twin = save(tmp_path, "qwen2", "gptq", tokenizer=False)
    written.edit(folder, {"model.layers.0.self_attn.k_proj.bias": torch.zeros_like})
    twin.model.layers[0].self_attn.k_proj.bias.zero_()
    assert_same(ww.load(folder, device="cpu"), twin)


@compiled_backends
@pytest.mark.parametrize("name", written.FIXTURE_NAMES)
def test_each_fixture_gives_its_expected_logits_and_tokens(name, backend):
    model = ww.load(folder := written.fixture(name), backend=backend, dtype="float16" if HAS_GPU else None)
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"]
    torch.testing.assert_close(model(ids).float().cpu(), expected["logits"], atol=TOLERANCES[model.dtype], rtol=0)
    assert model.generate(ids[:, :28], max_new_tokens=12, **PLAINLY) == ids[:, 28:].tolist()
    assert model.tokenizer.decode(model.vocabulary.encode("café", opened=False)) == "café"


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_dtype_is_within_its_tolerance(four_bit, dtype):
    model = ww.load(four_bit.folder, dtype=dtype)
    assert model(torch.tensor([prompt(40)])).dtype == dtype
    assert_same(model, four_bit.twin, 40)


@pytest.mark.parametrize("backend", ["portable", "hopper"], indirect=True)
@both_ways
def test_only_with_the_fusions_on_are_their_kernels_launched(tmp_path, backend, fused, launched):
    folder, twin = save(tmp_path, "qwen3", "gptq", num_hidden_layers=1, tokenizer=False)
    assert_greedy(twin, served(ww.load(folder, backend=backend, fused=fused, graphs=False), [prompt(3)], 2))
    counts = [sum(word in name for name in launched) for word in ("rms_norm", "swiglu", "append", "quant_")]
    assert counts == ([10, 2, 2, 8] if fused else [0, 0, 0, 14])
    assert launched.count("portable_decode") == 2


@compiled_backends
@both_ways
@pytest.mark.parametrize("name", ["float8", "float8_e5m2"])
def test_a_float8_cache_costs_no_more_than_rounding_keys_and_values_does(four_bit, name, fused, backend, monkeypatch):
    model = ww.load(four_bit.folder, cache_dtype=name, fused=fused, backend=backend)
    (request,) = served(model, [prompt(62)], 8)
    dtype = model.engine.cache.pages[0][0].dtype
    assert dtype == getattr(torch, "float8_e4m3fn" if name == "float8" else name)
    error, exact = error_of(four_bit.twin, request), logits(four_bit.twin, request.tokens[:-1])

    def rounding(module, q, k, v, *rest, attend=llama.eager_attention_forward, **options):
        return attend(module, q, k.to(dtype).float(), v.to(dtype).float(), *rest, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", rounding)
    theirs = float((logits(four_bit.twin, request.tokens[:-1]) - exact)[-8:].abs().max())
    assert theirs / 4 < error < 2 * theirs


def test_a_batch_of_ids_gives_each_row_its_own_logits(floats):
    rows = [prompt(40, seed) for seed in range(3)]
    model = ww.load(floats.folder)
    theirs = torch.stack([logits(floats.twin, row) for row in rows])
    torch.testing.assert_close(model(torch.tensor(rows)).float().cpu(), theirs, atol=TOLERANCES[model.dtype], rtol=0)


@pytest.mark.parametrize("mode", ["inference_mode", "enable_grad", "autocast"])
def test_the_callers_modes_change_nothing(four_bit, mode, device):
    with torch.autocast(device, torch.bfloat16) if mode == "autocast" else getattr(torch, mode)():
        model = ww.load(four_bit.folder)
        inside, out = served(model, [prompt(9)], 4), model(torch.tensor([prompt(40)]))
    assert (out.dtype, out.requires_grad) == (model.dtype, False)
    assert_greedy(four_bit.twin, inside + served(model, [prompt(9)], 4), TOLERANCES[model.dtype])


def test_a_card_that_triton_cannot_serve_runs_the_reference_with_packed_weights_and_no_graph(four_bit, monkeypatch):
    monkeypatch.delenv("WARPWAVE_BACKEND", raising=False)
    with on("gfx906") as said:
        model = ww.load(four_bit.folder, device="cpu")
        assert_same(model, four_bit.twin)
        with pytest.raises(NotImplementedError, match="does not compile for gfx906"):
            ww.load(four_bit.folder, device="cpu", backend="portable")
    assert model.engine.graphed == [False]
    assert any(isinstance(module, ww.QuantLinear) for module in model.modules())
    assert ["slow reference backend" in message for message in said] == [True]
