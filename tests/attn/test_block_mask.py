"""`ww.block_mask`: the same results as its function, with empty tiles skipped."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Blocks, assert_right, poison, run
from tests.attn.variants import (
    close_to,
    document_ids,
    inputs,
    looked_up,
    means,
    memory_used,
    ramps,
    same_document,
    slow_on_kernels,
    thinned,
)


def squares(device, *rows):
    """One batch row and head, in squares of 128."""
    return looked_up(torch.tensor([[[[mark == "#" for mark in row] for row in rows]]], device=device), 128)


@thinned("prebuilt", [True, False], interpreter=[True])
def test_empty_tiles_are_never_read(kernel_backend, device, prebuilt):
    # NaN in a tile that is merely masked would reach the results as 0 * NaN. The holes lie between visible tiles.
    function = squares(device, ".#.#.", ".....", ".#...")
    mask = Blocks(function, None, None, 300, 600) if prebuilt else function
    q, k, v = inputs(device, q_len=300, kv_len=600, heads=(1, 1))
    dout = torch.randn_like(q)
    wanted = assert_right(q, k, v, dout=dout, mask=mask, backend=kernel_backend if device == "cuda" else "reference")
    hidden = torch.arange(600, device=device) // 128 % 2 == 0
    k[:, hidden] = v[:, hidden] = q[:, 128:256] = dout[:, 128:256] = math.nan
    for a, b in zip(run(q, k, v, dout, mask=mask, backend=kernel_backend), wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("shown", [True, False])
@thinned("place", [(0, 0), (127, 128), (129, 255), (70, 256)], interpreter=[(127, 128)])
def test_one_position_that_differs_from_the_rest_of_its_tile(backend, device, place, shown):
    table = torch.full((1, 1, 130, 257), not shown, device=device)
    table[0, 0][place] = shown
    mask = ww.block_mask(looked_up(table, 1), None, None, 130, 257, device=device)
    lse = ww.attention(*ramps(device, 130, 257), mask=mask, return_lse=True, backend=backend)[1]
    assert torch.equal(lse.exp().round(), table.sum(-1).float())


def assert_stripes_right(backend, device, stripes, batch, heads):
    """Which third of the tiles is hidden depends on `stripes(b, h)`."""
    q_len, kv_len = (520, 650) if device == "cuda" else (20, 140)
    function = lambda b, h, q_idx, kv_idx: (stripes(b, h) + q_idx // 128 * 2 + kv_idx // 128) % 3 != 0  # noqa: E731
    q, k, v = inputs(device, batch=2, q_len=q_len, kv_len=kv_len, heads=(4, 2))
    assert_right(q, k, v, mask=Blocks(function, batch, heads, q_len, kv_len), backend=backend)


def test_a_mask_that_differs_between_batch_rows_and_the_heads_of_a_group(backend, device):
    assert_stripes_right(backend, device, lambda b, h: 4 * b + h, 2, 4)


@slow_on_kernels
def test_a_mask_that_ignores_one_of_those_axes(backend, device):
    assert_stripes_right(backend, device, lambda b, h: b, 2, None)
    assert_stripes_right(backend, device, lambda b, h: h, None, 4)


@pytest.mark.parametrize("rows", [("##", "##"), ("..", "..")], ids=["full", "empty"])
def test_ragged_tiles_of_a_mask_that_shows_or_hides_everything(backend, device, rows):
    q, k, v = inputs(device, q_len=129, kv_len=131, heads=(1, 1))
    assert_right(q + 2, k - 2, v, mask=Blocks(squares(device, *rows), None, None, 129, 131), backend=backend)


@thinned("band", [{"causal": True}, {"window": (150, 20)}], gpu=[{"window": (150, 20)}], interpreter=[{"causal": True}])
def test_a_window_still_applies_inside_full_tiles(backend, device, band):
    mask = Blocks(squares(device, "#.#", "###"), None, None, 140, 330)
    assert_right(*inputs(device, q_len=140, kv_len=330, heads=(1, 1)), mask=mask, backend=backend, **band)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_sequences_index_it_by_number_and_position(backend, device, ints, layout):
    # A tile that is full for the mask may still reach past the end of a shorter sequence.
    seqs = ww.Sequences(lengths=ints([140, 0, 30]), starts=ints([37, 0, 3]))
    table = torch.tensor([[[[1, 0], [0, 1]]], [[[0, 0], [0, 0]]], [[[1, 1], [1, 1]]]], device=device).bool()
    q, k, v = poison(*inputs(device, batch=3, q_len=180, heads=(1, 1), layout=layout), seqs, layout=layout)
    extent = 140 if layout == "thd" else 180
    mask = Blocks(looked_up(table, 128), 3, None, extent, extent)
    assert_right(q, k, v, layout=layout, seqs=seqs, mask=mask, backend=backend)


def test_one_mask_serves_any_batch_heads_and_layout_that_it_ignores(backend, device):
    mask = ww.block_mask(same_document(document_ids(device, 30, 10)), None, None, 40, 40, device=device)
    for batch, heads in ((1, 1), (2, 3)):
        q, k, v = (x.transpose(1, 2) for x in ramps(device, 40, 40, batch=batch, heads=heads))
        out = ww.attention(q, k, v, layout="bhsd", mask=mask, backend=backend)
        assert out[-1, -1, :, 0].tolist() == close_to([14.5] * 30 + [34.5] * 10)


def test_building_it_again_follows_captured_values(backend, device):
    ids, (q, k, v) = document_ids(device, 130, 0), ramps(device, 130, 130)
    for first in (130, 100, 30):
        ids.copy_(document_ids(device, first, 130 - first))
        mask = ww.block_mask(same_document(ids), None, None, 130, 130, device=device)
        wanted = [(first - 1) / 2] * first + [(first + 129) / 2] * (130 - first)
        assert means(ww.attention(q, k, v, mask=mask, backend=backend)) == close_to(wanted)


@slow_on_kernels
@pytest.mark.parametrize(("dims", "dtype"), [((256, 256), torch.float16), ((32, 32), torch.float32)], ids=str)
def test_one_mask_serves_other_tile_sizes(backend, device, dims, dtype):
    if backend == "hopper" and dtype == torch.float32:
        pytest.skip("hopper takes no float32")
    mask = Blocks(same_document(document_ids(device, 129, 3, 40)), None, None, 172, 172)
    assert_right(*inputs(device, q_len=172, heads=(1, 1), dims=dims, dtype=dtype), mask=mask, backend=backend)


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 5), (5, 0)])
def test_lengths_of_zero(backend, device, q_len, kv_len):
    mask = Blocks(squares(device, "#"), None, None, q_len, kv_len)
    q, k, v = inputs(device, q_len=q_len, kv_len=kv_len, heads=(1, 1))
    out, _, *grads = run(q, k, v, q, mask=mask, backend=backend)
    assert out.shape == q.shape
    assert not any(x.any() for x in (out, *grads))


@pytest.mark.usefixtures("either_forward")
def test_the_device_is_that_of_the_captured_tensors_by_default(backend, device):
    mask = ww.block_mask(same_document(document_ids(device, 3, 1)), None, None, 4, 4)
    assert means(ww.attention(*ramps(device, 4, 4), mask=mask, backend=backend)) == close_to([1, 1, 1, 3])


@pytest.mark.real_buffers
def test_building_holds_no_square_of_the_length(device):
    length = 32768 if device == "cuda" else 8192
    function = same_document(document_ids(device, length // 4, 5, 3 * length // 4 - 5))
    assert (
        0
        < memory_used(device, lambda: ww.block_mask(function, None, None, length, length, device=device))
        < length**2 / 8
    )


@pytest.mark.gpu
def test_documents_in_32k_tokens(kernel_backend):
    lengths = [1, 5000, 127, 128, 20000, 7512]
    mask = ww.block_mask(same_document(document_ids("cuda", *lengths)), None, None, 32768, 32768, device="cuda")
    q, k, v = inputs("cuda", q_len=32768, heads=(4, 2))
    got = run(q, k, v, q, mask=mask, backend=kernel_backend)
    pieces = zip(*(x.split(lengths, dim=1) for x in (q, k, v, q)), strict=True)
    wanted = zip(*(run(*piece, backend=kernel_backend) for piece in pieces), strict=True)
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, torch.cat(b, dim=2 if a.ndim == 3 else 1), rtol=4e-3, atol=2e-3)
