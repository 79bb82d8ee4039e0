"""`flash_attn_with_kvcache`, and `flash_attn_varlen_func` on pages."""

import math
import random

import pytest
import torch

from tests.compat.flash_attn import maths
from tests.compat.flash_attn.maths import assert_same, integers, randn, totals
from warpwave.attn.cache import execute
from warpwave.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

BATCH, CAPACITY, PAGE = 3, 48, 16


def stored(cache, storage):
    """The (batch, capacity, heads, dim) cache as `storage` holds it, the arguments that say so, and how to read it."""
    if storage == "plain":
        return cache.clone(), {}, lambda x: x
    size = PAGE if storage == "pages" else CAPACITY
    pieces = cache.unflatten(1, (-1, size)).flatten(0, 1)
    places = random.Random(0).sample(range(2 * len(pieces)), len(pieces)) if storage != "spare" else range(BATCH)
    places = integers(cache.device, list(places))
    pool = cache.new_full((2 * len(pieces), *pieces.shape[1:]), math.nan).index_put_((places,), pieces)
    arguments = {"pages": {"block_table": places.view(len(cache), -1)}, "rows": {"cache_batch_idx": places}}
    return pool, arguments.get(storage, {}), lambda x: x[places].view(cache.shape)


def assert_cached_right(device, dtype, dim, queries, added, lengths, leftpad, storage, interleaved, options, splits=0):
    """`interleaved` is None for no rotary. Every slot that holds no token is NaN."""
    q = randn(device, BATCH, queries, 4, dim, dtype=dtype)
    new = [randn(device, BATCH, added, 2, dim, dtype=dtype) for _ in range(2)]
    caches = [randn(device, BATCH, CAPACITY, 2, dim, dtype=dtype) for _ in range(2)]
    firsts = leftpad or [0] * BATCH
    for cache in caches:
        for b in range(BATCH):
            cache[b, : firsts[b]] = cache[b, lengths[b] :] = math.nan
    cos, sin = maths.tables(device, CAPACITY, dim // 4, dtype)
    slots = integers(device, lengths)[:, None] + torch.arange(max(queries, added), device=device)
    advancing = options.get("causal") or any(0 <= x < CAPACITY for x in options.get("window_size", ()))

    def appended(q, k, v):
        if interleaved is not None:
            q = maths.turn(q, cos, sin, slots[:, :queries] if advancing else slots[:, :1], interleaved)
            k = maths.turn(k, cos, sin, slots[:, :added], interleaved)
        at = (torch.arange(BATCH, device=device)[:, None], slots[:, :added])
        return q, *(cache.to(q.dtype).index_put(at, x) for cache, x in zip(caches, (k, v), strict=True))

    def expected(*inputs):
        q, *after = appended(*inputs)
        k, v = ([x[b, firsts[b] : lengths[b] + added] for b in range(BATCH)] for x in after)
        return maths.batched(q, k, v, CAPACITY, **options)

    def ours(q, k, v):
        (k_cache, arguments, read), (v_cache, _, _) = (stored(cache, storage) for cache in caches)
        arguments |= {"k": k, "v": v} if added else {}
        arguments |= {"cache_leftpad": integers(device, leftpad)} if leftpad else {}
        if interleaved is not None:
            arguments |= {"rotary_cos": cos, "rotary_sin": sin} | ({} if interleaved else {"rotary_interleaved": False})
        arguments |= {"cache_seqlens": integers(device, lengths), "num_splits": splits, **options}
        before = q.clone(), k.clone()
        out, lse = flash_attn_with_kvcache(q, k_cache, v_cache, return_softmax_lse=True, **arguments)
        torch.testing.assert_close((read(k_cache), read(v_cache)), appended(q, k, v)[1:], equal_nan=True)
        assert k_cache.isfinite().sum() == read(k_cache).isfinite().sum()
        assert arguments["cache_seqlens"].tolist() == lengths
        assert all(map(torch.equal, before, (q, k)))
        if dtype == torch.float32:
            torch.testing.assert_close(flash_attn_with_kvcache(q, k_cache, v_cache, **arguments), out)
        return out, lse

    assert_same(ours, expected, q, *new, gradients=False)


@pytest.mark.parametrize("seed", range(80))
def test_random_calls(seed, device, on_reference):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries = rng.choice([1, 3, 7])
    added = rng.choice([0, 2, queries, queries])
    lengths = [rng.choice([0, 2]), rng.randint(1, 40), 40]
    leftpad = rng.choice([None, [rng.choice([rng.randint(0, x), max(x - 1, 0)]) for x in lengths]])
    storage = rng.choice(["plain", "spare", "rows", "pages"])
    interleaved = rng.choice([None, False, True]) if added else None
    options = maths.random_options(rng, device, BATCH, 4)
    assert_cached_right(device, torch.float32, 8, queries, added, lengths, leftpad, storage, interleaved, options)


@pytest.mark.parametrize(
    ("queries", "added", "leftpad", "storage", "causal"),
    [(1, 1, None, "pages", True), (5, 2, [1, 16, 3], "rows", False)],
    ids=["a step", "more queries than keys, all at one angle"],
)
def test_kernels(queries, added, leftpad, storage, causal, backend, device):
    if backend == "hopper":
        pytest.skip("decoding is portable's on every GPU")
    options = {"causal": causal}
    assert_cached_right(device, torch.bfloat16, 64, queries, added, [2, 17, 40], leftpad, storage, True, options, 2)


@pytest.mark.parametrize("storage", ["plain", "rows", "pages"])
@pytest.mark.parametrize("length", [None, 20])
def test_one_length_or_none_serves_every_request(storage, length, device, on_reference):
    q, cache = (randn(device, BATCH, rows, 2, 8, dtype=torch.float32) for rows in (2, CAPACITY))
    pool, arguments, _ = stored(cache, storage)
    out = flash_attn_with_kvcache(q, pool, pool, cache_seqlens=length, **arguments)
    torch.testing.assert_close(out, maths.batched(q, cache[:, :length], cache[:, :length])[0])


def test_a_step_hands_its_tensors_on_as_they_are(device, on_reference, monkeypatch):
    q, k, v, k_cache, v_cache = given = [randn(device, 2, rows, 2, 8) for rows in (1, 1, 1, 9, 9)]
    seen, run = [], execute.run
    monkeypatch.setattr(execute, "run", lambda *args: (seen.append(args), run(*args))[1])
    rows = integers(device, [1, 0])
    flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *maths.tables(device, 9, 4), 3, rows, num_splits=4)
    ((x, setting, *_),) = seen
    assert [y.data_ptr() for y in (x.q, x.k, x.v, x.k_cache, x.v_cache)] == [y.data_ptr() for y in given]
    assert setting.splits == 4


