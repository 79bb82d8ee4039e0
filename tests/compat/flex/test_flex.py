"""`flex_attention` and `create_block_mask` against FlexAttention's, and against dense maths where lists decide."""

import functools
import inspect
import itertools
import random

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

from tests.compat.sdpa.comparing import assert_matches, eager, randn, shares_memory
from warpwave.compat import flex
from warpwave.compat.flex import _attention, _translation

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

LISTS = [f"{full}{side}_{what}" for full in ("", "full_") for side in ("kv", "q") for what in ("num_blocks", "indices")]


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def staggered(b, h, q_idx, kv_idx):
    return (kv_idx <= q_idx + 70 * b) & (kv_idx >= q_idx - 150 - 40 * h)


def dense(mask, batch, heads):
    """What compiled FlexAttention shows, block by block: all of a full one, and mask_mod's part of a partial one."""
    by_mod = pytorch.create_mask(mask.mask_mod, batch, heads, *mask.seq_lengths, "cpu")
    seen, (rows, columns) = torch.zeros(batch, heads, *mask.seq_lengths, dtype=torch.bool), mask.BLOCK_SIZE
    lists = ((mask.kv_num_blocks, mask.kv_indices, False), (mask.full_kv_num_blocks, mask.full_kv_indices, True))
    for numbers, indices, full in lists[: 1 + (mask.full_kv_indices is not None)]:
        for b, h, row in itertools.product(range(batch), range(heads), range(numbers.shape[2])):
            at = (b % numbers.shape[0], h % numbers.shape[1], row)
            for column in indices[at][: numbers[at]].tolist():
                block = (b, h, slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns))
                seen[block] = by_mod[block] | full
    return seen


