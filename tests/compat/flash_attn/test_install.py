"""`install()`, and the programs that it serves."""

import functools
import importlib
import importlib.util
import re
import sys
from importlib import metadata

import pytest
import torch
from transformers.utils import import_utils

from tests.compat import models
from tests.test_imports import SOURCE, run_python
from warpwave.attn import execute
from warpwave.bench import runners
from warpwave.bench.cases import Case
from warpwave.compat import flash_attn as ours

pytestmark = pytest.mark.usefixtures("restored")


def test_the_name_and_its_submodules_are_ours_only_once_asked_for():
    assert importlib.util.find_spec("flash_attn") is None
    ours.install()
    for name in ("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary", ".ops.triton.rotary"):
        assert importlib.import_module("flash_attn" + name) is importlib.import_module(ours.__name__ + name)
        assert importlib.util.find_spec("flash_attn" + name) is not None
    for name in ("flash_attn.cute", "flash_attn.modules.mha", "flash_attn_interface"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_there_is_one_distribution_however_often_it_is_installed(tmp_path):
    ours.install()
    ours.install()
    assert {metadata.version(name) for name in ("flash-attn", "flash_attn", "Flash.Attn")} == {ours.__version__}
    assert ours.__version__ == "2.8.3"
    assert metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
    assert not list(metadata.distributions(path=[str(tmp_path)]))
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("flash-attn-3")


@pytest.mark.parametrize("imported", [False, True])
def test_another_flash_attn_is_left_in_its_place(imported, tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("real = True")
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        importlib.import_module("flash_attn")
    with pytest.raises(RuntimeError, match="will not hide the flash_attn"):
        ours.install()
    assert ("flash_attn" in sys.modules) == imported
    assert importlib.import_module("flash_attn").real


def test_a_transformers_that_lists_the_distributions_lazily_lists_them_again(monkeypatch):
    listed = functools.cache(lambda: [x.name for x in metadata.distributions(name="flash_attn")])
    monkeypatch.delattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", raising=False)
    monkeypatch.setattr(import_utils, "_package_distribution_mapping", listed, raising=False)
    assert listed() == []
    ours.install()
    assert listed() == ["flash_attn"]


def assert_model_matches_eager(family, device):
    """Transformers is imported already, and has found flash-attention missing."""
    assert not import_utils.is_flash_attn_2_available()
    ours.install()
    model = models.build(family, device, "flash_attention_2")
    ids, mask = models.tokens(2, 20, device), models.padding_mask("left", [20, 7], device)
    rows = [[9, 11]]

    def training(model, packed):
        logits = [model(ids).logits.flatten(0, 1), model(ids, attention_mask=mask).logits[mask.bool()], packed[0]]
        return models.with_gradients(model, torch.cat(logits))

    def generation(model):
        return models.generation_logits(model, {"input_ids": ids, "attention_mask": mask}, 3)

    def run(model, attention, dtype):
        model.set_attn_implementation(attention)
        model = model.to(dtype)
        model.zero_grad()
        if attention == "eager":
            packed = models.separate_logits(model, ids[:1], rows)
        else:
            packed = model(ids[:1], position_ids=models.packed_positions(rows, device), use_cache=False).logits
        return *training(model, packed), *generation(model)

    # The weights are rounded once, by the first run.
    results = run(model, "flash_attention_2", torch.bfloat16)
    roughs = run(model, "eager", torch.bfloat16)
    for result, rough, exact in zip(results, roughs, run(model, "eager", torch.float32), strict=True):
        allowed = 3 * (rough - exact).abs().max() + torch.finfo(torch.bfloat16).eps * exact.abs().max()
        assert (result - exact).abs().max() <= allowed


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_transformers_runs_flash_attention_2(family, device, on_reference, monkeypatch):
    """All that is pretended is the GPU, without which Transformers refuses the name."""
    monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    calls, prepare = [], execute.prepare
    monkeypatch.setattr(execute, "prepare", lambda *args: (calls.append(args[4].layout), prepare(*args))[1])
    assert_model_matches_eager(family, device)
    assert set(calls) == {"bshd", "thd"}


@pytest.mark.gpu
def test_transformers_runs_flash_attention_2_on_the_kernels(launched):
    assert_model_matches_eager("llama", "cuda")
    assert any("forward" in name for name in launched)


@pytest.mark.slow
def test_transformers_finds_it_when_imported_later():
    code = """
import warpwave
warpwave.compat.flash_attn.install()
from transformers.utils import import_utils
import_utils.is_torch_cuda_available = lambda: True
print([getattr(import_utils, f"is_flash_attn_{n}_available")() for n in (2, 3, 4)])
"""
    result = run_python(code)
    assert result.stdout == "[True, False, False]\n", result.stderr


def test_the_bench_does_not_race_us_against_ourselves(device, monkeypatch):
    ours.install()
    calls = []
    monkeypatch.setattr(execute, "prepare", lambda *args: calls.append(args))
    case = Case((32,), 2, 64, True, torch.bfloat16)
    call = runners.flash_peer().bind(case, case.inputs(torch.device(device)))
    with call.context():
        assert call.forward().any()
    assert not calls
    borrowed = re.compile(r"""(?m)^ *(import|from) flash_attn|["']flash[-_]attn["'.]|flash_attention_2""")
    assert not [path for path in SOURCE.glob("warpwave/bench/**/*.py") if borrowed.search(path.read_text())]
