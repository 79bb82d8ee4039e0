"""Configs of every age, and rotary scaling in each of its forms."""

import json

import pytest
import torch
import transformers as hf

import warpwave as ww
from tests.llm.generation.checkpoints import FAMILIES, SIZES, logits, prompt, save
from tests.llm.generation.replies import assert_greedy, assert_same, served
from tests.quant.formats import written
from warpwave.llm.config import parse

LLAMA = SIZES | {"model_type": "llama"}
ORIGINAL = "original_max_position_embeddings"
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 3.0, ORIGINAL: 64},
    "yarn": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64},
    "yarn, tuned": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "beta_fast": 4, "attention_factor": 1.3},
    "yarn, mscale": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "mscale": 2.0, "mscale_all_dim": 0.5},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
}


def rewrite(folder, without=(), **changes):
    content = json.loads((folder / "config.json").read_text())
    written.write_json(folder / "config.json", {key: x for key, x in content.items() if key not in without} | changes)
    return folder


@pytest.mark.parametrize("name", ROPES)
def test_each_rope_matches_transformers_in_every_form(tmp_path, floats, name):
    rope = ROPES[name]
    folder, twin = save(tmp_path, tokenizer=False, rope_parameters=rope | {"rope_theta": 500.0})
    assert (logits(twin, prompt(40)) - logits(floats.twin, prompt(40))).abs().max() > 0.5
    oldest = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    other = {"rope_type": "linear", "factor": 2.0, "rope_theta": 70.0}
    for config, options in [
        ({"rope_parameters": rope | {"rope_theta": 500.0}}, {}),
        ({"rope_scaling": rope, "rope_theta": 500}, {}),
        ({"rope_scaling": oldest, "rope_theta": 500.0}, {}),
        ({"rope_scaling": None, "rope_theta": 500.0}, {"rope_scaling": oldest}),
        ({"rope_parameters": other}, {"rope_scaling": rope, "rope_theta": 500}),
        ({"rope_parameters": other | {"rope_theta": 500.0}}, {"rope_scaling": rope}),
        ({"rope_scaling": rope}, {"rope_theta": 500.0}),
    ]:
        rewrite(folder, ["rope_parameters", "rope_scaling", "rope_theta"], **config)
        assert_same(ww.load(folder, device="cpu", **options), twin, 40, 2)


def test_ntk_is_a_larger_base(tmp_path, floats):
    _, twin = save(tmp_path, tokenizer=False, rope_parameters={"rope_theta": 10_000 * 3 ** (32 / 30)})
    model = ww.load(floats.folder, device="cpu", rope_scaling={"rope_type": "ntk", "factor": 3})
    assert model.context == 768
    assert_same(model, twin, 300, 2)


def test_dynamic_scaling_starts_only_with_a_context_past_the_trained_one(tmp_path):
    folder, twin = save(tmp_path, tokenizer=False, max_position_embeddings=32, rope_parameters=ROPES["dynamic"])
    assert ww.load(folder, device="cpu").context == 32
    ours = ww.load(folder, device="cpu", context=100)(torch.tensor([prompt(100)]))[0]
    torch.testing.assert_close(ours, logits(twin, prompt(100)), atol=1e-3, rtol=0)


def test_the_kernels_take_tables_that_are_not_of_unit_length(tmp_path):
    folder, twin = save(tmp_path, tokenizer=False, rope_parameters=ROPES["yarn, tuned"])
    assert_greedy(twin, served(ww.load(folder), [prompt(100)], 4))


@pytest.mark.parametrize(
    ("trained", "rope", "reach"),
    [
        (4096, None, 4096),
        (4096, {"type": "linear", "factor": 4.0}, 16384),
        (32768, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),
        (65536, {"type": "yarn", "factor": 16.0, ORIGINAL: 4096, "finetuned": True}, 65536),
        (131072, {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 8192}, 131072),
        (131072, {"rope_type": "llama3", "factor": 32.0, ORIGINAL: 8192}, 131072),
        (8192, {"rope_type": "llama3", "factor": 8.0}, 65536),
    ],
)
def test_the_reach_follows_the_scaling(trained, rope, reach):
    parsed = parse(LLAMA | {"max_position_embeddings": trained, "rope_scaling": rope}).rope
    assert parsed.reach == reach
    assert all(table.isfinite().all() for table in parsed.tables(64))


