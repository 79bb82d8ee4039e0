"""Packing, holding out and order."""

import itertools
import random
from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer

from tests.llm.tiny import sentences
from tests.llm.training.data.corpora import chat, examples, jsonl, learnt, read, shown
from warpwave.llm.training.data import IGNORED, open_corpus
from warpwave.llm.training.data.order import shuffled
from warpwave.llm.training.data.packing import pack
from warpwave.llm.training.data.store import Example


def answered(count):
    return [{"prompt": f"{index}:", "completion": f" {text}"} for index, text in enumerate(sentences(count))]


def listed(batches, count):
    return [[part.tolist() for part in batch] for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("seed", range(20))
def test_rows_hold_each_token_once_and_never_part_an_answer_from_its_prompt(seed):
    choose = random.Random(seed)
    length, given, start = choose.choice([2, 3, 16, 100]), [], 0
    for _ in range(choose.randint(1, 300)):
        whole = choose.random() < 0.5
        given.append(Example(start, choose.randint(2, length if whole else 3 * length), whole))
        start += given[-1].length
    rows = list(pack(given, length))
    runs = {run for row in rows for run in row}
    assert all(2 <= sum(size for _, size in row) <= length for row in rows)
    assert all((example.start, example.length) in runs for example in given if example.whole)
    placed = Counter(token for row in rows for first, size in row for token in range(first, first + size))
    assert set(placed.values()) == {1}
    assert set(range(start)) - set(placed) <= {example.start + example.length - 1 for example in given}


def test_short_examples_fill_their_rows(source):
    batches = read(answered(600), source).training
    assert sum(batch.tokens for batch in batches) > 0.95 * sum(batch.input_ids.numel() for batch in batches)


def test_each_record_is_either_trained_on_or_held_out(source):
    records, result = answered(100), read(answered(100), source)
    wanted = [f"<start>{record['prompt']}«{record['completion']}<end>»" for record in records]
    assert sorted(shown(result.training + result.held_out, source)) == sorted(wanted)
    with open_corpus(records, source, length=256, batch=2, seed=0) as corpus:
        assert corpus.training_tokens == sum(batch.tokens for batch in result.training)
        assert corpus.held_out_tokens == sum(batch.tokens for batch in result.held_out)
        assert 0.08 < corpus.held_out_tokens / (corpus.held_out_tokens + corpus.training_tokens) <= 0.1
        assert corpus.top_id == max(int(batch.input_ids.max()) for batch in result.training + result.held_out)


def test_at_most_eight_batches_are_held_out_whatever_the_seed(source):
    first, second = (read(answered(1000), source, length=64, batch=1, seed=seed) for seed in (0, 1))
    assert 7 * 64 < sum(batch.tokens for batch in first.held_out) <= 8 * 64
    assert listed(first.held_out, None) == listed(second.held_out, None)
    assert listed(first.training, 3) != listed(second.training, 3)


def test_the_end_of_a_lone_text_is_held_out(source):
    text = " ".join(sentences(10))
    ids, result = AutoTokenizer.from_pretrained(source)(text + "<end>").input_ids, read([text], source, length=1024)
    ((training, _),), ((held_out, _),) = examples(result.training), examples(result.held_out)
    assert (training + held_out, len(held_out)) == (ids, len(ids) // 10)
    assert result.training[0].input_ids.shape == (1, len(training))


def test_positions_restart_and_nothing_is_predicted_across_a_boundary(source):
    for batch in read([*sentences(), *answered(30)], source, length=48).training:
        ids, positions, labels = batch
        assert ids.dtype == positions.dtype == labels.dtype == torch.int64
        assert positions[:, 0].eq(0).all()
        assert (positions.diff().eq(1) | positions[:, 1:].eq(0)).all()
        assert positions[ids == 1].eq(0).all()  # the start token
        assert labels[positions == 0].eq(IGNORED).all()
        assert labels.ne(IGNORED).any(1).all()
        assert batch.targets == sum(label != IGNORED for _, wanted in examples([batch]) for label in wanted)


def test_any_batch_can_be_resumed_from_and_each_pass_has_a_new_order(source):
    with open_corpus(answered(60), source, length=64, batch=4, seed=0) as corpus:
        count = corpus.first_pass
        whole = listed(corpus.batches(), 3 * count)
        for start in range(2 * count + 1):
            assert listed(corpus.batches(start), count) == whole[start : start + count]
    first, second = ([row for batch in whole[at : at + count] for row in batch[0]] for at in (0, count))
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 255, 256, 257, 4096, 4097, 20_000])
def test_a_shuffle_is_a_permutation_that_can_start_anywhere(count):
    order = list(shuffled(count, "key"))
    assert sorted(order) == list(range(count))
    assert list(shuffled(count, "key", count // 3)) == order[count // 3 :]


def test_a_shuffle_favours_no_order():
    counts = Counter(tuple(shuffled(3, str(key))) for key in range(240))
    assert len(counts) == 6
    assert min(counts.values()) > 20


def test_the_fingerprint_follows_the_tokens_and_which_of_them_are_learnt(source):
    pairs = [("1 2", " 3"), ("1 2", " 3"), ("1", " 2 3"), ("1 2", " 4")]
    prints = [read([{"prompt": prompt, "completion": answer}] * 8, source).fingerprint for prompt, answer in pairs]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_examples_longer_than_a_row_are_cut_or_left_out_and_counted(source, tmp_path):
    fits, cut, lost = ({"prompt": "1" * asked, "completion": "2" * told} for asked, told in [(3, 3), (3, 4), (7, 1)])
    (path := tmp_path / "data.jsonl").write_text(jsonl([fits, cut, lost, cut]))
    result = read(path, source, length=8)
    wanted = ["<start>111«2222»", "<start>111«2222»", "<start>111«222<end>»"]
    assert sorted(shown(result.training + result.held_out, source)) == wanted
    assert result.notes == [
        "examples cut to a row of 8 tokens (raise --length): 2, first at line 2",
        "examples left out, since the prompt alone fills a row of 8 tokens (raise --length): 1, at line 3",
    ]


def test_a_long_conversation_keeps_the_answers_that_fit(source):
    texts, (note,) = learnt(chat("Q", "A", "R" * 99, "B"), source, length=64)
    assert texts == ["<start><turn>user:Q<done>\n<turn>assistant:«A<done>»"]
    assert note.startswith("examples cut to a row of 64 tokens")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the data is empty"),
        ([" ", {"text": ""}], "the data is empty"),
        (["The cat"], "too little data: .* at least 16"),
        ([chat("Q", "A")], "too little data: one example"),
        ([chat("Q" * 300, "A")] * 2, r"nothing to learn: .* \(raise --length\): 2, first at item 1"),
        (["The cat", "\ud83d"], "item 2: the text has half of a surrogate pair"),
        (["The cat", b"dog"], "item 2: the text must be a string"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(source, data, message):
    with pytest.raises(ValueError, match=message):
        read(data, source)


def test_the_tokens_leave_no_file_and_a_bad_place_for_them_is_named(source, tmp_path):
    with open_corpus(sentences(), source, length=64, batch=1, seed=0, scratch=tmp_path):
        assert not list(tmp_path.iterdir())
    (taken := tmp_path / "file").touch()
    opening = open_corpus(sentences(), source, length=64, batch=1, seed=0, scratch=taken)
    with pytest.raises(OSError, match=r"cannot keep the data's tokens in .*file"), opening:
        pass
