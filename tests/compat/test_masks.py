"""Masks equal Transformers' dense ones, and cost linear memory, no waiting and no work per layer."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils as stock

import warpwave as ww
from tests.compat.models import (
    LAYERS,
    assert_matches_eager,
    build,
    checkpointed,
    packed_positions,
    padding_mask,
    tokens,
    with_gradients,
)
from warpwave.attn import checks
from warpwave.compat.transformers import _carrier, _strips, _tiles
from warpwave.compat.transformers._layer import attend
from warpwave.compat.transformers._masks import build_mask

CLOSED_FORMS = ["causal", "bidirectional", "window", "window of one", "two-sided window", "lopsided", "chunks"]
GAPPED = ["global keys", "dilated"]


def dense(tensor, batch, q_len, kv_len):
    mask = _carrier.unpack(tensor, batch, q_len, kv_len)
    keys = torch.arange(kv_len, device=tensor.device)
    if isinstance(mask, _carrier.Band):
        ahead = keys - torch.arange(kv_len - q_len, kv_len, device=tensor.device)[:, None]
        left, right = (kv_len + q_len if side is None else side for side in mask)
        seen = (-left <= ahead) & (ahead <= right)
    elif mask.tiles is not None:
        rows, queries = (torch.arange(size, device=tensor.device) for size in (batch, q_len))
        seen = _tiles.mask_function(mask.tiles, mask.first, mask.end)(rows[:, None, None], 0, queries[:, None], keys)
    else:
        seen = (mask.first[..., None] <= keys) & (keys < mask.end[..., None])
        seen = seen if mask.valid is None else seen & (mask.valid[:, None] != 0)
    return seen.expand(batch, q_len, kv_len)


def mask_function(name, device):
    return {
        "causal": stock.causal_mask_function,
        "bidirectional": stock.bidirectional_mask_function,
        "window": stock.sliding_window_causal_mask_function(4),
        "window of one": stock.sliding_window_causal_mask_function(1),
        "two-sided window": stock.sliding_window_bidirectional_mask_function(3),
        "lopsided": stock.and_masks(stock.sliding_window_overlay(2), stock.sliding_window_bidirectional_overlay(3)),
        "chunks": stock.chunked_causal_mask_function(4, torch.tensor([0, 3], device=device)),
        "prefix": stock.or_masks(stock.causal_mask_function, lambda b, h, q, kv: kv < 5 + b),
        "global keys": stock.or_masks(stock.sliding_window_causal_mask_function(3), lambda b, h, q, kv: kv <= b),
        "dilated": stock.and_masks(stock.causal_mask_function, lambda b, h, q, kv: (q - kv) % 3 == 0),
    }[name]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("q_len", "kv_len", "q_offset", "kv_offset"),
    [(300, 300, 0, 0), (3, 6, 9, 6), (1, 20, 9, 0), (8, 20, 0, 0), (20, 8, 0, 0)],
)
@pytest.mark.parametrize("name", [*CLOSED_FORMS, "prefix", *GAPPED])
def test_masks_equal_the_dense_ones(name, q_len, kv_len, q_offset, kv_offset, padded, device, monkeypatch):
    if name in CLOSED_FORMS:
        monkeypatch.delattr(_strips, "scan")
    arguments = {
        "batch_size": 2,
        "q_length": q_len,
        "kv_length": kv_len,
        "kv_offset": kv_offset,
        "mask_function": mask_function(name, device),
        "attention_mask": (torch.rand(2, q_offset + q_len) < 0.7).to(device) if padded else None,
        "use_vmap": name in GAPPED,  # As Transformers sets it when a model adds a function of its own.
        "device": device,
    }
    expected = stock.sdpa_mask(q_offset=q_offset, allow_is_causal_skip=False, **arguments)[:, 0]
    for offset in (q_offset, torch.tensor(q_offset, device=device)):
        assert torch.equal(dense(build_mask(q_offset=offset, **arguments), 2, q_len, kv_len), expected)
        with monkeypatch.context() as patch:
            patch.setattr(torch.compiler, "is_compiling", lambda: True)
            assert torch.equal(dense(build_mask(q_offset=offset, **arguments), 2, q_len, kv_len), expected)


def test_a_models_own_document_numbers_may_fall(device):
    ids = torch.tensor([[3, 3, 1, 1, 1, 2]], device=device)
    mask = build_mask(1, 6, 6, mask_function=stock.packed_sequence_mask_function(ids), use_vmap=True, device=device)
    assert torch.equal(dense(mask, 1, 6, 6), ids[:, :, None] == ids[:, None])


@pytest.mark.skipif(not hasattr(stock, "remap_positions_for_packed_sequence"), reason="needs a later Transformers")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["causal", "window", "two-sided window"])
def test_a_mask_that_counts_in_positions_has_a_closed_form_only_within_documents(name, packed, device, monkeypatch):
    positions = torch.tensor([[5, 6, 7, 8, 9, 10, 14, 15, 16], [0, 1, 2, 3, 4, 5, 6, 7, 8]], device=device)
    function = stock.remap_positions_for_packed_sequence(mask_function(name, device), positions)
    if packed:
        monkeypatch.delattr(_strips, "scan")
        documents = stock.packed_sequence_mask_function(stock.find_packed_sequence_indices(positions))
        function = stock.and_masks(function, documents)
    expected = stock.sdpa_mask(2, 9, 9, mask_function=function, allow_is_causal_skip=False, device=device)[:, 0]
    assert torch.equal(dense(build_mask(2, 9, 9, mask_function=function, device=device), 2, 9, 9), expected)


@pytest.mark.parametrize("form", ["bool", "additive", "one row"])
def test_a_callers_own_mask_is_honoured(form, device, quick_backend):
    ids, index = tokens(2, 10, device), torch.arange(10, device=device)
    seen = (index != 2).expand(2, 1, 1, 10)
    if form != "one row":
        seen = seen & ((index <= index[:, None]) | (index < 4))

    def run(model, additive=form != "bool"):
        hidden = torch.finfo(model.dtype).min
        mask = torch.zeros_like(seen, dtype=model.dtype).masked_fill(~seen, hidden) if additive else seen
        return (model(ids, attention_mask=mask).logits,)

    assert_matches_eager(build("llama", device), run, lambda model: run(model, True), backend=quick_backend)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["bool", "additive", "bool by head", "bias", "learned bias", "learned by key"])
def test_a_callers_mask_may_be_anything_that_fits_the_scores(form, packed, device, quick_backend):
    ids, index = tokens(2, 10, device), torch.arange(10, device=device)
    shape = {"bool by head": (2, 2, 10, 10), "learned bias": (1, 2, 10, 10), "learned by key": (2, 1, 1, 10)}
    values = torch.randn(shape.get(form, (2, 1, 10, 10))).to(device)
    seen = (values > -0.5) | (index == index[:, None]) if values.shape[2] > 1 else values > -9
    offsets = torch.tensor([0, 4, 10, 14, 20], device=device)
    together = (index < 4) == (index[:, None] < 4)

    def run(model, eager=False):
        hidden = torch.finfo(model.dtype).min
        weights = values.to(model.dtype, copy=True).requires_grad_("learned" in form)
        mask = (weights * ("bool" not in form and form != "additive")).masked_fill(~seen, hidden)
        if eager:
            inputs = {"attention_mask": torch.where(together, mask, hidden) if packed else mask}
        else:
            inputs = {"attention_mask": seen if "bool" in form else mask}
            inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} if packed else {}
        results = with_gradients(model, model(ids, **inputs).logits)
        return (*results, weights.grad) if weights.requires_grad else results

    watched = assert_matches_eager(build("llama", device), run, lambda model: run(model, True), backend=quick_backend)
    assert watched.calls == LAYERS


def assert_gaps_match_eager(name, length, device, backend, packed=False, checkpointing=False):
    ids, real = tokens(2, length, device), padding_mask("left", [length, length - 3], device).bool()
    positions = packed_positions([[5, length - 5], [length]] if packed else [[length]] * 2, device)
    function = mask_function(name, device)
    apart = stock.and_masks(function, stock.packed_sequence_mask_function((positions == 0).cumsum(-1)))

    def run(model, builder=build_mask, function=function):
        mask = builder(2, length, length, mask_function=function, attention_mask=real, dtype=model.dtype, device=device)
        return with_gradients(model, model(ids, attention_mask=mask, position_ids=positions).logits[real])

    model = build("llama", device).train()
    if checkpointing:
        checkpointed(model, reentrant=True)
    assert_matches_eager(model, run, lambda model: run(model, stock.eager_mask, apart), backend=backend)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", GAPPED)
def test_a_mask_function_with_gaps_matches_eager(name, packed, device, quick_backend):
    assert_gaps_match_eager(name, 270, device, quick_backend, packed, checkpointing=packed)


def test_every_backend_serves_a_mask_function_with_gaps(device, backend):
    assert_gaps_match_eager("dilated", 11, device, backend)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_changed_in_place_is_read_again(mode, device):
    model, ids = build("llama", device), tokens(1, 6, device)
    with mode():
        mask = torch.ones(1, 1, 6, 6, dtype=torch.bool, device=device)
        before = model(ids, attention_mask=mask).logits
        after = model(ids, attention_mask=mask.tril_()).logits
        assert not torch.allclose(before, after)
        assert torch.equal(after, model(ids, attention_mask=mask.clone()).logits)


@pytest.mark.parametrize(
    ("flag", "keywords", "options"),
    [
        (True, {}, {"causal": True}),
        (False, {}, {}),
        (False, {"is_causal": True}, {"causal": True}),
        (True, {"sliding_window": 3}, {"window": (2, 0)}),
        (False, {"sliding_window": 3}, {"window": (2, 2)}),
    ],
)
def test_with_no_mask_the_keywords_and_then_the_module_decide(flag, keywords, options, device):
    module = torch.nn.Module()
    module.is_causal = flag
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=device)
    out, weights = attend(module, q, k, v, None, scaling=0.7, **keywords)
    assert weights is None
    assert torch.equal(out, ww.attention(q, k, v, layout="bhsd", scale=0.7, **options).transpose(1, 2))


@pytest.fixture
def calls(monkeypatch):
    """The options of each call to `ww.attention`, which is replaced so that only the work around it is left."""
    made = []

    def attention(q, k, v, **options):
        made.append(options)
        return q

    monkeypatch.setattr(ww, "attention", attention)
    return made


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func.overloadpacket.__name__)
        self.largest = max([self.largest, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


def long_batch(kind, length, device):
    positions = packed_positions([[length - 100, 100]], device)
    offsets = torch.tensor([0, length - 100, length], dtype=torch.int32, device=device)
    return {
        "plain": {},
        "padded": {"attention_mask": padding_mask("left", [length, 100], device)[1:]},
        "packed": {"position_ids": positions},
        "packed, no cache": {"position_ids": positions, "use_cache": False},
        "cu_seq_lens": {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    }[kind] | {"input_ids": tokens(1, length, device)}


@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "packed, no cache", "cu_seq_lens"])
@pytest.mark.parametrize("family", ["qwen2", "bert", "gemma2"])
def test_common_masks_take_linear_memory_and_read_no_value(family, kind, device, calls, monkeypatch):
    monkeypatch.setattr(checks, "may_read_values", lambda device: False)  # As on a GPU.
    monkeypatch.setattr("warpwave.compat.transformers._documents.may_read_values", lambda device: False)
    monkeypatch.setattr(stock, "is_tracing", lambda *_: True)  # Or Transformers itself reads whether a row is packed.
    length = 2048
    model, inputs = build(family, device, max_position_embeddings=length), long_batch(kind, length, device)
    with torch.no_grad(), Operations() as operations:
        model(**inputs)
    assert len(calls) == 2
    assert operations.largest <= length * model.config.hidden_size
    assert not operations.names & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"}


@pytest.mark.parametrize("name", ["prefix", *GAPPED])
def test_an_unknown_mask_function_is_read_in_strips(name, device):
    length = 2048
    with Operations() as operations:
        mask = build_mask(1, length, length, mask_function=mask_function(name, device), device=device)
    assert operations.largest <= 128 * length
    assert mask.numel() <= 6 * length


def test_the_layers_of_a_forward_share_one_block_mask(device, calls):
    with torch.no_grad():
        build("llama", device)(
            tokens(1, 9, device),
            attention_mask=build_mask(1, 9, 9, mask_function=mask_function("dilated", device), device=device),
        )
    assert calls[0]["mask"] is calls[1]["mask"]


@pytest.mark.parametrize("option", ["mask", "bias"])
def test_a_callers_mask_is_neither_copied_nor_kept(option, device, calls):
    mask = torch.randn(1, 1, 9, 9, device=device)
    mask = mask if option == "bias" else mask > 0
    with torch.no_grad():
        build("llama", device)(tokens(2, 9, device), attention_mask=mask)
    assert [(call[option].data_ptr(), call[option].shape) for call in calls] == [(mask.data_ptr(), mask.shape)] * 2
    passed = weakref.ref(calls[0][option])
    calls.clear()
    del mask
    assert passed() is None


def test_the_layers_of_a_forward_share_one_mask_and_then_free_it(device, calls):
    with torch.no_grad():
        build("llama", device, num_hidden_layers=3)(**long_batch("padded", 120, device))
    assert len(calls) == 3
    assert calls[0]["mask"] is calls[1]["mask"] is calls[2]["mask"]
    valid = weakref.ref(calls[0]["mask"].valid)
    calls.clear()
    assert valid() is None


def test_masks_that_the_host_knows_take_the_plain_path(device, calls):
    build("bert", device)(tokens(2, 9, device))
    assert [(call["causal"], "mask" in call) for call in calls] == [(False, False)] * 2

    model = build("qwen2", device)
    cache = model(tokens(2, 9, device)).past_key_values
    calls.clear()
    model(tokens(2, 1, device), past_key_values=cache)
    assert [(call["causal"], call.get("window"), "mask" in call) for call in calls] == [
        (True, (4, 0), False),
        (True, None, False),
    ]
