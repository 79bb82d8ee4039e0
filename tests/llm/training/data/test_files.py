"""Files as people save them, and files of any size."""

import json
import sys

import pytest

from tests.llm.tiny import sentences
from tests.llm.training.data.corpora import chat, jsonl, read
from tests.llm.training.runs import finished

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


def test_a_table_is_said_to_be_taken_as_plain_text(source, tmp_path):
    (path := tmp_path / "data.csv").write_text("prompt,completion\n" + "The cat,sees the sea\n" * 9)
    (note,) = read(path, source).notes
    assert "as one plain text (save them as JSONL" in note


MEASURE = """
import re, sys
from pathlib import Path
from warpwave.llm.training.data import open_corpus

for path in sys.argv[2:]:
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    with open_corpus(path, sys.argv[1], length=1024, batch=1, seed=0) as corpus:
        tokens = sum(batch.tokens for batch, _ in zip(corpus.batches(), range(corpus.first_pass)))
    print(tokens, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_file(source, tmp_path):
    text = "".join(sentences(30)).encode().hex()[:1000]  # About a token a character.
    writers = {
        "txt": lambda count: (text + "\n") * count,
        "jsonl": lambda count: jsonl([chat("Q", text[:900])] * count),
        "json": lambda count: json.dumps([{"text": text}] * count),
    }
    paths = []
    for suffix, write in writers.items():
        for count in (1000, 6000):
            paths.append(tmp_path / f"{count}.{suffix}")
            paths[-1].write_text(write(count))
    status, out, err = finished("-c", MEASURE, source, *paths, device="cpu")
    assert status == 0, err
    results = [[int(word) for word in line.split()] for line in out.splitlines()]
    assert len(results) == len(paths)
    for (few, low), (many, high) in zip(results[::2], results[1::2], strict=True):
        assert many - few > 4_000_000
        assert high - low < many - few  # Under a byte a token: holding either the text or its ids takes more.
