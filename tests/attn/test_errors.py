"""Bad input gets one line that names the cause."""

import pytest
import torch

import warpwave as ww

T = torch.tensor
SHAPE = (2, 8, 4, 16)


def zeros(shape=SHAPE, **kwargs):
    return torch.zeros(shape, **kwargs)


def packed(**options):
    return {"q": zeros(SHAPE[1:]), "k": zeros(SHAPE[1:]), "v": zeros(SHAPE[1:]), "layout": "thd", **options}


SPAN = zeros((2, 8), dtype=torch.int32)
WRONG = [
    ({"layout": "hbsd"}, "layout is 'hbsd'"),
    ({"align": "top"}, "align is 'top'"),
    ({"backend": "cudnn"}, "backend is 'cudnn'"),
    ({"q": zeros(SHAPE[1:])}, r"q has shape \(8, 4, 16\).*batch, length, heads, dim"),
    ({"q": zeros((2, 8, 6, 16))}, "6 heads, which must be a multiple of the 4 heads of k"),
    ({"k": zeros((1, 8, 4, 16))}, "same batch size"),
    ({"v": zeros((2, 9, 4, 16))}, "k and v must have the same length"),
    ({"v": zeros((2, 8, 2, 16))}, "same number of heads"),
    ({"k": zeros((2, 8, 4, 8))}, "q and k must have the same head dim"),
    ({"v": zeros((2, 8, 4, 0))}, "head dim cannot be 0"),
    ({"v": zeros(dtype=torch.bfloat16)}, "q has dtype float32 but v has bfloat16.*autocast"),
    ({"q": zeros(dtype=torch.float64)}, "q has dtype float64"),
    ({"k": zeros(dtype=torch.int32)}, "k has dtype int32"),
    ({"k": zeros(device="meta")}, "q is on device cpu but k is on meta"),
    ({"window": 5}, r"window is 5.*\(left, right\)"),
    ({"window": (-1, 0)}, "window has a bound of -1.*None"),
    ({"layout": ["b", "s"]}, "layout is"),
    ({"scale": float("nan")}, "scale is nan"),
    (packed(), "'thd' needs seqs"),
    ({"seqs": ww.Sequences(lengths=T([1, 2, 3]))}, "seqs describes 3 sequences.*q has 2"),
    ({"seqs": ww.Sequences(lengths=T([1.0, 2.0]))}, "seqs.lengths must be a 1-D int32 or int64"),
    ({"seqs": ww.Sequences(T([[0, 1, 2]]))}, "seqs.cu_seqlens must be a 1-D"),
    ({"seqs": ww.Sequences(lengths=T([1, 2], device="meta"))}, "seqs.lengths is on meta"),
    ({"seqs": ww.Sequences(lengths=T([1, 2]), starts=T([0]))}, "seqs.starts has 1 entries for 2"),
    ({"seqs": ww.Sequences(lengths=T([1, 9]))}, "sequence 1 .* length 9, but q has 8 rows"),
    ({"seqs": ww.Sequences(lengths=T([1, -2]))}, r"lengths\[1\] is -2"),
    ({"kv_seqs": ww.Sequences(lengths=T([1, 2]), starts=T([0, 7]))}, "kv_seqs: sequence 1 starts at row 7"),
    ({"seqs": ww.Sequences(lengths=T([1, 5]), max_length=4)}, "max_length is 4, but sequence 1 has length 5"),
    (packed(seqs=ww.Sequences(T([], dtype=torch.int32))), "cu_seqlens is empty"),
    (packed(seqs=ww.Sequences(T([0, 5, 3]))), "cu_seqlens decreases from 5 to 3"),
    (packed(seqs=ww.Sequences(T([2, 5]))), "cu_seqlens starts at 2"),
    (packed(seqs=ww.Sequences(T([0, 5, 9]))), "but q has 8 rows"),
    (packed(seqs=ww.Sequences(T([0, 4, 8]), starts=T([0, 3]))), "sequences 0 and 1 overlap"),
    (packed(seqs=ww.Sequences(T([0, 8])), kv_seqs=ww.Sequences(T([0, 4, 8]))), "kv_seqs describes 2.*seqs has 1"),
    (packed(seqs=ww.Sequences(T([0, 5, 8])), mask=ww.KeySpans(SPAN[:, :4], SPAN[:, :4])), "mask.first is 4 wide"),
    ({"mask": ww.KeySpans(SPAN[:, :7], SPAN)}, r"mask.first has shape \(2, 7\); it must be \(2, 8\)"),
    ({"mask": ww.KeySpans(SPAN, SPAN.float())}, "mask.end has dtype float32"),
    ({"mask": ww.KeySpans(SPAN, SPAN, SPAN[0])}, r"mask.valid has shape \(8,\)"),
]
WRONG_TYPE = [
    ({"window": (1.5, 0)}, "bound of window must be an int or None, not float"),
    ({"window": (True, 0)}, "bound of window must be an int or None, not bool"),
    ({"q": [1.0]}, "must be tensors, not list"),
    ({"seqs": T([0, 8])}, "seqs must be a ww.Sequences"),
    ({"scale": T(1.0)}, "scale must be a number"),
]
LACKING = [
    ({"v": zeros((2, 8, 4, 520))}, "v has head dim 520; the limit is 512"),
    ({"backend": "hopper"}, "backend 'hopper' cannot run this call: it needs an H100"),
]
CASES = [
    (kind, *case)
    for kind, cases in ((ValueError, WRONG), (TypeError, WRONG_TYPE), (NotImplementedError, LACKING))
    for case in cases
]


@pytest.mark.parametrize(("kind", "arguments", "message"), CASES, ids=[case[2] for case in CASES])
def test_attention(kind, arguments, message):
    with pytest.raises(kind, match=message) as raised:
        ww.attention(**{"q": zeros(), "k": zeros(), "v": zeros(), **arguments})
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: ww.Sequences(), ValueError, "needs cu_seqlens or lengths"),
        (lambda: ww.Sequences(T([0, 1]), lengths=T([1])), ValueError, "not both"),
        (lambda: ww.Sequences([0, 1]), TypeError, "cu_seqlens must be a tensor, not list"),
        (lambda: ww.Sequences(T([0, 1]), max_length=-1), ValueError, "max_length is -1"),
        (lambda: ww.Sequences(T([0, 1]), max_length=1.0), TypeError, "max_length must be an int"),
        (lambda: torch.vmap(ww.attention)(*zeros((3, 0, *SHAPE))), ValueError, "axis of size 0"),
        (lambda: ww.KeySpans(SPAN, 3), TypeError, "end must be a tensor"),
        (lambda: ww.explain(zeros(), zeros(), zeros(), casual=True), TypeError, "casual"),
        (lambda: ww.explain(zeros(), zeros(), zeros(), dropout=1.5), ValueError, "dropout"),
    ],
)
def test_everything_else(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_an_unknown_backend_in_the_environment(monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "fast")
    with pytest.raises(ValueError, match="WARPWAVE_BACKEND is 'fast'"):
        ww.attention(zeros(), zeros(), zeros())


@pytest.mark.gpu
def test_values_on_a_gpu_are_checked_only_on_request(monkeypatch):
    x, seqs = zeros(device="cuda", dtype=torch.float16), ww.Sequences(lengths=T([1, 9], device="cuda"))
    assert not ww.attention(x, x, x, seqs=seqs).any()
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    with pytest.raises(ValueError, match="length 9"):
        ww.attention(x, x, x, seqs=seqs)
    with pytest.raises(ValueError, match="q is on device cuda:0 but k is on cpu"):
        ww.attention(x, x.cpu(), x)
