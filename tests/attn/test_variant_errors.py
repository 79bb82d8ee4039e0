"""A bad value for a variant's option gets one line that names it, from `attention` and `explain` alike."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.variants import key_table, looked_up, same_document

X = torch.zeros(2, 8, 4, 16)
Z = torch.zeros
META = {"device": "meta"}


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def holes(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx) % 3 == 0


def by_head(b, h, q_idx, kv_idx):
    return kv_idx % 4 == h


def assert_refused(kind, message, x=X, calls=(ww.attention, ww.explain), **options):
    for call in calls:
        with pytest.raises(kind, match=message) as raised:
            call(x, x, x, **options)
        assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("dropout", value) for value in (-0.1, 1.0, 1.5, math.nan, math.inf)),
        *(("softcap", value) for value in (0.0, -1.0, math.nan, math.inf)),
        *(("alibi", Z(shape)) for shape in ((), (2,), (3, 4), (4, 2), (2, 4, 1))),
        *(("sinks", Z(shape)) for shape in ((), (2,), (2, 4), (4, 1))),
        *(("bias", Z(shape)) for shape in ((7,), (9, 8), (2, 8, 8), (3, 1, 8, 8), (2, 8, 4, 8), (1, 2, 4, 8, 8), (0,))),
        *(("mask", Z(shape).bool()) for shape in ((9,), (2, 8), (2, 8, 8), (1, 2, 4, 8, 8))),
        *((name, Z(4, dtype=torch.int64)) for name in ("alibi", "sinks")),
        *(("bias", Z(8, 8, dtype=dtype)) for dtype in (torch.bool, torch.int32, torch.complex64)),
        *(("mask", Z(8, 8, dtype=dtype)) for dtype in (torch.float32, torch.int64)),
        *((name, Z(4, **META)) for name in ("alibi", "sinks")),
        ("bias", Z(8, 8, **META)),
        ("mask", Z(8, 8, **META).bool()),
        ("mask", same_document(Z(8, **META))),
        ("mask", same_document(Z(7))),
        ("score_mod", key_table(Z(4, 8, **META))),
        ("score_mod", key_table(Z(2, 8))),
        ("score_mod", key_table(Z(4, 7))),
        ("score_mod", lambda score, b, h, q_idx, kv_idx: score + Z(0)[q_idx - 1]),
    ],
    ids=lambda x: f"{x.dtype}{list(x.shape)}{x.device}" if torch.is_tensor(x) else None,
)
def test_wrong_values(name, value):
    assert_refused(ValueError, name, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("dropout", "softcap") for value in ("0.1", torch.tensor(0.1), [0.1])),
        ("dropout", None),
        *((name, value) for name in ("alibi", "sinks", "bias") for value in (0.5, [0.5] * 4, True)),
        *(("rotary", value) for value in (0.5, (Z(8, 8), Z(8, 8)))),
        *(("mask", value) for value in (True, "causal", [[True]], lambda q_idx, kv_idx: q_idx >= kv_idx)),
        ("mask", lambda b, h, q_idx, kv_idx: q_idx * 0.5),
        *(("score_mod", value) for value in (0.5, Z(8, 8), causal, lambda score, b, h, q_idx, kv_idx: None)),
    ],
)
def test_wrong_types(name, value):
    assert_refused(TypeError, name, **{name: value})


def test_a_python_if_is_shown_its_rewriting():
    score_mod = lambda score, b, h, q_idx, kv_idx: score if q_idx > kv_idx else 0  # noqa: E731
    assert_refused(TypeError, r"score_mod.*torch\.where", score_mod=score_mod)


@pytest.mark.parametrize("name", ["bias", "mask", "score_mod", "blocks"])
def test_something_narrower_than_the_longest_sequence(name):
    options = {
        "bias": lambda: {"bias": Z(4, 5)},
        "mask": lambda: {"mask": Z(5, 4).bool()},
        "score_mod": lambda: {"score_mod": key_table(Z(4, 4))},
        "blocks": lambda: {"mask": ww.block_mask(holes, None, None, 4, 5, device="cpu")},
    }[name]()
    seqs = ww.Sequences(torch.tensor([0, 5, 8]))
    assert_refused(ValueError, next(iter(options)), X[0], [ww.attention], layout="thd", seqs=seqs, **options)


@pytest.mark.parametrize("function", [causal, holes])
@pytest.mark.parametrize(
    "built_for", [(None, None, 128, 128), (None, None, 8, 7), (None, None, 1, 8), (3, None, 8, 8), (None, 2, 8, 8)]
)
def test_a_block_mask_built_for_another_call(function, built_for):
    assert_refused(ValueError, "block mask", mask=ww.block_mask(function, *built_for, device="cpu"))


def test_a_block_mask_that_was_told_to_ignore_an_axis_which_it_reads():
    with pytest.raises(ValueError, match="head"):
        ww.attention(X, X, X, mask=ww.block_mask(by_head, None, None, 8, 8, device="cpu"))


def test_a_block_mask_on_another_device():
    assert_refused(ValueError, "mask.*device", X.to("meta"), mask=ww.block_mask(holes, None, None, 8, 8, device="cpu"))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((Z(8, 8).bool(), None, None, 8, 8), TypeError, "mask"),
        ((lambda q_idx, kv_idx: q_idx >= kv_idx, None, None, 8, 8), TypeError, "b, h, q_idx, kv_idx"),
        ((holes, -1, None, 8, 8), ValueError, "batch"),
        ((holes, None, -1, 8, 8), ValueError, "heads"),
        ((holes, None, None, -8, 8), ValueError, "q_len"),
        ((holes, None, None, 8, 8.0), TypeError, "kv_len"),
        ((holes, None, None, None, 8), TypeError, "q_len"),
        ((holes, True, None, 8, 8), TypeError, "batch"),
        ((same_document(Z(7)), None, None, 8, 8), ValueError, "8 (queries|keys)"),
        ((looked_up(Z(2, 4, 1, 1).bool(), 8), 3, 4, 8, 8), ValueError, "3 sequences"),
        ((same_document(Z(8, **META)), None, None, 8, 8), ValueError, "device"),
    ],
)
def test_building_a_block_mask(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ww.block_mask(*arguments, device="cpu")
