"""`from_pretrained` on quantised checkpoints."""

import copy
import json
import re
import shutil

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.compat.quantised.tiny import VOCAB, assert_same, config_of, ids, load, packed_layers, quantise, save
from tests.quant.formats import written
from tests.quant.formats.written import FORMATS, edit, settings_of, shard, write_json
from warpwave.compat.transformers._quantised import hub
from warpwave.quant.formats.checkpoint import Checkpoint

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_runs_on_each_backend(tmp_path, format, device, backend, launched):
    twin = save(tmp_path, format)
    model, loading = load(tmp_path, device_map=device, output_loading_info=True)
    assert not any(loading.values())
    assert_same(model, twin)
    assert len(launched) == 0 if backend == "reference" else len(launched) >= 7


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
@pytest.mark.parametrize("names", [None, ["4bit-32g.v1"], ["a", "b"]])
def test_no_config_and_any_file_names(tmp_path, format, names):
    twin = save(tmp_path, format, {})
    if names:
        shard(tmp_path, names, None)
    assert_same(load(tmp_path), twin)


@pytest.mark.parametrize("in_config", [{}, {"bits": 4, "group_size": 32}])
@pytest.mark.parametrize("model_class", [hf.AutoModelForCausalLM, hf.LlamaForCausalLM])
def test_the_config_may_be_in_a_file_of_its_own(tmp_path, model_class, in_config):
    twin = save(tmp_path / "4bit", "gptq_v2", in_config)
    write_json(tmp_path / "4bit/quantize_config.json", settings_of("gptq_v2"))
    assert_same(load(tmp_path, model_class, subfolder="4bit"), twin)


@pytest.mark.parametrize("how", written.SAVINGS)
@pytest.mark.parametrize("settings", [None, {}], ids=["said", "unsaid"])
def test_json_files_load_however_they_were_saved(tmp_path, how, settings):
    twin = save(tmp_path, settings=settings, config=config_of(rms_norm_eps=1e-2))
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [3, 4], "do_sample": False})
    shard(tmp_path)
    clean = load(tmp_path)
    written.resave(tmp_path, how)
    model = load(tmp_path)
    assert_same(model, twin)
    assert model.config.to_dict() == clean.config.to_dict()
    assert (model.generation_config.eos_token_id, model.generation_config.do_sample) == ([3, 4], False)


def each_with_one_string(content):
    for key, value in content.items():
        if isinstance(value, dict):
            yield from (content | {key: changed} for changed in each_with_one_string(value))
        elif isinstance(value, int | float):
            yield content | {key: json.dumps(value)}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "llava", "generation"])
def test_any_one_value_may_be_a_string(tmp_path, family):
    if family == "generation":
        reader, file = hf.GenerationConfig, tmp_path / "generation_config.json"
        hf.GenerationConfig(do_sample=True, top_k=5, top_p=0.5, max_length=9).save_pretrained(tmp_path)
    else:
        reader, file = hf.AutoConfig, tmp_path / "config.json"
        hf.AutoConfig.for_model(family).save_pretrained(tmp_path)
    clean, changed = (
        reader.from_pretrained(tmp_path).to_dict(),
        list(each_with_one_string(json.loads(file.read_text()))),
    )
    assert len(changed) >= 4
    for content in changed:
        write_json(file, content)
        assert reader.from_pretrained(tmp_path).to_dict() == clean


def test_stop_strings_stay_text(tmp_path):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": "3", "stop_strings": ["1.", "None"]})
    config = hf.GenerationConfig.from_pretrained(tmp_path)
    assert (config.eos_token_id, config.stop_strings) == (3, ["1.", "None"])


@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("auto", [hf.AutoModelForCausalLM, hf.AutoModel])
def test_every_float_takes_the_dtype_and_the_scales_lose_nothing(tmp_path, auto, dtype, device):
    twin = save(tmp_path, config=config_of("qwen2"))
    edit(tmp_path, {"model.norm.weight": torch.Tensor.bfloat16})
    model, wanted = load(tmp_path, auto, dtype=dtype, device_map=device), torch.float16 if dtype == "auto" else dtype
    assert {x.dtype for x in model.parameters()} == {model(ids(device))[0].dtype} == {wanted}
    assert torch.equal(model.base_model.layers[0].mlp.down_proj.dequantize().cpu(), twin.get_submodule(DOWN).weight)


