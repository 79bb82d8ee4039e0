import contextlib
import dataclasses
import io
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.llm.tiny import save_model, sentences
from tests.llm.training.runs import unplotted
from tests.manual import blocks_in, read_page
from warpwave.llm.finetune import finetune
from warpwave.llm.settings import Settings
from warpwave.llm.training import adapter, curve, pretrained
from warpwave.llm.training.data import IGNORED, open_corpus

QUICK = Settings(steps=6, length=64, batch=2, learning_rate=1e-2, rank=4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def usual(llama, tmp_path_factory):
    """The report of a run with nothing changed, and what it told `on_step`."""
    steps, output = [], tmp_path_factory.mktemp("usual")
    return finetune(llama, sentences(), output, QUICK, on_step=lambda *step: steps.append(step)), steps


@pytest.fixture
def train(llama, tmp_path, device):
    def train(model=llama, documents=None, output=tmp_path / "adapter", hooks=None, plot=False, **changes):
        settings = dataclasses.replace(QUICK, **changes)
        with contextlib.nullcontext() if plot else unplotted():
            return finetune(model, documents or sentences(), output, settings, device=device, **(hooks or {}))

    return train


@pytest.fixture
def tolerance(device):
    return 1e-4 if device == "cpu" else 5e-2  # A GPU trains in bf16.


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def held_out_loss_one_by_one(network, model):
    """The held-out loss with no packing: each document in a forward pass of its own."""
    with open_corpus(sentences(), model, length=256, batch=2, seed=0) as corpus:
        (batch,) = corpus.held_out
    (row,), (positions,), (labels,) = batch
    starts = positions.eq(0).nonzero()[1:, 0]
    parts = zip(row.tensor_split(starts), labels.tensor_split(starts), strict=True)
    held_out = [ids for ids, wanted in parts if wanted.ne(IGNORED).any()]
    assert len(held_out) > 3
    with torch.no_grad():
        losses = [network(input_ids=ids[None].long(), labels=ids[None].long()).loss for ids in held_out]
    targets = torch.tensor([len(ids) - 1 for ids in held_out])
    return float(torch.stack(losses) @ targets.float() / targets.sum())


def test_training_lowers_the_held_out_loss_and_reports_how(usual, device):
    report, seen = usual
    assert report.loss_after < report.loss_before - 0.2
    assert seen == [(step, 6, loss) for step, loss in enumerate(report.losses, start=1)]
    assert len(report.losses) == 6
    assert report.backend in (["reference"] if device == "cpu" else ["portable", "hopper"])
    assert report.tokens_per_second > 0
    assert report.peak_memory > 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_plain_peft_loads_the_adapter_and_unpacked_documents_give_the_reported_losses(
    train, family, tmp_path, tolerance, monkeypatch
):
    model = save_model(tmp_path / "model", family, max_position_embeddings=256)
    monkeypatch.chdir(tmp_path)
    report = train("model", length=256)  # One row holds all the held-out text, so no document is cut.
    monkeypatch.chdir("/")
    before = held_out_loss_one_by_one(AutoModelForCausalLM.from_pretrained(model), model)
    after = held_out_loss_one_by_one(AutoPeftModelForCausalLM.from_pretrained(report.output), model)
    assert after < before - 0.1
    assert (report.loss_before, report.loss_after) == pytest.approx((before, after), abs=tolerance)


@pytest.mark.parametrize(
    "change",
    [
        {"attention": "sdpa"},
        {"attention": "eager", "patch": False},
        {"checkpointing": True},
        {"patch": False},
        {"offload": True},
        {"offload": True, "patch": False},
    ],
    ids=str,
)
def test_the_loss_curve_does_not_depend_on_how_it_is_computed(train, usual, change, tolerance):
    (usual, _), other = usual, train(**change)
    assert other.losses == pytest.approx(usual.losses, abs=tolerance)
    assert other.backend == change.get("attention", usual.backend)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_model_with_a_cap_or_with_dropout_trains_as_under_eager(train, family, tmp_path, tolerance):
    model = save_model(tmp_path / "model", family)
    wanted = train(model, steps=3, attention="eager", patch=False).losses
    assert train(model, steps=3).losses == pytest.approx(wanted, abs=tolerance)


def test_the_seed_changes_the_training_but_not_the_held_out_text(train):
    first, second = train(steps=2), train(steps=2, seed=1)
    assert first.losses != second.losses
    assert first.loss_before == pytest.approx(second.loss_before, abs=1e-6)


def test_attention_dropout_is_turned_off_and_said_to_be(train, tmp_path):
    lines = []
    train(save_model(tmp_path / "gpt2", "gpt2"), steps=1, hooks={"say": lines.append})
    assert sum("attention dropout (0.1) is turned off" in line for line in lines) == 1


@pytest.mark.parametrize("documents", [["Nothing but one short line."], [" ".join(sentences())]], ids=["tiny", "long"])
def test_a_single_document_is_enough_with_the_default_settings(llama, tmp_path, documents, device):
    report = finetune(llama, documents, tmp_path, device=device)
    assert report.losses
    assert report.loss_after != report.loss_before


def test_a_path_trains_as_its_documents_do_and_a_bare_string_is_refused(train, tmp_path):
    (path := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences()))
    assert train(documents=path, steps=1).losses == train(steps=1).losses
    with pytest.raises(ValueError, match=r"not one string; to name a file, give a pathlib\.Path"):
        train(documents=str(path))


