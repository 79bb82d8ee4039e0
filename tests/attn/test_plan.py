"""Which backend serves a call, and why the others do not."""

import dataclasses

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import random_qkv
from warpwave.attn import execute
from warpwave.attn.plan import make_plan
from warpwave.attn.problem import NO_INDICES, Options
from warpwave.runtime.target import Target

H100 = Target("nvidia", "sm90", "H100", 132, triton=(3, 6))
CPU = Target("", "cpu", "cpu")
INTERPRETER = dataclasses.replace(CPU, triton=(3, 6), interpreted=True)


def gpu(arch, triton=(3, 6)):
    return Target("amd" if arch.startswith("gfx") else "nvidia", arch, arch, triton=triton)


def plan(target, best=None, *, q_len=33, dims=(64, 64), dtype=torch.float16, **options):
    problem = execute.describe(*random_qkv("cpu", q_len=q_len, dims=dims, dtype=dtype), NO_INDICES, Options(**options))
    return make_plan(problem, target, best)


@pytest.mark.parametrize(
    ("target", "call", "backend", "reason"),
    [
        (H100, {"dims": (64, 36)}, "portable", "multiples of 8"),
        (H100, {"dtype": torch.float32}, "portable", "not float32"),
        (H100, {"dims": (128, 264)}, "portable", "up to 256, not 264"),
        (H100, {"dims": (512, 512)}, "portable", "up to 256, not 512"),
        (gpu("sm90", (4, 0)), {}, "portable", "not 4.0"),
        (gpu("sm89"), {}, "portable", "not sm89"),
        (gpu("gfx1100"), {}, "portable", "not gfx1100"),
        (gpu("gfx942"), {}, "portable", "not gfx942"),
        (gpu("gfx1030"), {}, "portable", "not gfx1030"),
        (gpu("gfx1030", (3, 9)), {}, "reference", "no longer compiles for gfx1030"),
        (gpu("gfx906"), {}, "reference", "gfx906"),
        (gpu("sm75"), {}, "reference", "older than sm80"),
        (gpu("sm90", None), {}, "reference", "Triton is not installed"),
        (gpu("sm90", (3, 5)), {}, "reference", "older than 3.6"),
        (CPU, {}, "reference", "TRITON_INTERPRET=1"),
        (INTERPRETER, {}, "reference", "only when backend= or WARPWAVE_BACKEND"),
    ],
)
def test_the_fastest_that_serves_is_chosen_and_a_forced_one_raises(target, call, backend, reason):
    chosen = plan(target, **call)
    assert chosen.backend == backend
    faster = list(chosen.declined)[-1]
    assert reason in chosen.declined[faster]
    assert f"{faster} declined: {chosen.declined[faster]}" in str(chosen)
    if target is not INTERPRETER:
        with pytest.raises(NotImplementedError, match=reason):
            plan(target, backend=faster, **call)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dims", [(8, 8), (64, 64), (80, 128), (128, 128)])
def test_hopper_is_the_default_on_an_h100(dims, deterministic):
    chosen = plan(H100, dims=dims, deterministic=deterministic)
    assert (chosen.backend, chosen.declined) == ("hopper", {})
    assert "forward: 128 queries x 128 keys" in str(chosen)


@pytest.mark.parametrize("dims", [(136, 136), (192, 128), (64, 256), (256, 256)], ids=str)
@pytest.mark.parametrize("best", [None, "hopper"])
def test_wide_heads_run_on_hopper_which_leaves_dq_to_the_portable_kernel(dims, best):
    chosen = plan(H100, best, dims=dims)
    assert (chosen.backend, chosen.declined) == ("hopper", {})
    assert chosen.tiles["dq"] == plan(H100, dims=dims, backend="portable").tiles["dq"]
    assert "dq" not in plan(H100, best, dims=(128, 128)).tiles


@pytest.mark.parametrize("target", [H100, gpu("sm89"), gpu("gfx1100"), gpu("gfx942")], ids=lambda target: target.arch)
def test_few_queries_and_no_gradient_take_the_decode_kernel(target):
    chosen = plan(target, q_len=1, inference=True)
    assert (chosen.backend, list(chosen.tiles)) == ("portable", ["decode"])
    assert "forward" in plan(target, q_len=1).tiles
    assert "forward" in plan(target, inference=True).tiles


def test_hopper_declines_few_queries_unless_it_is_asked_for():
    assert "few queries" in plan(H100, "hopper", q_len=1, inference=True).declined["hopper"]
    assert plan(H100, q_len=1, inference=True, backend="hopper").backend == "hopper"


@pytest.mark.parametrize(
    ("target", "best", "asked", "backend"),
    [
        (H100, "portable", None, "portable"),
        (H100, "reference", None, "reference"),
        (H100, "reference", "hopper", "hopper"),
        (gpu("gfx1100"), "hopper", None, "portable"),
        (INTERPRETER, "portable", None, "portable"),
        (CPU, "portable", None, "reference"),
    ],
)
def test_the_environment_sets_a_ceiling_that_the_argument_overrides(target, best, asked, backend):
    assert plan(target, best, backend=asked).backend == backend


def test_explain_follows_the_environment_from_call_to_call(backend, device, monkeypatch):
    inputs = random_qkv(device)
    for name in ("reference", backend, "reference"):
        monkeypatch.setenv("WARPWAVE_BACKEND", name)
        assert ww.explain(*inputs, causal=True).backend == name


@pytest.fixture
def asked_to_be_deterministic(monkeypatch):
    """What each pass asks of planning."""
    asked, prepare = [], execute.prepare
    monkeypatch.setattr(execute, "prepare", lambda *args: asked.append(args[4].deterministic) or prepare(*args))
    yield asked
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("mapped", [False, True])
def test_determinism_reaches_both_passes(asked_to_be_deterministic, mapped):
    def gradient(forward_mode=False, backward_mode=False, **options):
        q, k, v = random_qkv("cpu")
        attend = lambda q: ww.attention(q, k, v, **options)  # noqa: E731
        torch.use_deterministic_algorithms(forward_mode)
        out = torch.vmap(attend)(q.requires_grad_()[None]) if mapped else attend(q.requires_grad_())
        torch.use_deterministic_algorithms(backward_mode)
        out.sum().backward()
        return asked_to_be_deterministic[-2:]

    assert gradient() == [False, False]
    assert gradient(deterministic=True) == gradient(forward_mode=True) == [True, True]
    assert gradient(backward_mode=True) == [False, True]
