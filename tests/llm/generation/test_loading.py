"""Checkpoints as they are found in the wild, damaged ones, the Hub, and the arguments of `ww.load`."""

import re
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import warpwave as ww
from tests.conftest import HAS_TRITON
from tests.llm.generation.checkpoints import VOCAB, prompt, save
from tests.llm.generation.replies import PLAINLY, assert_same
from tests.llm.generation.test_config import rewrite
from tests.quant.formats.written import edit, shard, write_json
from warpwave.compat.transformers._quantised import hub
from warpwave.llm import builder

TABLE, HEAD, LAYER = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1"


@pytest.mark.parametrize("format", [None, "awq"])
@pytest.mark.parametrize("names", [[TABLE], [HEAD], [TABLE, HEAD]], ids=["embeddings", "head", "both"])
def test_a_tied_table_is_held_once_under_whichever_names_it_was_saved(tmp_path, names, format):
    folder, twin = save(tmp_path, "qwen3", format, tie_word_embeddings=True, tokenizer=False)
    edit(folder, {TABLE: None} | {name: twin.lm_head.weight.half() for name in names})
    model = ww.load(folder, device="cpu")
    assert model.network.head.parts[0].weight is model.network.stages[0].embeddings
    assert_same(model, twin, count=1)


@pytest.mark.parametrize("options", [{}, {"format": "gptq", "layers": {"lm_head": {}}}], ids=["floats", "quantised"])
def test_a_head_of_its_own_is_used_though_the_config_says_tied(tmp_path, options):
    folder, twin = save(tmp_path, tokenizer=False, **options)
    assert_same(ww.load(rewrite(folder, tie_word_embeddings=True), device="cpu"), twin, count=1)


def test_what_tools_leave_beside_the_weights_is_passed_over(tmp_path):
    folder, twin = save(tmp_path, "llama", "gptq", tokenizer=False)
    names = ["rotary_emb.inv_freq", "rotary_emb.cos_cached", "k_scale", "v_scale"]
    edit(folder, {f"{LAYER}.self_attn.{name}": torch.ones(1) for name in names})
    edit(folder, {"v_head.summary.weight": torch.ones(1, 128), f"{LAYER}.mlp.up_proj.bias": torch.zeros(128)})
    save_file({"base_model.model.q_proj.lora_A.weight": torch.ones(2)}, folder / "adapter_model.safetensors")
    for name in ("training_args.bin", "pytorch_model.bin", "._model.safetensors"):
        (folder / name).write_text("never opened")
    assert_same(ww.load(folder, device="cpu"), twin, count=1)


