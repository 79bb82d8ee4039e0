"""The head fused with its loss."""

import math
import random

import pytest
import torch
from torch.nn import functional

from tests.layers.gradients import DTYPES, assert_like_eager, differentiated, largest, normal
from tests.layers.rowwise import check_scores, squashed
from tests.quant.memory import peak_bytes
from warpwave.layers import lora
from warpwave.layers.cross_entropy import ops
from warpwave.layers.cross_entropy.execute import score
from warpwave.layers.cross_entropy.problem import Squash

pytestmark = pytest.mark.usefixtures("poisoned")
SQUASHES = (Squash(), Squash(1 / 3, 3.0), Squash(0.25), Squash(1 / 30, 30.0))
WIDTH, VOCABULARY = 24, 131


def head_of(weight, bias=None, squash=SQUASHES[0]):
    trained = [x for x in (weight, bias) if x is not None and x.requires_grad]
    return ops.Head(lambda x: functional.linear(x, weight, bias), lambda: trained, len(weight), squash)


def plain_loss(logits, labels, squash=SQUASHES[0], count=None):
    logits = squashed(logits, squash).to(torch.promote_types(logits.dtype, torch.float32))
    total = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")
    return total / ((labels != -100).sum() if count is None else count)


def problem(dtype, device, rows=(2, 5), trained=True):
    """x, the head's weight, and labels of which every third is ignored."""
    labels = torch.randint(VOCABULARY, rows)
    labels.view(-1)[1::3] = -100
    where = {"dtype": dtype, "device": device}
    weight = normal(VOCABULARY, WIDTH, **where, scale=0.4, trained=trained)
    return normal(*rows, WIDTH, **where), weight, labels.to(device)


def check(inputs, labels, backend, squash=SQUASHES[0], count=None, scale=1.0, autocast=None):
    return assert_like_eager(
        lambda x, *head: ops.cross_entropy(x, head_of(*head, squash=squash), labels, count, backend=backend),
        lambda *inputs: plain_loss(functional.linear(*inputs), labels, squash, count),
        inputs,
        torch.tensor(scale, device=labels.device),
        autocast,
    )


@pytest.fixture
def small_pieces(monkeypatch):
    """Of four rows in 16 bits, and two in float32."""
    monkeypatch.setattr(ops, "PIECE_BYTES", 8 * VOCABULARY)


@pytest.mark.parametrize("seed", range(12))
def test_scores_of_any_width_and_strides(seed, device, backend, launched):
    draw, width = random.Random(seed), (2, 131, 4096, 4097, 8200)[seed % 5]
    logits = normal(4, width + draw.choice([0, 3]), dtype=DTYPES[seed % 3], device=device, scale=4, trained=False)
    logits[1] = torch.nan
    labels = torch.tensor([0, -100, width - 1, draw.randrange(width)], device=device)
    check_scores(logits[:, :width], labels, SQUASHES[seed % 4], backend)
    assert launched == ["cross_entropy"] * 2 * (backend == "portable")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_huge_and_forbidden_logits(dtype, device, backend):
    logits = normal(3, 4200, dtype=dtype, device=device, trained=False)
    logits[0, :4100], logits[1], logits[2, 4150] = -math.inf, -60000, 60000
    for squash in SQUASHES[:2]:
        check_scores(logits, torch.tensor([4199, 5, 7], device=device), squash, backend)


def test_a_label_in_the_vocabulary_can_be_the_ignored_one(device, backend):
    logits = normal(3, 9, dtype=torch.float32, device=device, trained=False)
    check_scores(logits, torch.tensor([0, 3, 8], device=device), Squash(), backend, ignored=3)