def test_a_config_may_have_no_dtype_but_float64_is_refused(tmp_path):
    twin = save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", {key: value for key, value in config.items() if key != "dtype"})
    assert ids().shape == load(tmp_path, dtype="auto")(ids()).logits.shape[:2] == twin(ids()).logits.shape[:2]
    with pytest.raises(ValueError, match=r"dtype is torch\.float64"):
        load(tmp_path, dtype=torch.float64)


@pytest.mark.parametrize("device_map", [None, "auto", "by module"])
def test_device_maps(tmp_path, device_map, device):
    twin = save(tmp_path)
    if device_map == "by module":
        parts = ("model.layers", "model.norm", "model.rotary_emb", "lm_head")
        device_map = {"model.embed_tokens": "disk"} | dict.fromkeys(parts, 0 if device == "cuda" else device)
        shard(tmp_path)
    model = load(tmp_path, device_map=device_map, offload_folder=tmp_path / "offloaded")
    assert {x.qweight.device.type for x in packed_layers(model).values()} == {device if device_map else "cpu"}
    logits = model(ids(device if device_map else "cpu")).logits
    torch.testing.assert_close(logits.cpu(), twin(ids()).logits, atol=1e-4, rtol=0)


def test_a_device_map_counts_packed_bytes_and_may_not_offload_them(tmp_path):
    twin = save(tmp_path, config=config_of(num_hidden_layers=8))
    budget = twin.get_memory_footprint() // 2
    assert_same(load(tmp_path, device_map="auto", max_memory={"cpu": budget}), twin, 56)
    with pytest.raises(NotImplementedError, match=r"device_map offloads model\.layers\.\d\S* to the disk"):
        load(tmp_path, device_map="auto", max_memory={"cpu": budget // 3}, offload_folder=tmp_path / "offloaded")


def test_no_dense_matrix_is_ever_made(tmp_path):
    save(tmp_path, config=config_of(hidden_size=512, intermediate_size=1024))
    sizes = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                sizes.append(result.nbytes)
            return result

    with Watch():
        model = load(tmp_path)
    assert model.get_submodule(DOWN).qweight.nbytes <= max(sizes) < 512 * 1024


@pytest.mark.parametrize("copied", [False, True])
def test_a_tied_head(tmp_path, copied):
    twin = save(tmp_path, config=config_of(tie_word_embeddings=True))
    if copied:
        edit(tmp_path, {"lm_head.weight": twin.lm_head.weight.detach()})
    model = load(tmp_path)
    assert_same(model, twin)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_head_with_its_own_bits(tmp_path, tied):
    twin = save(tmp_path, config=config_of(tie_word_embeddings=tied), layers={"lm_head": {"bits": 8, "group_size": 16}})
    model = load(tmp_path)
    model.tie_weights()
    model.init_weights()
    assert_same(model, twin, 8)


def test_biases_go_by_their_values(tmp_path):
    twin = save(tmp_path, config=config_of("qwen2"))
    attention, down = twin.model.layers[0].self_attn, twin.get_submodule(DOWN)
    attention.k_proj.bias.data.zero_()
    down.bias = torch.nn.Parameter(torch.randn(64))
    zeros = {
        f"model.layers.0.self_attn.{name}.bias": torch.zeros(size) for name, size in [("k_proj", 32), ("o_proj", 64)]
    }
    edit(tmp_path, zeros | {f"{DOWN}.bias": down.bias.detach()})
    model, loading = load(tmp_path, output_loading_info=True)
    assert_same(model, twin)
    with_bias = {name.rpartition(".")[2] for name, x in packed_layers(model).items() if x.bias is not None}
    assert with_bias == {"q_proj", "k_proj", "v_proj", "down_proj"}
    assert not any(loading.values())


MIXED = {"q_proj": {"bits": 2}, "k_proj": {"bits": 3}, "v_proj": {"bits": 8, "group_size": -1}, "o_proj": None}


def test_layers_of_different_bits_and_in_floats(tmp_path):
    twin = save(tmp_path, layers=MIXED, order="shuffled")
    assert_same(load(tmp_path), twin, 6)


@pytest.mark.parametrize(
    ("family", "layers"), [("gpt2", 4), ("mistral", 7), ("phi3", 4), ("gemma2", 7), ("gpt_neox", 4), ("bloom", 4)]
)
def test_other_families(tmp_path, family, layers):
    twin = save(tmp_path, config=config_of(family), layers={"embed_out": None})
    assert_same(load(tmp_path), twin, layers)


def test_names_that_transformers_has_since_changed(tmp_path):
    vision = hf.CLIPVisionConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = hf.LlavaConfig(text_config=config_of(), vision_config=vision, image_token_index=0)
    twin = hf.LlavaForConditionalGeneration(config)
    floats = [name for name, _ in twin.named_modules() if "language_model" not in name and name]
    quantise(twin, tmp_path, layers={name: None for name in floats if "." in name})
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    moved = {name: x for name, x in tensors.items() if name.startswith("model.language_model.")}
    old = {name.replace("model.language_model.", "language_model.model."): x for name, x in moved.items()}
    edit(tmp_path, dict.fromkeys(moved) | old)
    model = load(tmp_path, hf.AutoModelForImageTextToText)
    assert_same(model, twin)
    model.save_pretrained(tmp_path / "saved")
    assert_same(load(tmp_path / "saved", hf.AutoModelForImageTextToText), twin)


def test_a_base_model_and_a_new_head_take_the_layers(tmp_path):
    twin = save(tmp_path)
    model, loading = load(tmp_path, hf.AutoModel, output_loading_info=True)
    assert_same(model, twin.model)
    assert set(loading["unexpected_keys"]) == {"lm_head.weight"}
    model, loading = load(tmp_path, hf.AutoModelForSequenceClassification, output_loading_info=True)
    assert_same(model.model, twin.model)
    assert set(loading["missing_keys"]) == {"score.weight"}


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_generate(tmp_path, options, device):
    twin, model = save(tmp_path).to(device), load(tmp_path, device_map=device)
    ours, theirs = (x.generate(ids(device), max_new_tokens=4, do_sample=False, **options) for x in (model, twin))
    assert torch.equal(ours, theirs)


def test_a_model_compiles_whole_and_can_be_copied_and_moved(tmp_path, device):
    twin = save(tmp_path, order="shuffled")
    model = copy.deepcopy(load(tmp_path)).to(device)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(model, twin)


def test_the_callers_configs_are_accepted(tmp_path):
    twin = save(tmp_path, "awq")
    assert_same(load(tmp_path, config=load(tmp_path).config), twin)
    assert_same(load(tmp_path, quantization_config=hf.AwqConfig(bits=4)), twin)
    with pytest.raises(ValueError, match="already quantised"):
        load(tmp_path, quantization_config={"quant_method": "hqq"})


@pytest.fixture
def cached(tmp_path):
    """A model in the Hub's cache, as `someone/tiny`."""
    root = tmp_path / "models--someone--tiny"
    twin = save(root / "snapshots" / ("a" * 40), "gptq_v2", {})
    shard(root / "snapshots" / ("a" * 40), ["gptq_model-4bit-32g"], None)
    write_json(root / "snapshots" / ("a" * 40) / "quantize_config.json", settings_of("gptq_v2"))
    (root / "refs").mkdir()
    (root / "refs/main").write_text("a" * 40)
    return twin


def test_a_hub_id_loads_from_the_cache(tmp_path, cached, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(load("someone/tiny", cache_dir=tmp_path), cached)


def test_only_the_files_that_are_needed_are_downloaded(tmp_path, monkeypatch):
    save(tmp_path)
    shard(tmp_path)
    shutil.copy(tmp_path / "model-00001-of-00002.safetensors", tmp_path / "spare.safetensors")
    names, fetched = [path.name for path in tmp_path.iterdir()], []

    def download(model, name, subfolder, revision, token):
        assert (model, subfolder, revision, token) == ("someone/tiny", "4bit", "branch", "key")
        fetched.append(name)
        return str(tmp_path / name)

    monkeypatch.setattr(hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["model.safetensors", *(f"4bit/{x}" for x in names)])
    monkeypatch.setattr(hub, "cached_file", download)
    folder = hub.folder_of("someone/tiny", {"subfolder": "4bit", "revision": "branch", "token": "key"})
    assert len(Checkpoint(folder).layers) == 7
    assert sorted(fetched) == sorted(set(names) - {"spare.safetensors"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}.g_idx": lambda x: x + 1}, f"{DOWN}.g_idx is out of range"),
        ({f"{DOWN}.scales": lambda x: x / 0}, f"{DOWN}.scales holds"),
        ({f"{DOWN}.{x}": None for x in ("qweight", "qzeros", "scales", "g_idx")}, f"{DOWN}.weight is missing"),
        ({f"{DOWN}.qweight": lambda x: x[:-1], f"{DOWN}.g_idx": lambda x: x[:-8]}, f"{DOWN}.qweight has 88 inputs"),
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.layers.0.self_attn.q_proj.bias": None}, "model.layers.0.self_attn.q_proj.bias is missing"),
        ({"lm_head.weight": lambda x: x[1:]}, f"lm_head.weight has shape ({VOCAB - 1}, 64)"),
    ],
)
@pytest.mark.parametrize("settings", [None, {}], ids=["said", "unsaid"])
def test_no_weight_is_ever_made_up(tmp_path, changes, message, settings):
    save(tmp_path, settings=settings, config=config_of("qwen2"))
    edit(tmp_path, changes)
    with pytest.raises(ValueError, match=re.escape(f"model.safetensors: {message}")):
        load(tmp_path)


@pytest.mark.parametrize("settings", [None, {}], ids=["said", "unsaid"])
def test_a_truncated_or_missing_shard_is_named(tmp_path, settings):
    save(tmp_path, settings=settings)
    shard(tmp_path)
    file = tmp_path / "model-00001-of-00002.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{file.name} is truncated.* ends within model"):
        load(tmp_path)
    file.unlink()
    with pytest.raises(OSError if settings == {} else ValueError, match=f"{file.name} is missing.* holds lm_head"):
        load(tmp_path)


def test_what_cannot_be_placed_is_refused(tmp_path):
    save(tmp_path, "awq")
    edit(tmp_path, {"model.layers.0.mlp.act_fn.scales": torch.ones(96)})
    with pytest.raises(NotImplementedError, match=r"act_fn\.scales scales an activation"):
        load(tmp_path)
    save(tmp_path)
    table = written.tensors_of(written.matrix(64, VOCAB), "gptq")
    edit(tmp_path, {"model.embed_tokens.weight": None} | {f"model.embed_tokens.{x}": table[x] for x in table})
    with pytest.raises(NotImplementedError, match=r"embed_tokens\.qweight belongs in .*Embedding"):
        load(tmp_path)


def test_experts_that_transformers_fuses_are_refused(tmp_path):
    save(tmp_path, config=config_of("mixtral", num_local_experts=2))
    name, expert = "model.layers.0.block_sparse_moe.experts.0.w2", written.tensors_of(written.matrix(96, 64), "gptq")
    edit(tmp_path, {f"{name}.{part}": x for part, x in expert.items()})
    with pytest.raises(NotImplementedError, match=f"{name}.qweight belongs in .*MixtralExperts"):
        load(tmp_path)


def test_a_refusal_of_the_attention_stays_as_it_is(tmp_path):
    save(tmp_path, config=config_of("bloom"))
    with pytest.raises(NotImplementedError, match=r'attn_implementation="eager"$'):
        load(tmp_path, attn_implementation="warpwave")