def test_what_transformers_saves_in_shards_of_float32_loads(tmp_path, floats):
    floats.twin.save_pretrained(tmp_path, max_shard_size="300kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same(ww.load(str(tmp_path), device="cpu"), floats.twin, count=1)


def test_a_loaded_model_no_longer_needs_its_files(tmp_path):
    folder, twin = save(tmp_path, "qwen2", "gptq", tokenizer=False)
    model, path = ww.load(folder, device="cpu", dtype="float16"), folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(model, twin, count=1)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        (None, {TABLE: None}, f"{TABLE} is missing"),
        (None, {HEAD: None}, f"{HEAD} is missing"),
        (None, {"model.norm.weight": None}, "model.norm.weight is missing"),
        (None, {f"{LAYER}.mlp.up_proj.weight": None}, f"{LAYER}.mlp.up_proj.weight is missing"),
        (None, {f"{LAYER}.self_attn.k_proj.bias": None}, f"{LAYER}.self_attn.k_proj.bias is missing"),
        ("gptq", {f"{LAYER}.self_attn.k_proj.bias": None}, f"{LAYER}.self_attn.k_proj.bias is missing"),
        ("gptq", {f"{LAYER}.mlp.up_proj.scales": None}, f"{LAYER}.mlp.up_proj.scales is missing"),
        (None, {HEAD: lambda x: x[1:]}, f"{HEAD} has shape (271, 128), but config.json gives (272, 128)"),
        (None, {f"{LAYER}.self_attn.v_proj.weight": torch.t}, "has shape (128, 64), but config.json gives (64, 128)"),
        (None, {f"{LAYER}.self_attn.v_proj.bias": lambda x: x[1:]}, "v_proj.bias has shape (63,)"),
        (None, {"model.layers.2.input_layernorm.weight": torch.ones(128)}, "has no place in the qwen2 model"),
        (None, {f"{LAYER}.self_attn.q_norm.weight": torch.ones(32)}, "q_norm.weight has no place"),
        (None, {"model.norm.bias": torch.ones(128)}, "model.norm.bias has no place"),
        (None, {HEAD: lambda x: x.to(torch.float8_e4m3fn)}, f"{HEAD} is torch.float8_e4m3fn"),
    ],
)
def test_no_weight_is_made_up_or_left_out(tmp_path, format, changes, message):
    edit(save(tmp_path, "qwen2", format, tokenizer=False).folder, changes)
    with pytest.raises((ValueError, NotImplementedError), match=f"model.safetensors: .*{re.escape(message)}"):
        ww.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 256}, r"gate_proj has \(outputs, inputs\) \(128, 128\), but config.json gives \(256, "),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"mlp_bias": True}, "gate_proj.bias is missing"),
        ({"num_hidden_layers": 1}, f"{LAYER}.* has no place"),
    ],
)
def test_the_config_of_another_model_is_refused(tmp_path, four_bit, changes, message):
    with pytest.raises(ValueError, match=message):
        ww.load(rewrite(shutil.copytree(four_bit.folder, tmp_path / "copy"), **changes))


def test_a_place_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="there is no folder"):
        ww.load(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"is not a model: it has no config\.json"):
        ww.load(tmp_path)
    write_json(tmp_path / "adapter_config.json", {})
    with pytest.raises(ValueError, match="holds an adapter, which goes in adapter="):
        ww.load(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        ww.load(tmp_path / "adapter_config.json")


def test_only_what_is_needed_is_downloaded_from_a_repository_like_mistrals(tmp_path, monkeypatch):
    folder, twin = save(tmp_path, "mistral")
    native = {name.removeprefix("model."): x for name, x in load_file(folder / "model.safetensors").items()}
    shard(folder)
    needed, fetched = {path.name for path in folder.iterdir()}, []
    save_file(native, folder / "consolidated.safetensors")
    others = ["consolidated.safetensors", "params.json", "pytorch_model.bin", "original/consolidated.00.pth"]

    def download(model, name, subfolder, revision):
        assert (model, revision) == ("someone/tiny", "branch")
        fetched.append(name)
        return str(folder / name)

    monkeypatch.setattr(hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: [*needed, *others])
    monkeypatch.setattr(hub, "cached_file", download)
    model = ww.load("someone/tiny", revision="branch", device="cpu")
    assert sorted(fetched) == sorted(needed)
    assert model.tokenizer.name_or_path == "someone/tiny"
    assert_same(model, twin, count=1)
    assert_same(ww.load(folder, device="cpu"), twin, count=1)


def test_offline_a_hub_id_loads_from_the_cache_or_is_said_to_be_missing(tmp_path, monkeypatch):
    root = tmp_path / "models--someone--tiny"
    _, twin = save(root / "snapshots" / ("a" * 40), "llama", "gptq")
    (root / "refs").mkdir()
    (root / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert_same(ww.load("someone/tiny", device="cpu"), twin, count=1)
    with pytest.raises(ValueError, match="'someone/other' not found as a folder or on the Hub"):
        ww.load("someone/other")


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": True}, {"format": "gptq", "family": "qwen2"}], ids=str)
def test_the_progress_bar_ends_full(tmp_path, options, monkeypatch, capsys):
    ends = []

    class Bar(builder.tqdm):
        def __exit__(self, *error):
            ends.append((self.n, self.total))
            super().__exit__(*error)

    monkeypatch.setattr(builder, "tqdm", Bar)
    model = ww.load(save(tmp_path, tokenizer=False, **options).folder, device="cpu", progress=True)
    ((done, total),) = ends
    held = [x for name, x in [*model.named_parameters(), *model.named_buffers()] if not name.endswith(("cos", "sin"))]
    assert 0.95 * total < sum(x.nbytes for x in held) <= done == total
    assert "Loading" in capsys.readouterr().err


@pytest.mark.parametrize("progress", [None, False])
def test_off_a_terminal_loading_is_silent(four_bit, progress, capsys):
    ww.load(four_bit.folder, device="cpu", progress=progress)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "quick"}, "backend is 'quick'"),
        ({"dtype": torch.int8}, "dtype is int8; it must be one of float16"),
        ({"cache_dtype": "int4"}, "cache_dtype is int4"),
        ({"chunk": 0}, "chunk is 0"),
        ({"context": "8k"}, "context is '8k'"),
        ({"context": 257}, "context is 257, but the model reaches 256"),
        ({"context": 200, "cache_tokens": 100}, "must hold at least the context of 200"),
        ({"device": "tpu"}, "the device is 'tpu'"),
        ({"device": 99}, "there is no GPU cuda:99"),
        ({"device": "cpu", "gpu_split": "cpu=1"}, "not both"),
    ],
)
def test_a_bad_argument_is_named(floats, options, message):
    with pytest.raises(ValueError, match=message):
        ww.load(floats.folder, **options)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_a_backend_that_the_device_lacks_is_refused_on_loading(floats):
    with pytest.raises(NotImplementedError, match="it needs an H100"):
        ww.load(floats.folder, device="cpu", backend="hopper")