def test_an_unchecked_label_outside_the_vocabulary_makes_only_its_row_nan(device, backend):
    logits = normal(5, 9, dtype=torch.bfloat16, device=device, trained=False)
    labels = torch.tensor([9, -1, 2**32 + 1, -(2**40), 1], device=device)
    losses, grad = score(logits, labels, -100, Squash(), torch.ones((), device=device), backend)
    for result in (losses, grad):
        assert result[:4].isnan().all()
        assert result[4].isfinite().all()


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("trained", ["x", "x weight bias", "weight"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_loss_and_its_gradients(dtype, trained, device, backend, launched):
    x, weight, labels = problem(dtype, device, trained="weight" in trained)
    bias = normal(VOCABULARY, dtype=dtype, device=device) if "bias" in trained else None
    x = x.detach().transpose(0, 1).requires_grad_("x" in trained)
    check((x, weight, bias), labels.T, backend, SQUASHES[len(trained.split()) - 1], scale=0.3)
    passes = {torch.float16: 6, torch.bfloat16: 3, torch.float32: 5}[dtype]
    assert launched == ["cross_entropy"] * passes * (backend == "portable")


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_autocast(dtype, device, backend):
    x, weight, labels = problem(torch.float32, device)
    check((x, weight), labels, backend, SQUASHES[1], scale=1024.0, autocast=dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_an_earlier_call_without_gradients_under_the_same_autocast_hides_none(dtype, device, backend):
    x, weight, labels = problem(torch.float32, device, rows=(3,))

    def second(x, weight):
        with torch.no_grad():
            ops.cross_entropy(x, head_of(weight), labels, backend=backend)
        return ops.cross_entropy(x, head_of(weight), labels, backend=backend)

    one = torch.ones((), device=device)
    assert_like_eager(second, lambda *x: plain_loss(functional.linear(*x), labels), (x, weight), one, dtype)


def test_a_loss_scale_saves_float16_gradients_that_would_underflow(device, backend):
    x, weight, labels = problem(torch.float16, device)
    _, dx, _ = check((x, weight), labels, backend, count=2**26, scale=2.0**24)
    assert largest(dx) > 0.05


def test_too_large_a_loss_scale_shows_in_the_gradients(device, backend):
    x, weight, labels = problem(torch.float16, device, rows=(3,))
    (ops.cross_entropy(x, head_of(weight), labels, backend=backend) * 2.0**24).backward()
    assert not x.grad.isfinite().all()


def test_an_upstream_factor_is_not_rounded_to_bfloat16(device):
    x, weight, labels = problem(torch.bfloat16, device, rows=(200,), trained=False)

    def total(factor):
        loss = ops.cross_entropy(x, head_of(weight), labels, backend="reference")
        return torch.autograd.grad(loss * factor, x)[0].double().abs().sum()

    assert float(total(1 / 3) / total(1)) == pytest.approx(1 / 3, rel=3e-4)  # In bfloat16 a third is off by 2e-3.


@pytest.mark.parametrize("kind", ["number", "host tensor", "device tensor"])
def test_accumulated_batches_give_the_gradients_of_one(kind, device, backend):
    x, weight, labels = problem(torch.float32, device, rows=(7,))
    count = (labels != -100).sum()
    count = {"number": int(count), "host tensor": count.cpu(), "device tensor": count[None]}[kind]

    def accumulated(x, weight):
        parts = zip(x.split([2, 5]), labels.split([2, 5]), strict=True)
        return sum(ops.cross_entropy(x, head_of(weight), own, count, backend=backend) for x, own in parts)

    one = torch.ones((), device=device)
    assert_like_eager(accumulated, lambda *x: plain_loss(functional.linear(*x), labels), (x, weight), one)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_nothing_to_score_gives_zeros(dtype, rows, device, backend):
    x, weight, labels = problem(dtype, device, rows=(rows,))
    loss = ops.cross_entropy(x, head_of(weight), labels.fill_(-100), backend=backend)
    assert not any(result.any() for result in (loss, *torch.autograd.grad(loss, (x, weight))))


@pytest.mark.usefixtures("small_pieces")
def test_without_gradients_the_loss_is_the_same(device, backend):
    x, weight, labels = problem(torch.float32, device, rows=(5,))
    want = plain_loss(functional.linear(x.double(), weight.double()), labels).item()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert float(ops.cross_entropy(x, head_of(weight), labels, backend=backend)) == pytest.approx(want, 2e-5)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_head_with_an_adapter_and_dropout(dtype, device, backend):
    x, weight, labels = problem(dtype, device, rows=(8,), trained=False)
    a, b = (normal(*shape, dtype=dtype, device=device, scale=0.3) for shape in ((4, WIDTH), (VOCABULARY, 4)))

    def project(x, a, b):
        return lora.linear(x, weight, None, lora.Adapter(a, b, 2.0, 0.5))

    def fused(x, a, b):
        head = ops.Head(lambda x: project(x, a, b), lambda: (a, b), VOCABULARY)
        return ops.cross_entropy(x, head, labels, backend=backend)

    def held(x, a, b):
        return plain_loss(torch.cat([project(piece, a, b) for piece in x.split(8 // dtype.itemsize)]), labels)

    results = []
    for function in (fused, held):
        torch.manual_seed(1)
        results.append(differentiated(function, (x, a, b), torch.ones((), device=device)))
    for got, want in zip(*results, strict=True):
        assert largest(got - want) <= max(3 * torch.finfo(dtype).eps, 2e-5) * largest(want)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
def test_narrow_labels_mean_the_same(dtype, device, backend):
    x, weight = (normal(rows, 8, dtype=torch.float32, device=device) for rows in (3, 300))
    labels = torch.tensor([156, 255, 0])  # -100 wraps to the first in a byte.
    got, want = (ops.cross_entropy(x, head_of(weight), y, backend=backend) for y in (labels.to(dtype), labels))
    assert got == want


def test_bad_input_is_named(device, backend, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    x, weight, labels = problem(torch.float32, device, rows=(3,))
    head = head_of(weight)
    for arguments, message in (
        ((x, head, labels[1:]), "an integer for each of 3 rows"),
        ((x, head, labels.float()), "the labels are torch.float32"),
        ((x, head, torch.full_like(labels, VOCABULARY)), "a label is 131; each must be -100 or lie in 0 to 130"),
        ((x, head, torch.full_like(labels, -1)), "a label is -1"),
        ((x.double(), head, labels), "x is torch.float64"),
        ((x, head, labels, torch.ones(2)), r"count has shape \(2,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.cross_entropy(*arguments, backend=backend)


@pytest.mark.real_buffers
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_logits_are_never_held(dtype, device, monkeypatch):
    monkeypatch.setattr(ops, "PIECE_BYTES", 2**18)
    x, weight = (normal(2048, 8, dtype=dtype, device=device) for _ in "xw")
    labels = torch.randint(2048, (2048,), device=device)
    peak = peak_bytes(lambda: ops.cross_entropy(x, head_of(weight), labels, backend="reference").backward(), device)
    assert peak < 2048 * 2048 * 2 / 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_real_vocabulary_takes_two_pieces_of_memory(dtype, device, room_on_the_gpu):
    room_on_the_gpu(4)
    x = normal(8192, 512, dtype=dtype, device=device)
    head = head_of(normal(128256, 512, dtype=dtype, device=device, scale=0.05, trained=False))
    labels = torch.randint(128256, (8192,), device=device)
    peak = peak_bytes(lambda: ops.cross_entropy(x, head, labels, backend="portable").backward(), device)
    assert peak < 2.25 * ops.PIECE_BYTES  # All the logits are 7.8 pieces.


@pytest.mark.gpu
@pytest.mark.parametrize("squash", SQUASHES[::3], ids=["plain", "capped"])
def test_a_real_vocabulary_gives_the_right_values(squash, device, room_on_the_gpu):
    room_on_the_gpu(12)
    where = {"dtype": torch.bfloat16, "device": device}
    x, weight = normal(1100, 128, **where), normal(128256, 128, **where, scale=0.2)
    check((x, weight), torch.randint(128256, (1100,), device=device), "portable", squash)


@pytest.mark.gpu
def test_past_two_billion_logits(device, room_on_the_gpu):
    room_on_the_gpu(10)
    logits = torch.zeros(2**31 // 128256 + 3, 128256, dtype=torch.bfloat16, device=device)
    labels, one = torch.randint(128256, (len(logits),), device=device), torch.ones((), device=device)
    logits[-2:].normal_()
    whole, tail = (score(logits[i:], labels[i:], -100, Squash(), one, "portable") for i in (0, -2))
    assert all(torch.equal(x[-2:], y) for x, y in zip(whole, tail, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_host_never_waits(dtype, device, monkeypatch):
    monkeypatch.delenv("WARPWAVE_CHECK", raising=False)
    x, weight, labels = problem(dtype, device)
    try:
        for mode in ("default", "error"):  # The first call compiles.
            torch.cuda.set_sync_debug_mode(mode)
            for count in (None, 7):
                ops.cross_entropy(x, head_of(weight), labels, count, backend="portable").backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
