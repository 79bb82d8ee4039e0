"""`varlen_attn`, and the kernels that PyTorch's own reaches through its hook."""

import functools
import inspect
import itertools
import random

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right

from tests.compat.sdpa.comparing import assert_matches, eager, randn, shares_memory
from warpwave.compat import sdpa
from warpwave.compat.sdpa import _flash
from warpwave.runtime import backends


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def band(q_len, kv_len, window):
    distance = torch.arange(kv_len) - torch.arange(q_len)[:, None] - (kv_len - q_len)
    return ((distance >= -window[0]) | (window[0] < 0)) & ((distance <= window[1]) | (window[1] < 0))


def one_by_one(q, k, v, q_lens, kv_lens, window, used=None):
    outs = []
    for *tensors, n in zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), used or kv_lens, strict=True):
        q, k, v = (x.transpose(0, 1) for x in tensors)
        outs.append(eager(q, k[:, :n], v[:, :n], band(q.shape[1], n, window)).transpose(0, 1))
    return torch.cat(outs)


def described(q_lens, kv_lens, device="cpu"):
    cu_seq_q, cu_seq_k = offsets(q_lens, device), offsets(kv_lens, device)
    return {"cu_seq_q": cu_seq_q, "cu_seq_k": cu_seq_k, "max_q": max(q_lens), "max_k": max(kv_lens)}


def test_the_signature_starts_as_the_installed_one():
    theirs, ours = (inspect.signature(x.varlen_attn).parameters.values() for x in (varlen, sdpa))
    assert [(x.name, x.kind, x.default) for x in ours][: len(theirs)] == [(x.name, x.kind, x.default) for x in theirs]


def test_each_backend_matches_and_copies_nothing(backend, device, reached):
    q_lens, kv_lens = [20, 1, 45], [33, 9, 45]
    q, k, v = (randn(device, sum(lengths), 2, 64) for lengths in (q_lens, kv_lens, kv_lens))
    ours = functools.partial(sdpa.varlen_attn, **described(q_lens, kv_lens, device), window_size=(-1, 0))
    assert_matches(ours, lambda *x: one_by_one(*x, q_lens, kv_lens, (-1, 0)), q, k, v)
    assert shares_memory(reached[0], (q, k, v))


@pytest.mark.parametrize("seed", range(30))
def test_random_lengths_windows_and_pages(seed):
    rng = random.Random(seed)
    count, window = rng.randint(1, 4), (rng.choice([-1, 0, 3]), rng.choice([-1, 0, 2]))
    q_lens = [rng.randint(1, 3)] * count if seed % 3 == 0 else [5, *(rng.randint(0, 7) for _ in range(count - 1))]
    kv_lens, used = [12] * count, [rng.randint(0, 12) for _ in range(count)]
    q, k, v = torch.randn(sum(q_lens), 4, 8), *torch.randn(2, 12 * count, 2, 8)
    wanted = one_by_one(q, k, v, q_lens, kv_lens, window, used)
    given = described(q_lens, kv_lens) | {"seqused_k": torch.tensor(used, dtype=torch.int32), "window_size": window}
    given |= {"enable_gqa": True, "return_aux": sdpa.AuxRequest(lse=True), "num_splits": rng.choice([None, 1])}
    packed = sdpa.varlen_attn(q, k, v, **given)
    torch.testing.assert_close(packed[0], wanted)

    order = torch.randperm(3 * count)
    pools = (x.unflatten(0, (-1, 4))[order] for x in (k, v))
    given |= {"block_table": order.argsort().view(count, 3).int(), "cu_seq_k": None}
    torch.testing.assert_close(sdpa.varlen_attn(q, *pools, **given), packed)


def test_the_lse_is_heads_by_tokens_and_the_call_compiles():
    q, k = torch.randn(2, 7, 3, 8)
    compiled = torch.compile(sdpa.varlen_attn, fullgraph=True, backend="aot_eager")
    _, lse = compiled(q, k, k, **described([7], [7]), scale=0.5, return_aux=varlen.AuxRequest(lse=True))
    torch.testing.assert_close(lse, (torch.einsum("qhd,khd->hqk", q, k) / 2).logsumexp(-1))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"window_size": (1,)}, "window_size"),
        ({"cu_seq_k": None}, "cu_seq_k"),
        ({"num_splits": 4}, "num_splits"),
        ({"block_table": torch.zeros(1, 1)}, "seqused_k"),
        ({"block_table": torch.zeros(1, 1), "seqused_k": torch.ones(1)}, "gradients"),
    ],
)
def test_bad_input_is_named(changes, words):
    q = torch.ones(4, 2, 8, requires_grad=True)
    with pytest.raises((ValueError, NotImplementedError), match=words):
        sdpa.varlen_attn(q, q, q, **described([4], [4]) | changes)


