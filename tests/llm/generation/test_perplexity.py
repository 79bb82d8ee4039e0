"""Perplexity against the loss that Transformers reports."""

import math
import random

import pytest

from tests.llm.generation import checkpoints, talkers
from warpwave.llm import perplexity


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("family", "format"), [("llama", None), ("qwen3", "gptq"), ("mistral", "awq")])
def test_a_text_in_one_window_has_transformers_perplexity(tmp_path, device, family, format):
    saved = checkpoints.save(tmp_path, family, format, **({"sliding_window": 24} if family == "mistral" else {}))
    model, text = talkers.load(saved.folder, device, chunk=40), " ".join(talkers.WORDS) * 2
    ids = model.tokenizer(text, return_tensors="pt").input_ids
    wanted = pytest.approx(saved.twin(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert [model.perplexity(given) for given in (text, [text], ids, ids[0], ids[0].tolist())] == [wanted] * 5


def test_any_windows_over_any_documents_count_each_token_once(saved, device, monkeypatch):
    monkeypatch.setattr(perplexity, "_MOST_LOGITS", 7 * checkpoints.VOCAB)
    model, choose = talkers.load(saved.folder, device, chunk=40), random.Random(0)
    for window, stride in [(2, 1), (2, 2), (16, 15), (16, 16), (70, 33), (256, 256)]:
        lengths = [1, window, min(window + 1, 256), choose.randint(2, min(3 * window, 200))]
        documents = [checkpoints.prompt(length) for length in lengths]
        wanted, count = talkers.perplexity(saved.twin, documents, window, stride)
        assert perplexity.score(model.engine, documents, window, stride) == (pytest.approx(wanted, rel=1e-4), count)
        assert stride == window or count == sum(lengths) - len(lengths)


def test_a_text_past_the_context_is_read_in_windows_of_it(saved, device):
    tokens = checkpoints.prompt(150)
    wanted = talkers.perplexity(saved.twin, [tokens], 64, 64)[0]
    assert talkers.load(saved.folder, device, context=64).perplexity(tokens) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "too short"),
        ([], {}, "too short"),
        ([1, -1], {}, "the text has token -1"),
        ("text", {"window": 1}, "window is 1"),
        ("text", {"window": 257}, "window is 257; .* the context of 256"),
        ("text", {"window": 8, "stride": 9}, "stride is 9"),
        ("text", {"stride": 0}, "stride is 0"),
    ],
)
def test_bad_input_is_named(saved, text, options, message):
    with pytest.raises(ValueError, match=message):
        talkers.load(saved.folder, "cpu").perplexity(text, **options)


def test_logits_that_are_not_finite_give_no_score(saved, device):
    model = talkers.load(saved.folder, device)
    model.network.norm.weight[0] = math.inf
    with pytest.raises(FloatingPointError, match="not finite"):
        model.perplexity("text")
