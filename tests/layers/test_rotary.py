"""The values of the rotary op and of its gradient."""

import math
import random

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_within_contract, padding_of, random_qkv
from tests.layers.rotary_oracle import rotated, tables
from warpwave.layers.rotary import ops, reference
from warpwave.layers.rotary.problem import Setting
from warpwave.runtime import queues


def ours(q, k, cos, sin, *, backend, seqs=None, kv_seqs=None, offsets=(0, 0), **options):
    sides = (seqs, kv_seqs or seqs)
    extents = tuple(getattr(side, name, None) for side in sides for name in ("cu_seqlens", "lengths", "starts"))
    setting = Setting(q_offset=offsets[0], kv_offset=offsets[1], backend=backend, **options)
    return ops.rotate(q, k, cos, sin, extents, setting)


def assert_right(q, k, cos, sin, *, backend, douts=None, **options):
    """Padding in the incoming gradients is NaN, and must be 0 in every result."""
    layout, seqs = options.get("layout", "bshd"), options.get("seqs")
    paddings = [padding_of(seqs, q, layout), padding_of(options.get("kv_seqs", seqs), k, layout)]
    douts = douts or [torch.randn_like(x).masked_fill(p, math.nan) for x, p in zip((q, k), paddings, strict=True)]

    def run(rotate, dtype, **more):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k)]
        results = rotate(*leaves, cos, sin, **options, **more)
        return *(x.detach() for x in results), *torch.autograd.grad(results, leaves, [x.to(dtype) for x in douts])

    got = run(ours, q.dtype, backend=backend)
    for results in zip(
        ("out", "out", "dq", "dk"), got, run(rotated, torch.float64), run(rotated, q.dtype), strict=True
    ):
        assert_within_contract(*results)
    for x, padding in zip(got, paddings * 2, strict=True):
        assert x.is_contiguous()
        assert not x.masked_select(padding).any()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs"), [(64, 32), (128, 16), (80, 40), (96, 12), (7, 3), (2, 1), (512, 160)])
def test_whole_and_partial_rotary_dims(backend, device, interleaved, dim, pairs):
    q, k, _ = random_qkv(device, q_len=9, kv_len=19, heads=(2, 1), dims=(dim, dim), dtype=torch.bfloat16)
    assert_right(q, k, *tables(19, pairs, device), backend=backend, interleaved=interleaved)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize("bottom_right", [False, True])
def test_layouts_and_more_queries_than_keys(backend, device, layout, bottom_right):
    q, k, _ = random_qkv(device, batch=2, q_len=70, kv_len=5, heads=(3, 1), layout=layout)
    assert_right(q, k, *tables(70, 16, device), backend=backend, layout=layout, bottom_right=bottom_right)


def test_heads_that_a_program_shares_need_not_divide(backend, device):
    rows = 4100 if device == "cuda" else 70
    q, k, _ = random_qkv(device, batch=2, q_len=rows, heads=(19, 10), dims=(64, 64))
    assert_right(q, k, *tables(rows, 32, device), backend=backend)


@pytest.mark.parametrize("table_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtypes(backend, device, dtype, table_dtype):
    q, k, _ = random_qkv(device, dtype=dtype)
    assert_right(q, k, tables(33, 16, device, table_dtype)[0], tables(33, 16, device)[1], backend=backend)


def shifted(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


STRIDED = {
    "misaligned": shifted,
    "every other channel": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "channels outermost": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "odd row stride": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
}


@pytest.mark.parametrize("how", STRIDED)
def test_any_strides_after_a_contiguous_call(backend, device, how):
    tensors = [*random_qkv(device, batch=2, q_len=9)[:2], *tables(9, 16, device)]
    wanted = ours(*tensors, backend=backend)
    for i in range(4):
        got = ours(*tensors[:i], STRIDED[how](tensors[i]), *tensors[i + 1 :], backend=backend)
        torch.testing.assert_close(got, wanted)


def test_broadcast_keys_and_gradients(backend, device):
    q, k, _ = random_qkv(device, batch=2, q_len=9)
    ones = q.new_ones(()).expand_as(q)
    assert_right(q, k[:1].expand_as(k), *tables(9, 16, device), backend=backend, douts=[ones, ones])


def test_offsets_move_both_positions(backend, device, ints):
    q, k, _ = random_qkv(device, q_len=9, kv_len=12)
    for seqs in (None, ww.Sequences(lengths=ints([7]))):
        assert_right(q, k, *tables(60, 16, device), backend=backend, seqs=seqs, offsets=(40, 21))


def draw_sequences(rng, ints, layout, lengths, form):
    """A `Sequences`, and the rows that hold it."""
    dtype, packed = rng.choice([torch.int32, torch.int64]), layout == "thd"
    rows, starts = (sum if packed else max)(lengths) + 3, None
    if "starts" in form and packed:
        starts, rows = [0] * len(lengths), 2
        for i in rng.sample(range(len(lengths)), len(lengths)):
            starts[i], rows = rows, rows + lengths[i] + rng.randrange(3)
        starts = ints(starts + [rows] * ("cu_seqlens" in form), dtype)
    elif "starts" in form:
        starts = ints([rng.randrange(rows - n + 1) for n in lengths], dtype)
    if "lengths" in form:
        return ww.Sequences(lengths=ints(lengths, dtype).repeat_interleave(2)[::2], starts=starts), rows
    return ww.Sequences(ints([0, *lengths], dtype).cumsum(0, dtype=dtype), starts=starts), rows


@pytest.mark.parametrize("form", ["cu_seqlens", "lengths", "cu_seqlens and starts", "lengths and starts"])
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_positions_restart_in_each_sequence_and_padding_never_leaks(backend, device, ints, layout, form):
    rng, long = random.Random(form), 270 if layout == "thd" else 40
    seqs, q_rows = draw_sequences(rng, ints, layout, [5, 0, long, 3, 1], form)
    kv_seqs, kv_rows = draw_sequences(rng, ints, layout, [2, 4, long + 9, 0, 1], form)
    batch = 1 if layout == "thd" else 5
    q, k, _ = random_qkv(device, batch=batch, q_len=q_rows, kv_len=kv_rows, heads=(1, 1), layout=layout)
    q, k = (x.masked_fill(padding_of(side, x, layout), math.nan) for x, side in ((q, seqs), (k, kv_seqs)))
    options = {"layout": layout, "seqs": seqs, "kv_seqs": kv_seqs, "bottom_right": form != "lengths"}
    assert_right(q, k, *tables(long + 9, 12, device), backend=backend, **options)


def test_only_the_keys_have_sequences(backend, device, ints):
    q, k, _ = random_qkv(device, batch=2, q_len=4, kv_len=30)
    kv_seqs = ww.Sequences(lengths=ints([20, 2]), starts=ints([10, 3]))
    assert_right(q, k, *tables(20, 16, device), backend=backend, kv_seqs=kv_seqs)


def test_more_sequences_than_are_looked_through_at_once(backend, device, ints):
    lengths = [(i % 40 == 0) * (1 + i % 7) for i in range(600)]
    q, k, _ = random_qkv(device, q_len=sum(lengths), heads=(1, 1), layout="thd")
    assert_right(q, k, *tables(7, 16, device), backend=backend, layout="thd", seqs=ww.Sequences(lengths=ints(lengths)))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"q_len": 0, "kv_len": 5}, {"q_len": 5, "kv_len": 0}], ids=str)
