"""The forms of the products that AMD's tiles use, on whatever runs the portable kernels here."""

import pytest
import torch

import warpwave as ww
from tests.attn import oracle
from warpwave.attn import tuning
from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import Tiles
from warpwave.runtime.target import Target

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("form", "dims"),
    [
        ({"chunk": 16}, (64, 64)),
        ({"chunk": 32}, (80, 24)),  # The last chunk is ragged, and v is narrower than one.
        ({"chunk": 32, "apart": True}, (40, 72)),
        ({"chunk": 64}, (16, 16)),
        ({"twice": True}, (40, 32)),
        ({"twice": True, "apart": True}, (32, 32)),
    ],
    ids=str,
)
def test_chunks_and_second_loads_give_the_same_results_and_read_no_padding(device, form, dims):
    qkv = oracle.random_qkv(device, q_len=130, heads=(4, 2), dims=dims, layout="thd")
    seqs = ww.Sequences(lengths=torch.tensor([75, 33], device=device), starts=torch.tensor([1, 90], device=device))
    for x in qkv:
        x[0], x[76:90], x[123:] = torch.nan, torch.nan, torch.nan
    with pinned(dict.fromkeys(("forward", "dq", "dkdv"), Tiles(32, 32, 4, 1, **form))):
        oracle.assert_right(*qkv, layout="thd", seqs=seqs, causal=True, backend="portable")


@pytest.mark.parametrize(
    ("arch", "family"),
    [("gfx1031", "gfx1030"), ("gfx1103", "gfx1100"), ("gfx1150", "gfx1151"), ("gfx1200", "gfx1201"), ("gfx90a",) * 2],
)
def test_a_sibling_takes_the_tiles_of_its_family(arch, family):
    tiles = tuning.portable_table(Target("amd", arch, arch), "float16").tiles(128)
    assert [x.source for x in tiles.values()] == [f"compiled for {family}, not measured"] * 3