@pytest.fixture
def hooked_on_the_cpu():
    """The CPU has no flash kernel, so ours take the place of a pair that only reports being called."""

    def theirs(*args, **options):
        raise LookupError("PyTorch's kernel")

    library = torch.library.Library("aten", "IMPL")
    for name in ("_flash_attention_forward", "_flash_attention_backward"):
        library.impl(name, theirs, "CPU")
    library._op_impls, names = set(), library._op_impls  # To torch.library they then pass for built-in kernels.
    torch.library._impls -= names
    overrides = _flash.register("CPU")
    yield
    overrides.remove()
    library._destroy()


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_pytorchs_varlen_attn_runs_on_the_hook(window, hooked_on_the_cpu):
    q_lens, kv_lens = [6, 3], [4, 9]
    theirs = functools.partial(varlen.varlen_attn, **described(q_lens, kv_lens), window_size=window)
    tensors = (torch.randn(sum(lengths), 2, 8) for lengths in (q_lens, kv_lens, kv_lens))
    assert_matches(theirs, lambda *x: one_by_one(*x, q_lens, kv_lens, window), *tensors)


@pytest.mark.parametrize("scale", [0.5, -0.5])
def test_the_hook_is_causal_from_the_bottom_right_and_keeps_the_fake_kernels_promises(scale, hooked_on_the_cpu):
    def flash(q, k, v):
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        return torch.ops.aten._flash_attention_forward(*tensors, None, None, 3, 7, 0.0, True, False, scale=scale)

    q, k, v = (torch.randn(2, 2, length, 4) for length in (3, 7, 7))
    seen = band(3, 7, (-1, 0))
    assert_matches(lambda *x: flash(*x)[0].transpose(1, 2), lambda q, *x: eager(q * 2 * scale, *x, seen), q, k, v)
    for real, fake in zip(flash(q, k, v), flash(*(x.to("meta") for x in (q, k, v))), strict=True):
        assert (real.shape, real.stride(), real.dtype) == (fake.shape, fake.stride(), fake.dtype)


def test_the_hooks_backward_takes_pytorchs_lse_of_plus_infinity_for_a_row_with_no_key(backend, device):
    q, k, v, dout = (randn(device, 2, length, 2, 64) for length in (37, 20, 20, 37))
    sizes = (None, None, 37, 20, 0.0, True)
    out, lse, *unused = _flash.forward(q, k, v, *sizes, False)
    assert lse.isneginf().any()
    ours, theirs = (
        _flash.backward(dout, q, k, v, out, x, *sizes, *unused[:2]) for x in (lse, lse.nan_to_num(neginf=torch.inf))
    )
    torch.testing.assert_close(theirs, ours)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases group heads unasked")
def test_grouped_heads_have_to_be_asked_for():
    q, k = torch.ones(4, 2, 8), torch.ones(4, 1, 8)
    for library in (varlen, sdpa):
        with pytest.raises(ValueError, match="enable_gqa"):
            library.varlen_attn(q, k, k, **described([4], [4]))


def test_the_hook_leaves_dropout_to_pytorch_and_refuses_a_debug_mask(hooked_on_the_cpu):
    q = torch.ones(1, 4, 2, 8)
    backends.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="dropout"), pytest.raises(LookupError):
        torch.ops.aten._flash_attention_forward(q, q, q, None, None, 4, 4, 0.5, False, False)
    with pytest.raises(NotImplementedError, match="return_debug_mask"):
        torch.ops.aten._flash_attention_forward(q, q, q, None, None, 4, 4, 0.0, False, True)


@pytest.mark.gpu
def test_on_a_gpu_pytorchs_varlen_attn_agrees_and_the_switch_takes_it_over(device, reached):
    q_lens, kv_lens = [20, 1, 45], [33, 9, 45]
    tensors = [randn(device, sum(lengths), 2, 64) for lengths in (q_lens, kv_lens, kv_lens)]
    given = described(q_lens, kv_lens, device) | {"window_size": (-1, 0)}
    check = functools.partial(
        assert_matches,
        functools.partial(varlen.varlen_attn, **given),
        lambda *x: one_by_one(*x, q_lens, kv_lens, (-1, 0)),
        *tensors,
    )
    with sdpa.enable():
        check()
    assert len(reached) == 2
    check()
    theirs = varlen.varlen_attn(*tensors, **given, return_aux=varlen.AuxRequest(lse=True))[1]
    assert len(reached) == 2
    ours = sdpa.varlen_attn(*tensors, **given, return_aux=sdpa.AuxRequest(lse=True))[1]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_switch_takes_a_lower_right_bias_which_a_gpu_sends_straight_to_flash(device, reached):
    q, k, v = (randn(device, 2, 2, length, 64) for length in (37, 70, 70))

    def routed(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, causal_lower_right(37, 70))

    with sdpa.enable():
        assert_matches(routed, functools.partial(eager, seen=band(37, 70, (-1, 0))), q, k, v)
    assert len(reached) == 2