def test_settings_keep_their_released_order():
    released = ["steps", "length", "batch", "learning_rate", "rank", "seed", "attention", "checkpointing"]
    assert [field.name for field in dataclasses.fields(Settings)][:8] == released


@pytest.mark.parametrize("attention", ["warpwave", "sdpa"])
@pytest.mark.parametrize("patch", [True, False])
def test_a_patched_run_says_so_and_never_holds_the_logits(train, patch, attention):
    lines, held, forward = [], [], PeftModelForCausalLM.forward

    def noting(model, **inputs):  # A hook on every module would turn the fused loss off.
        output = forward(model, **inputs)
        if output.loss is not None:
            held.append((model.training, output.logits is not None, model.config._attn_implementation))
        return output

    with mock.patch.object(PeftModelForCausalLM, "forward", noting):
        train(steps=1, patch=patch, attention=attention, hooks={"say": lines.append})
    assert set(held) == {(training, not patch, attention) for training in (True, False)}
    said = [line for line in lines if line.startswith("patched")]
    assert [all(part in line for part in ("norm", "mlp", "lora", "loss")) for line in said] == [True] * patch


@pytest.mark.parametrize("change", [{}, {"checkpointing": True}, {"offload": True}], ids=str)
def test_checkpointing_and_offloading_run_each_layer_again_in_the_backward_pass(train, change):
    training, attach = [], adapter.attach

    def noting(network, rank):
        for layer in network.model.layers:  # In newer Transformers, a layer's own hooks lie outside its checkpoint.
            layer.self_attn.register_forward_pre_hook(lambda module, _: training.append(module.training))
        return attach(network, rank)

    with mock.patch.object(adapter, "attach", noting):
        train(steps=1, **change)
    assert sum(training) == (4 if change else 2)


def test_an_offload_that_cannot_be_made_is_reported_even_with_no_patch(train):
    lines = []
    with mock.patch("warpwave.compat.transformers._patching.offload.is_candidate", return_value=False):
        train(steps=1, patch=False, offload=True, hooks={"say": lines.append})
    assert any(line.startswith("not patched    offload: ") for line in lines)


def test_the_examples_in_the_manual_run(llama, tmp_path, monkeypatch):
    page = read_page("finetune")
    loading, training = blocks_in(page, "python")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # PEFT asks the Hub for a tokenizer that the folder lacks.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("notes.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences()))
    exec(training.replace('"HuggingFaceTB/SmolLM2-135M"', repr(str(llama))) + loading, names := {})
    assert names["report"].loss_after < names["report"].loss_before
    assert all(weight.any() for name, weight in names["model"].named_parameters() if "lora_B" in name)
    assert all(f"`{path.name}`" in page for path in Path("my-adapter").iterdir())