def test_a_config_of_2023_loads(tmp_path):
    folder, twin = save(tmp_path, num_key_value_heads=4, tokenizer=False)
    kept = {key: SIZES[key] for key in SIZES if key.endswith(("_size", "_layers", "attention_heads"))}
    old = {"model_type": "llama", "architectures": ["LLaMAForCausalLM"], "max_sequence_length": 512, "pad_token_id": -1}
    written.write_json(folder / "config.json", kept | old | {"torch_dtype": "float16", "rms_norm_eps": 1e-6})
    written.edit(folder, {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(16) for n in range(2)})
    model = ww.load(folder, device="cpu")
    assert model.context == 512
    assert_same(model, twin)


@pytest.mark.parametrize("how", written.SAVINGS)
def test_a_config_loads_however_it_was_saved(tmp_path, how):
    folder, twin = save(tmp_path, "mistral", "gptq", tokenizer=False, sliding_window=9, rope_parameters=ROPES["yarn"])
    written.resave(folder, how)
    assert_same(ww.load(folder, device="cpu"), twin, count=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_is_as_in_transformers(family):
    sizes = {"vocab_size": 8, "hidden_size": 2048, "intermediate_size": 8, "num_hidden_layers": 30}
    sizes["num_attention_heads"] = 64
    theirs = hf.AutoConfig.for_model(family, **sizes)
    nulls = dict.fromkeys(["head_dim", "rope_scaling", "rope_theta", "tie_word_embeddings", "layer_types", "dtype"])
    for content in (sizes, sizes | nulls | {"architectures": None}):
        ours = parse(content | {"model_type": family})
        assert (ours.kv_heads, ours.eps, ours.tied) == (theirs.num_key_value_heads, theirs.rms_norm_eps, False)
        assert ours.head_dim == (128 if family == "qwen3" else 32)
        assert set(ours.windows) == {4096 if family == "mistral" else None}
        assert ours.rope.parameters["rope_theta"] == theirs.rope_parameters["rope_theta"]
    assert parse(sizes | {"model_type": family, "num_key_value_heads": None}).kv_heads == 64


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        (
            {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False, "max_window_layers": 0},
            (None,) * 2,
        ),
        ({"model_type": "qwen2", "sliding_window": None, "use_sliding_window": False}, (None, None)),
        ({"model_type": "llama", "sliding_window": 9}, (None, None)),
        (
            {"model_type": "mistral", "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
            (None, 9),
        ),
    ],
)
def test_a_window_counts_only_where_transformers_uses_it(changes, windows):
    assert parse(LLAMA | changes).windows == windows


@pytest.mark.parametrize("name", ["MistralForCausalLM", "FSDPLlamaForCausalLM"])
def test_the_class_may_be_named_as_merges_and_trainers_leave_it(name):
    assert parse(LLAMA | {"architectures": [name]}) == parse(LLAMA)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "not gemma2 .Gemma2ForCausalLM."),
        ({"model_type": "qwen3_moe"}, "not qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["LlavaLlamaForCausalLM"]}, "LlavaLlamaForCausalLM"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_another_architecture_is_refused_by_name_with_the_way_round(tmp_path, changes, named):
    written.write_json(tmp_path / "config.json", LLAMA | changes)
    with pytest.raises(NotImplementedError, match=f'config.json: .*{named}.*attn_implementation="warpwave"'):
        ww.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "has no model_type"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers is 2.5"),
        ({"num_hidden_layers": 10**9}, "the most is 10000"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3 kv heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ({"head_dim": 33}, "33"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps is -1.0"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is 'small'"),
        ({"max_position_embeddings": -1}, "max_position_embeddings is -1"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"rope_scaling": 2}, "rope_scaling is 2"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor is 0"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope', and ww.load has"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"rope_theta": 1}, "rope_theta is 1"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "for each kind of layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_bad_config_names_its_file_and_its_fault(changes, message):
    with pytest.raises((ValueError, NotImplementedError), match=f"^here/config.json.*{message}"):
        parse(LLAMA | changes, "here/config.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope_scaling": "yarn"}, "^rope_scaling is 'yarn'"),
        ({"rope_scaling": {"factor": 2}}, "a factor but no rope_type"),
        ({"rope_scaling": {"rope_type": "linear", "factor": float("nan")}}, "^the rope's factor is nan"),
        ({"rope_theta": -5}, "^the rope's rope_theta is -5"),
    ],
)
def test_a_bad_override_is_not_blamed_on_the_file(floats, options, message):
    with pytest.raises(ValueError, match=message):
        ww.load(floats.folder, **options)