@pytest.mark.parametrize(
    ("trained", "options", "sizes"),
    [
        (256, {}, (256, 256)),
        (131072, {}, (8192, 8192)),
        (131072, {"cache_tokens": 128}, (128, 128)),
        (256, {"cache_tokens": 1024}, (256, 1024)),
        (131072, {"context": 10_000}, (10_000, 10_048)),
    ],
)
def test_the_context_and_the_cache_default_to_each_other(tmp_path, trained, options, sizes):
    model = ww.load(save(tmp_path, max_position_embeddings=trained, tokenizer=False).folder, device="cpu", **options)
    assert (model.context, model.engine.cache.count * 64) == sizes


def test_a_prompt_past_the_context_is_refused_and_a_reply_ends_there(floats):
    model = ww.load(floats.folder, device="cpu", context=16)
    with pytest.raises(ValueError, match=r"16 tokens.* the context of 16; context= or --context raises it, up to 256"):
        model.generate([prompt(3), prompt(16)])
    with pytest.raises(ValueError, match="17 tokens, which is past the context of 16"):
        model(torch.tensor([prompt(17)]))
    with pytest.warns(UserWarning, match="cut off after 3 tokens"):
        assert len(model.generate(prompt(13), **PLAINLY)) == 3


def test_ids_and_settings_may_come_from_numpy(floats):
    model, ids = ww.load(floats.folder, device="cpu"), torch.tensor([prompt(5)])
    assert torch.equal(model(ids.numpy().astype("uint16")), model(ids))
    plain = {"temperature": 1.5, "top_k": 9, "max_new_tokens": 4, "seed": 1}
    given = {name: torch.tensor(value).numpy()[()] for name, value in plain.items()}
    assert model.generate(ids, **given) == model.generate(ids, **plain)


@pytest.mark.parametrize("ids", [[1, 2], [[0.5]], [[True]], [[VOCAB]], [[-1]]], ids=str)
def test_bad_ids_never_reach_a_kernel(floats, ids):
    with pytest.raises(ValueError, match=r"^input_ids"):
        ww.load(floats.folder, device="cpu")(torch.tensor(ids))


def test_a_loaded_model_stays_as_it_is(floats):
    model = ww.load(floats.folder, device="cpu")
    assert model.to("cpu").float().eval() is model
    with pytest.raises(NotImplementedError, match="cannot be moved or converted"):
        model.half()
