"""The examples in the README and in the manual's pages run."""

import argparse
import importlib
import inspect
import math
import re
import shlex

import pytest
import torch
from peft import LoraConfig, get_peft_model

import warpwave as ww
from tests.llm.generation import checkpoints
from tests.manual import ROOT, run_examples, section_of

VARIANTS = (ROOT / "docs/variants.md").read_text()
GENERATING = (ROOT / "docs/generating.md").read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/attention.md", "docs/variants.md"])
def test_examples_run(page, monkeypatch):
    if page == "docs/variants.md":
        monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    assert_examples_run((ROOT / page).read_text())


def test_the_examples_of_decoding_run(monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    assert run_examples((ROOT / "docs/decoding.md").read_text())["out"].any()


def test_the_examples_of_quantised_layers_run():
    names = run_examples((ROOT / "docs/quantized.md").read_text())
    wanted = names["x"].float() @ names["layer"].dequantize().T
    assert (names["out"] - wanted).norm() < 0.01 * wanted.norm()
    assert names["x"].grad.any()


def test_the_examples_of_generating_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    saved = checkpoints.save("my-4bit-model", "llama", "gptq", max_position_embeddings=512)
    get_peft_model(saved.twin, LoraConfig(init_lora_weights=False)).save_pretrained("my-adapter")
    names = run_examples(GENERATING)
    assert all(names[name] and isinstance(names[name], str) for name in ("text", "piece", "adapted"))
    assert len(names["texts"]) == 3
    assert [message["content"] for message in names["chat"].messages[1:]] == ["Name a colour.", names["first"]]
    assert min(names[name].shape[1] for name in ("beams", "typical")) > names["inputs"].input_ids.shape[1]


def test_the_example_of_patching_runs(tmp_path, capsys):
    checkpoints.save(tmp_path / "model", "llama", "gptq").twin.save_pretrained(tmp_path / "plain")
    page = (ROOT / "docs/training.md").read_text()
    names = run_examples(page.replace("HuggingFaceTB/SmolLM2-135M", str(tmp_path / "plain")))
    assert all(x.grad.any() for name, x in names["model"].named_parameters() if "lora_B" in name)
    assert re.sub(r"\d+", "", capsys.readouterr().out.strip()) in re.sub(r"\d+", "", page)
    assert all(f"`{name}`" in page for name in list(inspect.signature(names["patch"]).parameters)[1:])


@pytest.mark.parametrize("library", ["flash-attention", "PyTorch's SDPA", "FlexAttention", "Transformer Engine"])
def test_the_examples_of_drop_ins_run(library):
    assert run_examples(section_of("coming-from", library))["out"].any()


def test_the_page_on_generating_has_every_keyword_and_only_real_flags():
    assert all(f"`{name}`" in GENERATING for name in list(inspect.signature(ww.load).parameters)[1:])
    lines = re.findall(r"^warpwave (generate|chat|perplexity) ([^<\n]*)", GENERATING, re.MULTILINE)
    assert lines
    for command, line in lines:
        importlib.import_module(f"warpwave.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
        assert parser.parse_args(shlex.split(line)).model == line.split()[0]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_variants_run_on_the_default_backend_of_a_gpu():
    assert_examples_run(VARIANTS)


def assert_examples_run(text):
    names = run_examples(text)
    assert names["out"].any()
    assert names["q"].grad.any()


def table_after(heading):
    rows = VARIANTS.split(heading)[1].split("\n\n")[0].splitlines()[2:]
    assert rows
    return [[re.findall("`(.*?)`", cell) for cell in row.split(" | ")] for row in rows]


@pytest.mark.parametrize(("refused", "rewritten"), [(a[0], b[0]) for a, b in table_after("| Instead of |")])
def test_what_a_mod_may_not_contain_raises_and_its_rewriting_runs(refused, rewritten):
    def attend(body):
        names = {
            "torch": torch,
            "math": math,
            "table": torch.rand(4, 65),
            "slopes": x[0, 0, :, 0],
            "medians": x[0, 1, :, 0],
        }
        return ww.attention(x, x, x, score_mod=eval(f"lambda score, b, h, q_idx, kv_idx: {body}", names))

    x = torch.randn(1, 12, 4, 8)
    with pytest.raises((TypeError, NotImplementedError), match="score_mod"):
        attend(refused)
    assert attend(rewritten).isfinite().all()


def test_every_ready_made_mask_is_listed():
    listed = [call.split("(")[0] for calls, _ in table_after("| Function | Query i sees |") for call in calls]
    assert sorted(listed) == sorted(ww.masks.__all__)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
