"""The JAX section of `warpwave bench dropins`, at a small size."""

import pytest
import torch

import warpwave.compat.jax
from warpwave.bench.dropins import in_jax


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"TOKENS": 128, "HEADS": 2, "CALLS_A_TURN": 1}.items():
        monkeypatch.setattr(in_jax, name, value)


def test_a_right_backend_is_timed_and_a_missing_one_says_why(device):
    names = ["portable"] if device == "cuda" else ["reference", "hopper"]
    rows = list(in_jax.rows(torch.device(device), [64], names))
    assert [row.label for row in rows] == ["2 x 64", "2 x 64, causal"]
    for row in rows:
        assert row.results[names[0]].value > 0
        assert device == "cuda" or "needs an H100" in row.results["hopper"].reason


def test_a_wrong_backend_is_not_timed(device, monkeypatch):
    attend = warpwave.compat.jax.dot_product_attention
    monkeypatch.setattr(warpwave.compat.jax, "dot_product_attention", lambda *x, **y: attend(*x, **y, scale=0.1))
    result = next(in_jax.rows(torch.device(device), [64], ["reference"])).results["reference"]
    assert (result.status, result.value) == ("wrong", None)