def random_lists(rng, batch, heads, lengths, sizes, mask_mod):
    rows, columns = (-(-length // size) for length, size in zip(lengths, sizes, strict=True))
    order = torch.rand(
        batch, heads, rows, columns, generator=torch.Generator().manual_seed(rng.getrandbits(30))
    ).argsort()
    numbers = [torch.randint(0, columns // 2 + extra, (batch, heads, rows)).int() for extra in (1, 1 + columns % 2)]
    full = (numbers[1], order.flip(-1).int()) if rng.random() < 0.7 else (None, None)
    return flex.BlockMask.from_kv_blocks(numbers[0], order.int(), *full, sizes, mask_mod, lengths)


def assert_shows(mask, seen, device="cpu"):
    q, k, v = (torch.randn(*seen.shape[:2], seen.shape[axis], 8).to(device) for axis in (2, 3, 3))
    torch.testing.assert_close(flex.flex_attention(q, k, v, block_mask=mask).cpu(), eager(q, k, v, seen))


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signature_starts_as_the_installed_one(name):
    theirs, ours = (inspect.signature(getattr(x, name)).parameters.values() for x in (pytorch, flex))
    assert [(x.name, x.kind, x.default) for x in ours][: len(theirs)] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize("origin", ["created", "listed"])
def test_each_backend_matches_dense_maths(origin, backend, device):
    lengths = (130, 200) if device == "cpu" else (330, 450)
    if origin == "created":
        mask = flex.create_block_mask(staggered, 2, 1, *lengths, device)
    else:
        mask = random_lists(random.Random(1), 2, 1, lengths, (64, 48), staggered).to(device)
    q, k, v = (randn(device, 2, lengths[side], 1, 64).transpose(1, 2) for side in (0, 1, 1))
    theirs = functools.partial(eager, seen=dense(mask.to("cpu"), 2, 1))
    assert_matches(functools.partial(flex.flex_attention, block_mask=mask), theirs, q, k, v)


@pytest.mark.parametrize("seed", range(24))
def test_create_block_mask_gives_pytorchs_lists(seed):
    rng = random.Random(seed)
    function = rng.choice([causal, staggered, flex.noop_mask, flex.or_masks(causal, lambda b, h, i, j: j % 190 == 0)])
    sizes = rng.choice([128, 128, 64, 256, (192, 64), 32, (100, 7)])
    given = (
        function,
        rng.choice([None, 2]),
        rng.choice([None, 2]),
        *rng.choices([1, 100, 256, 300], k=2),
        "cpu",
        sizes,
    )
    ours, theirs = flex.create_block_mask(*given), pytorch.create_block_mask(*given)
    assert (ours.shape, ours.BLOCK_SIZE, ours.sparsity()) == (theirs.shape, theirs.BLOCK_SIZE, theirs.sparsity())
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)


def test_full_blocks_may_be_listed_with_the_rest():
    mask = flex.create_block_mask(causal, None, None, 256, 256, "cpu", separate_full_blocks=False)
    assert (mask.kv_num_blocks.tolist(), mask.full_kv_indices) == ([[[1, 2]]], None)


@pytest.mark.parametrize("seed", range(30))
def test_random_lists_decide_with_mask_mod_and_the_cells_agree(seed):
    rng = random.Random(seed)
    lengths, sizes = tuple(rng.choices([1, 70, 128, 200], k=2)), tuple(rng.choices([16, 48, 64, 100, 128], k=2))
    mask = random_lists(rng, rng.choice([1, 2, 3]), rng.choice([1, 2]), lengths, sizes, rng.choice([None, staggered]))
    seen = dense(mask, 2, 2)
    assert_shows(mask, seen)
    # The kernels skip by the cells, which the reference has no need of.
    cells = _translation.translated(mask, seen.shape[:])._cells
    flags = cells.repeat_interleave(64, 2).repeat_interleave(64, 3)[:, :, : lengths[0], : lengths[1]]
    assert (flags & torch.where(seen, _translation.SEEN, _translation.HIDDEN)).all()


@pytest.mark.parametrize("library", [flex, pytorch], ids=["ours", "pytorch's"])
def test_a_slice_serves_a_step_of_decoding(library):
    whole = library.create_block_mask(causal, None, None, 300, 300, "cpu")
    q, k = torch.ones(1, 1, 1, 8), torch.ones(1, 1, 300, 8)
    step, position = whole[:, :, 1], torch.tensor(130)
    step.seq_lengths = (1, 300)
    with pytest.raises(RuntimeError, match="sliced"):
        flex.flex_attention(q, k, k, block_mask=step)
    step.mask_mod = lambda b, h, q_idx, kv_idx: causal(b, h, q_idx + position, kv_idx)
    for at in (130, 255):
        position.fill_(at)
        assert_shows(step, (torch.arange(300) <= at).view(1, 1, 1, 300))


@pytest.mark.parametrize("library", [flex, pytorch], ids=["ours", "pytorch's"])
def test_a_mask_is_translated_once_until_it_changes(library, monkeypatch):
    built, build = [], _translation._from_lists
    monkeypatch.setattr(_translation, "_from_lists", lambda *args: (built.append(1), build(*args))[1])
    reach = torch.tensor(0)
    mask = library.create_block_mask(lambda b, h, i, j: j <= i + reach, None, None, 256, 256, "cpu")

    def translations():
        built.clear()
        for _ in range(2):
            assert_shows(mask, dense(mask, 1, 2))
        return len(built)

    assert translations() == (library is pytorch)
    reach.fill_(70)
    assert translations() == (library is flex)
    mask.full_kv_num_blocks.zero_()
    assert translations() == 1
    mask.kv_indices = mask.kv_indices.flip(-1)
    assert translations() == 1
    mask.mask_mod = staggered
    assert translations() == 1


def test_a_mask_first_used_in_inference_mode_serves_training():
    mask, q = pytorch.create_block_mask(causal, None, None, 9, 9, "cpu"), torch.randn(1, 1, 9, 8)
    with torch.inference_mode():
        flex.flex_attention(q, q, q, block_mask=mask)
        assert_shows(made := flex.create_block_mask(causal, None, None, 9, 9, "cpu"), dense(made, 1, 1))
    theirs = functools.partial(eager, seen=dense(mask, 1, 1))
    assert_matches(functools.partial(flex.flex_attention, block_mask=mask), theirs, q, q, q)


GYM = {
    "window and alibi": lambda masks, mods: (masks.generate_sliding_window(33), mods.generate_alibi_bias(4)),
    "natten and softcap": lambda masks, mods: (masks.generate_natten(12, 12, 5, 3), mods.generate_tanh_softcap(2)),
    "documents": lambda masks, mods: (masks.generate_doc_mask_mod(causal, torch.tensor([0, 21, 90, 144])), None),
    "joined": lambda masks, mods: (
        flex.and_masks(masks.generate_prefix_lm_mask(70), flex.or_masks(flex.noop_mask, causal), staggered),
        None,
    ),
}


@pytest.mark.parametrize("library", [flex, pytorch], ids=["ours", "pytorch's"])
@pytest.mark.parametrize("name", GYM)
def test_attn_gym_matches_flex_attention(name, library):
    mask_mod, score_mod = GYM[name](*(pytest.importorskip(f"attn_gym.{part}") for part in ("masks", "mods")))
    q, k, v = torch.randn(2, 4, 144, 16), *torch.randn(2, 2, 2, 144, 16)
    given = (q, k, v, score_mod, library.create_block_mask(mask_mod, 2, 4, 144, 144, "cpu"), 0.3, True)
    with torch.compiler.set_stance("force_eager"):
        wanted = pytorch.flex_attention(*given, return_aux=flex.AuxRequest(lse=True))
    torch.testing.assert_close(flex.flex_attention(*given, return_aux=flex.AuxRequest(lse=True)), wanted)
    torch.testing.assert_close(flex.flex_attention(*given, True), (wanted[0], wanted[1].lse))
    out, aux = flex.flex_attention(*given, False, {"ROWS_GUARANTEED_SAFE": True}, return_aux=flex.AuxRequest())
    torch.testing.assert_close(out, wanted[0])
    assert aux == flex.AuxOutput()


def test_gradients_reach_a_captured_tensor_and_shared_keys_and_come_through_the_lse():
    def ours(q, k, v, table):
        out, lse = flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, j], return_lse=True)
        return out + lse[..., None]

    def theirs(q, k, v, table):
        return eager(q, k, v, bias=table[:, None]) + (q @ k.mT / 2 + table[:, None]).logsumexp(-1, keepdim=True)

    assert_matches(ours, theirs, torch.randn(3, 2, 5, 4), *torch.randn(2, 1, 2, 7, 4), torch.randn(2, 7))


def test_nothing_is_copied_and_the_output_lies_as_the_query_does(monkeypatch):
    calls, attend = [], _attention.attention
    monkeypatch.setattr(_attention, "attention", lambda *x, **options: (calls.append(x), attend(*x, **options))[1])
    q, k, v = (torch.randn(batch, 5, 3, 8).transpose(1, 2) for batch in (2, 1, 1))
    assert flex.flex_attention(q, k, v).stride() == q.stride()
    assert shares_memory(*calls, (q, k, v))


@pytest.mark.parametrize("origin", ["created", "listed", "inside"])
def test_it_compiles_whole_and_follows_a_new_mask(origin):
    def attend(q, mask, ids):
        if mask is None:
            mask = flex.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 140, 140, "cpu")
        return flex.flex_attention(q, q, q, lambda s, b, h, i, j: s * 2, mask)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    q, library = torch.randn(1, 2, 140, 8), pytorch if origin == "listed" else flex
    for ids in (torch.arange(140) // 130, torch.arange(140) // 64):
        mask = library.create_block_mask((lambda x: lambda b, h, i, j: x[i] == x[j])(ids), None, None, 140, 140, "cpu")
        out = compiled(q, None if origin == "inside" else mask, ids)
        torch.testing.assert_close(out, eager(q * 2, q, q, ids[:, None] == ids))


@pytest.mark.gpu
def test_a_cuda_graph_follows_changes_to_the_lists(device):
    mask = random_lists(random.Random(1), 2, 1, (330, 450), (64, 48), staggered).to(device)
    q, k, v = (randn(device, 2, length, 1, 64).transpose(1, 2) for length in (330, 450, 450))
    before = flex.flex_attention(q, k, v, block_mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex.flex_attention(q, k, v, block_mask=mask)
    mask.kv_num_blocks.zero_()
    graph.replay()
    assert torch.equal(out, flex.flex_attention(q, k, v, block_mask=mask))
    assert not torch.equal(out, before)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"key": None}, TypeError, "key"),
        ({"value": torch.ones(2, 5, 8)}, NotImplementedError, "value"),
        ({"query": torch.ones(1, 4, 5, 8)}, ValueError, "enable_gqa"),
        ({"block_mask": causal}, TypeError, "block_mask"),
        ({"block_mask": flex.create_block_mask(causal, None, None, 5, 6, "cpu")}, ValueError, "lengths"),
        ({"kernel_options": {"BLOCK_M": 64}}, NotImplementedError, "BLOCK_M"),
        ({"kernel_options": {"BACKEND": "FLASH"}}, NotImplementedError, "BACKEND"),
        ({"return_aux": flex.AuxRequest(max_scores=True)}, NotImplementedError, "max_scores"),
        ({"return_aux": flex.AuxRequest(), "return_lse": True}, ValueError, "return_lse"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        flex.flex_attention(**dict.fromkeys(("query", "key", "value"), torch.ones(1, 2, 5, 8)) | changes)


@pytest.mark.parametrize("changes", [{"BLOCK_SIZE": 0}, {"compute_dq_write_order": True}, {"dq_kv_order": False}])
def test_bad_input_to_create_block_mask_is_named(changes):
    with pytest.raises((ValueError, NotImplementedError), match=next(iter(changes))):
        flex.create_block_mask(causal, None, None, 5, 5, "cpu", **changes)
