"""LoRA adapters at run time, against PEFT on the model's twin in floats."""

import copy
import json
import shutil

import huggingface_hub.constants
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.llm.generation import checkpoints, talkers
from tests.llm.tiny import sentences
from warpwave.llm.finetune import finetune
from warpwave.llm.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = checkpoints.prompt(9)
GREEDY = {"temperature": 0, "max_new_tokens": 6, "stop_tokens": []}
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
KINDS = {
    "all": {"target_modules": "all-linear"},
    "some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
    "patterns": {
        "target_modules": r".*\.(k_proj|v_proj|gate_proj|down_proj)",
        "rank_pattern": {"v_proj": 3, "layers.0.mlp.down_proj": 1},
        "alpha_pattern": {r"^model\.layers\.1\..*": 2.5, "k_proj": 16},
    },
    "head": {"target_modules": ["lm_head", "o_proj"]},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        "floats": checkpoints.save(tmp_path_factory.mktemp("floats"), "qwen2", tie_word_embeddings=True),
        "4-bit": checkpoints.save(tmp_path_factory.mktemp("packed"), "llama", "gptq", act_order=True),
    }


@pytest.fixture
def base(bases):
    return bases["4-bit"]


def adapt(twin, folder, **options):
    """Save an adapter that changes the logits, and return the twin with it on."""
    adapted = get_peft_model(copy.deepcopy(twin), LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options))
    adapted.save_pretrained(folder, save_embedding_layers="lm_head" in options["target_modules"])
    return adapted.eval()


def assert_logits_match(model, adapted, twin):
    wanted = checkpoints.logits(adapted, PROMPT)
    assert (wanted - checkpoints.logits(twin, PROMPT)).abs().max() > 0.05
    torch.testing.assert_close(model(torch.tensor([PROMPT]))[0].cpu(), wanted, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["floats", "4-bit"])
def test_an_adapter_gives_pefts_logits_and_tokens(bases, tmp_path, device, name, kind):
    folder, twin = bases[name]
    adapted = adapt(twin, tmp_path, **KINDS[kind])
    wanted = checkpoints.greedy(adapted, PROMPT, 6)
    for fused in (True, False):
        model = talkers.load(folder, device, adapter=tmp_path, fused=fused)
        assert_logits_match(model, adapted, twin)
        assert model.generate(PROMPT, **GREEDY) == wanted


