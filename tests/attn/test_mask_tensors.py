"""Boolean tensors as masks."""

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison
from tests.attn.variants import (
    PATTERNS,
    close_to,
    inputs,
    means,
    memory_used,
    ramps,
    shape_of,
    slow_on_kernels,
    thinned,
)


@pytest.mark.usefixtures("either_forward")
def test_true_attends(backend, device, ints):
    mask = ints([[[[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]]]], torch.bool)
    out, lse = ww.attention(*ramps(device, 3, 4), mask=mask, return_lse=True, backend=backend)
    assert means(out) == close_to([1.5, 0, 2])
    assert lse[0, 0].exp().tolist() == close_to([2, 0, 3])


@thinned("pattern", PATTERNS, gpu=["BHQK", "1HQK", "B1QK", "11QK", "B11K", "1H1K"], interpreter=["B1QK", "1H1K"])
def test_every_broadcast(backend, device, pattern):
    q_len, kv_len = (150, 260) if device == "cuda" else (20, 31)
    mask = torch.rand(shape_of(pattern, 2, 2, q_len, kv_len), device=device) < 0.5
    mask.view(-1)[-1], mask.view(-1)[0] = False, True
    assert_right(*inputs(device, batch=2, q_len=q_len, kv_len=kv_len, heads=(2, 1)), mask=mask, backend=backend)


@thinned("hidden", ["leading keys", "trailing keys", "rows", "everything"], interpreter=["leading keys"])
def test_whole_tiles_hidden(backend, device, hidden):
    i, j = torch.meshgrid(torch.arange(130, device=device), torch.arange(200, device=device), indexing="ij")
    mask = {"leading keys": j >= 130, "trailing keys": j < 60, "rows": i >= 128, "everything": i < 0}[hidden]
    assert_right(*inputs(device, q_len=130, kv_len=200, heads=(1, 1)), mask=mask[None, None], backend=backend)


@thinned("view", ["transposed", "shifted", "expanded"], gpu=["shifted"], interpreter=["transposed"])
def test_any_view(backend, device, view):
    flags = torch.rand(48 * 64 + 1, device=device) < 0.5
    mask = {
        "transposed": flags[:-1].view(1, 1, 64, 48).mT,
        "shifted": flags[1:].view(1, 1, 48, 64),
        "expanded": flags[:64].expand(1, 1, 48, 64),
    }[view]
    for each in (mask.contiguous().clone(), mask):
        assert_right(*inputs(device, q_len=48, kv_len=64, heads=(1, 1)), mask=each, backend=backend)


@slow_on_kernels
def test_left_padded_sequences_index_it_from_their_own_start(backend, device, ints):
    seqs = ww.Sequences(lengths=ints([70, 9]), starts=ints([10, 71]))
    q, k, v = poison(*inputs(device, batch=2, q_len=80), seqs, layout="bshd")
    assert_right(q, k, v, seqs=seqs, mask=torch.rand(2, 1, 80, 80, device=device) < 0.5, causal=True, backend=backend)


@pytest.mark.gpu
@pytest.mark.real_buffers
def test_a_broadcast_mask_is_not_expanded(kernel_backend):
    q, k, v = inputs("cuda", batch=4, q_len=4096, heads=(16, 1))
    mask = torch.rand(1, 1, 4096, 4096, device="cuda") < 0.5
    for given in (mask, mask.expand(4, 16, -1, -1)):
        used = memory_used("cuda", lambda given=given: ww.attention(q, k, v, mask=given, backend=kernel_backend))
        assert used < q.nbytes + 2 * mask.nbytes
