"""`rotary=` in `ww.attention`. The rotation itself is tested in tests/layers."""

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import NAMES, assert_within_contract, eager, poison, random_qkv, with_gradients
from tests.layers.rotary_oracle import rotated, tables


def assert_right(q, k, v, rotary, *, backend, **options):
    placing = {name: options[name] for name in ("layout", "seqs", "kv_seqs") if name in options}
    placing |= {"interleaved": rotary.interleaved, "bottom_right": options.get("align") != "top_left"}

    def plain(q, k, v):
        return eager(*rotated(q, k, rotary.cos, rotary.sin, **placing), v, **options)

    def ours(*x):
        return ww.attention(*x, rotary=rotary, return_lse=True, backend=backend, **options)

    tensors = (q, k, v, torch.randn_like(q))
    got, exact = with_gradients(ours, *tensors), with_gradients(plain, *(x.double() for x in tensors))
    for results in zip(NAMES, got, exact, with_gradients(plain, *tensors), strict=True):
        assert_within_contract(*results)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "align", "interleaved"),
    [(9, 40, "bottom_right", False), (9, 40, "top_left", True), (40, 9, "bottom_right", True)],
)
def test_a_query_has_the_position_of_its_diagonal(backend, device, q_len, kv_len, align, interleaved):
    qkv = random_qkv(device, q_len=q_len, kv_len=kv_len, heads=(2, 1), layout="bhsd", dtype=torch.bfloat16)
    assert_right(*qkv, ww.Rotary(*tables(40, 12, device), interleaved), backend=backend, layout="bhsd", align=align)


def test_packed_sequences_with_nan_between_them(backend, device, ints):
    # The tables are as long as the longest sequence, which has no keys.
    seqs = ww.Sequences(lengths=ints([5, 9, 3]), starts=ints([18, 0, 11]))
    kv_seqs = ww.Sequences(ints([0, 8, 8, 10]))
    qkv = poison(*random_qkv(device, q_len=24, kv_len=12, layout="thd"), seqs, kv_seqs)
    assert_right(*qkv, ww.Rotary(*tables(9, 16, device)), backend=backend, layout="thd", seqs=seqs, kv_seqs=kv_seqs)


@pytest.mark.parametrize("interleaved", [False, True])
def test_prefill_and_then_decode_equal_one_causal_call(backend, device, interleaved):
    q, k, v = random_qkv(device, q_len=40, heads=(1, 1))
    rotary = ww.Rotary(*tables(40, 16, device), interleaved)
    steps = [
        ww.attention(q[:, first:end], k[:, :end], v[:, :end], causal=True, rotary=rotary, backend=backend)
        for first, end in zip([0, *range(33, 40)], range(33, 41), strict=True)
    ]
    exact, in_dtype = (
        eager(*rotated(q.to(t), k.to(t), rotary.cos, rotary.sin, interleaved=interleaved), v.to(t), causal=True)[0]
        for t in (torch.float64, q.dtype)
    )
    assert_within_contract("out", torch.cat(steps, 1), exact, in_dtype)


@pytest.mark.real_buffers
def test_one_compiled_graph_serves_every_packing_under_autocast(backend, device, ints):
    def attend(q, k, v, totals, cos, sin):
        with torch.autocast(device, torch.bfloat16):
            options = {"layout": "thd", "seqs": ww.Sequences(totals), "rotary": ww.Rotary(cos, sin), "causal": True}
            return ww.attention(q, k, v, return_lse=True, backend=backend, **options)

    torch._dynamo.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for totals in ([0, 4, 30], [0, 9, 9, 41]):
        q, k, v = random_qkv(device, q_len=totals[-1], layout="thd", dtype=torch.float32)
        rest = (ints(totals), *tables(totals[-1] + 5, 16, device))
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, wanted = (with_gradients(lambda *x, f=f, r=rest: f(*x, *r), q, k, v, v) for f in (compiled, attend))
        torch.testing.assert_close(got, wanted, rtol=2**-7, atol=1e-5)