@pytest.mark.parametrize("causal", [False, True])
def test_compiles_into_one_graph(causal, device, on_reference):
    q, k, cache = (randn(device, 2, rows, 2, 8, dtype=torch.float32) for rows in (3, 2, 9))
    arguments = (k, -k, *maths.tables(device, 9, 4), *(integers(device, x) for x in ([4, 6], [1, 0], [3, 1])))

    def run(function):
        caches = cache.clone(), -cache
        return function(q, *caches, *arguments, causal=causal, return_softmax_lse=True), caches

    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(flash_attn_with_kvcache))


ONE, TABLE = torch.zeros(1, dtype=torch.int32), torch.ones(9, 4)


@pytest.mark.parametrize(
    ("appends", "arguments", "message"),
    [
        (True, {}, "need cache_seqlens"),
        (True, {"cache_seqlens": 9}, "cache_seqlens is 9 and 1 more"),
        (False, {"rotary_cos": TABLE, "rotary_sin": TABLE}, "need new tokens"),
        (True, {"cache_seqlens": 0, "rotary_sin": TABLE}, "go together"),
        (True, {"cache_seqlens": 0, "rotary_cos": TABLE[1:], "rotary_sin": TABLE[1:]}, "rotary_cos has 8 positions"),
        (False, {"cache_batch_idx": ONE, "block_table": ONE[None]}, "cache_batch_idx cannot"),
        (False, {"cache_batch_idx": ONE[None]}, "cache_batch_idx has shape"),
        (False, {"num_splits": -1}, "splits is -1"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(appends, arguments, message, on_reference):
    q, cache = torch.ones(1, 1, 2, 8), torch.zeros(1, 9, 2, 8)
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, cache, cache, *[q, q] * appends, **arguments)
    assert not cache.any()


def assert_paged_right(device, dtype, dim, q_lengths, kv_lengths, options, gradients):
    """Pages hold NaN after each sequence, and the table -1."""
    q, k, v = (randn(device, sum(x), heads, dim, dtype=dtype) for x, heads in ((q_lengths, 4), *[(kv_lengths, 2)] * 2))
    used = torch.arange(CAPACITY, device=device) < integers(device, kv_lengths)[:, None]
    extents = totals(device, q_lengths), totals(device, kv_lengths), max(q_lengths), max(kv_lengths)

    def ours(q, *tokens):
        caches = (x.new_full((BATCH, CAPACITY, 2, dim), math.nan).index_put((used,), x) for x in tokens)
        (k, arguments, _), (v, _, _) = (stored(cache, "pages") for cache in caches)
        table = arguments["block_table"].where(used[:, ::PAGE], -1)
        return flash_attn_varlen_func(q, k, v, *extents, return_attn_probs=True, block_table=table, **options)

    assert_same(ours, lambda *x: maths.packed(*x, q_lengths, kv_lengths, **options), q, k, v, gradients=gradients)


@pytest.mark.parametrize("seed", range(24))
def test_random_packed_queries_on_pages(seed, device, on_reference):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    q_lengths = rng.sample([rng.choice([0, 1]), 4, rng.choice([6, 40])], 3)
    kv_lengths = rng.sample([rng.choice([0, 3]), 17, rng.choice([30, CAPACITY])], 3)
    options = maths.random_options(rng, device, BATCH, 4)
    assert_paged_right(device, torch.float32, 8, q_lengths, kv_lengths, options, seed % 3 == 0)


@pytest.mark.parametrize("longest", [2, 40])
def test_kernels_take_packed_queries_on_pages(longest, backend, device):
    if backend == "hopper" and longest == 2:
        pytest.skip("decoding is portable's on every GPU")
    assert_paged_right(device, torch.bfloat16, 64, [1, longest, 0], [20, 45, 3], {"causal": True}, False)


def test_few_packed_queries_read_pages_in_place_and_leave_padding_blank(device, on_reference, monkeypatch):
    q, pages = randn(device, 3, 2, 8), randn(device, 4, PAGE, 2, 8)
    seen, run = [], execute.run
    monkeypatch.setattr(execute, "run", lambda *args: (seen.append(args[0].k_cache), run(*args))[1])
    extents, table = (totals(device, [1, 1]), totals(device, [5, 9]), 1, 9), integers(device, [[3], [1]])
    out = flash_attn_varlen_func(q, pages, pages, *extents, block_table=table)
    assert [x.data_ptr() for x in seen] == [pages.data_ptr()]
    assert out.flatten(1).any(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("table", "longest", "message"),
    [
        ([[0, 4]], 40, r"block_table\[0, 1\] is 4"),
        ([[0]], 40, "a row of block_table holds 16"),
        ([0, 1], 3, "block_table has dtype int32 and shape"),
        ([[0, 1]], 2, "max_seqlen_q is 2"),
    ],
)
def test_a_bad_table_is_named(table, longest, message, on_reference):
    q, pages = randn("cpu", 3, 2, 8), randn("cpu", 4, PAGE, 2, 8)
    extents = totals("cpu", [3]), totals("cpu", [20]), longest, 20
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(q, pages, pages, *extents, block_table=integers("cpu", table))
