import gzip
import json
from pathlib import Path

import pytest

from warpwave.llm.documents import read_documents, records
from warpwave.llm.training import demo

# U+2028 ends a line for str.splitlines, but not in JSONL.
TEXTS = ["Première ligne\nsecond line", "日本語 and 🙂", "one\u2028record"]
JSONL = "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS))


def read(tmp_path, content, name="data.jsonl"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_documents(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encoding_and_line_ends_change_nothing(tmp_path, encoding, newline):
    assert read(tmp_path, JSONL.replace("\n", newline).encode(encoding)) == TEXTS
    text = "\n\n".join(TEXTS)
    assert read(tmp_path, (text + "\n").replace("\n", newline).encode(encoding), "data.txt") == [text]


@pytest.mark.parametrize(
    "content",
    [
        "\n" + JSONL.replace("\n", "\n  \n\n"),
        JSONL.rstrip(),
        JSONL.replace("\n", ",\n"),
        JSONL.replace("\n", "\n\ufeff"),
        JSONL.replace('"text"', '"Text"'),
        JSONL.replace("\\n", "\\r\\n"),
        JSONL + '{"text": " "}\n',
        json.dumps([{"text": text} for text in TEXTS], indent=2),
        json.dumps(TEXTS),
        "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
    ],
    ids=["blank", "unended", "commas", "joined", "case", "escaped-crlf", "no-text", "array", "strings", "indented"],
)
def test_json_as_people_save_it_gives_the_same_documents(tmp_path, content):
    assert read(tmp_path, content) == TEXTS


def test_jsonl_is_recognised_under_any_name_and_prose_is_not_taken_for_it(tmp_path):
    assert read(tmp_path, JSONL, "data.txt") == TEXTS
    assert read(tmp_path, "[1] A note.\n{x}", "data.txt") == ["[1] A note.\n{x}"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"[]", "is empty"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: cannot decode byte 0xe9 as UTF-8"),
        ("text".encode("utf-16")[:-1], "cannot decode"),
        (gzip.compress(JSONL.encode(), mtime=0), "cannot decode"),
        (bytes(range(32)) * 8, "binary data"),
        (b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3: not valid JSON"),
        (b'{"text": "a"}\n{"text": "b', r"line 2: not valid JSON \(Unterminated string\)"),
        (b'[{"text": "a"},\n{"text": "b"},', "line 2: the file ends before"),
        (b'{"text": "a"}\n{"body": "b"}', r'line 2: .* no "text" field, only \["body"\]'),
        (b'[\n{"text": "a"},\n{"text": null}]', "line 3: the text must be a string, got null"),
        (b'{"text": "\\ud83d"}', "line 1: .* surrogate"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"data.jsonl.*{message}|{message}.*data.jsonl"):
        read(tmp_path, content)


def test_the_demonstration_has_plenty_of_text_and_repeats_none():
    documents = demo.documents()
    assert sum(map(len, documents)) > 100_000
    assert len(set(documents)) == len(documents)


@pytest.mark.parametrize("block", [1, 2, 3, 7, 64])
def test_where_the_blocks_of_a_file_end_changes_nothing(tmp_path, monkeypatch, block):
    monkeypatch.setattr("warpwave.llm.documents._BLOCK", block)
    start = ["x" * 5000]  # Past what is read at once to tell JSON from text.
    given = [{"n": -1.5e30, "ok": True, "text": text, "none": None} for text in start + TEXTS]
    content = "".join(json.dumps(record, ensure_ascii=i % 2 == 0) + "\r\n\r\n" for i, record in enumerate(given))
    for encoding in ("utf-8", "utf-16"):
        assert read(tmp_path, content.encode(encoding)) == start + TEXTS
        text = "\n\n".join(start + TEXTS)
        assert read(tmp_path, f"{text}\n\n".replace("\n", "\r\n").encode(encoding), "data.txt") == [text]
    for bad, message in [(b'{"text": tru}', "not valid JSON"), (b"12345", "got 12345"), (b'"\xe9"', "cannot decode")]:
        with pytest.raises(ValueError, match=f"line 9: .*{message}"):
            read(tmp_path, content.encode() + bad + b"\n" + JSONL.encode())


def test_a_bad_line_is_reported_without_reading_the_rest():
    pieces = iter([JSONL + '{"text": "cut\n', *[JSONL] * 100])
    with pytest.raises(ValueError, match="line 4: not valid JSON"):
        list(records(pieces, Path("data.jsonl")))
    assert len(list(pieces)) > 90
