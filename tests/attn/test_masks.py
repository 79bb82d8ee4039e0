"""The ready-made masks, against loops over every pair of positions."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import warpwave as ww
from tests.attn.variants import thinned
from warpwave import masks

BATCH, HEADS, HEIGHT, WIDTH = 2, 2, 5, 7
LENGTH = HEIGHT * WIDTH
IDS = [[0] * 9 + [4] * 20 + [0] * 6, [3] * 1 + [1] * 34]


def nearest(centre, count, extent):
    """The `count` places nearest to `centre`; of two equally near, the earlier."""
    return sorted(range(extent), key=lambda place: (abs(place - centre), place))[:count]


def neighbours(rows, columns):
    return lambda b, i, j: (
        j // WIDTH in nearest(i // WIDTH, rows, HEIGHT) and j % WIDTH in nearest(i % WIDTH, columns, WIDTH)
    )


# Each is made from a function that puts ints on the device, and set beside the rule it should follow.
CASES = {
    "causal": (lambda ints: masks.causal(), lambda b, i, j: j <= i),
    "window": (lambda ints: masks.window(3, 1), lambda b, i, j: j in range(i - 3, i + 2)),
    "window of one key": (lambda ints: masks.window(0, 0), lambda b, i, j: i == j),
    "window open behind": (lambda ints: masks.window(None, 2), lambda b, i, j: j < i + 3),
    "window open ahead": (lambda ints: masks.window(np.int32(2), None), lambda b, i, j: j > i - 3),
    "window open": (lambda ints: masks.window(None, None), lambda b, i, j: True),
    "prefix": (lambda ints: masks.prefix_lm(9), lambda b, i, j: j <= max(i, 8)),
    "prefix in a tensor": (lambda ints: masks.prefix_lm(ints(9)), lambda b, i, j: j <= max(i, 8)),
    "prefix by sequence": (lambda ints: masks.prefix_lm(ints([0, 20])), lambda b, i, j: j <= max(i, (-1, 19)[b])),
    "documents": (lambda ints: masks.documents(ints(IDS[0])), lambda b, i, j: IDS[0][i] == IDS[0][j]),
    "documents by sequence": (lambda ints: masks.documents(ints(IDS)), lambda b, i, j: IDS[b][i] == IDS[b][j]),
    "chunks": (lambda ints: masks.chunks(8), lambda b, i, j: j in range(i - i % 8, i - i % 8 + 8)),
    "neighbourhood": (lambda ints: masks.neighbourhood(HEIGHT, WIDTH, 3), neighbours(3, 3)),
    "even neighbourhood": (lambda ints: masks.neighbourhood(HEIGHT, WIDTH, (2, 4)), neighbours(2, 4)),
    "whole column": (lambda ints: masks.neighbourhood(HEIGHT, WIDTH, (HEIGHT, 1)), neighbours(HEIGHT, 1)),
    "all of none": (lambda ints: masks.all_of(), lambda b, i, j: True),
    "any of none": (lambda ints: masks.any_of(), lambda b, i, j: False),
    "nested": (
        lambda ints: masks.any_of(
            masks.all_of(masks.causal(), masks.documents(ints(IDS)), masks.window(4, 4)), lambda b, h, i, j: j == 2
        ),
        lambda b, i, j: j == 2 or (i - 4 <= j <= i and IDS[b][i] == IDS[b][j]),
    ),
}


def by_loops(rule):
    seen = [rule(*at) for at in itertools.product(range(BATCH), range(LENGTH), range(LENGTH))]
    return torch.tensor(seen).view(BATCH, 1, LENGTH, LENGTH).expand(-1, HEADS, -1, -1)


def seen_by(attend, device):
    """With equal scores and one-hot values, the output is positive just where a key is seen."""
    q = torch.zeros(BATCH, HEADS, LENGTH, 64, device=device, dtype=torch.float16)
    v = torch.eye(LENGTH, 64).to(q).expand(BATCH, HEADS, -1, -1)
    return attend(q, q, v)[..., :LENGTH].cpu() > 0


@thinned("name", CASES, gpu=["neighbourhood", "nested"])
def test_attention_sees_just_the_keys_that_the_mask_names(name, backend, device, ints):
    make, rule = CASES[name]
    seen = seen_by(lambda *qkv: ww.attention(*qkv, layout="bhsd", mask=make(ints), backend=backend), device)
    assert torch.equal(seen, by_loops(rule))


@pytest.mark.parametrize("name", CASES)
def test_the_masks_work_in_flex_attention(name):
    make, rule = CASES[name]
    assert torch.equal(create_mask(make(torch.tensor), BATCH, HEADS, LENGTH, LENGTH, device="cpu"), by_loops(rule))


@pytest.mark.real_buffers
def test_a_mask_may_be_made_inside_a_compiled_function_from_its_shapes(device, ints):
    def attend(q, k, v, ids):
        length = q.shape[2]
        local = masks.all_of(masks.window(length // 8, None), masks.documents(ids), masks.chunks(length // 2))
        image = masks.all_of(masks.neighbourhood(length // WIDTH, WIDTH, 3), masks.prefix_lm(length // 4))
        return ww.attention(q, k, v, layout="bhsd", mask=masks.any_of(local, image), backend="reference")

    def rule(b, i, j):
        local = j >= i - LENGTH // 8 and IDS[b][i] == IDS[b][j] and i // (LENGTH // 2) == j // (LENGTH // 2)
        return local or (neighbours(3, 3)(b, i, j) and (j <= i or j < LENGTH // 4))

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(seen_by(lambda *qkv: compiled(*qkv, ints(IDS)), device), by_loops(rule))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: masks.window(-1, 0), ValueError, "left is -1; it must be at least 0"),
        (lambda: masks.window(0, 1.5), TypeError, "right must be an int, not float"),
        (lambda: masks.window(True, 0), TypeError, "left must be an int, not bool"),
        (lambda: masks.prefix_lm(-2), ValueError, "prefix_length is -2"),
        (lambda: masks.prefix_lm([1, 2]), TypeError, "prefix_length must be an int, not list"),
        (lambda: masks.prefix_lm(torch.ones(2)), ValueError, r"prefix_length is torch.float32 .* \(B,\) ints"),
        (lambda: masks.prefix_lm(torch.ones(2, 1).int()), ValueError, r"prefix_length .* shape \(2, 1\)"),
        (lambda: masks.documents([0, 1]), TypeError, "ids must be a tensor, not list"),
        (lambda: masks.documents(torch.ones(4).bool()), ValueError, "ids is torch.bool"),
        (lambda: masks.documents(torch.ones(1, 1, 4).int()), ValueError, r"must be \(L,\) or \(B, L\) ints"),
        (lambda: masks.chunks(0), ValueError, "size is 0; it must be at least 1"),
        (lambda: masks.chunks(torch.tensor(4)), TypeError, "size must be an int, not Tensor"),
        (lambda: masks.neighbourhood(0, 4, 1), ValueError, "height is 0"),
        (lambda: masks.neighbourhood(4, 6, 5), ValueError, "kernel is 5 x 5, which does not fit .* 4 x 6"),
        (lambda: masks.neighbourhood(4, 6, (3, 7)), ValueError, "kernel is 3 x 7"),
        (lambda: masks.neighbourhood(4, 6, (3, 0)), ValueError, "kernel is 0"),
        (lambda: masks.neighbourhood(4, 6, (3, 3, 3)), ValueError, r"an int or \(rows, columns\)"),
        (lambda: masks.all_of([masks.causal()]), TypeError, "all_of takes functions .* not a list"),
        (lambda: masks.any_of(torch.ones(2, 2).bool()), TypeError, "any_of takes functions .* not a Tensor"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_module_is_reached_from_the_package_and_lists_all_its_masks():
    defined = [name for name, x in vars(ww.masks).items() if getattr(x, "__module__", "") == masks.__name__]
    assert sorted(name for name in defined if not name.startswith("_")) == masks.__all__
