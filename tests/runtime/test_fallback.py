"""A card that its best backend cannot serve runs on the next, and is told why once."""

import contextlib
import warnings

import pytest
import torch

import warpwave as ww
from tests.quant.layers import random_layer
from warpwave.runtime import backends, queues, versions
from warpwave.runtime.target import Target

REASONS = {
    ("gfx906", (3, 6)): "Triton 3.6 does not compile for gfx906",
    ("gfx906", (3, 8)): "have not been checked on gfx906",
    ("gfx900", None): "Triton does not compile for gfx900",
    ("gfx908", (3, 6)): "have not been checked on gfx908",
    ("gfx940", (3, 6)): "Triton does not compile for gfx940",
    ("gfx1010", (3, 6)): "is RDNA1",
    ("gfx1030", (3, 9)): "Triton 3.9 no longer compiles for gfx1030; those before 3.9 do",
    ("gfx1032", (4, 0)): "Triton 4.0 no longer compiles for gfx1032",
    ("gfx11-generic", (3, 6)): "have not been checked on gfx11-generic",
    ("gfx1100", None): "Triton is not installed",
    ("sm75", (3, 6)): "no tensor cores",
    ("sm61", (3, 6)): "older than sm80",
}


class Card:
    """With a list of `kernels` it notes their modules there. Without, it expects none."""

    def __init__(self, arch, triton, kernels):
        self.target = Target("amd" if arch.startswith("gfx") else "nvidia", arch, "the card", 132, triton=triton)
        self.kernels = kernels

    def stream(self):
        return 0

    def bind(self, launch):
        assert self.kernels is not None, f"{launch.kernel} was launched"
        return lambda *_: self.kernels.append(launch.kernel.fn.__module__)


@contextlib.contextmanager
def on(arch, triton=(3, 6), kernels=None):
    """CPU tensors stand for the card's. Yields a list that is filled with our warnings at the end."""
    backends.warn_once.cache_clear()
    said = []
    card = Card(arch, triton, kernels)
    with queues.standing_in(torch.device("cpu"), card), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield said
    said += [str(w.message) for w in warned if "warpwave" in str(w.message)]


def attend(length=9, **options):
    x = torch.linspace(-1, 1, length * 16).sin().view(1, length, 2, 8).requires_grad_()
    out = ww.attention(x, x, x, **options)
    return out, *torch.autograd.grad(out.square().sum(), x)


def rotary(**options):
    angles = torch.arange(36.0).view(9, 4)
    return attend(rotary=ww.Rotary(angles.cos(), angles.sin()), **options)


def blocks():
    return ww.block_mask(lambda b, h, q_idx, kv_idx: (q_idx + kv_idx) % 3 < 2, None, None, 9, 9, device="cpu")


def everything(**options):
    return [attend(**options), attend(5, causal=True, **options), rotary(**options), attend(mask=blocks(), **options)]


@pytest.fixture(autouse=True)
def no_ceiling(monkeypatch):
    monkeypatch.delenv("WARPWAVE_BACKEND", raising=False)


@pytest.mark.parametrize("card", REASONS, ids=str)
def test_every_op_gives_the_references_results_with_one_warning_between_them(card):
    with on(*card) as said:
        results = everything()
    (message,) = said
    assert message.startswith("warpwave is using its slow reference backend on the card: ")
    assert REASONS[card] in message
    torch.testing.assert_close(results, everything(backend="reference"), rtol=0, atol=0)


@pytest.mark.parametrize("op", [attend, rotary, blocks])
@pytest.mark.parametrize("ceiling", ["", "portable", "reference"])
def test_whichever_op_comes_first_warns_unless_the_reference_was_asked_for(monkeypatch, op, ceiling):
    monkeypatch.setenv("WARPWAVE_BACKEND", ceiling)
    with on("gfx906") as said:
        op()
    assert len(said) == (ceiling != "reference")


@pytest.mark.parametrize("op", [attend, rotary])
def test_naming_a_backend_never_warns(op):
    with on("gfx906") as said:
        op(backend="reference")
        with pytest.raises(NotImplementedError, match="does not compile for gfx906"):
            op(backend="portable")
    assert said == []


TOO_NEW = (versions.NEWEST_WITH_HOPPER[0], versions.NEWEST_WITH_HOPPER[1] + 1)


def hoppers_ops(backend=None):
    for length in (40, 50):
        x = torch.zeros(1, length, 2, 64, dtype=torch.bfloat16, requires_grad=True)
        ww.attention(x, x, x, backend=backend).sum().backward()
    random_layer(128, 64, backend=backend).layer(torch.zeros(4, 128, dtype=torch.float16))


@pytest.mark.parametrize("ceiling", ["", "hopper"])
def test_on_a_triton_too_new_for_hopper_portable_takes_over_with_one_warning(monkeypatch, ceiling):
    monkeypatch.setenv("WARPWAVE_BACKEND", ceiling)
    with on("sm90", TOO_NEW, kernels := []) as said:
        hoppers_ops()
    (message,) = said
    assert f"portable backend on the card, not hopper: it needs Triton {TOO_NEW[0]}.{TOO_NEW[1] - 1} or" in message
    assert {"warpwave.attn.portable.forward", "warpwave.quant.portable.kernels"} <= set(kernels)
    assert not [name for name in kernels if "hopper" in name]


@pytest.mark.parametrize(
    ("arch", "ceiling", "backend"), [("sm90", "portable", None), ("sm90", "", "portable"), ("sm89", "", None)]
)
def test_a_new_triton_gives_no_warning_where_hopper_would_not_have_run(monkeypatch, arch, ceiling, backend):
    monkeypatch.setenv("WARPWAVE_BACKEND", ceiling)
    with on(arch, TOO_NEW, kernels := []) as said:
        hoppers_ops(backend)
    assert kernels
    assert said == []


def test_fine_tuning_through_transformers_warns_once(tmp_path):
    pytest.importorskip("peft")
    from tests.llm.tiny import save_model, sentences
    from warpwave.llm.finetune import finetune
    from warpwave.llm.settings import Settings

    model, settings = save_model(tmp_path / "model"), Settings(steps=2, length=64, learning_rate=1e-2)
    with on("gfx906") as said:
        report = finetune(model, sentences(), tmp_path / "adapter", settings, device="cpu")
    assert report.backend == "reference"
    assert report.loss_after < report.loss_before
    assert [REASONS["gfx906", (3, 6)] in message for message in said] == [True]
