"""LoRA on quantised layers."""

import pytest
import torch
import transformers as hf

from tests.compat.quantised.tiny import assert_same, config_of, ids, load, save
from tests.manual import read_page, run_examples

peft = pytest.importorskip("peft")


def lora(**options):
    usual = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**options))


def gradients(model, device):
    model.train()(input_ids=ids(device), labels=ids(device)).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_gradients_are_those_of_the_same_weights_in_floats(tmp_path, format, device, backend, launched):
    twin = save(tmp_path, format, config=config_of("qwen2"), order="shuffled" if format == "gptq" else "plain")
    ours = gradients(adapted(load(tmp_path, device_map=device)), device)
    assert len(ours) == 14 and all(x.any() for x in ours.values())
    assert len(launched) == 0 if backend == "reference" else len(launched) > 7
    torch.testing.assert_close(ours, gradients(adapted(twin.to(device)), device), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_prepare_model_for_kbit_training(tmp_path, dtype, device):
    save(tmp_path, "compressed-tensors")
    plain = gradients(adapted(load(tmp_path, dtype=dtype, device_map=device)), device)
    model = peft.prepare_model_for_kbit_training(load(tmp_path, dtype=dtype, device_map=device))
    assert model.model.layers[0].gradient_checkpointing
    torch.testing.assert_close(gradients(adapted(model), device), plain)
    assert {x.dtype for x in plain.values()} == {torch.float32}


def test_all_linear_leaves_a_quantised_head_alone(tmp_path):
    save(tmp_path, layers={"lm_head": {}})
    assert not any("lm_head" in name for name in gradients(adapted(load(tmp_path)), "cpu"))


@pytest.mark.parametrize("settings", [None, {}], ids=["said", "unsaid"])
def test_an_adapter_is_saved_alone_and_loads_by_every_route(tmp_path, settings):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    twin = adapted(save(base, settings=settings))
    adapted(load(base)).save_pretrained(folder)
    assert (folder / "adapter_model.safetensors").stat().st_size < 20_000
    assert_same(peft.PeftModel.from_pretrained(load(base), folder), twin)
    assert_same(load(folder, peft.AutoPeftModelForCausalLM), twin)
    assert_same(load(folder), twin)
    model = load(base)
    model.load_adapter(str(folder))
    assert_same(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert_same(load(tmp_path / "again"), twin)


def test_trainer_trains_and_resumes(tmp_path, device):
    save(tmp_path / "base")
    data = [{"input_ids": row, "labels": row} for row in ids()]

    def train(steps, resume=None):
        model = adapted(load(tmp_path / "base"), init_lora_weights=True)
        options = {"max_steps": steps, "learning_rate": 1e-2, "save_steps": 2, "logging_steps": 1, "report_to": []}
        trainer = hf.Trainer(
            model, hf.TrainingArguments(tmp_path, use_cpu=device == "cpu", **options), train_dataset=data
        )
        trainer.train(resume_from_checkpoint=resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    first, resumed = train(2), train(3, resume=True)
    assert resumed[:2] == first and resumed[2] < first[1] < first[0]


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("how", ["merge_and_unload", "merge_adapter"])
def test_merging_is_refused_and_unloading_gives_the_base_back(tmp_path, format, safe, how):
    twin, model = save(tmp_path, format), adapted(load(tmp_path))
    with pytest.raises(ValueError, match=r"Cannot merge .* quantized"):
        getattr(model, how)(safe_merge=safe)
    assert_same(model.unload(), twin)


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    twin = save(tmp_path / "my-4bit-model", "awq")
    page = read_page("checkpoints")
    monkeypatch.chdir(tmp_path)
    run_examples(page.replace('device_map="auto"', 'device_map="auto", dtype="float32"'))
    assert_same(load("my-copy"), twin)
    assert_same(peft.PeftModel.from_pretrained(load("my-4bit-model"), "my-adapter"), twin)
