"""Files as people save them, and files of any size."""

import itertools
import json
import tracemalloc

import pytest

from tests.llm.tiny import sentences
from tests.llm.training.data.corpora import chat, jsonl, read, shown
from tests.manual import blocks_in, read_page
from warpwave.llm.documents import read_documents
from warpwave.llm.training.data import open_corpus

TEXTS = [f"{text} 日🙂" for text in sentences(12)]
KINDS = {
    "text": [{"text": text} for text in TEXTS],
    "completion": [{"prompt": "Go on:\n", "completion": text} for text in TEXTS],
    "messages": [chat("Go\non", text) for text in TEXTS],
    "ShareGPT": [{"conversations": [{"from": "human", "value": "Go"}, {"from": "gpt", "value": x}]} for x in TEXTS],
    "Alpaca": [{"instruction": "Go", "input": "on", "output": text} for text in TEXTS],
}


def recased(value, change):
    if isinstance(value, dict):
        return {change(k): change(x) if k in ("role", "from") else recased(x, change) for k, x in value.items()}
    return [recased(item, change) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("records", KINDS.values(), ids=KINDS)
def test_a_file_gives_the_same_batches_however_it_was_saved(source, tmp_path, records):
    clean, wanted = jsonl(records), read(records, source)
    saved = {
        "clean.jsonl": clean.encode(),
        "mark.jsonl": clean.encode("utf-8-sig"),
        "windows.jsonl": clean.replace("\n", "\r\n").replace("\\n", "\\r\\n").encode("utf-16"),
        "unmarked.jsonl": clean.encode("utf-16-be"),
        "blank.jsonl": ("\n" + clean.replace("\n", "\n \n")).encode(),
        "array.json": json.dumps(records, indent=2).encode(),
        "upper.jsonl": jsonl(recased(records, str.upper)).encode(),
        "title.txt": jsonl(recased(records, str.title)).encode(),
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
        assert read(tmp_path / name, source).same_as(wanted), name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_so_does_plain_text(source, tmp_path, encoding):
    text = "\n\n".join(TEXTS)
    (path := tmp_path / "data.txt").write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert read(path, source).same_as(read([text], source))


def test_a_file_of_texts_is_read_as_its_documents_are_whatever_its_other_fields_hold(base, tmp_path):
    others = [{"conversation": 7}, chat("Q", "A"), {"question": "Q", "answer": ["A"]}]
    records = [{"Text": text, **other} for text in [*TEXTS, " "] for other in others]
    (path := tmp_path / "data.jsonl").write_text(jsonl(records), encoding="utf-8")
    result = read(path, base)
    assert result.same_as(read(read_documents(path), base))
    assert result.notes[-1].endswith('to learn: 3, first at line 37 ("conversation" must be a list, got 7)')


def test_a_table_is_said_to_be_taken_as_plain_text(source, tmp_path):
    (path := tmp_path / "data.csv").write_text("prompt,completion\n" + "The cat,sees the sea\n" * 9)
    (note,) = read(path, source).notes
    assert "as one plain text (save them as JSONL" in note


LINE = "".join(sentences(30)).encode().hex()[:500]  # About a token a character.
GROWING = {
    "txt": lambda count: (LINE + "\n") * count,
    "jsonl": lambda count: jsonl([chat("Q", LINE)] * count),
    "json": lambda count: json.dumps([{"text": LINE}] * count),
}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", GROWING)
def test_memory_does_not_grow_with_the_file(source, tmp_path, monkeypatch, suffix):
    # The process's own peak drifts by megabytes as the allocator settles, so Python's and NumPy's memory is traced.
    # Small pieces let small files fill every buffer.
    for name in ("documents._BLOCK", "training.data.tokens.WINDOW", "training.data.intake.WINDOW"):
        monkeypatch.setattr(f"warpwave.llm.{name}", 8192)
    monkeypatch.setattr("warpwave.llm.training.data.order._STRETCH", 64)

    def tokens_and_peak(count):
        (path := tmp_path / f"{count}.{suffix}").write_text(GROWING[suffix](count))
        tracemalloc.start()
        try:
            with open_corpus(path, source, length=1024, batch=1, seed=0) as corpus:
                tokens = sum(batch.tokens for batch in itertools.islice(corpus.batches(), corpus.first_pass))
            return tokens, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The first pays for imports, and the second already holds out all eight batches.
    _, (few, low), (many, high) = map(tokens_and_peak, (20, 200, 1200))
    assert many - few > 400_000
    assert high - low < (many - few) / 4  # Holding the text would take a byte a token, and its ids four.


def test_each_record_in_the_manual_is_learnt(source, tmp_path):
    (path := tmp_path / "data.jsonl").write_text(blocks_in(read_page("data"), "jsonl")[0] * 8)
    answers = sorted({text.partition("«")[2] for text in shown(read(path, source, length=2048).training, source)})
    assert answers == [" Lima.<end>»", "Bonne nuit<done>»", "Ochre.<done>»", "The tide came in at noon.<end>»"]