BAD_TABLES = [
    (lambda cos, sin: (cos, sin), TypeError, r"rotary must be a ww\.Rotary"),
    (lambda cos, sin: ww.Rotary(cos, None), TypeError, "sin must be a tensor"),
    (lambda cos, sin: ww.Rotary(cos[None], sin[None]), ValueError, r"rotary\.cos has shape \(1, 33, 16\)"),
    (lambda cos, sin: ww.Rotary(cos, sin[:, :8]), ValueError, r"but rotary\.sin \(33, 8\)"),
    (lambda cos, sin: ww.Rotary(cos.repeat(1, 2), sin.repeat(1, 2)), ValueError, "64 channels, but the head dim is 32"),
    (lambda cos, sin: ww.Rotary(cos, sin.long()), ValueError, r"rotary\.sin has dtype torch\.int64"),
    (lambda cos, sin: ww.Rotary(cos, sin.to("meta")), ValueError, r"rotary\.sin is on meta"),
    (lambda cos, sin: ww.Rotary(cos[:32], sin[:32]), ValueError, "32 positions, but a key lies at position 32"),
    (lambda cos, sin: ww.Rotary(cos, sin.requires_grad_()), NotImplementedError, r"rotary\.sin requires gradients"),
]


@pytest.mark.parametrize("call", ["attention", "explain"])
@pytest.mark.parametrize(("make", "error", "message"), BAD_TABLES)
def test_bad_tables_are_named(device, call, make, error, message):
    with pytest.raises(error, match=message):
        getattr(ww, call)(*random_qkv(device), rotary=make(*tables(33, 16, device)))


def test_tables_that_require_gradients_serve_when_none_are_recorded(device):
    qkv, (cos, sin) = random_qkv(device), tables(33, 16, device)
    with torch.no_grad():
        got = ww.attention(*qkv, rotary=ww.Rotary(torch.nn.Parameter(cos), sin))
    assert torch.equal(got, ww.attention(*qkv, rotary=ww.Rotary(cos, sin)))


def test_tables_must_reach_the_most_negative_query(device):
    with pytest.raises(ValueError, match="a query lies at position -30, which needs 31"):
        ww.attention(*random_qkv(device, kv_len=3), rotary=ww.Rotary(*tables(30, 16, device)))


def test_tables_must_reach_the_longest_sequence_where_lengths_may_be_read(backend, device, ints, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    qkv, options = random_qkv(device, layout="thd"), {"rotary": ww.Rotary(*tables(20, 16, device)), "backend": backend}
    assert ww.attention(*qkv, layout="thd", seqs=ww.Sequences(ints([0, 20, 33])), **options).isfinite().all()
    with pytest.raises(ValueError, match="20 positions, but a key lies at position 20"):
        ww.attention(*qkv, layout="thd", seqs=ww.Sequences(ints([0, 21, 33])), **options)


BAD_CALLS = {
    "rank": lambda q, k, v, ints: ((q[0], k, v), {}),
    "dtype": lambda q, k, v, ints: ((q.double(), k.double(), v.double()), {}),
    "two dtypes": lambda q, k, v, ints: ((q, k.float(), v), {}),
    "device": lambda q, k, v, ints: ((q, k.to("meta"), v), {}),
    "batch": lambda q, k, v, ints: ((q, k[:1], v), {}),
    "dim": lambda q, k, v, ints: ((q, k[..., :8], v), {}),
    "no dim": lambda q, k, v, ints: ((q[..., :0], k[..., :0], v), {}),
    "heads": lambda q, k, v, ints: ((q[:, :, :1], k, v), {}),
    "no seqs": lambda q, k, v, ints: ((q[0], k[0], v[0]), {"layout": "thd"}),
    "count": lambda q, k, v, ints: ((q, k, v), {"seqs": ww.Sequences(lengths=ints([1, 2, 3]))}),
    "no totals": lambda q, k, v, ints: ((q[0], k[0], v[0]), {"layout": "thd", "seqs": ww.Sequences(ints([]))}),
    "float lengths": lambda q, k, v, ints: ((q, k, v), {"kv_seqs": ww.Sequences(lengths=ints([1, 2]).float())}),
    "starts": lambda q, k, v, ints: ((q, k, v), {"seqs": ww.Sequences(lengths=ints([1, 2]), starts=ints([0]))}),
    "too long": lambda q, k, v, ints: ((q, k, v), {"seqs": ww.Sequences(lengths=ints([1, 99]))}),
    "backend": lambda q, k, v, ints: ((q, k, v), {"backend": "ampere"}),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_a_bad_call_gets_the_error_it_would_without_rotary(device, ints, monkeypatch, fault):
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    qkv, options = BAD_CALLS[fault](*random_qkv(device, batch=2, dims=(32, 16)), ints)
    messages = []
    for rotary in (None, ww.Rotary(*tables(33, 16, device))):
        with pytest.raises(ValueError) as raised:
            ww.attention(*qkv, rotary=rotary, **options)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