def test_the_losses_are_plotted_and_without_matplotlib_no_older_plot_remains(train, monkeypatch):
    image = pytest.importorskip("matplotlib.image")
    plot = train(steps=2, plot=True).output / "adapter_losses.png"
    assert image.imread(plot)[..., :3].std(axis=-1).any()  # Only the curves have a colour.
    assert image.imread(io.BytesIO(curve.plot([1 / step for step in range(1, 999)], 1.0, 0.1))).std() > 0

    lines = []
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    output = train(steps=1, plot=True, hooks={"say": lines.append}).output
    assert contents(output).keys() == {*adapter.FILES, "adapter_losses.csv"}
    assert "needs matplotlib" in lines[-1]


def test_saving_leaves_the_users_other_files_alone(train, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    train(output=tmp_path, steps=1)
    train(output=tmp_path, steps=1, rank=2)
    saved = contents(tmp_path)
    assert saved.keys() - {"adapter_losses.png"} == {"README.md", *adapter.FILES, "adapter_losses.csv"}
    assert saved["README.md"] == b"mine"
    assert json.loads(saved["adapter_config.json"])["r"] == 2


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "vocab.txt"])
def test_a_model_saved_on_windows_trains_the_same_and_is_left_as_it_was(train, llama, tmp_path, vocabulary):
    model = shutil.copytree(llama, tmp_path / "model")
    if vocabulary == "vocab.txt":  # As the Chinese GPT-2s have it, with the class named in the model's config.
        words = ["the", "[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "cat", "dog", "sees", "likes", "."]
        (model / "tokenizer.json").unlink()
        (model / vocabulary).write_text("\n".join(words))
        (model / "tokenizer_config.json").write_text('{"do_lower_case": true}')
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"tokenizer_class": "BertTokenizer"}))
    wanted = train(model, steps=1)
    for path in [*model.glob("*.json"), *model.glob("*.txt")]:
        path.write_bytes(path.read_bytes().decode().replace("\n", "\r\n").encode("utf-8-sig"))
    files = contents(model)
    assert train(model, steps=1).loss_before == wanted.loss_before
    assert contents(model) == files


def test_an_interrupted_run_leaves_the_earlier_adapter_intact(train, monkeypatch):
    output = train(steps=1).output
    earlier = contents(output)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(rank=2, hooks={"on_step": interrupt})
    assert contents(output) == earlier

    outcomes = iter([os.fsync, interrupt])  # The weights are written, and the config is not.
    monkeypatch.setattr(os, "fsync", lambda file: next(outcomes)(file))
    with pytest.raises(KeyboardInterrupt):
        train(rank=2, steps=1)
    assert contents(output) == earlier


def test_a_run_that_diverges_saves_nothing(train, tmp_path):
    with pytest.raises(ValueError, match=r"(loss|gradient) became (nan|inf)"):
        train(learning_rate=1e30)
    assert not (tmp_path / "adapter").exists()


def test_running_out_of_memory_names_the_options_to_lower(train):
    def overflow(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(MemoryError, match=r"--length \(64\) or --batch \(2\), or add --checkpointing"):
        train(hooks={"on_step": overflow})


def test_running_out_of_host_memory_does_too(train):
    with pytest.raises(MemoryError, match="out of memory; lower --length"):
        train(hooks={"on_step": lambda *_: torch.empty(2**60, dtype=torch.uint8, device="cpu")})


GPU_FULL = torch.OutOfMemoryError("CUDA out of memory")
HOST_FULL = RuntimeError("DefaultCPUAllocator: can't allocate memory")
LOAD, STEP = "transformers.AutoModelForCausalLM.from_pretrained", "warpwave.llm.training.trainer.Trainer.backward"


@pytest.mark.parametrize(
    ("where", "error", "changes", "message"),
    [
        ("warpwave.llm.finetune.open_corpus", MemoryError(), {}, "memory while reading the data; split its .*"),
        (LOAD, GPU_FULL, {}, "GPU memory while loading the weights; use a 4-bit .* and --parallel fsdp"),
        (LOAD, HOST_FULL, {}, "memory while loading the weights; use a 4-bit or a smaller model"),
        ("warpwave.llm.training.adapter.attach", GPU_FULL, {}, r"GPU memory .* adapter .*; lower --rank \(4\)"),
        ("torch.optim.AdamW.step", GPU_FULL, {}, r"GPU memory .* optimizer; lower --rank \(4\)"),
        ("warpwave.llm.training.trainer.Trainer._loss", GPU_FULL, {"batch": 1}, r"GPU memory; lower --length \(64\)"),
        (STEP, GPU_FULL, {"checkpointing": True}, "GPU memory; .* add --offload; --accumulate makes up .*"),
        (STEP, HOST_FULL, {"offload": True, "batch": 1}, "memory; .* --checkpointing in place of --offload"),
        (STEP, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), {"patch": False}, "GPU memory; .* leave out --no-patch.*"),
        ("safetensors.torch.save", MemoryError(), {"save_every": 1}, r"memory while saving; lower --rank \(4\)"),
    ],
    ids=["data", "weights", "host weights", "adapter", "optimizer", "held out", "step", "offload", "blas", "saving"],
)
def test_the_advice_fits_the_stage_at_which_memory_ran_out(train, where, error, changes, message):
    with mock.patch(where, side_effect=error), pytest.raises(MemoryError, match=f"^out of {message}$"):
        train(**changes)


