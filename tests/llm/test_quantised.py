"""Fine-tuning on a base whose weights stay packed."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.compat.quantised.tiny import packed_layers, quantise
from tests.llm.tiny import save_model, sentences
from tests.quant.formats import written
from warpwave.cli.main import main
from warpwave.llm.finetune import finetune
from warpwave.llm.settings import Settings

QUICK = Settings(steps=4, length=64, batch=2, learning_rate=1e-2, rank=4)


@pytest.fixture(autouse=True)
def quick_backend(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("WARPWAVE_BACKEND", "reference")


def twins(root, format="gptq", settings=None):
    packed, floats = save_model(root / "packed"), save_model(root / "floats")
    twin = AutoModelForCausalLM.from_config(AutoModelForCausalLM.from_pretrained(floats).config)
    quantise(twin, packed, format, settings).save_pretrained(floats)
    return packed, floats


@pytest.mark.parametrize(("format", "checkpointing"), [("gptq", False), ("awq", True), ("compressed-tensors", False)])
def test_a_packed_base_trains_like_its_twin_in_floats(tmp_path, format, checkpointing, device):
    settings, lines = Settings(**vars(QUICK) | {"checkpointing": checkpointing}), []
    ours, theirs = (
        finetune(model, sentences(), tmp_path / f"{model.name}-adapter", settings, device=device, say=lines.append)
        for model in twins(tmp_path, format)
    )
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-4 if device == "cpu" else 5e-2)  # A GPU trains in bf16.
    assert ours.loss_after < ours.loss_before
    assert lines.count("weights        14 layers stay packed at 4 bits") == 1
    model = AutoPeftModelForCausalLM.from_pretrained(ours.output, dtype=torch.float32)
    assert len(packed_layers(model)) == 14


def test_the_command_takes_an_odd_checkpoint_and_names_a_broken_one(tmp_path, capsys):
    model, _ = twins(tmp_path, settings={})
    written.shard(model, ["4bit-32g"], None)
    (model / "config.json").write_bytes(written.SAVINGS["byte-order mark"]((model / "config.json").read_text()))
    (tmp_path / "data.txt").write_text("\n".join(sentences()), encoding="utf-8")
    command = ["finetune", str(model), str(tmp_path / "data.txt"), "--steps", "1", "--output"]
    assert main([*command, str(tmp_path / "adapter")]) == 0
    assert "14 layers stay packed" in capsys.readouterr().out

    command[1] = str(tmp_path / "floats")
    assert main([*command, str(model)]) == 1
    assert "a model's own folder" in capsys.readouterr().err

    command[1] = str(model)
    written.edit(model, {"model.layers.1.mlp.up_proj.g_idx": lambda x: x + 7}, "4bit-32g.safetensors")
    assert main([*command, str(tmp_path / "adapter")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "4bit-32g.safetensors: model.layers.1.mlp.up_proj.g_idx is out of range" in line


def test_a_checkpoint_that_a_quantiser_wrote_trains(tmp_path, device):
    report = finetune(written.fixture("gptq-v1-asym-actorder-g32"), sentences(), tmp_path, QUICK, device=device)
    assert report.loss_after < report.loss_before
