import random

import numpy as np
import pytest

from tests.llm.tiny import sentences
from tests.llm.training.data.corpora import learnt, read, save_tokenizer
from warpwave.llm.training.data.tokens import WINDOW, Encoder


@pytest.mark.parametrize("kind", ["bytes", "trimmed", "spaces"])
def test_a_text_read_in_windows_has_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("warpwave.llm.training.data.tokens.WINDOW", 4096)
    encoder, choose = Encoder(str(save_tokenizer(tmp_path, kind=kind))), random.Random(0)
    words = [*sentences(10), " ", "\n\n", "🙂", "日" * 40, "a" * 301, " " * 90, "<end>", "1234567"]
    for size in (1, 4095, 4096, 4097, 8192, *(choose.randrange(9000, 30000) for _ in range(6))):
        text = "".join(choose.choices(words, k=size // 10 + 1))[:size]
        cuts = sorted(choose.choices(range(size), k=5))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, size], strict=True)]
        assert np.concatenate(list(encoder.long_text(pieces))).tolist() == next(encoder.texts([text])).tolist()


def test_a_text_gives_the_same_batches_from_a_file_as_from_a_list(source, tmp_path):
    text = " ".join(sentences(1500))
    assert len(text) > WINDOW
    (path := tmp_path / "data.txt").write_text(text, encoding="utf-8")
    assert read(path, source).same_as(read([text], source))


@pytest.mark.parametrize("kind", ["bytes", "trimmed"])
@pytest.mark.parametrize(
    ("prompt", "completion", "wanted"),
    [
        ("The cat ", "sees", "The cat« sees<end>»"),
        ("Q: ", "1", "Q: «1<end>»"),
        ("Q:", " 1 ", "Q:« 1 <end>»"),
        ("🙂", "日", "🙂«日<end>»"),
    ],
)
def test_a_token_is_learnt_if_any_of_it_lies_in_the_answer(tmp_path, kind, prompt, completion, wanted):
    record = {"prompt": prompt, "completion": completion}
    assert learnt(record, save_tokenizer(tmp_path, kind=kind)) == (["<start>" + wanted], [])


def test_a_model_with_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        read(sentences(), tmp_path)
