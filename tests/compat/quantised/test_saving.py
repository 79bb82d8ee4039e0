"""`save_pretrained` writes a GPTQ checkpoint."""

import json
import re

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.compat.quantised.tiny import assert_same, config_of, load, packed_layers, save
from tests.quant.formats.written import FORMATS, settings_of

pytestmark = pytest.mark.filterwarnings("error:.*zero point")


def saved_settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_any_format_is_saved_as_gptq_and_loads_again(tmp_path, format, shard_size, device):
    twin = save(tmp_path / "first", format, config=config_of("qwen2", tie_word_embeddings=True))
    model = load(tmp_path / "first", device_map=device)
    model.save_pretrained(tmp_path / "second", max_shard_size=shard_size)
    assert_same(load(tmp_path / "second"), twin)
    assert_same(model, twin)
    theirs = hf.GPTQConfig.from_dict(saved_settings(tmp_path / "second"))
    assert (theirs.bits, theirs.group_size, theirs.sym, theirs.desc_act) == (4, 32, False, False)
    assert theirs.format == ("gptq_v2" if format == "gptq_v2" else "gptq")


@pytest.mark.parametrize("order", ["plain", "shuffled", "uneven"])
def test_gptq_tensors_come_back_as_they_were(tmp_path, order):
    twin = save(tmp_path / "first", config=config_of("qwen2"), order=order, sym=True)
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "second"))
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    settings = saved_settings(tmp_path / "second")
    assert (settings["sym"], settings["desc_act"]) == (True, order != "plain")
    assert settings["dynamic"] is None or order == "uneven"  # Groups of 37 and 27 inputs have a size of 37.
    assert_same(load(tmp_path / "second"), twin)


@pytest.mark.parametrize(
    ("format", "settings", "saved"),
    [("awq", {}, "gptq_v2"), ("gptq", settings_of("gptq") | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}, "gptq")],
)
def test_a_zero_point_of_0_survives(tmp_path, format, settings, saved):
    twin = save(tmp_path / "first", format, settings, lowest=0)
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert saved_settings(tmp_path / "second")["checkpoint_format"] == saved
    assert_same(load(tmp_path / "second"), twin)


def test_the_config_gives_each_layer_that_differs(tmp_path):
    layers = {"q_proj": {"bits": 3}, "v_proj": {"group_size": -1}, "o_proj": None, "lm_head": {"bits": 8}}
    twin = save(tmp_path / "first", layers=layers, config=config_of(tie_word_embeddings=True))
    model = load(tmp_path / "first")
    model.save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), twin)
    settings = saved_settings(tmp_path / "second")
    names = [*packed_layers(model), "model.layers.0.self_attn.o_proj"]
    said = {
        name.rpartition(".")[2]: (rule[0], own)
        for name in names
        for rule, own in settings["dynamic"].items()
        if re.match(rule[2:], name)
    }
    assert said == {
        "q_proj": ("+", {"bits": 3, "group_size": 32}),
        "v_proj": ("+", {"bits": 4, "group_size": -1}),
        "o_proj": ("-", {}),
        "lm_head": ("+", {"bits": 8, "group_size": 32}),
    }
    assert (settings["bits"], settings["group_size"], settings["lm_head"]) == (4, 32, True)


def test_a_state_dict_goes_from_one_loaded_model_to_another(tmp_path):
    twin = save(tmp_path / "first", order="shuffled")
    save(tmp_path / "other", "gptq", settings_of("gptq", 8, 16), bits=8, group_size=16)
    model = load(tmp_path / "other")
    model.load_state_dict(load(tmp_path / "first").state_dict())
    model.save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), twin)