def test_an_adapter_from_finetune_loads(base, tmp_path, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WARPWAVE_BACKEND", "reference")
        settings = Settings(steps=2, length=32, learning_rate=1e-2, rank=2)
        finetune(base.folder, sentences(8), tmp_path, settings, device="cpu")
    adapted = PeftModel.from_pretrained(copy.deepcopy(base.twin), tmp_path, torch_device="cpu")
    assert_logits_match(talkers.load(base.folder, device, adapter=tmp_path), adapted, base.twin)


def test_adapters_are_swapped_and_removed_between_generations(base, tmp_path, device):
    twins = {tmp_path / kind: adapt(base.twin, tmp_path / kind, **KINDS[kind]) for kind in ("all", "head")}
    wanted = {folder: checkpoints.greedy(twin, PROMPT, 6) for folder, twin in (twins | {None: base.twin}).items()}
    assert len(set(map(tuple, wanted.values()))) == 3
    model = talkers.load(base.folder, device)
    for folder in [None, *twins, None]:
        model.load_adapter(folder)
        assert model.generate(PROMPT, **GREEDY) == wanted[folder]


def test_a_chat_reads_its_history_again_under_a_new_adapter(tmp_path, device):
    folder, twin = talkers.save(tmp_path / "model")
    adapted, model = adapt(twin, tmp_path / "adapter", **KINDS["all"]), talkers.load(folder, device)
    chat = model.chat()
    first = chat.reply("one", **GREEDY)
    model.load_adapter(tmp_path / "adapter")
    assert chat.reply("two", **GREEDY) == talkers.answer(adapted, talkers.turns("one", first, "two"), 6)
    assert chat.latest.prefilled == len(chat.latest.tokens) - 6


def test_a_config_saved_on_windows_with_numbers_as_strings_means_the_same(base, tmp_path):
    adapted = adapt(base.twin, tmp_path, **KINDS["all"])
    content = json.loads((tmp_path / CONFIG).read_text()) | {"r": "4", "lora_alpha": "6", "use_rslora": "false"}
    (tmp_path / CONFIG).write_text(json.dumps(content), encoding="utf-16")
    assert_logits_match(talkers.load(base.folder, "cpu", adapter=tmp_path), adapted, base.twin)


def test_an_adapter_from_the_hub_loads_with_no_connection_once_downloaded(base, tmp_path, monkeypatch):
    home, commit = tmp_path / "models--someone--adapter", "0" * 40
    adapted = adapt(base.twin, home / "snapshots" / commit, **KINDS["all"])
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert_logits_match(talkers.load(base.folder, "cpu", adapter="someone/adapter"), adapted, base.twin)
    with pytest.raises(ValueError, match="adapter 'someone/else' not found as a folder or on the Hub"):
        talkers.load(base.folder, "cpu", adapter="someone/else")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"num_key_value_heads": 4},
            r"k_proj has 128 inputs and 64 outputs, but lora_A is \(4, 128\) and lora_B is \(128",
        ),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is not among its linear layers"),
        ({"num_hidden_layers": 1}, r"it has nothing for model\.layers\.1\."),
    ],
)
def test_an_adapter_for_another_model_is_refused_and_the_earlier_one_stays(base, tmp_path, other, message):
    adapt(checkpoints.save(tmp_path / "other", **other).twin, tmp_path / "misfit", target_modules=["k_proj"])
    adapted = adapt(base.twin, tmp_path / "fit", **KINDS["all"])
    model = talkers.load(base.folder, "cpu", adapter=tmp_path / "fit")
    with pytest.raises(ValueError, match=f"the adapter does not fit this model .*{message}"):
        model.load_adapter(tmp_path / "misfit")
    assert_logits_match(model, adapted, base.twin)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, "is not a factor of a linear layer's LoRA"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* is not a factor"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(base, tmp_path, options, message):
    adapt(base.twin, tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(NotImplementedError, match=f"{message}.* PEFT can load it"):
        talkers.load(base.folder, "cpu", adapter=tmp_path)


def configured(**entries):
    return lambda at: (at / CONFIG).write_text(json.dumps(json.loads((at / CONFIG).read_text()) | entries))


def edited(change):
    return lambda at: save_file(change({name: x.clone() for name, x in load_file(at / WEIGHTS).items()}), at / WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "adapter not found: there is no folder"),
        (lambda at: (at / CONFIG).unlink(), "is not an adapter: it has no adapter_config.json"),
        (lambda at: (at / WEIGHTS).unlink(), "adapter_model.safetensors is missing"),
        (lambda at: (at / WEIGHTS).rename(at / "adapter_model.bin"), "adapter_model.bin is a pickle"),
        (lambda at: (at / WEIGHTS).write_bytes((at / WEIGHTS).read_bytes()[:-9]), "is truncated"),
        (edited(lambda tensors: {name: x for name, x in tensors.items() if "lora_A" in name}), "has only lora_A"),
        (edited(lambda tensors: {name: x / 0 for name, x in tensors.items()}), "not finite"),
        (configured(r=8), "a rank of 8, but its tensors have 4"),
        (configured(lora_alpha=None), "lora_alpha is missing"),
        (configured(rank_pattern={"(": 4}), "rank_pattern must map regular expressions"),
        (configured(peft_type="IA3"), "the adapter is IA3"),
        (configured(init_lora_weights="pissa_niter_4"), "begun by pissa_niter_4"),
    ],
)
def test_a_damaged_adapter_is_named(base, tmp_path, damage, message):
    adapt(base.twin, tmp_path / "adapter", target_modules=["q_proj"])
    damage(tmp_path / "adapter")
    with pytest.raises((ValueError, NotImplementedError), match=message):
        talkers.load(base.folder, "cpu", adapter=tmp_path / "adapter")