def test_another_error_is_not_taken_for_lack_of_memory(train):
    with (
        mock.patch(STEP, side_effect=RuntimeError("CUDA error: an illegal memory access")),
        pytest.raises(RuntimeError),
    ):
        train()


def test_an_adapter_is_not_saved_where_it_would_change_or_hide_a_model(train, llama, tmp_path, monkeypatch):
    other = shutil.copytree(llama, tmp_path / "other")
    with pytest.raises(ValueError, match="a model's own folder"):
        train(output=other)
    assert contents(other) == contents(llama)

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="loaded in place of the model"):
        train("someone/model", output="someone/model")

    (tmp_path / "config.json").write_text("{}")  # A project's own, with no weights beside it.
    train(output=tmp_path, steps=1)
    assert all((tmp_path / name).is_file() for name in adapter.FILES)


def test_an_adapter_given_as_the_model_is_named_as_one(train, tmp_path):
    with pytest.raises(ValueError, match="holds an adapter; give the base model"):
        train(train(steps=1).output, output=tmp_path / "second")


def test_the_output_and_the_data_are_checked_before_the_weights_load(train, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "load_weights", lambda *_: pytest.fail("loaded the weights"))
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="file is not a folder"):
        train(output=tmp_path / "file" / "adapter")
    with pytest.raises(ValueError, match="a model's own folder"):
        train(output=llama)
    with pytest.raises(ValueError, match="too little data"):
        train(documents=["Hi"])
    with pytest.raises(ValueError, match="length 129 is more than the 128 positions"):
        train(length=129)


@pytest.mark.parametrize(
    ("family", "overrides", "error", "message"),
    [
        ("bloom", {}, NotImplementedError, r"BloomForCausalLM.*; try --attention eager$"),
        ("bert", {}, ValueError, "only causal language models"),
        ("lfm2", {}, NotImplementedError, "lets one packed document see"),
        ("llama", {"vocab_size": 100}, ValueError, "the model has only 100 tokens"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(train, tmp_path, family, overrides, error, message):
    with pytest.raises(error, match=message):
        train(save_model(tmp_path / "model", family, **overrides))


def test_a_model_that_never_reaches_our_attention_is_refused(train, monkeypatch):
    load = pretrained.load_weights
    monkeypatch.setattr(pretrained, "load_weights", lambda model, config, _, *rest: load(model, config, "sdpa", *rest))
    with pytest.raises(NotImplementedError, match="never reached"):
        train(patch=False)  # Patching would switch the attention back.


def pickle_the_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def ask_to_run_code(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    (folder / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')


def lose_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "model not found"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read the config"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "cannot load the tokenizer"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cannot load"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "holds an adapter"),
        (lose_a_weight, "lacks 1 weights .* model.norm.weight"),
        (pickle_the_weights, "model.safetensors"),
        (ask_to_run_code, "needs code from the checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_one_line(train, llama, tmp_path, damage, message):
    model = shutil.copytree(llama, tmp_path / "model")
    damage(model)
    with pytest.raises(ValueError, match=message) as refusal:
        train(model)
    assert "\n" not in str(refusal.value)
    assert not (model / "ran").exists()