def test_empty_tensors(backend, device, shape):
    q, k, _ = random_qkv(device, **shape)
    assert_right(q, k, *tables(5, 16, device), backend=backend)


def test_no_sequences_no_pairs_and_no_positions(backend, device, ints):
    q, k, _ = random_qkv(device, layout="thd")
    for totals, table in (([0], (5, 16)), ([0, 33], (33, 0)), ([0, 0], (0, 16))):
        assert_right(q, k, *tables(*table, device), backend=backend, layout="thd", seqs=ww.Sequences(ints(totals)))


def test_bfloat16_tells_far_positions_apart(backend, device):
    q = torch.ones(1, 8, 1, 32, device=device, dtype=torch.bfloat16)
    got = ours(q, q, *tables(4104, 16, device, base=1e4), backend=backend, offsets=(4096, 4096))[0]
    exact = rotated(q.double(), q.double(), *tables(4104, 16, device, torch.float64, 1e4), offsets=(4096, 4096))[0]
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=1e-6)
    assert len(got[0].flatten(1).float().unique(dim=0)) == 8


def test_unchecked_bad_values_give_nan_past_the_tables_and_touch_nothing_else(backend, device, ints, monkeypatch):
    monkeypatch.setattr("warpwave.layers.rotary.execute.may_read_values", lambda device: False)
    q, k, _ = random_qkv(device, q_len=20, heads=(1, 1), layout="thd")
    cos, sin = tables(30, 16, device)
    seqs = ww.Sequences(lengths=ints([-4, 2**40, 5], torch.int64), starts=ints([3, 6, 2**31 - 1]))
    for got in ours(q, k, cos[:10], sin[:10], backend=backend, layout="thd", seqs=seqs):
        assert not got[:6].any()
        assert got[6:16].isfinite().all()
        assert got[16:].isnan().all()


@pytest.mark.parametrize(
    ("requested", "limit", "launches"),
    [
        ("portable", "reference", True),
        ("hopper", "", True),
        (None, "hopper", True),
        ("reference", "portable", False),
        (None, "reference", False),
    ],
)
def test_the_backend_is_the_one_asked_for(device, ints, monkeypatch, requested, limit, launches):
    pytest.importorskip("triton")
    monkeypatch.setenv("WARPWAVE_BACKEND", limit)
    queue, kernels = queues.queue_of(torch.empty(0, device=device).device), []
    # On the class: undone on the instance, it would leave a bound method there that hides later patches.
    monkeypatch.setattr(type(queue), "bind", lambda _, launch: lambda *buffers: kernels.append(launch.kernel.__name__))
    monkeypatch.setattr(reference, "rotate", lambda *args: kernels.append("reference"))
    for seqs in (None, ww.Sequences(lengths=ints([20]))):
        ours(*random_qkv(device)[:2], *tables(33, 16, device), backend=requested, seqs=seqs)
    assert kernels == (["rotary", "rotary_positions", "rotary"] if launches else ["reference"] * 2)


@pytest.mark.gpu
@pytest.mark.real_buffers
def test_past_two_to_the_31_elements_and_65535_batch_rows():
    q = torch.zeros(2**17 + 1, 8, 16, 128, device="cuda", dtype=torch.float16)
    k, (cos, sin) = q[:, :, :1], tables(8, 64, "cuda")
    q[-1].normal_()
    got = ours(q, k, cos, sin, backend="portable")
    torch.testing.assert_close([x[-1:] for x in got], list(ours(q[-1:], k[-1:], cos, sin, backend="reference")))
