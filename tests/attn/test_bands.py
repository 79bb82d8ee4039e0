"""Mask functions that are a band around a diagonal run as windows. They must still mean what they say."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Blocks, assert_right, poison, run
from tests.attn.variants import inputs, ramps, slow_on_a_gpu, thinned

BANDS = {
    "causal": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx,
    "strictly causal": lambda b, h, q_idx, kv_idx: kv_idx < q_idx,
    "shifted": lambda b, h, q_idx, kv_idx: q_idx + 37 >= kv_idx,
    "past": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx <= 20) & (q_idx > kv_idx),
    "near": lambda b, h, q_idx, kv_idx: abs(q_idx - kv_idx) < 17,
    "ahead": lambda b, h, q_idx, kv_idx: (kv_idx - q_idx >= 5) & (kv_idx - 40 < q_idx),
    "empty": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx > 9) & (q_idx - kv_idx < 3),
}
LOOKALIKES = {
    "diagonal": lambda b, h, q_idx, kv_idx: q_idx == kv_idx + 1,
    "off the diagonal": lambda b, h, q_idx, kv_idx: q_idx != kv_idx,
    "negated": lambda b, h, q_idx, kv_idx: ~(q_idx >= kv_idx),
    "far": lambda b, h, q_idx, kv_idx: abs(q_idx - kv_idx) > 4,
    "off centre": lambda b, h, q_idx, kv_idx: abs(q_idx - kv_idx + 3) <= 4,
    "negative reach": lambda b, h, q_idx, kv_idx: abs(q_idx - kv_idx) < -2,
    "either": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx > 3) | (kv_idx - q_idx > 3),
    "touching": lambda b, h, q_idx, kv_idx: (abs(q_idx - kv_idx) <= 2) | (abs(q_idx - kv_idx - 5) <= 2),
    "one apart": lambda b, h, q_idx, kv_idx: (abs(q_idx - kv_idx) <= 2) | (abs(q_idx - kv_idx - 6) <= 2),
    "outside": lambda b, h, q_idx, kv_idx: ~(abs(q_idx - kv_idx) <= 2),
    "prefix": lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) | (kv_idx < 5),
    "cut short": lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (kv_idx < 5),
    "steeper": lambda b, h, q_idx, kv_idx: 2 * q_idx >= kv_idx,
    "doubled": lambda b, h, q_idx, kv_idx: 2 * q_idx - 2 * kv_idx >= 3,
    "crosswise": lambda b, h, q_idx, kv_idx: q_idx + kv_idx < 20,
    "by head": lambda b, h, q_idx, kv_idx: q_idx + h >= kv_idx,
    "by batch row": lambda b, h, q_idx, kv_idx: q_idx - kv_idx <= b,
    "fractional": lambda b, h, q_idx, kv_idx: q_idx - kv_idx > -2.5,
    "huge reach": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx <= 2**32 + 1) & (kv_idx - q_idx <= 2**62),
    "huge gap": lambda b, h, q_idx, kv_idx: q_idx - kv_idx >= 2**32,
    "heads alone": lambda b, h, q_idx, kv_idx: h == 0,
    "queries alone": lambda b, h, q_idx, kv_idx: q_idx > 3,
    "keys alone": lambda b, h, q_idx, kv_idx: kv_idx > 3,
    "always": lambda b, h, q_idx, kv_idx: q_idx >= q_idx,
}


def assert_sees(backend, device, function, q_len, kv_len, prebuilt, **options):
    """With q = 0 and one-hot values, the output shows which keys each query saw."""
    q, k, v = ramps(device, q_len, kv_len, batch=2, heads=2)
    v = (v == torch.arange(64, device=device)).to(v.dtype)
    mask = ww.block_mask(function, 2, 2, q_len, kv_len, device=device) if prebuilt else function
    seen = ww.attention(q, k, v, mask=mask, backend=backend, **options)[..., :kv_len].transpose(1, 2) != 0
    indices = torch.meshgrid(*(torch.arange(size, device=device) for size in seen.shape), indexing="ij")
    assert torch.equal(seen, function(*indices))


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize("band", BANDS)
def test_a_band_counts_from_the_first_query_and_key_whatever_the_alignment(backend, device, band, align):
    assert_sees(backend, device, BANDS[band], 25, 64, prebuilt=False, align=align)
    assert_sees(backend, device, BANDS[band], 60, 23, prebuilt=True, align=align)


@thinned("name", LOOKALIKES, gpu=[], interpreter=["touching", "one apart", "by head", "huge reach", "heads alone"])
def test_functions_that_resemble_a_band(backend, device, name):
    assert_sees(backend, device, LOOKALIKES[name], 20, 29, prebuilt=False)


@slow_on_a_gpu
def test_a_bound_held_in_a_tensor(backend, device):
    reach = torch.tensor(3, device=device)
    function = lambda b, h, q_idx, kv_idx: abs(q_idx - kv_idx) <= reach  # noqa: E731
    for value in (3, 7):
        reach.fill_(value)
        assert_sees(backend, device, function, 20, 29, prebuilt=False)


@pytest.mark.parametrize(
    ("band", "q_len", "kv_len"),
    [("strictly causal", 130, 70), ("shifted", 70, 200), ("past", 200, 130), ("ahead", 130, 200), ("empty", 70, 130)],
)
def test_gradients(backend, device, band, q_len, kv_len):
    times = 3 if device == "cuda" else 1
    q, k, v = inputs(device, q_len=q_len * times, kv_len=kv_len * times, heads=(1, 1))
    assert_right(q, k, v, mask=BANDS[band], backend=backend)


@pytest.mark.parametrize(("q_len", "kv_len"), [(60, 70), (70, 60)])
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_a_window_and_alibi_beside_it_keep_their_own_diagonal(backend, device, align, q_len, kv_len):
    q, k, v = inputs(device, batch=1, q_len=q_len, kv_len=kv_len, heads=(1, 1))
    options = {"window": (12, 9), "alibi": torch.tensor([[0.3]], device=device), "align": align}
    assert_right(q, k, v, mask=Blocks(BANDS["near"], None, None, q_len, kv_len), backend=backend, **options)


@thinned("options", [{}, {"causal": True}, {"window": (10, None)}], gpu=[{"causal": True}])
def test_packed_sequences_whose_diagonals_differ(backend, device, ints, options):
    seqs, kv_seqs = (
        ww.Sequences(ints([0, 25, 25, 65])),
        ww.Sequences(lengths=ints([36, 3, 30]), starts=ints([40, 0, 5])),
    )
    q, k, v = poison(*inputs(device, q_len=70, kv_len=80, heads=(1, 1), layout="thd"), seqs, kv_seqs)
    assert_right(q, k, v, layout="thd", seqs=seqs, kv_seqs=kv_seqs, mask=BANDS["near"], backend=backend, **options)


def test_tiles_outside_a_band_are_never_read(kernel_backend, device):
    q, k, v = inputs(device, q_len=64, kv_len=1024, heads=(1, 1))
    k[:, :256] = v[:, :256] = k[:, 512:] = v[:, 512:] = math.nan
    mask = lambda b, h, q_idx, kv_idx: (kv_idx - q_idx >= 300) & (kv_idx - 340 < q_idx)  # noqa: E731
    assert all(x.isfinite().all() for x in run(q, k, v, q, mask=mask, backend=kernel_backend))
