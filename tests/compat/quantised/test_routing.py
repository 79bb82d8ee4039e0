"""What `register` must leave alone: models in floats, and checkpoints that are another package's to load."""

import inspect
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.quantizers import auto

from tests.compat.quantised.tiny import assert_same, config_of, load, save
from tests.quant.formats.written import settings_of, shard, write_json
from warpwave.compat.transformers import register

FP8 = settings_of("compressed-tensors") | {"format": "float-quantized"}
MARLIN = settings_of("gptq") | {"checkpoint_format": "marlin"}


class Reached(Exception):
    pass


@pytest.fixture
def other_package(monkeypatch):
    """As if GPTQModel and the like were installed. Each stops the load when it is given the model."""

    class Settings(hf.utils.quantization_config.QuantizationConfigMixin):
        def __init__(self, **entries):
            vars(self).update(entries)

    class Theirs(auto.HfQuantizer):
        is_trainable = is_serializable = False

        def _process_model_before_weight_loading(self, model, **_):
            raise Reached(self.quantization_config.quant_method)

    for method in ("gptq", "awq", "compressed-tensors", "eetq"):
        monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, method, Theirs)
        monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, method, Settings)
    return Settings


@pytest.mark.parametrize("settings", [FP8, MARLIN, settings_of("awq") | {"version": "gemv"}, {"quant_method": "eetq"}])
def test_what_we_cannot_read_goes_to_its_own_package(tmp_path, settings, other_package):
    save(tmp_path, settings=settings)
    with pytest.raises(Reached, match=settings["quant_method"]):
        load(tmp_path)


def test_what_we_can_read_is_ours_unless_the_caller_gives_the_other_package_options(tmp_path, other_package):
    twin = save(tmp_path)
    assert_same(load(tmp_path), twin)
    with pytest.raises(Reached), pytest.warns(UserWarning, match="You passed"):
        load(tmp_path, quantization_config=other_package(quant_method="gptq", backend="marlin"))


def test_what_we_cannot_place_or_find_fault_with_goes_to_an_installed_package(tmp_path, other_package):
    save(tmp_path)
    with pytest.raises(Reached):
        load(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path / "offloaded")
    write_json(tmp_path / "quantize_config.json", {"bits": 8})
    with pytest.raises(Reached), pytest.warns(UserWarning, match="quantize_config.json says bits=8"):
        load(tmp_path)


def test_quantising_a_model_in_floats_is_left_to_the_other_package(tmp_path, other_package):
    hf.AutoModelForCausalLM.from_config(config_of()).save_pretrained(tmp_path)
    with pytest.raises(Reached):
        load(tmp_path, quantization_config=other_package(quant_method="gptq"))


@pytest.mark.parametrize(("settings", "cause"), [(FP8, "float-quantized"), (MARLIN, "marlin")])
def test_with_no_other_package_the_error_has_both_reasons(tmp_path, settings, cause, monkeypatch, other_package):
    def missing(*_, **__):
        raise ImportError("install theirs")

    monkeypatch.setattr(auto.AUTO_QUANTIZER_MAPPING["gptq"], "validate_environment", missing)
    save(tmp_path, settings=settings)
    with pytest.raises(NotImplementedError, match=f"config.json: .*{cause}.*install theirs") as raised:
        load(tmp_path)
    assert isinstance(raised.value, ImportError)


def test_what_transformers_would_fill_with_random_weights_is_refused(tmp_path, other_package):
    save(tmp_path, settings={"quant_method": "squeeze"})
    with pytest.raises(ValueError, match=r"config\.json: quant_method is 'squeeze'"):
        load(tmp_path)
    save(tmp_path, settings={})
    write_json(tmp_path / "quantize_config.json", MARLIN)
    with pytest.raises(NotImplementedError, match=r"quantize_config\.json: .*marlin"):
        load(tmp_path)


@pytest.mark.parametrize("method", ["squeeze", "bitsandbytes"])  # With neither of its flags, that one is ignored too.
@pytest.mark.parametrize("file", ["model", "4bit"])
@pytest.mark.parametrize("codes", ["qweight", "q_weight"])
def test_an_unknown_method_is_named_with_a_tensor_in_any_layout(tmp_path, method, file, codes):
    save(tmp_path, settings={"quant_method": method})
    tensors = {key.replace("qweight", codes): x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    save_file({key: x for key, x in tensors.items() if "qzeros" not in key}, tmp_path / f"{file}.safetensors")
    with pytest.raises(ValueError, match=rf"{file}\.safetensors: model\S*\.{codes} .*config\.json: .*'{method}'"):
        load(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "llama-4bit.pt"])
@pytest.mark.parametrize("settings", [None, {}], ids=["said", "unsaid"])
def test_quantised_weights_are_never_unpickled(tmp_path, name, settings, zipped, monkeypatch):
    save(tmp_path, settings=settings)
    tensors = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    torch.save(tensors, tmp_path / name, _use_new_zipfile_serialization=zipped)
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises((NotImplementedError, OSError), match=f"{name} is a pickle"):
        load(tmp_path)


def test_a_model_in_floats_loads_as_before(tmp_path):
    save(tmp_path)
    shard(tmp_path, ["4bit"], None)
    write_json(tmp_path / "quantize_config.json", settings_of("gptq"))
    twin = hf.AutoModelForCausalLM.from_config(config_of(id2label={0: "1", 1: "true"}, note="12")).eval()
    twin.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert_same(model, twin, 0)
    assert (model.config.id2label, model.config.note) == ({0: "1", 1: "true"}, "12")
    assert not hasattr(model, "hf_quantizer")
    assert_same(hf.LlamaForCausalLM.from_pretrained(None, config=twin.config, state_dict=twin.state_dict()), twin, 0)
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"quantization_config": {"quant_method": "long gone"}})
    assert_same(load(tmp_path), twin, 0)


def test_a_pickle_of_floats_and_a_folder_with_no_weights_fare_as_before(tmp_path):
    twin = hf.AutoModelForCausalLM.from_config(config_of()).eval()
    twin.config.save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        load(tmp_path)
    for zipped in (True, False):
        torch.save(twin.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        assert_same(load(tmp_path), twin, 0)


def test_registering_twice_wraps_once():
    def installed():
        config_readers = (vars(kind)["_dict_from_json_file"] for kind in (hf.PreTrainedConfig, hf.GenerationConfig))
        return vars(hf.PreTrainedModel)["from_pretrained"], hf.modeling_utils.get_hf_quantizer, *config_readers

    before = installed()
    register()
    assert installed() == before
    assert "config" in inspect.signature(hf.LlamaForCausalLM.from_pretrained).parameters
