"""A packed batch gives what its documents give when run one by one."""

import pytest
import torch
import transformers as hf

from tests.compat.models import (
    FAMILIES,
    assert_matches_eager,
    build,
    packed_positions,
    padding_mask,
    separate_logits,
    tokens,
    with_gradients,
)
from tests.llm.generation.test_pretrained import source  # noqa: F401 (a fixture)
from warpwave.compat.transformers import register

ROWS = [[70, 1, 1, 66], [9, 129]]


def offsets(rows, device):
    cu_seq_lens = torch.tensor([0, *(length for row in rows for length in row)]).cumsum(0).int().to(device)
    return {"cu_seq_lens_q": cu_seq_lens, "cu_seq_lens_k": cu_seq_lens}


def assert_documents_stay_apart(model, rows, device, backend, **inputs):
    ids = tokens(len(rows), sum(rows[0]), device)
    inputs.setdefault("position_ids", packed_positions(rows, device))
    assert_matches_eager(
        model,
        lambda model: with_gradients(model, model(ids, **inputs).logits),
        lambda model: with_gradients(model, separate_logits(model, ids, rows)),
        backend=backend,
    )


@pytest.mark.parametrize("route", ["cache", "no cache", "all-ones mask", "cu_seq_lens"])
@pytest.mark.parametrize("family", FAMILIES)
def test_documents_stay_apart(family, route, device, quick_backend):
    inputs = {
        "cache": {"use_cache": True},
        "no cache": {"use_cache": False},
        "all-ones mask": {"attention_mask": padding_mask("right", [138, 138], device)},
        "cu_seq_lens": offsets(ROWS, device),
    }[route]
    assert_documents_stay_apart(build(family, device), ROWS, device, quick_backend, **inputs)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss"])
def test_documents_stay_apart_under_caps_and_sinks(family, use_cache, device, quick_backend):
    assert_documents_stay_apart(build(family, device), ROWS, device, quick_backend, use_cache=use_cache)


def test_every_backend_keeps_documents_apart(device, backend):
    assert_documents_stay_apart(build("qwen2", device), [[7, 1, 4]], device, backend)


def test_one_row_of_positions_serves_the_whole_batch(device, quick_backend):
    positions = packed_positions([[4, 7]], device)
    assert_documents_stay_apart(build("llama", device), [[4, 7]] * 3, device, quick_backend, position_ids=positions)


@pytest.mark.parametrize("marks", ["cu_seq_lens", "seq_idx"])
def test_explicit_marks_need_no_restart_of_positions(marks, device, quick_backend):
    # Rotary attention depends only on distances, so running positions give the same logits.
    rows = [[4, 7], [6, 2, 3]]
    labels = (packed_positions(rows, device) == 0).cumsum(-1).int()
    inputs = offsets(rows, device) if marks == "cu_seq_lens" else {"seq_idx": labels}
    assert_documents_stay_apart(build("llama", device), rows, device, quick_backend, position_ids=None, **inputs)


@pytest.mark.parametrize("family", ["persimmon", "modernbert"])
def test_cu_seq_lens_separate_a_model_that_withholds_its_positions(family, device, quick_backend):
    rows = [[4, 7]]
    assert_documents_stay_apart(build(family, device), rows, device, quick_backend, **offsets(rows, device))


def test_a_row_may_begin_inside_a_document(device, quick_backend):
    positions = torch.tensor([[5, 6, 7, 0, 1, 2, 3]], device=device)
    assert_documents_stay_apart(build("llama", device), [[3, 4]], device, quick_backend, position_ids=positions)


def test_positions_may_count_from_any_number(device, quick_backend):
    positions = packed_positions([[3, 4]], device) + 2
    assert_documents_stay_apart(build("llama", device), [[3, 4]], device, quick_backend, position_ids=positions)


@pytest.mark.parametrize("use_cache", [True, False])
def test_gaps_in_positions_mean_what_they_do_to_eager(use_cache, device, quick_backend):
    ids, positions = tokens(1, 6, device), torch.tensor([[0, 1, 2, 6, 7, 8]], device=device)

    def run(model):
        return (model(ids, position_ids=positions, use_cache=use_cache).logits,)

    assert_matches_eager(build("llama", device), run, backend=quick_backend)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_packed_rows_may_be_padded(family, side, device, quick_backend):
    mask = padding_mask(side, [11, 8], device)
    real, rows = mask.bool(), [[5, 6, 3, 5]]
    ids = tokens(2, 11, device)
    positions = torch.zeros_like(ids).masked_scatter(real, packed_positions(rows, device))
    assert_matches_eager(
        build(family, device),
        lambda model: (model(ids, attention_mask=mask, position_ids=positions).logits[real],),
        lambda model: (separate_logits(model, ids[real][None], rows)[0],),
        backend=quick_backend,
    )


@pytest.mark.parametrize("allocated", [False, True])
def test_documents_stay_apart_in_an_empty_static_cache(allocated, device, quick_backend):
    rows = [[4, 7], [6, 5]]
    ids, positions = tokens(2, 11, device), packed_positions(rows, device)

    def run(model):
        cache = hf.StaticCache(model.config, max_cache_len=20)
        if allocated:  # Its length is then a tensor.
            cache.early_initialization(2, 1, 64, model.dtype, model.device)
        return (model(ids, position_ids=positions, past_key_values=cache).logits,)

    with torch.no_grad():
        model = build("llama", device)
        assert_matches_eager(model, run, lambda model: (separate_logits(model, ids, rows),), backend=quick_backend)


def test_the_flattening_collator_needs_no_help(device, quick_backend):
    ids, rows = tokens(1, 15, "cpu"), [[4, 9, 2]]
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": document.tolist()} for document in ids[0].split(rows[0])])
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    assert_matches_eager(
        build("mistral", device),
        lambda model: (model(**batch).logits,),
        lambda model: (separate_logits(model, ids.to(device), rows),),
        backend=quick_backend,
    )


@pytest.mark.slow
def test_a_real_model_keeps_documents_apart(source, device):  # noqa: F811
    register()
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="warpwave")
    model.to(device)
    documents = [tokenizer.encode(text) for text in ("The tide turned at noon.", "def add(a, b):\n    return a + b")]
    ids, rows = torch.tensor([documents[0] + documents[1]], device=device), [[len(each) for each in documents]]
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPWAVE_BACKEND", "reference" if device == "cpu" else "portable")
        packed = model(ids, position_ids=packed_positions(rows, device)).logits
        model.set_attn_implementation("eager")
        separate = separate_logits(model, ids, rows)
    assert (packed - separate).abs().max() <= 2e-5 * separate.abs().max()
