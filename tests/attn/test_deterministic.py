"""`deterministic=True`: gradients repeat bit for bit, or the call is refused by name."""

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Blocks, assert_right, poison, run
from tests.attn.variants import (
    document_ids,
    inputs,
    key_table,
    learned,
    learned_key_table,
    same_document,
    slow_on_a_gpu,
    thinned,
)


def call(device, ints, name):
    """Long and few enough heads that many programs add to one gradient."""
    length, heads = (1100, (8, 2)) if device == "cuda" else (70, (2, 1))
    if name == "packed":
        seqs = ww.Sequences(ints([0, 5, 5, length - 9]))
        tensors = inputs(device, q_len=length, heads=heads, dims=(128, 128), dtype=torch.bfloat16, layout="thd")
        return poison(*tensors, seqs), {"layout": "thd", "seqs": seqs, "window": (length // 2, 0)}
    options = {
        "plain": {},
        "learned": {
            "causal": True,
            "sinks": learned(device, heads[0]),
            "bias": learned(device, 1, heads[0], length, length),
        },
        "blocks": {
            "mask": Blocks(
                same_document(document_ids(device, length // 3, length - length // 3)), None, None, length, length
            ),
            "dropout": 0.2,
        },
    }[name]
    return inputs(device, q_len=length, heads=heads), options


@thinned("name", ["plain", "packed", "learned", "blocks"], interpreter=["learned"])
def test_results_are_right_and_repeat(backend, device, ints, name):
    (q, k, v), options = call(device, ints, name)
    options |= {"deterministic": True, "backend": backend}
    assert_right(q, k, v, **options)

    def again():
        torch.manual_seed(1)
        return run(q, k, v, q, **options)

    if device == "cuda":  # A CPU does one thing at a time.
        first = again()
        for _ in range(2 if backend == "reference" else 20):
            assert all(map(torch.equal, again(), first))


@pytest.mark.gpu
def test_more_tiles_than_multiprocessors(kernel_backend):
    q, k, v = inputs("cuda", batch=3, q_len=2100, heads=(16, 4))
    first = assert_right(q, k, v, dout=q, deterministic=True, backend=kernel_backend)
    for _ in range(20):
        assert all(map(torch.equal, run(q, k, v, q, deterministic=True, backend=kernel_backend), first))


def summed_by_atomics(device, name):
    return {"bias": learned(device, 2, 33, 33), "score_mod": learned_key_table(device, 2, 33)}[name]


@pytest.fixture
def torch_mode():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("asked_by", ["argument", "torch"])
@pytest.mark.parametrize("name", ["bias", "score_mod"])
def test_a_gradient_that_needs_atomics_is_refused_by_name(kernel_backend, device, torch_mode, name, asked_by):
    q, k, v = inputs(device, batch=2)
    options = {name: summed_by_atomics(device, name), "deterministic": asked_by == "argument"}
    if asked_by == "torch":
        torch_mode()
    with pytest.raises(NotImplementedError, match=name) as raised:
        run(q, k, v, q, backend=kernel_backend, **options)
    assert "deterministic" in str(raised.value)


def test_torchs_mode_turned_on_after_the_forward_refuses_too(kernel_backend, device, torch_mode):
    out = ww.attention(*inputs(device), score_mod=key_table(learned(device, 2, 33)), backend=kernel_backend)
    torch_mode()
    with pytest.raises(NotImplementedError, match="score_mod"):
        out.sum().backward()


@slow_on_a_gpu
def test_the_same_tensors_are_taken_when_no_gradient_is_asked_of_them(backend, device):
    q, k, v = inputs(device, batch=2)
    bias, table = learned(device, 2, 33, 33), learned(device, 2, 33)
    options = {"deterministic": True, "backend": backend}
    wanted = assert_right(q, k, v, bias=bias.detach(), score_mod=key_table(table.detach()), **options)[0]
    with torch.no_grad():
        assert torch.equal(ww.attention(q, k, v, bias=bias, score_mod=key_table(table), **options), wanted)
